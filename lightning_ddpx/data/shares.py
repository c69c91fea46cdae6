"""What a loop knows of the loaders of one pass: which of its steps are uneven, and how to even them out."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from torch.utils.data import DataLoader

from lightning_ddpx.comm.calls import Call, Filler, Idle
from lightning_ddpx.comm.groups import find_team
from lightning_ddpx.data.dealing import Hand
from lightning_ddpx.data.lengths import check_none_is_empty, claim_length, length_of, longest, own_loader
from lightning_ddpx.data.samplers import ShardSampler, UnpaddedSampler
from lightning_ddpx.data.sharding import Rebuild, allow_smaller_batches, distributed_sampler, index_sampler, load_batch

_REBATCHES: Call[bool] = Call("comparing a loader with its sampler", filler=Filler.COUNTS, idle=Idle.MUST_CALL)


class Shares:
    """All ranks make it together, when one process would draw its orders.

    Args:
        mode: That of the `CombinedLoader`.
        is_iterated: Whether the iterators that the pass will use exist already.
    """

    def __init__(self, loaders: Sequence[Any], mode: str, is_iterated: bool, rebuild: Rebuild) -> None:
        self._loaders, self._rebuild = list(map(own_loader, loaders)), rebuild
        self._samplers: dict[int, ShardSampler | UnpaddedSampler] = {}
        self.needs_new_iterators = False
        for number, loader in enumerate(self._loaders):
            sampler = distributed_sampler(loader)
            if isinstance(sampler, ShardSampler | UnpaddedSampler):
                self._samplers[number] = sampler
            if isinstance(sampler, ShardSampler):
                self.needs_new_iterators |= sampler.start_pass(keeps_draw=is_iterated and _draws_at_once(loader))
        self._leave_out_rebatching_loaders()
        self._ending = self._plan_lengths(loaders, mode)

    def __len__(self) -> int:
        return len(self._loaders)

    @property
    def are_strided(self) -> bool:
        """Whether rank r has rows r, r + W, ... of each loader."""
        samplers = self._samplers.values()
        is_strided = [isinstance(sampler, UnpaddedSampler) or sampler.rule.is_strided for sampler in samplers]
        return len(is_strided) == len(self) and all(is_strided)

    @property
    def dealt(self) -> list[int]:
        """The loaders whose steps are known here."""
        return list(self._samplers)

    def hands(self, step: int, only: int | None = None) -> dict[int, Hand]:
        """This rank's, by loader."""
        hands = {number: sampler.hand(step) for number, sampler in self._samplers.items() if only in (None, number)}
        return {number: hand for number, hand in hands.items() if hand is not None}

    def has_run_out(self, hands: Mapping[int, Hand]) -> bool:
        """Whether this rank has no batch from a loader that ends with the epoch, and must not start again."""
        return any(number in self._ending and hand.batch is None for number, hand in hands.items())

    def load(self, loader: int, indices: Any) -> Any:
        return load_batch(self._loaders[loader], indices, self._rebuild)

    def check_reading(self, only: int | None = None) -> None:
        """Once this rank has had a batch."""
        for number, sampler in list(self._samplers.items()):
            if only in (None, number) and isinstance(sampler, ShardSampler) and not sampler.was_ever_read:
                del self._samplers[number]  # its deal says nothing of its batches
                warnings.warn(
                    f"{type(self._loaders[number]).__name__} does not read its sampler, so it is not shared out: each "
                    "rank gets all that it yields.",
                    stacklevel=2,
                )

    def close(self) -> None:
        for loader in self._loaders:
            if isinstance(sampler := distributed_sampler(loader), ShardSampler):
                sampler.end_pass()

    def _leave_out_rebatching_loaders(self) -> None:
        """A subclass may split, join or repeat batches, and then its steps are not the deal's."""
        for number in list(self._samplers):
            loader = self._loaders[number]
            if type(loader).__len__ is not DataLoader.__len__:
                planned = length_of(index_sampler(loader))
                if any(find_team().exchange(_REBATCHES, planned not in (None, length_of(loader))).values()):
                    del self._samplers[number]

    def _plan_lengths(self, loaders: Sequence[Any], mode: str) -> set[int]:
        """The loaders that end with an epoch in which others are cycled."""
        lengths = [length_of(loader) for loader in loaders]
        sized = {
            number: sampler
            for number, sampler in self._samplers.items()
            if isinstance(sampler, ShardSampler) and lengths[number] is not None
        }
        for number, sampler in sized.items():
            lengths[number] = sampler.count_steps()
            claim_length(loaders[number], sampler.count_steps())  # a data set may have shrunk
        if len(loaders) == 1 or mode not in ("max_size_cycle", "min_size"):
            return set()

        # A rank that lacks a short loader's last batch would lose, or fall out of step with, the other loaders' too.
        most = longest(find_team(), None if None in lengths else max(length or 0 for length in lengths))
        short = {number for number in sized if lengths[number] != most}
        if mode == "min_size":
            short = {number for number in short if lengths[number] == min(one for one in lengths if one is not None)}
        else:
            check_none_is_empty(find_team(), lengths)
        for number in short:
            sized[number].cycle(may_shrink=allow_smaller_batches(self._loaders[number], sized[number]))
            self.needs_new_iterators = True
        return set() if mode == "min_size" else sized.keys() - short


def _draws_at_once(loader: Any) -> bool:
    """As its iterator is made. Others draw at the first fetch, and so after the hooks that start an epoch."""
    return loader.num_workers > 0 or length_of(loader) is None or hasattr(loader, "state_dict")
