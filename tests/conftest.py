import functools
import gc
import os
import sys

import pytest
import torch
from hypothesis import settings

from tests import simulator
from tests.hosts import two_hosts
from tests.programs import NO_SPARES, PACKAGE
from tests.ranks import Ranks
from tests.rotation import mark_rotated_cases

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
torch.set_num_threads(1)  # other tests run beside this one


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="also run the tests that are marked full")
    parser.addoption("--package", choices=["lightning.pytorch", "pytorch_lightning"], help="of the Trainer")


def pytest_configure(config):
    if config.getoption("full"):
        os.environ[NO_SPARES] = "1"
    if package := config.getoption("package"):
        os.environ[PACKAGE] = package


def pytest_xdist_auto_num_workers(config):
    """One computes while the other waits for a fault. A selection would not repay the seconds of their start."""
    is_selection = config.args_source == config.ArgsSource.ARGS or config.option.keyword or config.option.markexpr
    return 0 if is_selection else 2


@pytest.hookimpl(tryfirst=True)  # before -k and -m select, so that they do not change what is rotated
def pytest_collection_modifyitems(config, items):
    mark_rotated_cases(items)
    for item in items:
        if {"gpus", "real_gpus", "simulated_gpus"} & set(item.fixturenames):
            item.add_marker("gpu")
    if not config.getoption("full"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("full")])
        items[:] = [item for item in items if not item.get_closest_marker("full")]
    gc.freeze()  # a collection would walk all of torch each time


@pytest.fixture(scope="session")
def ranks():
    """`ranks(3).run(function)`. The processes are kept for later tests."""
    made = []

    @functools.cache
    def of_size(size, backend="gloo", simulated=False):
        made.append(Ranks(size, backend, simulated))
        return made[-1]

    yield of_size
    for one in made:
        one.stop()


@pytest.fixture
def simulated_gpus(ranks):
    """Like `ranks`, over NCCL, for tests that look into the simulator."""
    if reason := simulator.why_unavailable():
        pytest.skip(reason)
    return lambda size: ranks(size, "nccl", simulated=True)


@pytest.fixture
def real_gpus(gpus):
    """For what the simulator cannot show."""
    if not torch.cuda.device_count():
        pytest.skip("needs a real GPU")
    return gpus


@pytest.fixture
def gpus(ranks):
    """Like `ranks`, on real GPUs, which ranks share if there are too few. Without any, on the simulator."""

    def of_size(size, backend="nccl"):
        if torch.cuda.device_count():
            return ranks(size, backend)
        reason = simulator.why_unavailable() if backend == "nccl" else "the simulator's gloo carries no CUDA tensors"
        if reason:
            pytest.skip(f"needs a GPU: {reason}")
        return ranks(size, backend, simulated=True)

    return of_size


@pytest.fixture(params=["shm", "gloo"])
def backend(request):
    if request.param == "shm" and sys.platform != "linux":
        pytest.skip("shared memory needs Linux")
    return request.param


@pytest.fixture
def hosts(monkeypatch):
    monkeypatch.delenv("GLOO_SOCKET_IFNAME", raising=False)
    with two_hosts() as names:
        yield names


@pytest.fixture
def float64():
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)
