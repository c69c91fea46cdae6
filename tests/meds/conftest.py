import pytest

from lightning_ddpx.meds import write_synthetic_cohort
from tests.meds.folders import private_cache  # noqa: F401


@pytest.fixture(scope="session")
def cohort(tmp_path_factory):
    """48 train, 6 tuning and 6 held-out subjects."""
    return write_synthetic_cohort(tmp_path_factory.mktemp("cohort"), subjects=60)
