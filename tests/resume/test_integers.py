"""Indices come back from a checkpoint in the containers that they were in."""

import io

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from lightning_ddpx.run.resume.integers import pack_integers, unpack_integers

ARRAYS = arrays(st.sampled_from([np.int64, np.int32, np.uint8]), array_shapes(max_dims=2, min_side=0, max_side=3))
ROWS = st.lists(st.integers(-(2**63), 2**63 - 1), max_size=3) | ARRAYS | ARRAYS.map(torch.tensor)
NESTED = st.recursive(
    ROWS, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text("ab", max_size=2), inner, max_size=3)
)


def spelled(value):
    if isinstance(value, dict):
        return [(key, spelled(one)) for key, one in value.items()], "dict"
    if isinstance(value, list):
        return list(map(spelled, value))
    return value if isinstance(value, int) else (value.dtype, tuple(value.shape), value.tolist())


def with_keys_reversed(value):
    if isinstance(value, dict):
        return {key: with_keys_reversed(value[key]) for key in reversed(value)}
    return list(map(with_keys_reversed, value)) if isinstance(value, list) else value


@given(NESTED)
def test_indices_come_back_under_their_keys_and_in_their_order(value):
    torch.save(pack_integers(value), file := io.BytesIO())
    packed = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    assert spelled(unpack_integers(packed, with_keys_reversed(value))) == spelled(value)


@pytest.mark.parametrize("value", [[0.5], [1, "a"], [True], [2**70], np.zeros(2), {"a": [[1], None]}, "12"])
def test_other_values_are_not_packed(value):
    assert pack_integers(value) is None


def test_a_dict_with_other_keys_is_not_restored():
    assert unpack_integers(pack_integers({"a": [1]}), {"b": [2]}) is None
