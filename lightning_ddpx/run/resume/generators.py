"""Looks for random generators of the user's own, which no checkpoint of ours restores."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

from torch import nn
from torch.utils.data import DataLoader

from lightning_ddpx.data.randomness import GENERATORS
from lightning_ddpx.data.snapshots import parts_of
from lightning_ddpx.run.resume.reader import Reader

_DEPTH = 5  # enough for a transform in the list of a data set inside a subset
_PARTS = 100_000  # a data set may be made of nested lists


def own_generators(module: nn.Module, readers: Sequence[Reader]) -> Iterator[str]:
    """A reason for doubt for each owner of one."""
    for part in module.modules():
        if any(isinstance(value, GENERATORS) for value in vars(part).values()):
            yield _doubt(part)
    for reader in readers:
        if isinstance(reader.loader, DataLoader) and reader.state_holder is None:
            owners = reader.loader.dataset, reader.loader.collate_fn
            yield from (_doubt(owner) for owner in owners if _holds_generator(owner))


def _holds_generator(owner: Any) -> bool:
    return any(isinstance(part, GENERATORS) for part in islice(parts_of(owner, _DEPTH), _PARTS))


def _doubt(owner: Any) -> str:
    return f"{type(owner).__name__} has a random generator of its own, which is right only if your code restores it"
