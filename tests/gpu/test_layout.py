import pytest

from tests.gpu.devices import gpu
from tests.sync.test_layout import assert_fitted, sync_twice


@pytest.mark.parametrize(("size", "sizes"), [(2, [2, 2, 2, 1.5, 0.5]), (3, [3, 3, 1.5, 0.5])])
def test_nccl_gets_larger_buckets(gpus, size, sizes):
    assert_fitted(gpus(size).run(sync_twice, device=gpu), sizes)
