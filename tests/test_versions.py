"""Releases of Lightning that we have not seen, as real copies of the installed one with a line or two changed."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import lightning
import pytest
import pytorch_lightning
from packaging.requirements import Requirement

from lightning_ddpx.trainer.private import pins
from lightning_ddpx.trainer.private.checking import find_faults
from lightning_ddpx.trainer.private.versions import SEEN, parse

ROOT = Path(__file__).parents[1]
FOLDERS = {"lightning": ["lightning"], "pytorch_lightning": ["pytorch_lightning", "lightning_fabric"]}
TRAINERS = {"lightning": "lightning/pytorch", "pytorch_lightning": "pytorch_lightning"}
FABRICS = {"lightning": "lightning/fabric", "pytorch_lightning": "lightning_fabric"}
each_package = pytest.mark.parametrize("name", FOLDERS)

# It forks for each job, since importing torch takes seconds and Lightning must be imported anew.
SERVER = """
import os, runpy, signal, sys, traceback
import torch, torch._dynamo, torchmetrics
for folder in iter(sys.stdin.readline, ""):
    if os.fork() == 0:
        os.chdir(folder := folder.strip())
        log = os.open("log", os.O_WRONLY | os.O_CREAT)
        os.dup2(log, 1), os.dup2(log, 2)
        sys.path.insert(0, folder)
        signal.alarm(200)
        try:
            runpy.run_path("job.py", run_name="__main__")
        except BaseException:
            traceback.print_exc()
        sys.stdout.flush()
        os._exit(0)
    os.wait()
    print(flush=True)
"""
JOB = """
import importlib, warnings, torch
warnings.filterwarnings("always", "lightning_ddpx")
import lightning_ddpx, lightning_ddpx.pytorch_lightning

