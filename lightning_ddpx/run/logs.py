"""Merges what the ranks log with `sync_dist=True`, by key and not by the order of their calls."""

import contextlib
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_ddpx.comm.agree import first_difference
from lightning_ddpx.comm.calls import Answers, Call, Filler, Request, Turn
from lightning_ddpx.comm.team import Team

# Among more ranks, values travel on the data plane. The ranks' messages are then the same, which is cheap to find out.
INLINE_RANKS = 16
_READ_TOO_EARLY = (
    "Rank {rank} reads its logged values before the latest of {names} could be synced, so it gets older ones. "
    "Later steps will sync them first."
)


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
# Each entry's head or its number, and its weight; and their values, unless those travel as a tensor.
Message = tuple[list[tuple[int | tuple, float]], list[float] | None]


class _Part(NamedTuple):
    """What a run of ranks have logged alike, in one call each."""

    entry: Entry
    ranks: Sequence[int]
    values: Tensor  # one for each rank


class _News(NamedTuple):
    logs: Message | None
    is_read: bool  # sent for a read, which may be this rank's alone, so that more may follow


def _tell_the_log(team: Team, news: Answers[_News]) -> None:
    team.listener(_FLUSH, news.detail)(news)


# A filler's values are dropped where they are logged. It still tells of its metrics.
_FLUSH = Call("self.log(sync_dist=True)", filler=Filler.COUNTS, idle=Request(_tell_the_log, Turn.NEWS), facts=_News)


