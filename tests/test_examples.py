import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.package import needs_save_on_exception
from tests.programs import output_of, run_python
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
        pytest.param("elastic", 0, 0.01, marks=needs_save_on_exception),
        ("fabric_loop", 0, 0.01),
        ("mixin", 0, 0.5),
        ("two_towers", 0.8, 1),
        ("language_model", 0, 0.1),
        ("without_lightning", 0, 0.01),
    ],
)
def test_the_example_learns(name, low, high, tmp_path):
    assert low <= float(re.findall(r"\w+: (\d\.\d{4})$", run_example(name, tmp_path), re.MULTILINE)[-1]) <= high


KILLING = """
import itertools, os, runpy, signal, sys
from torch.optim.optimizer import register_optimizer_step_post_hook

steps = itertools.count(1)
register_optimizer_step_post_hook(lambda *_: next(steps) == 7 and os.kill(os.getpid(), signal.Signals[sys.argv[2]]))
runpy.run_path(sys.argv[1], run_name="__main__")
"""


@pytest.mark.full
@needs_save_on_exception
def test_the_elastic_example_ends_alike_after_restarts_on_other_ranks(tmp_path):
    def start(folder, ranks, *arguments):
        (folder := tmp_path / folder).mkdir(exist_ok=True)
        torchrun = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}", f"--master-port={free_port()}"]
        run_python([*torchrun, *arguments], folder)
        return torch.load(folder / "elastic/last.ckpt")

    example, killing = EXAMPLES / "elastic.py", tmp_path / "killing.py"
    killing.write_text(KILLING)
    assert start("broken", 2, killing, example, "SIGTERM")["global_step"] == 7
    assert start("broken", 1, killing, example, "SIGKILL")["global_step"] == 10
    got, want = start("broken", 3, example), start("whole", 1, example)
    assert got["global_step"] == want["global_step"] == 100
    torch.testing.assert_close(got["state_dict"], want["state_dict"], rtol=0, atol=1e-6)


@pytest.mark.full
@pytest.mark.timeout(900)
def test_the_text_retriever_gains_from_fine_tuning(tmp_path):
    pytest.importorskip("transformers")
    output = subprocess.check_output([sys.executable, EXAMPLES / "text_retriever.py"], cwd=tmp_path, text=True)
    before, after = map(float, re.findall(r"ndcg_at_10: (\S+) -> (\S+)", output)[0])
    assert 0.4 < before < after - 0.02


def test_barlow_twins_passes_the_check(tmp_path):
    assert "gradients of one process" in run_example("barlow_twins", tmp_path)


def test_importing_loads_neither_polars_nor_hydra_and_changes_no_other_strategy():
    program = """
import sys
from lightning.pytorch.strategies import StrategyRegistry
before = {name: dict(entry) for name, entry in StrategyRegistry.items()}
import lightning_ddpx
assert not {"polars", "hydra", "pytorch_lightning"} & set(sys.modules)
assert all(StrategyRegistry[name] == entry for name, entry in before.items())
assert set(StrategyRegistry) - set(before) == {name.replace("ddp", "ddpx") for name in before if "ddp" in name}
"""
    subprocess.run([sys.executable, "-c", program], check=True)
