"""`lightning` and `pytorch_lightning` side by side. `pytest --package` runs the other tests on either."""

import os
import subprocess
import sys

import lightning.pytorch
import pytest
import pytorch_lightning
import torch
from torch import nn
from torch.utils.data import DataLoader

import lightning_ddpx
from lightning_ddpx.testing import assert_matches_single_process
from tests.oracles import assert_same, randn
from tests.programs import PACKAGE
from tests.trainer.jobs import X, in_batches, sgd, train_alone
from tests.trainer.launch import Launch, assert_trained

PACKAGES = {lightning.pytorch: lightning_ddpx, pytorch_lightning: lightning_ddpx.pytorch_lightning}
QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
each_package = pytest.mark.parametrize("package", PACKAGES, ids=lambda package: package.__name__)


def other_than(package):
    return next(other for other in PACKAGES if other is not package)


class Towers:
    def __init__(self):
        super().__init__(optimizer=sgd)
        torch.manual_seed(0)
        self.left, self.right = nn.Linear(2, 3), nn.Linear(2, 3)

    def encode(self, rows):
        rows = X.to(self.left.weight)[rows]
        return self.left(rows[:, :2]), self.right(rows[:, 2:])


class NewTowers(Towers, lightning_ddpx.ContrastiveModule):
    pass


class OldTowers(Towers, lightning_ddpx.pytorch_lightning.ContrastiveModule):
    pass


TOWERS = {lightning.pytorch: NewTowers, pytorch_lightning: OldTowers}


def fit_on_each_in_turn():
    results = []
    for package in (pytorch_lightning, lightning.pytorch, pytorch_lightning):
        model, profiler = TOWERS[package](), PACKAGES[package].StepProfiler()
        job = package.Trainer(strategy="ddpx", accelerator="cpu", devices=2, max_epochs=2, callbacks=profiler, **QUIET)
        job.fit(model, DataLoader(range(13), batch_size=3))
        views, _ = lightning_ddpx.predict_in_order(job, model, DataLoader(range(5)))
        assert type(job.strategy) is PACKAGES[package].DDPXStrategy and len(profiler.means) == 2
        results.append((model.state_dict(), views))
    return results


def test_both_train_as_one_process_in_the_same_ranks(ranks, float64):
    alone = NewTowers()
    want = train_alone(alone, in_batches(range(13), 6), lambda model, _, rows: model.loss(*model.encode(rows[0])))
    assert_same(ranks(2).run(fit_on_each_in_turn), [[(want, alone.encode(torch.arange(5))[0].detach())] * 3] * 2)


def resume_on_the_other(name, folder):
    def fit(package, path=None, **options):
        model = TOWERS[package]()
        job = package.Trainer(strategy="ddpx", accelerator="cpu", devices=2, max_epochs=3, **QUIET | options)
        package.seed_everything(0 if path is None else 7, verbose=False)
        job.fit(model, DataLoader(range(13), batch_size=2, shuffle=True), ckpt_path=path)
        return model.state_dict(), job

    package = sys.modules[name]
    fit(package, max_steps=6)[1].save_checkpoint(folder / "last.ckpt")
    return fit(other_than(package), folder / "last.ckpt")[0], fit(package)[0]


@each_package
def test_a_checkpoint_of_one_resumes_exactly_on_the_other(ranks, package, tmp_path):
    """In .ci/run, they are also different releases."""
    for resumed, unbroken in ranks(2).run(resume_on_the_other, package.__name__, tmp_path):
        assert_same(resumed, unbroken, 0)


@pytest.mark.parametrize("strategy", ["ddpx", "ddpx_fork", pytest.param("ddpx_spawn", marks=pytest.mark.full)])
def test_pytorch_lightning_launches_its_ranks(strategy, tmp_path, float64):
    with Launch(tmp_path, environment={PACKAGE: "pytorch_lightning"}, strategy=strategy) as job:
        assert job.ends_within(120) == 0, job.output
    assert_trained(tmp_path, [0, 1] if strategy == "ddpx" else [0])


@each_package
def test_every_name_of_ddp_has_one_with_an_x(package):
    registry = package.strategies.StrategyRegistry
    names = [name for name in registry if name.startswith("ddp") and not name.startswith("ddpx")]
    assert len(names) >= 12
    for name in names:
        ours = registry.get(name.replace("ddp", "ddpx"))
        assert type(ours) is PACKAGES[package].DDPXStrategy
        assert ours._start_method == registry.get(name)._start_method


IN_ORDER = """
import importlib, sys
from lightning_utilities.core import rank_zero
for name in sys.argv[1:]:
    had_it = "pytorch_lightning" in sys.modules
    importlib.import_module(name)
    assert name != "lightning_ddpx" or had_it == ("pytorch_lightning" in sys.modules)
print(rank_zero.log.name)
for name in ("pytorch_lightning", "lightning"):
    print(type(importlib.import_module(name).Trainer(strategy="ddpx", accelerator="cpu").strategy).__module__)
"""


@pytest.mark.parametrize(
    ("order", "logger"),
    [
        ("lightning_ddpx pytorch_lightning", "pytorch_lightning"),
        ("pytorch_lightning lightning_ddpx", "pytorch_lightning"),
        pytest.param("lightning_ddpx.pytorch_lightning", "pytorch_lightning", marks=pytest.mark.full),
        pytest.param("lightning lightning_ddpx", "lightning.pytorch", marks=pytest.mark.full),
    ],
)
def test_any_order_of_imports_works_and_leaves_the_users_logger(order, logger):
    command = [sys.executable, "-c", IN_ORDER, *order.split()]
    result = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"OMP_NUM_THREADS": "1"})
    want = [f"{logger}.utilities.rank_zero", "lightning_ddpx.pytorch_lightning", "lightning_ddpx.trainer.strategy"]
    assert result.stdout.split() == want, result.stderr


@each_package
def test_a_mixup_names_the_right_import(package):
    other, ours = other_than(package), PACKAGES[package].__name__

    class Plain(other.LightningModule):
        pass

    with pytest.raises(TypeError, match=f"`from {other.__name__} import Trainer`.*`from {ours} import Contrastive"):
        package.Trainer(**QUIET).fit(TOWERS[other]())
    with pytest.raises(TypeError, match=f"`from {package.__name__} import LightningModule`"):
        package.Trainer(strategy="ddpx", **QUIET).validate(Plain())
    with pytest.raises(ValueError, match=f"{package.__name__}.Trainer takes {ours}.DDPXStrategy"):
        package.Trainer(strategy=PACKAGES[other].DDPXStrategy())
    with pytest.raises(TypeError, match="must be a `LightningModule`"):
        package.Trainer(**QUIET).fit(nn.Linear(1, 1))


def test_the_gradient_check_takes_a_module_of_pytorch_lightning():
    class Local(pytorch_lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(4, 1)

        def training_step(self, rows):
            return self.layer(rows).square().sum()

    with pytest.raises(AssertionError, match=r"layer\.weight is 0\.500 of the one-process gradient"):
        assert_matches_single_process(Local, randn(4, 4))
