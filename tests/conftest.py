import functools
import sys

import pytest
import torch
from hypothesis import settings

from tests.ranks import Ranks

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    for item in items:
        if marker := item.get_closest_marker("gpu"):
            needed = marker.kwargs.get("count", 1)
            item.add_marker(pytest.mark.skipif(torch.cuda.device_count() < needed, reason=f"needs {needed} GPU(s)"))


@pytest.fixture(scope="session")
def ranks():
    """`ranks(3).run(function)`. The processes are kept for later tests."""
    made = []

    @functools.cache
    def of_size(size, backend="gloo"):
        made.append(Ranks(size, backend))
        return made[-1]

    yield of_size
    for one in made:
        one.stop()


@pytest.fixture(params=["shm", "gloo"])
def backend(request):
    if request.param == "shm" and sys.platform != "linux":
        pytest.skip("shared memory needs Linux")
    return request.param


@pytest.fixture
def float64():
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)
