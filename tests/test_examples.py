import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.programs import output_of
from tests.ranks import free_port

EXAMPLES = Path(__file__).parent.parent / "examples"


def run_example(name, cwd):
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", f"--master-port={free_port()}"]
    output = output_of([*(torchrun if name == "without_lightning" else []), EXAMPLES / f"{name}.py"], cwd)
    assert "Traceback" not in output and "Exception" not in output
    return output


@pytest.mark.parametrize(
    ("name", "low", "high"),
    [
        ("strategy", 0, 0.01),
        ("elastic", 0, 0.01),
        ("mixin", 0, 0.5),
        ("two_towers", 0.8, 1),
        ("language_model", 0, 0.1),
        ("without_lightning", 0, 0.01),
    ],
)
def test_the_example_learns(name, low, high, tmp_path):
    assert low <= float(re.findall(r"\w+: (\d\.\d{4})$", run_example(name, tmp_path), re.MULTILINE)[-1]) <= high


def test_barlow_twins_passes_the_check(tmp_path):
    assert "gradients of one process" in run_example("barlow_twins", tmp_path)


def test_importing_loads_neither_polars_nor_hydra_and_changes_no_other_strategy():
    program = """
import sys
from lightning.pytorch.strategies import StrategyRegistry
before = {name: dict(entry) for name, entry in StrategyRegistry.items()}
import lightning_ddpx
assert not {"polars", "hydra"} & set(sys.modules)
assert all(StrategyRegistry[name] == entry for name, entry in before.items())
assert set(StrategyRegistry) - set(before) == {"ddpx", "ddpx_spawn", "ddpx_fork", "ddpx_notebook"}
"""
    subprocess.run([sys.executable, "-c", program], check=True)
