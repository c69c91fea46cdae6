from functools import partial
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_ddpx.meds import MEDSContrastiveModule, MEDSDataModule, PooledEncoder, Vocabulary, warmup_cosine
from lightning_ddpx.meds.checkpoint import FORMAT_VERSION
from tests.programs import output_of

pytestmark = pytest.mark.filterwarnings("ignore")


def module(vocabulary, **options):
    torch.manual_seed(0)
    encoder, sgd = PooledEncoder(len(vocabulary), width=16), partial(torch.optim.SGD, lr=0.05, momentum=0.9)
    return MEDSContrastiveModule(encoder, vocabulary, optimizer=sgd, scheduler=warmup_cosine, **options)


def trainer(*callbacks, **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    options = {"max_epochs": 3, "enable_checkpointing": bool(callbacks), **quiet, **options}
    return Trainer(accelerator="cpu", devices=1, precision="64-true", callbacks=list(callbacks), **options)


def fit(cohort, *callbacks, ckpt_path=None, num_workers=0, **options):
    data = MEDSDataModule(cohort, batch_size=20, num_workers=num_workers)
    model = module(data.vocabulary, **options)
    trainer(*callbacks).fit(model, datamodule=data, ckpt_path=ckpt_path)
    return model.state_dict()


@pytest.fixture(scope="module")
def unbroken(cohort, tmp_path_factory):
    """The final weights of three epochs of three steps, and the checkpoints along the way."""
    folder = tmp_path_factory.mktemp("checkpoints")
    by_epoch = ModelCheckpoint(folder, "{epoch}", save_top_k=-1)
    by_step = ModelCheckpoint(folder, "{step}", save_top_k=-1, every_n_train_steps=1)
    return fit(cohort, by_epoch, by_step), folder


@pytest.mark.parametrize("num_workers", [0, 1])
@pytest.mark.parametrize("name", ["epoch=0", "step=2", "step=4", "step=6"])
def test_a_resumed_run_ends_where_the_unbroken_one_does(cohort, unbroken, name, num_workers):
    weights, folder = unbroken
    resumed = fit(cohort, ckpt_path=folder / f"{name}.ckpt", num_workers=num_workers)
    torch.testing.assert_close(resumed, weights, rtol=0, atol=1e-12)


class StopAfter(Callback):
    def __init__(self, batches):
        self.batches = batches

    def on_train_batch_end(self, trainer, *_):
        self.batches -= 1
        trainer.should_stop = not self.batches


@pytest.mark.parametrize(
    ("hook", "length", "accumulate"),
    [("epoch_end", "max_steps", 1), ("batch_end", "max_epochs", 1), ("after_fit", "max_steps", 2)],
)
def test_a_run_in_many_parts_equals_an_unbroken_one(cohort, tmp_path, hook, length, accumulate):
    """Epochs have three batches. The parts stop at their ends, within them, and within an accumulation."""
    steps = {1: 12, 2: 8}[accumulate]
    options = {"max_epochs": None, length: 4 if length == "max_epochs" else steps, "limit_val_batches": 1}

    def part(batches, ckpt_path):
        data, path = MEDSDataModule(cohort, batch_size=20, max_events=8), tmp_path / f"{ckpt_path and ckpt_path.stem}_"
        when = {"every_n_train_steps": 1} if hook == "batch_end" else {"save_on_train_epoch_end": True}
        saver = ModelCheckpoint(tmp_path, path.name, enable_version_counter=False, **when)
        fitter = trainer(StopAfter(batches), saver, accumulate_grad_batches=accumulate, **options)
        fitter.fit(model := module(data.vocabulary), datamodule=data, ckpt_path=ckpt_path)
        if hook == "after_fit":
            fitter.save_checkpoint(path.with_suffix(".ckpt"))
        return model.state_dict(), fitter.global_step, path.with_suffix(".ckpt")

    expected, path = part(-1, None)[0], None
    for batches in (3, 4, 2, -1):
        weights, global_step, path = part(batches, path)
    assert global_step == steps
    torch.testing.assert_close(weights, expected, rtol=0, atol=1e-12)


def test_micro_batches_change_nothing(cohort, unbroken):
    torch.testing.assert_close(fit(cohort, micro_batch_size=7), unbroken[0], rtol=0, atol=1e-10)


def test_the_schedule_spans_the_run(unbroken):
    rates = [torch.load(unbroken[1] / f"step={n}.ckpt")["optimizer_states"][0]["param_groups"][0]["lr"] for n in (3, 9)]
    assert rates == pytest.approx([0.05 * 0.75, 0])


def test_a_learned_temperature_is_not_decayed(cohort):
    data, adamw = MEDSDataModule(cohort), partial(torch.optim.AdamW, weight_decay=0.5)
    model = MEDSContrastiveModule(PooledEncoder(len(data.vocabulary)), data.vocabulary, optimizer=adamw)
    decay = {p: group["weight_decay"] for group in model.configure_optimizers().param_groups for p in group["params"]}
    assert decay.pop(model.loss.logit_scale) == 0
    assert list(decay.values()) == [0.5] * (len(list(model.parameters())) - 1)


def test_checkpoints_that_do_not_fit_are_refused(cohort, unbroken):
    path = unbroken[1] / "step=4.ckpt"
    checkpoint = torch.load(path, weights_only=True)
    saved = Vocabulary.from_state_dict(checkpoint["meds"]["vocabulary"])
    renamed = Vocabulary(["ANOTHER", *saved.codes[1:]], saved.mean, saved.std)
    with pytest.raises(ValueError, match=r"another vocabulary.*'ANOTHER'"):
        module(renamed).on_load_checkpoint(checkpoint)
    with pytest.raises(ValueError, match="data module's vocabulary is not the model's"):
        trainer().fit(module(renamed), datamodule=MEDSDataModule(cohort))
    with pytest.raises(ValueError, match="within an epoch at batch_size=20"):
        trainer().fit(module(saved), datamodule=MEDSDataModule(cohort, batch_size=8), ckpt_path=path)
    checkpoint["meds"]["format_version"] = FORMAT_VERSION + 1
    with pytest.raises(ValueError, match="format version"):
        module(saved).on_load_checkpoint(checkpoint)


def test_testing_scores_the_held_out_split(cohort):
    data = MEDSDataModule(cohort)
    (scores,) = trainer().test(module(data.vocabulary), datamodule=data, verbose=False)
    assert scores["test_recall_at_10"] == 1  # six subjects
    assert {subject % 10 for batch in data.test_dataloader() for subject in batch["subject_id"].tolist()} == {9}


def test_the_example_learns(tmp_path):
    example = Path(__file__).parents[2] / "examples" / "meds_pretraining.py"
    output = output_of([example], tmp_path)
    assert float(output.rpartition("val_recall_at_10:")[2]) > 0.5  # chance is 0.08
