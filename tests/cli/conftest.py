import json
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

from lightning_ddpx.meds import write_synthetic_cohort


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


def command(cwd, *arguments):
    """Everything that the real command prints."""
    line = [sys.executable, "-m", "lightning_ddpx", *map(str, arguments)]
    result = subprocess.run(line, cwd=cwd, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    assert result.returncode == 0, result.stdout
    return result.stdout


@pytest.fixture(scope="session")
def run(tmp_path_factory):
    def start(*overrides):
        cwd = tmp_path_factory.mktemp("run")
        return Run(cwd / "out é", command(cwd, *overrides, "output_dir='out é'"))

    return start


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
