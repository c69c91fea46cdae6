"""The samplers that take the place of a user's."""

from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any

import torch
from torch.utils.data import (
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from lightning_ddpx.comm.calls import Call, Filler, Idle
from lightning_ddpx.comm.groups import find_team
from lightning_ddpx.data.dealing import Hand, Rule
from lightning_ddpx.data.lengths import length_of
from lightning_ddpx.data.orders import Order, layers
from lightning_ddpx.data.passes import Dealt, Pass, Remainder

_SEED: Call[int] = Call("sharing out a loader", filler=Filler.COUNTS, idle=Idle.MUST_CALL)
_RANDOM = (RandomSampler, SubsetRandomSampler, WeightedRandomSampler)
_WITHOUT_NEIGHBOURS = (SequentialSampler, range, *_RANDOM)


class ShardSampler(DistributedSampler):
    """Yields this rank's share of `source`, so that a step's batches make up one process's batch.

    The order depends on the seed and the epoch alone: not on the number of ranks, nor on how each is seeded. It has
    the attributes of a `DistributedSampler`, and passes all others on to `source`. All ranks build it together.

    Args:
        yields_batches: Whether `source` is a batch sampler.
    """

    _is_training: bool
    _pass: Pass | None
    _last_pass: Pass | None

    def __init__(
        self, source: Any, dataset: Any, seed: int | None, epoch: int, *, yields_batches: bool, is_training: bool
    ) -> None:
        if seed is None:  # as under ddp: a plain shuffle has a fixed seed, and other samplers follow torch's
            seed = 0 if type(source) is RandomSampler else torch.initial_seed()
        generators = [getattr(part, "generator", None) for part in layers(source)]
        seed = next((one.initial_seed() for one in generators if isinstance(one, torch.Generator)), seed)
        team = find_team()
        vars(self).update(
            source=source,
            dataset=dataset,
            rank=team.rank,
            num_replicas=team.size,
            seed=team.exchange(_SEED, seed).first,
            epoch=-1,
            yields_batches=yields_batches,
            batcher=None,  # what batches the rows that this yields: it has `batch_size` and `drop_last`
            was_ever_read=False,
            _was_read=False,  # since the last pass
            _is_training=is_training,
            _pass=None,
            _last_pass=None,  # it outlasts its epoch
        )
        self.set_epoch(epoch)

    # As a sampler

    def set_epoch(self, epoch: int) -> None:
        if epoch != self.epoch:
            self.epoch, self._pass = epoch, None
            for part in layers(self.source):
                if callable(set_epoch := getattr(part, "set_epoch", None)):
                    set_epoch(epoch)

    def __iter__(self) -> Iterator[Any]:
        yield from self.batches() if self.yields_batches else chain.from_iterable(self.batches())

    def __len__(self) -> int:
        return self.rule.count_own(self._count_items())

    def batches(self) -> Iterator[Any]:
        """It involves no other rank, since user code may read a loader at any time."""
        self._was_read = self.was_ever_read = True
        if self._pass is None or not self._pass.is_agreed:
            self._pass = self._last_pass = self._draw()
        yield from (self._draw() if self._pass.deal.has_forgotten else self._pass).batches()

    # For the loops

    def start_pass(self, keeps_draw: bool) -> bool:
        """All ranks call it together. Returns whether the order has changed, under an iterator that may have begun."""
        earlier = self._pass
        mine = earlier if keeps_draw and earlier is not None and not earlier.is_agreed else self._draw()
        self._pass = self._last_pass = mine
        return mine.agree() or (mine is not earlier and self._was_read)

    def cycle(self, may_shrink: bool) -> None:
        """For the pass that has just been started."""
        self._started_pass().cycle(may_shrink)

    def end_pass(self) -> None:
        self._pass, self._was_read = None, False

    def hand(self, step: int) -> Hand | None:
        return self._started_pass().hand(step)

    def hands_of_pass(self) -> Callable[[int], Hand | None]:
        """Of the one that is being read, whichever begins later."""
        return self._started_pass().hand

    def last_rows(self) -> list[Any]:
        """Those of the latest iteration, which a new one need not repeat."""
        return [] if self._pass is None else list(chain.from_iterable(self._pass.batches()))

    def count_steps(self) -> int:
        """The same on every rank."""
        return self.rule.count_steps(self._count_items())

    @property
    def rule(self) -> Rule:
        if self.yields_batches:
            return Rule(self.rank, self.num_replicas, None)
        size, drop_last = (1, False) if self.batcher is None else (self.batcher.batch_size, self.batcher.drop_last)
        is_strided = type(self.source) in _WITHOUT_NEIGHBOURS or not self._is_training
        return Rule(self.rank, self.num_replicas, size, is_strided, drop_last)

    # For checkpoints

    def dealt_after(self, steps: int) -> Dealt:
        """With the steps counted from where the last pass began."""
        return Dealt(self.seed) if self._last_pass is None else self._last_pass.dealt_after(steps, self.seed)

    def go_on(self, dealt: Dealt, repeats: bool) -> Remainder | None:
        """Have this epoch's pass deal what an earlier run has left of it. None if the order is not the same."""
        if self._pass is None or not self._pass.is_agreed:  # one process alone starts no passes otherwise
            self.start_pass(keeps_draw=False)
        return self._started_pass().go_on(dealt, repeats)

    def number_next_step(self, step: int) -> None:
        if self._pass is not None:
            self._pass.number_next_step(step)

    # Attributes

    @property
    def num_samples(self) -> int:  # type: ignore[override]
        return len(self)

    @property
    def total_size(self) -> int:  # type: ignore[override]
        return min(self._count_items(), self.count_steps() * self.rule.items_per_step)

    @property
    def shuffle(self) -> bool:  # type: ignore[override]
        return any(isinstance(part, _RANDOM) or getattr(part, "shuffle", None) is True for part in layers(self.source))

    @property
    def drop_last(self) -> bool:  # type: ignore[override]
        return bool(getattr(self.source, "drop_last", False))

    @property
    def sampler(self) -> "ShardSampler":
        """Under ddp, a batch sampler's `sampler` is the distributed one."""
        return self

    def __getattr__(self, name: str) -> Any:
        if (holder := self._holder_of(name)) is None:
            raise AttributeError(f"Neither {type(self).__name__} nor the sampler that it shares out has {name!r}.")
        return getattr(holder, name)

    def __setattr__(self, name: str, value: Any) -> None:
        holder = None if name in vars(self) else self._holder_of(name)
        if holder is not None:
            setattr(holder, name, value)
        elif isinstance(getattr(type(self), name, None), property):
            raise AttributeError(
                f'The sampler\'s {name} follows from your own sampler. Change that, or set DDPXStrategy(uneven="pad") '
                "to get the DistributedSampler of ddp."
            )
        else:
            vars(self)[name] = value

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_pass": None, "_last_pass": None}

    def _holder_of(self, name: str) -> Any:
        # Special names and a state would make this pass for something else, with copy and stateful loaders.
        parts = [] if name.startswith("__") or name.endswith("state_dict") else layers(vars(self).get("source"))
        return next((part for part in parts if hasattr(part, name)), None)

    def _count_items(self) -> int:
        is_started = self._pass is not None and self._pass.is_agreed
        length = self._started_pass().order.length if is_started else length_of(self.source)
        if length is None:
            raise TypeError(f"{type(self.source).__name__} has no length.")
        return length

    def _draw(self) -> Pass:
        order = Order(self.source, self.seed + self.epoch, self.rule.items_per_step)
        # A batch sampler may follow the training from step to step. Rows are listed at once, as under ddp.
        is_lazy = self.yields_batches or order.length is None
        return Pass(order, self.rule, is_lazy, keeps_all=not (is_lazy and self._is_training))

    def _started_pass(self) -> Pass:
        assert self._pass is not None
        return self._pass


class UnpaddedSampler(DistributedSampler):
    """A `DistributedSampler` without the samples that it repeats to even out the ranks."""

    def __init__(self, padded: DistributedSampler) -> None:
        vars(self).update(vars(padded))
        self.batch_size: int | None = None  # if its rows are batched in the usual way
        self._padded, self._size = padded, len(self.dataset)  # type: ignore[arg-type]
        self._rows: list[Any] = []

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch
        self._padded.set_epoch(epoch)

    def __len__(self) -> int:
        return self._count_rows(self.rank)

    def __iter__(self) -> Iterator[Any]:
        self._rows = list(self._padded)
        return iter(self._rows[: len(self)])

    def hand(self, step: int) -> Hand | None:
        """Only that of an uneven step."""
        size, team = self.batch_size, find_team()
        if size is None or (self.rank, self.num_replicas) != (team.rank, team.size):
            return None
        start = step * size
        sizes = tuple(min(max(self._count_rows(rank) - start, 0), size) for rank in range(self.num_replicas))
        if len(set(sizes)) == 1:
            return None
        padded = (self._rows or list(self._padded))[start : start + size]
        return Hand(padded[: sizes[self.rank]] or None, sizes, padded)

    def _count_rows(self, rank: int) -> int:
        return min(self.num_samples, len(range(rank, self._size, self.num_replicas)))
