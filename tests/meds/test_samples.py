import numpy as np
import pytest

from lightning_ddpx.meds.samples import even_sample, first_few


@pytest.mark.parametrize("kind", [list, np.array])
@pytest.mark.parametrize(("count", "expected"), [(1, [0]), (3, [0, 1, 2]), (4, [0, 2]), (9, [0, 3, 6])])
def test_a_sample_is_evenly_spaced_and_within_its_limit(kind, count, expected):
    assert list(even_sample(kind(range(count)), 3)) == expected


def test_a_list_says_when_it_is_cut_short():
    assert first_few(["a", "b"], 2) == "a, b"
    assert first_few(["a", "b", "c"], 2) == "a, b, ..."
    assert first_few(["a", "b", "c"], 1, "; ") == "a; ..."
