"""A loader's own state in a form that `weights_only=True` loads."""

import io
import pickle
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

_ARRAY = "a NumPy array"


def without_numpy(state: Any) -> Any:
    if isinstance(state, np.ndarray | np.generic) and state.dtype.kind in "biuf":
        return {_ARRAY: state.tolist(), "dtype": state.dtype.str, "is_scalar": isinstance(state, np.generic)}
    return _mapped(without_numpy, state)


def with_numpy(state: Any) -> Any:
    if type(state) is dict and _ARRAY in state:
        array = np.array(state[_ARRAY], state["dtype"])
        return array[()] if state["is_scalar"] else array
    return _mapped(with_numpy, state)


def is_plain(state: Any) -> bool:
    torch.save(state, file := io.BytesIO())
    file.seek(0)
    try:
        torch.load(file, weights_only=True)
    except pickle.UnpicklingError:
        return False
    return True


def _mapped(function: Callable[[Any], Any], state: Any) -> Any:
    if type(state) is dict:
        return {name: function(value) for name, value in state.items()}
    return type(state)(map(function, state)) if type(state) in (list, tuple) else state
