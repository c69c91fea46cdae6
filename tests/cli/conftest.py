import contextlib
import io
import json
import os
import sys
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import pytest
import torch
from hydra.core.hydra_config import HydraConfig
from lightning.pytorch import Trainer

from lightning_ddpx.cli import main
from lightning_ddpx.meds import write_synthetic_cohort
from tests.meds.folders import private_cache  # noqa: F401
from tests.programs import run_python

OWN_CONFIGS = ["--config-dir", Path(__file__).parent / "own_configs"]


@dataclass
class Run:
    folder: Path
    output: str

    @property
    def summary(self):
        return json.loads((self.folder / "summary.json").read_text())

    @property
    def checkpoint_path(self):
        return self.folder / "checkpoints" / "last.ckpt"

    @property
    def checkpoint(self):
        return torch.load(self.checkpoint_path, weights_only=True)


def command(cwd, *arguments, fails=False):
    """Everything that the command prints, in a process of its own."""
    status, output = run_python(["-m", "lightning_ddpx", *arguments], cwd)
    assert bool(status) == fails, output
    return output


def command_here(cwd, *arguments):
    """The same in this process, which saves seconds. Only for one rank, or for none."""
    printed, before = io.StringIO(), Path.cwd()
    os.chdir(cwd)
    try:
        with (
            mock.patch.dict(os.environ),
            mock.patch.multiple(sys, argv=["lightning-ddpx", *map(str, arguments)], path=list(sys.path)),
            contextlib.redirect_stdout(printed),
        ):
            main()
    finally:
        os.chdir(before)
        HydraConfig.instance().cfg = None  # or Lightning would launch later tests' ranks as Hydra jobs
        if torch.distributed.is_initialized():
            torch.distributed.destroy_process_group()
    return printed.getvalue()


@pytest.fixture(scope="session")
def run(tmp_path_factory):
    def start(*overrides, **options):
        cwd, how = tmp_path_factory.mktemp("run"), command_here if "trainer.devices=1" in overrides else command
        return Run(cwd / "out é", how(cwd, *overrides, "output_dir='out é'", **options))

    return start


@pytest.fixture
def refusal(monkeypatch, capsys, tmp_path):
    """The message with which the command exits, having started nothing and written nothing."""

    def refuse(*overrides):
        before = set(tmp_path.rglob("*"))
        with monkeypatch.context() as patch, pytest.raises(SystemExit) as stop:
            for name in ("fit", "validate", "predict"):
                patch.setattr(Trainer, name, lambda *_, **__: pytest.fail("ranks were started"))
            command_here(tmp_path, *overrides)
        message = f"{capsys.readouterr().err}{stop.value.code}"
        assert stop.value.code and "Traceback" not in message
        assert set(tmp_path.rglob("*")) == before
        return message

    return refuse


@pytest.fixture(scope="session")
def small_cohort(tmp_path_factory):
    """48 train subjects, so that batches of 23 end with one of two: too few for three ranks."""
    return write_synthetic_cohort(tmp_path_factory.mktemp("cohort"), subjects=60)


@pytest.fixture(scope="session")
def exact(small_cohort):
    return [f"data.root={small_cohort}", "experiment=exact", "data.batch_size=23", "trainer.max_epochs=2"]


@pytest.fixture(scope="session")
def one_rank(run, exact):
    return run(*exact, "trainer.devices=1", "strategy=ddp")


@pytest.fixture(scope="session")
def labelled(tmp_path_factory):
    """A cohort with enough labels to probe."""
    root = write_synthetic_cohort(tmp_path_factory.mktemp("labelled"), subjects=400, seed=3)
    return root, root / "labels" / "outcome"


@pytest.fixture(scope="session")
def pretrained(run, labelled):
    return run(f"data.root={labelled[0]}", "trainer.devices=1", "trainer.max_epochs=8", "model.encoder.width=32")
