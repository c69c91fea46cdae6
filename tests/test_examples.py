import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.ranks import free_port

EXAMPLES = Path(__file__).parent.parent / "examples"


def output_of(name, cwd):
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", f"--master-port={free_port()}"]
    command = [sys.executable, *(torchrun if name == "without_lightning" else []), EXAMPLES / f"{name}.py"]
    result = subprocess.run(command, cwd=cwd, text=True, capture_output=True)
    assert result.returncode == 0, result.stderr
    assert "Traceback" not in result.stderr and "Exception" not in result.stderr
    return result.stdout


@pytest.mark.parametrize(
    ("name", "low", "high"),
    [("strategy", 0, 0.01), ("mixin", 0, 0.5), ("two_towers", 0.8, 1), ("without_lightning", 0, 0.01)],
)
def test_the_example_learns(name, low, high, tmp_path):
    assert low <= float(re.findall(r"\w+: (\d\.\d{4})$", output_of(name, tmp_path), re.MULTILINE)[-1]) <= high


def test_barlow_twins_passes_the_check(tmp_path):
    assert "gradients of one process" in output_of("barlow_twins", tmp_path)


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