def fit(name, strategy, devices=1, **hooks):
    package = importlib.import_module("lightning.pytorch" if name == "lightning" else name)

    class Model(package.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(1, 1)

        def training_step(self, batch):
            return self.layer(batch).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    options = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    options["callbacks"] = package.callbacks.LambdaCallback(**hooks)
    job = package.Trainer(accelerator="cpu", strategy=strategy, devices=devices, max_epochs=2, **options)
    print("built with", name, strategy, flush=True)
    job.fit(Model(), torch.utils.data.DataLoader(torch.ones(4, 1)))
    print("trained with", name, strategy, flush=True)
"""


@pytest.fixture(scope="module")
def server():
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": path}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", SERVER], text=True, env=environment, **pipes) as process:
        yield process


@pytest.fixture
def run(server, tmp_path):
    def run(code):
        (tmp_path / "job.py").write_text(code)
        print(tmp_path, file=server.stdin, flush=True)
        server.stdout.readline()
        return (tmp_path / "log").read_text()

    return run


def release(folder, name, changes=(), version=None):
    """A change is a pattern of files, the old text and the new. By default it passes for a patch release."""
    installed = sys.modules[name]
    version = version or "{}.{}.99".format(*parse(installed.__version__))
    for part in FOLDERS[name]:
        shutil.copytree(Path(installed.__file__).parents[1] / part, folder / part)  # with the times that bytecode needs
        for file in (folder / part).rglob("version.info"):
            file.write_text(version)
    for pattern, old, new in changes:
        files = folder.glob(pattern.format(trainer=TRAINERS[name], fabric=FABRICS[name]))
        files = [file for file in files if old in file.read_text()]
        assert files, old
        for file in files:
            file.write_text(file.read_text().replace(old, new))
    return version


def other_than(name):
    return next(other for other in FOLDERS if other != name)


@pytest.mark.parametrize("home", [lightning, pytorch_lightning], ids=list(FOLDERS))
def test_the_pins_hold_on_the_installed_release(home):
    assert find_faults(home, pins.ALL) == []


@each_package
def test_the_paths_resolve_where_nothing_else_has_been_imported(run, name):
    code = f"""
import {name}
from lightning_ddpx.trainer.private import checking, pins
print("faults:", checking.find_faults({name}, pins.MIXUPS + pins.TRAINER + pins.FABRIC))
"""
    assert "faults: []" in (output := run(code)), output


def test_the_requirement_and_the_matrix_follow_the_seen_releases():
    (line,) = re.findall(r'"(lightning[<>].*)"', (ROOT / "pyproject.toml").read_text())
    admits = Requirement(line).specifier.contains
    major, minor, _ = parse(SEEN[-1])
    assert all(map(admits, SEEN)) and not admits("2.3.3") and not admits(f"{major}.{minor + 1}.0")
    lasts = {parse(one)[:2]: one for one in SEEN}.values()
    assert all(f"lightning={one}" in (ROOT / ".ci/matrix").read_text() for one in lasts)


EVERYWHERE = "{trainer}/**/*.py"
# Lightning itself works with each. The change, and what must be said of it.
CHANGES = [
    (EVERYWHERE, "_MultiProcessingLauncher", "_ForkLauncher", r"launchers._MultiProcessingLauncher is missing"),
    (EVERYWHERE, "_prepare_dataloader", "_prepare_loader", r"_DataConnector._prepare_dataloader is missing"),
    (EVERYWHERE, "_batches_that_stepped", "_steps_taken", r"_TrainingEpochLoop._batches_that_stepped is missing"),
    (EVERYWHERE, "_check_mixed_imports", "_check_imports", None),
    (
        "{trainer}/loops/fit_loop.py",
        "self._load_combined_loader_states()",
        "pass  # self._load_combined_loader_states()",
        r"_FitLoop._load_combined_loader_states is no longer called by",
    ),
    (
        "{trainer}/loops/training_epoch_loop.py",
        "def advance(self, data_fetcher: _DataFetcher",
        "def advance(self, data_fetcher: _DataFetcher, fast=False",
        r"_TrainingEpochLoop.advance takes \(data_fetcher, fast\), not \(data_fetcher\)",
    ),
    (
        "{trainer}/trainer/call.py",
        "def _interrupt(trainer",
        "def _interrupt(reason, trainer",
        r"call._interrupt takes \(reason, trainer, exception\), not \(trainer, exception\)",
    ),
    (
        "{trainer}/loops/training_epoch_loop.py",
        'call._call_strategy_hook(trainer, "on_train_batch_start", batch, batch_idx)',
        "pass",
        r"DDPStrategy.on_train_batch_start is no longer called by",
    ),
    (
        "{fabric}/utilities/__init__.py",
        "__all__ = [",
        "del globals()['seed']\n__all__ = [",
        r"fabric.utilities.seed is missing",
    ),
]


@each_package
def test_a_changed_release_is_refused_before_any_rank_starts_and_breaks_nothing_else(run, tmp_path, name):
    version = release(tmp_path, name, [change[:3] for change in CHANGES])
    output = run(f"""{JOB}
fit({name!r}, "auto")
fit({other_than(name)!r}, "ddpx")
lightning_ddpx.ContrastiveModule(), lightning_ddpx.pytorch_lightning.ContrastiveModule()
fit({name!r}, "ddpx", devices=2)
""")
    before, _, error = output.partition("RuntimeError: lightning_ddpx cannot work with ")
    assert f"trained with {name} auto" in before and f"trained with {other_than(name)} ddpx" in before, output
    assert f"built with {name} ddpx" not in output and "has not been tested" not in output
    distribution, wanted = name.replace("_", "-"), [change[3] for change in CHANGES if change[3]]
    assert error.startswith(f"{distribution} {version},"), output
    assert all(re.search(one, error) for one in wanted) and error.count("\n  - ") == len(wanted), error
    assert f'pip install "{distribution}>=2.4.0,<={SEEN[-1]}"' in error


@pytest.mark.parametrize("name", ["lightning", pytest.param("pytorch_lightning", marks=pytest.mark.full)])
def test_a_changed_fabric_is_refused(run, tmp_path, name):
    release(tmp_path, name, [("{fabric}/strategies/ddp.py", "_setup_distributed", "_connect")])
    home = FABRICS[name].replace("/", ".")
    output = run(f"import lightning_ddpx, {home}\n{home}.Fabric(strategy='ddpx', accelerator='cpu', devices=2)")
    assert "cannot work with" in output and "DDPStrategy._setup_distributed is missing" in output, output


# Harmless ones. The first is as on Lightning's master.
HARMLESS = [
    (
        "{trainer}/utilities/exceptions.py",
        "class _TunerExitException",
        "    def __init__(self):\n        super().__init__(143)\n\n\nclass _TunerExitException",
    ),
    ("{fabric}/utilities/seed.py", "def reset_seed(", "def reset_seed(verbose=False"),
]


@each_package
def test_an_unseen_minor_release_with_all_hooks_gets_one_warning_and_works(run, tmp_path, name):
    # The pins that hold for this copy are those of the installed release, so the number must be on the same side.
    installed = parse(sys.modules[name].__version__)[:2]
    if installed not in (parse(SEEN[0])[:2], parse(SEEN[-1])[:2]):
        pytest.skip("no unseen minor release lies beside this one")
    version = release(tmp_path, name, HARMLESS, "2.3.99" if installed == (2, 4) else "2.99.0rc1")
    output = run(f"""{JOB}
import os, signal
try:
    stop = lambda job, *_: job.global_rank == 1 and os.kill(os.getpid(), signal.SIGTERM)
    fit({name!r}, "ddpx_fork", devices=2, on_train_batch_start=stop)
except SystemExit as error:
    print("stopped by", type(error).__name__, error.code)
fit({name!r}, "ddpx")
""")
    assert f"trained with {name} ddpx" in output and "stopped by SIGTERMException 143" in output, output
    assert output.count(f"has not been tested with {name.replace('_', '-')} {version}.") == 1, output


def test_an_import_that_would_fail_says_why(run, tmp_path):
    version = release(tmp_path, "lightning", [(EVERYWHERE, "TrainerStatus", "Status")])
    output = run("import lightning_ddpx")
    assert f"ImportError: lightning_ddpx cannot work with lightning {version}" in output, output
    assert "lightning.pytorch.trainer.states.TrainerStatus is missing" in output


def test_a_registry_that_is_gone_does_not_break_the_import(run, tmp_path):
    changes = [(EVERYWHERE, "StrategyRegistry", "Strategies"), (EVERYWHERE, "_Strategies", "_StrategyRegistry")]
    version = release(tmp_path, "pytorch_lightning", changes)
    output = run("import lightning_ddpx, pytorch_lightning; print('It', 'works')")
    assert "It works" in output, output
    assert f"could not be registered with pytorch_lightning.strategies {version}" in output


def test_fabric_has_pins_of_its_own_and_is_checked_without_pytorch_lightning(run, tmp_path):
    version = release(tmp_path, "pytorch_lightning", [("{fabric}/**/*.py", "DDPStrategy", "ReplicaStrategy")])
    output = run("""
import lightning_fabric
from lightning_ddpx.trainer.private.checking import check_lightning
check_lightning(lightning_fabric.strategies.ReplicaStrategy())
""")
    assert f"cannot work with pytorch-lightning {version}" in output, output
    assert re.findall(r"\n  - (.*)", output) == ["lightning_fabric.strategies.DDPStrategy is missing"]
