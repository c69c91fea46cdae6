"""Merges what the ranks log with `sync_dist=True`, by key and not by the order of their calls."""

import contextlib
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_ddpx.comm.agree import first_difference
from lightning_ddpx.comm.calls import Answers, Call, Filler, Request, Turn
from lightning_ddpx.comm.team import Team


class Key(NamedTuple):
    book: int  # which of the Trainer's collections of results
    hook: str
    name: str
    loader: int | None


class Entry(NamedTuple):
    """One call of `self.log`, without its value."""

    key: Key
    reduction: str  # "mean", "sum", "min" or "max"; or "metric" for a torchmetrics metric, which has no value here
    weight: float
    dtype: torch.dtype | None
    options: dict[str, Any]


# Records an entry with the merged value of this call, and the one to show for this step.
Write = Callable[[Entry, Tensor | None, Tensor | None], None]
# Each entry's number, its weight and the rest of it if that is new; and their values, unless those travel as a tensor.
Message = tuple[list[tuple[int, float, tuple | None]], list[float] | None]


def _tell_the_log(team: Team, messages: Answers[Message]) -> None:
    team.listener(_FLUSH, messages.detail)(messages)


# A filler's values are dropped where they are logged. It still tells of its metrics.
_FLUSH: Call[Message] = Call("self.log(sync_dist=True)", filler=Filler.COUNTS, idle=Request(_tell_the_log, Turn.NEWS))


class SyncedLog:
    """Every rank writes every rank's entries, so all hold the same keys and totals, even one that logged nothing.

    Within a step, entries are held, and travel with the message that ends it. At other times they leave at once, unless
    the other ranks count on this one to make batch norm's calls next.
    """

    def __init__(self, team: Team, device: torch.device, write: Write) -> None:
        self.is_holding = False
        # Values on a GPU travel on the data plane, since reading them would make the host wait.
        self.values_travel_inline = device.type == "cpu"
        self._team, self._device, self._write = team, device, write
        self._run = f"in run {team.depth + 1}"  # tells the logs of nested runs apart
        self._has_passes_ahead = False
        self._entries: list[Entry] = []
        self._values: list[Tensor] = []
        self._this_step: dict[Key, dict[int, tuple[Tensor, float]]] = {}
        # An entry's key and options are sent once, and after that a number.
        self._sent: dict[Key, tuple[int, tuple]] = {}
        self._received: dict[tuple[int, int], tuple] = {}  # by rank and number

    def listening(self) -> contextlib.AbstractContextManager[None]:
        return self._team.listening(_FLUSH, lambda messages: self.receive(messages.facts), self._run)

    def add(self, entry: Entry, value: Tensor | None) -> None:
        self._entries.append(entry)
        self._values.append(torch.zeros((), device=self._device) if value is None else value.detach())
        if not self.is_holding:
            self.flush()

    def flush(self) -> None:
        if self._entries and not (self._has_passes_ahead and self._team.control.expects_calls):
            self.receive(self._team.exchange(_FLUSH, self._message(inline=True), self._run).facts)

    def next_step(self) -> None:
        self._this_step.clear()
        self._has_passes_ahead = True

    def end_passes(self) -> None:
        """The step's forward and backward are over."""
        self._has_passes_ahead = False
        if not self.is_holding:
            self.flush()

    def hold(self) -> None:
        self.is_holding = True

    def release(self) -> Message | None:
        """What was held. The caller sends it, and passes every rank's to `receive`."""
        self.is_holding = False
        return self._message(self.values_travel_inline) if self._entries else None

    def receive(self, by_rank: Mapping[int, Message | None]) -> None:
        messages = {rank: message for rank, message in by_rank.items() if message is not None}
        if not messages:
            return
        # The nth time that each rank logs a key, those calls belong together.
        calls: dict[tuple[Key, int], dict[int, tuple[Entry, Tensor]]] = defaultdict(dict)
        for (rank, (entries, _)), values in zip(messages.items(), self._values_of(messages), strict=True):
            repeats: Counter[Key] = Counter()
            for (number, weight, head), value in zip(entries, values, strict=True):
                entry = self._entry_from(rank, number, weight, head)
                repeats[entry.key] += 1
                calls[entry.key, repeats[entry.key]][rank] = entry, value
        for parts in calls.values():
            self._merge_and_write(parts)

    def _message(self, inline: bool) -> Message:
        entries = []
        for key, reduction, weight, dtype, options in self._entries:
            head = tuple(key), reduction, dtype, options
            number, sent_head = self._sent.get(key, (len(self._sent), None))
            self._sent[key] = number, head
            entries.append((number, weight, None if head == sent_head else head))
        self._entries = []
        if not inline:
            return entries, None
        values, self._values = self._values, []
        return entries, [float(value) for value in values]

    def _entry_from(self, rank: int, number: int, weight: float, head: tuple | None) -> Entry:
        if head is not None:
            self._received[rank, number] = head
        key, reduction, dtype, options = self._received[rank, number]
        return Entry(Key(*key), reduction, weight, dtype, options)

    def _values_of(self, messages: Mapping[int, Message]) -> tuple[Tensor, ...]:
        """Those of each message."""
        counts = {rank: len(entries) for rank, (entries, _) in messages.items()}
        inline = [values for _, values in messages.values() if values is not None]
        if len(inline) == len(messages):
            numbers = [number for values in inline for number in values]
            everyones = torch.tensor(numbers, dtype=torch.float64, device=self._device)
        else:
            held, self._values = [value.to(self._device, torch.float64) for value in self._values], []
            mine = torch.stack(held) if held else torch.empty(0, dtype=torch.float64, device=self._device)
            all_counts = [counts.get(rank, 0) for rank in range(self._team.size)]
            everyones = self._team.transport(self._device).gather(mine, all_counts)
        return everyones.split(list(counts.values()))

    def _merge_and_write(self, parts: dict[int, tuple[Entry, Tensor]]) -> None:
        entries = {rank: entry for rank, (entry, _) in parts.items()}
        first = next(iter(entries.values()))
        if difference := first_difference(entries, key=lambda entry: (entry.reduction, entry.options)):
            raise ValueError(
                f"Rank {difference.first_rank} and rank {difference.rank} logged {first.key.name!r} with different "
                "arguments."
            )
        if first.reduction == "metric":
            self._write(first, None, None)
            return

        new = {rank: (value, entry.weight) for rank, (entry, value) in parts.items()}
        if first.reduction == "mean":  # that of an empty batch is NaN, and must not spoil the others'
            new = {rank: (value, weight) for rank, (value, weight) in new.items() if weight}
        if not new:
            return
        # Ranks may send one key at different moments of a step. A rank that repeats it starts a new value.
        earlier = self._this_step.get(first.key, {})
        so_far = new if earlier.keys() & new.keys() else earlier | new
        self._this_step[first.key] = so_far
        value = _merge(first, new)
        shown = value if len(so_far) == len(new) else _merge(first, so_far)
        self._write(first._replace(weight=sum(weight for _, weight in new.values())), value, shown)


def _merge(entry: Entry, parts: dict[int, tuple[Tensor, float]]) -> Tensor:
    values = torch.stack([value for value, _ in parts.values()])
    weights = [weight for _, weight in parts.values()]
    if entry.reduction != "mean" or len(set(weights)) == 1:
        return getattr(values, entry.reduction)().to(entry.dtype)
    factors = torch.tensor(weights, dtype=values.dtype).to(values.device, non_blocking=True)
    return ((values * factors).sum() / sum(weights)).to(entry.dtype)
