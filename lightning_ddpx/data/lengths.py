"""Makes a loader report one length on every rank, so that their loops plan alike."""

from collections.abc import Iterator
from typing import Any

from lightning_ddpx.comm.calls import Call, Filler, Idle
from lightning_ddpx.comm.team import Team

_LENGTHS: Call[Any] = Call("comparing loaders", filler=Filler.COUNTS, idle=Idle.MUST_CALL)


def agree_on_length(team: Team, loader: Any) -> Any:
    """`loader` itself if the lengths agree. Otherwise it claims the longest, or none if any rank's has none."""
    if team.size == 1:
        return loader
    loader = own_loader(loader)
    lengths = team.exchange(_LENGTHS, length_of(loader)).values()
    if len(set(lengths)) == 1:
        return loader
    return _Unsized(loader) if None in lengths else _Sized(loader, max(lengths))


def claim_length(loader: Any, length: int) -> None:
    """For what `agree_on_length` returned, when the longest has changed."""
    if isinstance(loader, _Sized):
        vars(loader)["claimed_length"] = length


def own_loader(loader: Any) -> Any:
    """What was passed to `agree_on_length`."""
    return loader.own_loader if isinstance(loader, _Unsized) else loader


def check_none_is_empty(team: Team, lengths: list[int | None]) -> None:
    """For loaders that are cycled together: an empty one would end its rank's epoch, and lose the others' batches."""
    for rank, theirs in team.exchange(_LENGTHS, lengths, "that are combined").facts.items():
        if 0 in theirs and set(theirs) != {0}:
            raise ValueError(f"Of the combined loaders, rank {rank} has no batch in number {theirs.index(0)}.")


def longest(team: Team, length: int | None) -> int | None:
    lengths = team.exchange(_LENGTHS, length, "for the longest").values()
    return None if None in lengths else max(lengths)


def length_of(loader: Any) -> int | None:
    """The number of batches that this rank really has, if it is known."""
    try:
        return len(own_loader(loader))
    except (TypeError, NotImplementedError):
        return None


class _Unsized:
    """Yields the loader's own batches and forwards everything else."""

    own_loader: Any

    def __init__(self, loader: Any) -> None:
        vars(self)["own_loader"] = loader
        for name in ("state_dict", "load_state_dict"):  # protocol checks do not look through __getattr__
            if hasattr(loader, name):
                vars(self)[name] = getattr(loader, name)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.own_loader)

    def __getattr__(self, name: str) -> Any:
        if name == "own_loader":  # while being copied or unpickled
            raise AttributeError(name)
        return getattr(self.own_loader, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.own_loader, name, value)


class _Sized(_Unsized):
    def __init__(self, loader: Any, length: int) -> None:
        super().__init__(loader)
        vars(self)["claimed_length"] = length

    def __len__(self) -> int:
        return self.claimed_length
