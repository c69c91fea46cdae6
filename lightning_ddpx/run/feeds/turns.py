"""What the feeds take from a loop, and what they give it."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

from lightning_ddpx.comm.agree import first_difference
from lightning_ddpx.data.dealing import Hand
from lightning_ddpx.data.orders import ORDERS_DIFFER
from lightning_ddpx.data.shares import Shares
from lightning_ddpx.run.evenness import Shape

Item = tuple[Any, int, int]  # a batch, its index, and its loader's index
NO_BATCH = object()  # the batch of a rank that is idle in an evaluation step


class Source(Protocol):
    """A loop's loaders."""

    shares: Shares
    is_sequential: bool  # whether a step has a batch of one loader, and not of all

    def fetch(self) -> tuple[Item | None, bool]:
        """This rank's next item or None, and whether that was its last."""

    def combine(self, batch: Any, parts: Mapping[int, Any]) -> Any:
        """`batch`, which may be None, with these loaders' parts of it replaced."""


class Turn(NamedTuple):
    """The outcome of a vote."""

    item: Item
    is_last: bool  # on every rank
    shape: Shape
    fillers: tuple[int, ...] = ()
    idle: tuple[int, ...] = ()


def digest_of(hands: Mapping[int, Hand]) -> int:
    return sum(hand.digest for hand in hands.values())


def check_orders(votes: Mapping[int, Any]) -> None:
    if difference := first_difference(votes, key=lambda vote: vote.order):
        raise ValueError(
            f"A sampler has yielded different samples on rank {difference.first_rank} and rank {difference.rank}, "
            f"{ORDERS_DIFFER}"
        )
