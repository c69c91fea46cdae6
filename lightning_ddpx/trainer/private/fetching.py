"""Puts the ranks' vote between Lightning's loops and their fetchers."""

from collections.abc import Callable
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.loops.fetchers import _PrefetchDataFetcher

from lightning_ddpx.run.feed import Item, Turn
from lightning_ddpx.run.signals import Terminated
from lightning_ddpx.trainer.private.signals import stop_for_sigterm


def fetches_batches(fetcher: object) -> bool:
    """Not so for a step that takes `dataloader_iter`, which fetches for itself."""
    return isinstance(fetcher, _PrefetchDataFetcher)


def fetch(fetcher: Any) -> tuple[Item | None, bool]:
    return next(fetcher, None), fetcher.done


class VotingFetcher:
    """Has what a loop asks of a fetcher once it is running."""

    def __init__(self, trainer: Trainer, vote: Callable[[], Turn]) -> None:
        self.done = False
        self.trainer, self.vote = trainer, vote

    def __next__(self) -> Item:
        try:
            turn = self.vote()
        except Terminated:
            raise stop_for_sigterm(self.trainer) from None
        self.done = turn.is_last
        return turn.item
