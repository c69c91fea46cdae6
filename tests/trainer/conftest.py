import pytest


@pytest.fixture(autouse=True)
def _in_float64(float64):
    pass


@pytest.fixture(params=["auto", "gloo"])
def backend_option(request):
    return request.param


@pytest.fixture(params=["synchronous", "overlapped"])
def grad_sync_option(request):
    return request.param


@pytest.fixture
def options(backend_option, grad_sync_option):
    """From two fixtures, so that each is an axis of its own for `rotate`."""
    return {"backend": backend_option, "grad_sync": grad_sync_option}
