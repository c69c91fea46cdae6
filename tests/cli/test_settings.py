"""Configs and their faults. These run in this process, since no rank may start."""

import inspect

import pytest
import torch
from hydra import compose, initialize_config_dir
from lightning.pytorch import Trainer
from omegaconf import OmegaConf

from lightning_ddpx.cli.assemble import build_data, build_model, build_trainer, check_schedule
from lightning_ddpx.cli.checkpoints import LastCheckpoint
from lightning_ddpx.cli.config_files import config_dir
from lightning_ddpx.cli.resume import check_changes
from lightning_ddpx.cli.settings import check_types
from lightning_ddpx.meds import write_synthetic_cohort

CHOICES = [
    f"{path.parent.relative_to(config_dir()).as_posix()}={path.stem}"
    for path in sorted(config_dir().glob("*/**/*.yaml"))
]


def settings_for(*overrides):
    with initialize_config_dir(str(config_dir()), version_base="1.3"):
        return OmegaConf.to_container(compose("config", list(overrides)), resolve=True)


@pytest.mark.parametrize("choice", CHOICES)
def test_every_config_builds_a_model_that_gives_a_loss(choice, small_cohort, tmp_path):
    overrides = [choice, f"data.root={small_cohort}", f"output_dir={tmp_path}", "trainer.accelerator=cpu"]
    if choice == "logger=tensorboard":
        pytest.importorskip("tensorboard")
    settings = settings_for(*overrides, *(["data.views.code=DIAGNOSIS"] if "around_code" in choice else []))
    check_types(settings)
    trainer, data = build_trainer(settings), build_data(settings)
    model = build_model(settings, data)
    check_schedule(settings, trainer, data)
    assert trainer.num_devices == 2
    assert model.loss(*model.encode(next(iter(data.train_dataloader())))) > 0


def test_every_trainer_argument_is_a_key():
    assert inspect.signature(Trainer).parameters.keys() <= settings_for()["trainer"].keys()


@pytest.mark.parametrize(("name", "value"), [("enable_autolog_hparams", False), ("model_registry", "mine")])
def test_an_argument_that_this_lightning_lacks_is_refused_unless_it_is_left_alone(name, value):
    settings = settings_for("output_dir=x", f"trainer.{name}={value}")
    if name in inspect.signature(Trainer).parameters:
        build_trainer(settings)
    else:
        with pytest.raises(ValueError, match=f"trainer.{name} needs Lightning 2"):
            build_trainer(settings)


@pytest.mark.parametrize("override", ["barebones=true", "fast_dev_run=true", "enable_checkpointing=false"])
def test_trainer_flags_that_turn_checkpoints_off(override):
    assert isinstance(build_trainer(settings_for("output_dir=x")).checkpoint_callback, LastCheckpoint)
    trainer = build_trainer(settings_for("output_dir=x", f"trainer.{override}"))
    assert not isinstance(trainer.checkpoint_callback, LastCheckpoint)


