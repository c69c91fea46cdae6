"""The states of random generators, and their form in a checkpoint."""

import random
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

GENERATORS = (torch.Generator, random.Random, np.random.RandomState, np.random.Generator)


class RandomState(NamedTuple):
    """That of the global generators of Python, NumPy and torch."""

    python: tuple
    numpy: dict[str, Any]
    torch: Tensor
    device: Tensor | None = None
    others: Sequence[Tensor] = ()

    @classmethod
    def current(cls, device: Any = None, others: Sequence[Any] = ()) -> "RandomState":
        """With a CUDA device's generator, and other generators of torch."""
        on_device = torch.cuda.get_rng_state(device) if device is not None and device.type == "cuda" else None
        states = [other.get_state() for other in others]
        return cls(random.getstate(), np.random.get_state(legacy=False), torch.get_rng_state(), on_device, states)

    @classmethod
    def seeded(cls, seed: int) -> "RandomState":
        numpys = np.random.RandomState(seed % 2**32).get_state(legacy=False)
        return cls(random.Random(seed).getstate(), numpys, torch.Generator().manual_seed(seed % 2**64).get_state())

    def restore(self, device: Any = None, others: Sequence[Any] = ()) -> None:
        if self.device is not None and device is not None and device.type == "cuda":
            torch.cuda.set_rng_state(self.device, device)
        random.setstate(self.python)
        np.random.set_state(self.numpy)
        torch.set_rng_state(self.torch)
        for other, state in zip(others, self.others, strict=False):
            other.set_state(state)


def state_of(generator: Any) -> Any:
    """For any of `GENERATORS`."""
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)


def pack(state: Any) -> Any:
    """A generator's state as values that load with `weights_only=True`, and quickly: long rows become bytes."""
    if isinstance(state, Tensor):
        return {"tensor": state.numpy().tobytes()}
    if isinstance(state, np.ndarray):
        return {"array": state.tobytes(), "dtype": state.dtype.str}
    if isinstance(state, tuple) and state and all(type(word) is int for word in state):
        return {"words": np.array(state, "<u4").tobytes()}
    if isinstance(state, dict):
        return {name: pack(value) for name, value in state.items()}
    return tuple(map(pack, state)) if isinstance(state, tuple | list) else state


def unpack(packed: Any) -> Any:
    if isinstance(packed, tuple | list):
        return tuple(map(unpack, packed))
    if not isinstance(packed, dict):
        return packed
    if "tensor" in packed:
        return torch.frombuffer(bytearray(packed["tensor"]), dtype=torch.uint8)
    if "array" in packed:
        return np.frombuffer(packed["array"], packed["dtype"]).copy()
    if "words" in packed:
        return tuple(np.frombuffer(packed["words"], "<u4").tolist())
    return {name: unpack(value) for name, value in packed.items()}
