"""One pass over a sampler's order: its deal, and how that goes on in a resumed run."""

from collections.abc import Iterator
from itertools import count, islice
from typing import Any, NamedTuple

from lightning_ddpx.comm.groups import find_team
from lightning_ddpx.data.dealing import Deal, Hand, Rule, deal_cycle, digest
from lightning_ddpx.data.orders import Order

_STEPS_COMPARED_AHEAD = 2
_ITEMS_RECOGNIZED = 64


class Dealt(NamedTuple):
    """How far an order has been dealt. It says the same on any number of ranks."""

    seed: int
    items: int = 0
    items_per_step: int = 0
    first_items: int = 0  # how many `digest` covers
    digest: int = 0


class Remainder(NamedTuple):
    skip: int  # the batches that the sampler yields before the first that is left
    items_per_step: int
    steps: tuple[int, int] | None  # those of a whole pass, and those that are left. None without a length


class Pass:
    def __init__(self, order: Order, rule: Rule, is_lazy: bool, keeps_all: bool) -> None:
        self.order, self.is_agreed = order, False
        self._rule, self._is_lazy, self._keeps_all = rule, is_lazy, keeps_all
        self._cycled: list[Hand] | None = None
        self._may_shrink = False
        self._turns = count()
        self._compared = _STEPS_COMPARED_AHEAD * rule.items_per_step if is_lazy else None
        self._recognized: tuple[int, int] | None = None
        # In a resumed run. What was dealt before need not fill whole steps, so the deal leaves out the odd items.
        self._left_out = self._first_step = self._loops_lead = 0
        order.draw_ahead(self._compared)
        self.deal = self._new_deal()

    def agree(self) -> bool:
        has_changed = self.order.agree(find_team(), self._compared)
        if has_changed:
            self.deal = self._new_deal()
        self.is_agreed = True
        return has_changed

    def cycle(self, may_shrink: bool) -> None:
        self.order.draw_ahead()
        self._may_shrink = may_shrink
        self._cycled = self._deal_turn(0)

    def hand(self, step: int) -> Hand | None:
        step -= self._loops_lead
        if self._cycled:
            return self._cycled[step % len(self._cycled)]
        return self.deal.hand(step)

    def batches(self) -> Iterator[Any]:
        if self._cycled is None:
            return iter(self.deal)
        return (hand.batch for hand in self._deal_turn(next(self._turns)))

    def dealt_after(self, steps: int, seed: int) -> Dealt:
        if self._recognized is None:
            first = self.order.head[: min(_ITEMS_RECOGNIZED, self._compared or _ITEMS_RECOGNIZED)]
            self._recognized = len(first), digest(first)
        per_step = self._rule.items_per_step
        return Dealt(seed, self._left_out + (self._first_step + steps) * per_step, per_step, *self._recognized)

    def go_on(self, dealt: Dealt, repeats: bool) -> Remainder | None:
        """`repeats` says that the loader has started again within the epoch."""
        self.order.draw_ahead(dealt.first_items)
        if digest(self.order.head[: dealt.first_items]) != dealt.digest:
            return None
        rule, length = self._rule, self.order.length
        self._first_step, self._left_out = divmod(dealt.items, rule.items_per_step)
        if length is not None and dealt.items >= length and rule.items_per_step != dealt.items_per_step:
            self._first_step, self._left_out = max(self._first_step, rule.count_steps(length)), 0
        self.deal = self._new_deal()
        if self._cycled:
            self._cycled = self._deal_turn(0)
        if length is None:
            return Remainder(self._first_step, rule.items_per_step, None)

        steps, skip = rule.count_steps(length - self._left_out), self._first_step
        if repeats and skip > steps > 0:  # a turn that is just over still has to meet its end
            turn = (skip - 1) // steps
            self._turns, skip = count(turn), skip - turn * steps
        return Remainder(skip, rule.items_per_step, (rule.count_steps(length), max(steps - self._first_step, 0)))

    def number_next_step(self, step: int) -> None:
        self._loops_lead = step - self._first_step

    def _deal_turn(self, turn: int) -> list[Hand]:
        return deal_cycle(self.order.head[self._left_out :], self._rule, turn, self._may_shrink)

    def _new_deal(self) -> Deal:
        items, length = islice(self.order, self._left_out, None), self.order.length
        length = None if length is None else length - self._left_out
        return Deal(items, self._rule, length, is_checked=self._is_lazy, keeps_all=self._keeps_all)
