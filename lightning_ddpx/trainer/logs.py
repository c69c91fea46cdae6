"""Merges what the ranks log with `sync_dist=True`, by key and not by the order of their calls."""

from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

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


class SyncedLog:
    """Every rank writes every rank's entries, so all hold the same keys and totals, even one that logged nothing.

    Within a step, entries wait and travel with the message that ends it.
    """

    def __init__(self, team: Team, device: torch.device, write: Write) -> None:
        self.in_step = False
        # Values on a GPU travel on the data plane, since reading them would make the host wait.
        self.inline = device.type == "cpu"
        self._team, self._device, self._write = team, device, write
        self._entries: list[Entry] = []
        self._values: list[Tensor] = []
        self._this_step: dict[Key, dict[int, tuple[Tensor, float]]] = {}
        # An entry's key and options are sent once, and after that a number.
        self._numbers: dict[Key, tuple[int, tuple]] = {}
        self._known: list[dict[int, tuple]] = [{} for _ in range(team.size)]
        team.on_aside = self.receive

    def add(self, entry: Entry, value: Tensor | None) -> None:
        self._entries.append(entry)
        self._values.append(torch.zeros((), device=self._device) if value is None else value.detach())
        if not self.in_step:
            self.flush()

    def flush(self) -> None:
        if self._entries:
            self._team.aside("self.log(sync_dist=True)", self.message(inline=True))

    def next_step(self) -> None:
        self._this_step.clear()

    def message(self, inline: bool = False) -> tuple | None:
        """What waits to be sent."""
        if not self._entries:
            return None
        entries = []
        for key, reduction, weight, dtype, options in self._entries:
            number, sent = self._numbers.get(key, (len(self._numbers), None))
            self._numbers[key] = number, (head := (tuple(key), reduction, dtype, options))
            entries.append((number, weight, None if head == sent else head))
        self._entries = []
        if not (inline or self.inline):
            return entries, None
        values, self._values = self._values, []
        return entries, [float(value) for value in values]

    def receive(self, messages: list[Any]) -> None:
        """Called on every rank with every rank's message."""
        if not any(messages):
            return
        calls: dict[tuple[Key, int], list[tuple[int, Entry, Tensor]]] = defaultdict(list)
        for rank, (message, values) in enumerate(zip(messages, self._values_of(messages), strict=True)):
            repeats: Counter[Key] = Counter()
            for (number, weight, head), value in zip(message[0] if message else (), values, strict=True):
                head = self._known[rank][number] = head or self._known[rank][number]
                entry = Entry(Key(*head[0]), head[1], weight, *head[2:])
                repeats[entry.key] += 1
                calls[entry.key, repeats[entry.key]].append((rank, entry, value))
        for parts in calls.values():
            self._merge_and_write(parts)

    def _values_of(self, messages: list[Any]) -> list[Tensor]:
        counts = [len(message[0]) if message else 0 for message in messages]
        if all(message[1] is not None for message in messages if message):
            numbers = [number for message in messages if message for number in message[1]]
            return list(torch.tensor(numbers, dtype=torch.float64, device=self._device).split(counts))
        values, self._values = [value.to(self._device, torch.float64) for value in self._values], []
        mine = torch.stack(values) if values else torch.empty(0, dtype=torch.float64, device=self._device)
        return list(self._team.transport(self._device).gather(mine, counts).split(counts))

    def _merge_and_write(self, parts: list[tuple[int, Entry, Tensor]]) -> None:
        first_rank, first, _ = parts[0]
        for rank, entry, _ in parts:
            if (entry.reduction, entry.options) != (first.reduction, first.options):
                raise ValueError(
                    f"Rank {first_rank} and rank {rank} logged {first.key.name!r} with different arguments."
                )
        if first.reduction == "metric":
            self._write(first, None, None)
            return
        # The mean of an empty batch is NaN, and must not spoil the others'.
        new = {rank: (value, entry.weight) for rank, entry, value in parts if entry.weight or entry.reduction != "mean"}
        if not new:
            return
        earlier = self._this_step.get(first.key, {})
        step = self._this_step[first.key] = new if earlier.keys() & new.keys() else earlier | new
        value = _merge(first.reduction, list(new.values())).to(first.dtype)
        shown = value if len(step) == len(new) else _merge(first.reduction, list(step.values())).to(first.dtype)
        self._write(first._replace(weight=sum(weight for _, weight in new.values())), value, shown)


def _merge(reduction: str, parts: list[tuple[Tensor, float]]) -> Tensor:
    values, weights = torch.stack([value for value, _ in parts]), [weight for _, weight in parts]
    if reduction != "mean" or len(set(weights)) == 1:
        return getattr(values, reduction)()
    return values @ torch.tensor(weights, dtype=values.dtype).to(values.device, non_blocking=True) / sum(weights)
