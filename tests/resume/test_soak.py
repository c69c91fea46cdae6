import sys

import pytest

from benchmarks.interruptions import try_seed
from tests.rotation import seeds


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("seed", seeds(12, usual=4))
def test_an_interrupted_job_ends_with_the_unbroken_ones_weights(seed):
    assert try_seed(seed).problem is None