class SyncedLog:
    """Every rank writes every rank's entries, so all hold the same keys and totals, even one that logged nothing.

    Within the user's step, entries are held, and travel with the vote that ends it. The *late* ones of a training step
    leave together before its next call, or at its end. At other times they leave at once. Neither these nor a read can
    interrupt calls that the other ranks count on this one to make.
    """

    def __init__(self, team: Team, device: torch.device, write: Write) -> None:
        self.is_holding = False
        # Values on a GPU travel on the data plane, since reading them would make the host wait.
        self.values_travel_inline = device.type == "cpu" and team.size <= INLINE_RANKS
        self._team, self._device, self._write = team, device, write
        self._run = f"in run {team.depth + 1}"  # tells the logs of nested runs apart
        self.is_read_between_calls = False  # if so, no calls should become routine
        self._has_passes_ahead = self._is_in_training_step = self._is_late = False
        self._has_logged_in_hook = False  # in this step
        self._is_awaited = False  # by ranks that have come further, and want to hear the rest
        self._entries: list[Entry] = []
        self._values: list[Tensor] = []
        self._announced_values = torch.empty(0)  # of the message that is on its way without them
        self._this_step: dict[Key, list[_Part]] = {}
        # An entry's key and options, its head, are sent once. All ranks number the heads alike, as they arrive.
        self._heads: list[tuple] = []
        self._numbers: dict[tuple, list[int]] = defaultdict(list)  # by key

    def listening(self) -> contextlib.AbstractContextManager[None]:
        return self._team.listening(_FLUSH, self.receive, self._run)

    def add(self, entry: Entry, value: Tensor | None) -> None:
        self._entries.append(entry)
        self._values.append(torch.zeros((), device=self._device) if value is None else value.detach())
        self._has_logged_in_hook |= not self.is_holding
        if not (self.is_holding or self._is_late):
            self._flush()

    def before_read(self) -> None:
        self._team.settle()
        self.is_read_between_calls |= self._has_passes_ahead and (self._has_logged_in_hook or bool(self._entries))
        if self._entries and self._must_wait():
            names = ", ".join(sorted({repr(entry.key.name) for entry in self._entries}))
            warnings.warn(_READ_TOO_EARLY.format(rank=self._team.rank, names=names), stacklevel=2)
        elif self._entries:
            news = self._send(is_read=self._is_late)
            self._is_awaited = self._is_late and not all(one.is_read for one in news.distinct.values())

    def send_late(self) -> None:
        """At a point that all ranks come to. One that has read its logs before, as for a progress bar, may log more."""
        if not (self._is_late and (self._entries or self._is_awaited)):
            return
        self._team.settle()
        goes_on, self._is_awaited = self._is_awaited or not self._must_wait(), False
        while goes_on:
            goes_on = any(one.is_read for one in self._send().distinct.values())

    def next_step(self) -> None:
        self._this_step.clear()
        self._has_passes_ahead = True

    def begin_training(self) -> None:
        self._is_in_training_step = True

    def end_passes(self) -> None:
        """The step's forward and backward are over."""
        self._has_passes_ahead = self._has_logged_in_hook = False
        if not (self.is_holding or self._is_late):
            self._flush()

    def end_training(self) -> None:
        self.is_holding = self._has_passes_ahead = self._has_logged_in_hook = False
        self._is_late = True  # also if a hook has skipped the user's step
        self.send_late()
        self._is_in_training_step = self._is_late = False

    def hold(self) -> None:
        self.send_late()  # an optimizer may run the step several times
        self.is_holding, self._is_late = True, False

    def release(self) -> Message | None:
        """What was held. The caller sends it as the `logs` of its facts, and passes the answers to `receive`."""
        self.is_holding, self._is_late = False, self._is_in_training_step
        return self._message(self.values_travel_inline)

    def receive(self, answers: Answers[Any]) -> None:
        if all(facts.logs is None for facts in answers.distinct.values()):
            return
        # The nth time that each rank logs a key, those calls belong together.
        calls: dict[tuple[Key, int], list[_Part]] = defaultdict(list)
        for ranks, entries, values in self._read(answers):
            repeats: Counter[Key] = Counter()
            for (head, weight), column in zip(entries, values.unbind(1), strict=True):
                entry = self._entry_from(head, weight)
                repeats[entry.key] += 1
                calls[entry.key, repeats[entry.key]].append(_Part(entry, ranks, column))
        for parts in calls.values():
            self._merge_and_write(parts)

    def _must_wait(self) -> bool:
        return self._has_passes_ahead and self._team.control.expects_calls

    def _flush(self) -> None:
        self._team.settle()
        if self._entries and not self._must_wait():
            self._send()

    def _send(self, is_read: bool = False) -> Answers[_News]:
        message = self._message(inline=self._team.size <= INLINE_RANKS)
        news = self._team.control.exchange(_FLUSH, _News(message, is_read), self._run)
        self.receive(news)
        return news

    def _message(self, inline: bool) -> Message | None:
        if not self._entries:
            return None
        entries: list[tuple[int | tuple, float]] = []
        for key, reduction, weight, dtype, options in self._entries:
            head = tuple(key), reduction, dtype, options
            number = self._number_of(head)
            entries.append((head if number is None else number, weight))
        values, self._entries, self._values = self._values, [], []
        if inline:
            return entries, [float(value) for value in values]
        self._announced_values = torch.stack([value.to(self._device, torch.float64) for value in values])
        return entries, None

    def _number_of(self, head: tuple) -> int | None:
        return next((number for number in self._numbers[head[0]] if self._heads[number] == head), None)

    def _entry_from(self, head: int | tuple, weight: float) -> Entry:
        if isinstance(head, int):
            head = self._heads[head]
        elif self._number_of(head) is None:
            self._numbers[head[0]].append(len(self._heads))
            self._heads.append(head)
        key, reduction, dtype, options = head
        return Entry(Key(*key), reduction, weight, dtype, options)

    def _read(self, answers: Answers[Any]) -> Iterator[tuple[list[int], list, Tensor]]:
        """Each run of ranks with one message, its entries, and their values as [ranks, entries]."""
        facts = answers.with_fillers
        runs = [list(facts)]
        if len(answers.distinct) > 1:
            runs = [list(ranks) for _, ranks in groupby(facts, key=lambda rank: id(facts[rank]))]
        messages: list[tuple[list[int], Message]] = [(run, logs) for run in runs if (logs := facts[run[0]].logs)]
        inline = [values * len(ranks) for ranks, (_, values) in messages if values is not None]
        if inline:
            everyones = torch.tensor(list(chain.from_iterable(inline)), dtype=torch.float64, device=self._device)
        else:
            everyones = self._gather_values(messages)
        blocks = everyones.split([len(ranks) * len(entries) for ranks, (entries, _) in messages])
        for (ranks, (entries, _)), block in zip(messages, blocks, strict=True):
            yield ranks, entries, block.view(len(ranks), len(entries))

    def _gather_values(self, messages: list[tuple[list[int], Message]]) -> Tensor:
        by_rank = dict.fromkeys(range(self._team.size), 0)
        for ranks, (entries, _) in messages:
            by_rank.update(dict.fromkeys(ranks, len(entries)))
        counts = list(by_rank.values())
        mine = self._announced_values
        if not counts[self._team.rank]:
            mine = torch.empty(0, dtype=torch.float64, device=self._device)
        return self._team.transport(self._device).gather(mine, counts)

    def _merge_and_write(self, parts: list[_Part]) -> None:
        first, entries = parts[0].entry, {part.ranks[0]: part.entry for part in parts}
        if difference := first_difference(entries, key=lambda entry: (entry.reduction, entry.options)):
            raise ValueError(
                f"Rank {difference.first_rank} and rank {difference.rank} logged {first.key.name!r} with different "
                "arguments."
            )
        if first.reduction == "metric":
            self._write(first, None, None)
            return

        # The mean of an empty batch is NaN, and must not spoil the others'.
        new = [part for part in parts if part.entry.weight or first.reduction != "mean"]
        if not new:
            return
        # Ranks may send one key at different moments of a step. A rank that repeats it starts a new value.
        earlier = self._this_step.get(first.key, [])
        so_far = earlier + new if earlier and _ranks_of(earlier).isdisjoint(_ranks_of(new)) else new
        self._this_step[first.key] = so_far
        value = _merge(first, new)
        self._write(first._replace(weight=_weight_of(new)), value, value if so_far is new else _merge(first, so_far))


def name_of_reduction(logged: str, reduce_fx: Any) -> str:
    name = getattr(reduce_fx, "__name__", str(reduce_fx)).lower().replace("avg", "mean")
    if name not in ("mean", "sum", "min", "max"):
        raise ValueError(f"self.log({logged!r}): reduce_fx must be mean, sum, min or max, not {name}.")
    return name


def _ranks_of(parts: list[_Part]) -> set[int]:
    return {rank for part in parts for rank in part.ranks}


def _weight_of(parts: list[_Part]) -> float:
    return sum(part.entry.weight * len(part.ranks) for part in parts)


def _merge(entry: Entry, parts: list[_Part]) -> Tensor:
    values = torch.cat([part.values for part in parts])
    if entry.reduction != "mean" or len({part.entry.weight for part in parts}) == 1:
        return getattr(values, entry.reduction)().to(entry.dtype)
    weights = list(chain.from_iterable([part.entry.weight] * len(part.ranks) for part in parts))
    factors = torch.tensor(weights, dtype=values.dtype).to(values.device, non_blocking=True)
    return ((values * factors).sum() / _weight_of(parts)).to(entry.dtype)
