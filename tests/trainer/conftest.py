import pytest


@pytest.fixture(autouse=True)
def _in_float64(float64):
    pass


@pytest.fixture(
    params=[("auto", "synchronous"), ("auto", "overlapped"), ("gloo", "synchronous"), ("gloo", "overlapped")],
    ids="-".join,
)
def options(request):
    return dict(zip(("backend", "grad_sync"), request.param, strict=True))
