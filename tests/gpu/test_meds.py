from functools import partial

import lightning.pytorch
import pytest
import torch

from lightning_ddpx.meds import (
    LabelWindows,
    MEDSContrastiveModule,
    MEDSDataModule,
    PooledEncoder,
    TripletTransformer,
    write_synthetic_cohort,
)
from lightning_ddpx.meds.supervised.finetuning import Finetuning, FinetuningModule
from lightning_ddpx.meds.supervised.task import Task
from tests.gpu.test_training import fit_watching
from tests.meds.folders import add_births
from tests.oracles import assert_same
from tests.trainer.jobs import lightnings_trainer, trainer

ENCODERS = {
    "snapshots": partial(PooledEncoder, width=8, snapshots=3),
    "pooled": partial(PooledEncoder, width=8),
    "transformer": partial(TripletTransformer, width=8, layers=1),
}


def job_of(folder, encoder):
    data = MEDSDataModule(folder / "cohort", batch_size=7, max_events=12, cache_dir=folder / "cache")
    torch.manual_seed(0)
    network, sgd = ENCODERS[encoder](len(data.vocabulary), dropout=0.0), partial(torch.optim.SGD, lr=0.05)
    return MEDSContrastiveModule(network, data.vocabulary, optimizer=sgd), data


def fit_on_gpus(folder, encoder):
    (model, data), pinned = job_of(folder, encoder), []

    def note(batch, _):
        pinned.extend(one.is_pinned() for one in (batch["subject_id"], *vars(batch["a"]).values()))
        return batch

    data.on_before_batch_transfer = note
    steps = fit_watching(model, data, max_epochs=1, package=lightning.pytorch)
    return model.state_dict(), pinned, [waits for waits, _ in steps]


@pytest.mark.parametrize("encoder", ENCODERS)
def test_pretraining_equals_one_cpu_process_and_loads_into_pinned_memory(gpus, tmp_path, encoder):
    write_synthetic_cohort(tmp_path / "cohort", subjects=24)
    model, data = job_of(tmp_path, encoder)
    lightnings_trainer("auto", max_epochs=1).fit(model, data)
    for weights, pinned, waits in gpus(2).run(fit_on_gpus, tmp_path, encoder):
        assert_same(weights, model.state_dict(), 1e-8)
        assert pinned and all(pinned)
        assert bool(waits[2]) == (encoder != "transformer"), waits


def finetune(folder, on_gpus):
    root, cache = folder / "cohort", folder / "cache"
    vocabulary = MEDSDataModule(root, cache_dir=cache).vocabulary
    windows = LabelWindows(root, vocabulary, root / "labels", max_events=12, cache_dir=cache)
    task = Task(windows.table, windows.label_column, ["train", "tuning"], "labels")
    rates = {"encoder_lr": 0.01, "head_lr": 0.01, "weight_decay": 0.1, "dropout": 0.5, "drop_code": 0.1}
    plan = Finetuning(held_out=False, baselines=False, fraction=1, average_epochs=1, patience=9, **rates)
    torch.manual_seed(0)
    encoder = ENCODERS["snapshots"](len(vocabulary))
    module = FinetuningModule(encoder, windows, task, plan, batch_size=47, num_workers=0, seed=0, record={})
    job = (
        partial(trainer, None, lightning.pytorch, accelerator="cuda")
        if on_gpus
        else partial(lightnings_trainer, "auto")
    )
    job(max_epochs=2).fit(module)
    return module.state_dict()


def test_finetuning_equals_one_cpu_process(gpus, tmp_path):
    add_births(write_synthetic_cohort(tmp_path / "cohort", subjects=60))  # an epoch ends in a batch of one row
    expected = finetune(tmp_path, on_gpus=False)
    assert len(expected["_extra_state"]) == 2
    for got in gpus(2).run(finetune, tmp_path, True):
        assert_same(got, expected, 1e-7)