def test_the_default_length_does_not_cut_max_steps_short():
    assert build_trainer(settings_for("output_dir=x")).max_epochs == 20
    assert build_trainer(settings_for("output_dir=x", "trainer.max_steps=9999")).max_epochs is None


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("trainer.devcies=2", "devcies"),
        ("trainer.max_epoch=2", "Did you mean trainer.max_epochs?"),
        ("max_epochs=2", "Did you mean trainer.max_epochs?"),
        ("data.views=around_code", "Did you mean data/views=around_code?"),
        ("data/view=around_code", "Did you mean data/views?"),
        ("data.views.code=A", "data.views.code is a key of data/views=around_code"),
        ("+sed=1", "Nothing reads sed. Did you mean seed?"),
        ("task=finetune", "needs data.labels"),
        ("task=finetune data.labels=x finetune.fraction=0", "fraction must be"),
        ("task=finetune data.labels=x finetune.head_lr=-1", "head_lr must be"),
        ("task=finetune data.labels=x trainer.limit_val_batches=0", "chooses its weights on tuning"),
        ("task=predict", "needs ckpt_path"),
        ("task=predict predict.split=test", "It takes train, tuning, held_out or all"),
        ("task=finetune data.labels=x output_dir=o ckpt_path=o/checkpoints/best.ckpt", "replace its own ckpt_path"),
        ("output_dir=o init_from=o/checkpoints/last.ckpt", "replace its own init_from"),
        ("+model.depth=1", "depth"),
        ("~trainer.devices", "'devices' is needed"),
        ("model=lstm", "transformer"),
        ("task=fit", "The tasks are: pretrain, embed, probe"),
        ("task=embed", "needs ckpt_path"),
        ("task=embed +data.lables=x", "data.lables"),
        ("task=probe", "needs data.labels"),
        ("task=probe data.labels=x probe.fractions=[2]", "fractions must be"),
        ("task=probe data.labels=x probe.held_out=nope", "probe.held_out='nope' is not valid"),
        ("checkpoint_every_n_steps=0", "checkpoint_every_n_steps"),
        ("profile=nope", "profile"),
        ("profile=true strategy=ddp trainer.accelerator=cpu", "profile=true needs strategy=ddpx"),
        ("model.encoder.sharded=true strategy=ddp trainer.accelerator=cpu", "sharded=true needs strategy=ddpx"),
        ("data/views=around_code", "data.views.code"),
        ("data/views=around_code data.views.code=NOTHING", "matches the start of no code"),
        ("data.cache_dir=/dev/null/cache", "cannot write the cache"),
        ("task=probe data.labels=x +probe.seed=5", "probe.seed would have no effect"),
        ("+model.encoder.vocabulary_size=5", "vocabulary_size would have no effect"),
        ("task=embed data.labels=", "data.labels is empty"),
        ("output_dir=", "output_dir is empty"),
        ("data.root=. output_dir=../elsewhere logger.save_dir=logs", "logger.save_dir ("),
        ("experiment=physionet2012 model=transformer", "experiment=physionet2012 sets model.encoder.decay_hours"),
        ("experiment=icu_stays data/views=random_subsets", "add '~data.views.between' '~data.views.unit'"),
        ("seed=x", "seed"),
        ("seed=-1", "seed must be"),
        ("data.batch_size=many", "data.batch_size='many' is not valid. It takes int"),
        ("data.batch_size=0", "batch_size must be"),
        ("data.batch_size=${nothing}", "nothing"),
        ("data.views.between=[a,b]", "data.views.between"),
        ("data.views.drop_code=2", "drop_code must be"),
        ("data.root=nowhere", "nowhere does not exist"),
        ("data.root=. output_dir=../elsewhere", "not a MEDS folder"),
        ("data.root=. output_dir=inside", "inside data.root"),
        ("output_dir=/dev/null/run", "cannot write"),
        ("ckpt_path=missing.ckpt", "there is no file"),
        ("model.dropout=2", "dropout must be"),
        ("model.micro_batch_size=0", "micro_batch_size"),
        ("model.optimizer.lr=-1", "model.optimizer: Invalid learning rate"),
        ("model.scheduler.warmup_fraction=3", "warmup_fraction must be"),
        ("loss.temperature=0", "temperature"),
        ("strategy.backend=mpi", "mpi"),
        ("strategy.bucket_size_mb=-1", "bucket_size_mb"),
        ("strategy.broadcast_buffers=nope", "broadcast_buffers"),
        ("strategy.backend=nccl trainer.accelerator=cpu", "CUDA"),
        ("strategy=ddp strategy.process_group_backend=nccl trainer.accelerator=cpu", "CUDA"),
        ("strategy.backend=gloo trainer.strategy=ddp", "no effect"),
        ("trainer.devices=0", "devices"),
        ("trainer.precision=12", "trainer.precision=12 is not valid"),
        ("trainer.max_epochs=two", "trainer.max_epochs='two' is not valid"),
        ("trainer.max_epochs=-1", "total_steps"),
        ("trainer.accumulate_grad_batches=0", "at least 1"),
        ("trainer.val_check_interval=50", "more than the 1 batches"),
        ("trainer.limit_val_batches=0.1", "leaves no batch"),
        ("trainer.overfit_batches=1", "limit_train_batches"),
    ],
)
def test_a_wrong_override_gets_one_message(refusal, small_cohort, overrides, expected):
    assert expected in refusal(f"data.root={small_cohort}", *overrides.split())


def test_checkpoints_that_cannot_be_resumed(refusal, exact, one_rank, tmp_path):
    resume = [*exact, f"ckpt_path='{one_rank.checkpoint_path}'"]
    other = write_synthetic_cohort(tmp_path / "other", subjects=60, seed=1)
    assert "another vocabulary" in refusal(*resume, f"data.root={other}")
    assert "model.optimizer.lr=0.002 (now 0.1)" in refusal(*resume, "model.optimizer.lr=0.1")
    assert "seed=0 (now 1)" in refusal(*resume, "seed=1")
    assert "past trainer.max_epochs=0" in refusal(*resume, "trainer.max_epochs=0")
    (tmp_path / "cut.ckpt").write_bytes(one_rank.checkpoint_path.read_bytes()[:5000])
    assert "damaged" in refusal("ckpt_path=cut.ckpt")
    torch.save({"state_dict": {}}, tmp_path / "foreign.ckpt")
    assert "not a checkpoint of MEDS" in refusal("ckpt_path=foreign.ckpt")


def test_a_resume_changes_the_result_only_on_request():
    saved = settings_for("output_dir=first")

    def changes(override, typed=True):
        return check_changes(
            saved, settings_for("output_dir=second", override), {override.split("=")[0]} if typed else set()
        )

    for override in ("data.views.drop_code=0.5", "data/views=random_subsets", "data.max_events=9"):
        with pytest.raises(ValueError, match="keeps its model, loss, seed and views"):
            changes(override)
    for override in ("trainer.max_epochs=3", "data.batch_size=9", "trainer.precision=64"):
        with pytest.raises(ValueError, match="changes the result"):
            changes(override, typed=False)
    assert changes("trainer.max_epochs=3") == "trainer.max_epochs=null (now 3)"
    assert changes("strategy.backend=gloo", typed=False) == "strategy.backend=auto (now gloo)"
