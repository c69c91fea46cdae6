"""Puts the ranks' vote between Lightning's loops and their fetchers."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from lightning.pytorch import Trainer

from lightning_ddpx.comm.team import Team
from lightning_ddpx.data.lengths import longest
from lightning_ddpx.data.shares import Shares
from lightning_ddpx.run.feeds.turns import Item, Turn
from lightning_ddpx.trainer.packages import package_of
from lightning_ddpx.trainer.private.loaders import rebuilder
from lightning_ddpx.trainer.private.signals import stopping_for_sigterm


def fetches_batches(fetcher: object) -> bool:
    """Not so for a step that takes `dataloader_iter`, which fetches for itself."""
    return isinstance(fetcher, package_of(fetcher).loops.fetchers._PrefetchDataFetcher)


class Loaders:
    """Those of one pass. All ranks make it together, and close it.

    Args:
        is_iterated: Whether Lightning has made the iterators that it means to use.
    """

    def __init__(self, team: Team, fetcher: Any, is_iterated: bool) -> None:
        self.fetcher, self.combined = fetcher, fetcher.combined_loader
        self.is_sequential = self.combined._mode == "sequential"
        self.shares = Shares(self.combined.flattened, self.combined._mode, is_iterated, rebuilder(fetcher))
        self.team = team
        if is_iterated and self.shares.needs_new_iterators:
            resumed_at = fetcher.fetched - (len(fetcher.batches) if fetches_batches(fetcher) else 0)
            iter(fetcher)
            fetcher.fetched += resumed_at

    def fetch(self) -> tuple[Item | None, bool]:
        if fetches_batches(self.fetcher):
            item, is_last = next(self.fetcher, None), self.fetcher.done
        else:
            item, is_last = next(self.combined, None), False
        if item is not None and item[1] == 0:
            self.shares.check_reading(item[2] if self.is_sequential else None)
        return item, is_last

    def combine(self, batch: Any, parts: Mapping[int, Any]) -> Any:
        if self.is_sequential:
            (part,) = parts.values()
            return part
        layout = self.combined._spec
        before = [None] * layout.num_leaves if batch is None else layout.flatten_up_to(batch)
        return layout.unflatten([parts.get(number, part) for number, part in enumerate(before)])

    def hand_over(self, items: Iterator[Item]) -> None:
        """Have a step that fetches for itself get `items`, and as many on every rank."""
        self.fetcher.iterator = items
        self.fetcher.length = longest(self.team, self.fetcher.length)
        self.fetcher.done = self.fetcher.length == 0

    def close(self) -> None:
        self.shares.close()


class VotingFetcher:
    """Has what a loop asks of a fetcher once it is running."""

    def __init__(self, trainer: Trainer, vote: Callable[[], Turn]) -> None:
        self.done = False
        self.trainer, self.vote = trainer, vote

    def __next__(self) -> Item:
        with stopping_for_sigterm(self.trainer):
            turn = self.vote()
        self.done = turn.is_last
        return turn.item


class StepsOwnIterator:
    """What a training step that takes `dataloader_iter` fetches from. Its first batch is voted on before it begins."""

    def __init__(
        self, vote: Callable[[], Turn], vote_again: Callable[[Turn], None], fetch_again: Callable[[], Item]
    ) -> None:
        self.vote, self.vote_again, self.fetch_again = vote, vote_again, fetch_again
        self.held: Turn | None = None
        self.has_ended = False

    def begin_step(self) -> None:
        if self.held is not None:  # the last step took nothing
            self.vote_again(self.held)
            return
        try:
            self.held = self.vote()
        except StopIteration:  # as under Lightning, the step finds that out for itself
            self.has_ended = True

    def __iter__(self) -> "StepsOwnIterator":
        return self

    def __next__(self) -> Item:
        if self.has_ended:
            raise StopIteration
        turn, self.held = self.held, None
        return self.fetch_again() if turn is None else turn.item
