"""Ways to make two views of one subject's record. No event is in both, and neither view is empty."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from lightning_ddpx.meds.checks import check_fraction
from lightning_ddpx.meds.cohort import Record, select
from lightning_ddpx.meds.vocabulary import Vocabulary

MICROSECONDS_PER_HOUR = 3_600_000_000


@dataclass(frozen=True)
class View:
    """Some rows of a record, in rising order, seen from the time `end`."""

    record: Record
    rows: np.ndarray
    end: int
    shows_age: bool = True


class Views(ABC):
    """`drop_code` is the probability that a view loses all its events of a code."""

    needs = ""  # what a subject must have to give a pair, for messages

    def __init__(self, drop_code: float) -> None:
        check_fraction("drop_code", drop_code)
        self.drop_code = drop_code

    def for_vocabulary(self, vocabulary: Vocabulary) -> "Views":
        return self

    def warnings(self) -> list[str]:
        """What a user should know of how the settings met the vocabulary."""
        return []

    @abstractmethod
    def count_pairs(self, record: Record) -> int:
        """How many pairs the record gives in each epoch."""

    @abstractmethod
    def _sides(self, record: Record, rng: np.random.Generator, pair: int) -> list[tuple[np.ndarray, int]]:
        """For each view, a mask of the record's rows and the time that it is seen from."""

    def __call__(self, record: Record, rng: np.random.Generator, pair: int = 0) -> tuple[View, View]:
        views = []
        for side, end in self._sides(record, rng, pair):
            rows = (side & spared_codes(record, self.drop_code, rng)).nonzero()[0]
            views.append(View(record, rows if len(rows) else side.nonzero()[0], end))
        if record.birth is not None:  # in both views, the age would give the match away
            blind = rng.integers(2)
            views[blind] = replace(views[blind], shows_age=False)
        return views[0], views[1]


class RandomCut(Views):
    """The events up to a random cut, and those after it.

    Args:
        between: The range that the cut is drawn from, uniformly.
        unit: With "record", the range is a share of the subject's distinct times, which suits any length of record.
            With "hours", it counts from the subject's first timed event other than its birth; a cut
            past the record's end moves back to its last time but one.
    """

    needs = "events with known codes at two distinct times"

    def __init__(
        self,
        between: Sequence[float] = (0.25, 0.75),
        unit: Literal["record", "hours"] = "record",
        drop_code: float = 0.2,
    ) -> None:
        super().__init__(drop_code)
        limits = {"record": 1.0, "hours": np.inf}
        if unit not in limits:
            raise ValueError(f"unit must be 'record' or 'hours', but is {unit!r}.")
        if len(between) != 2 or not 0 <= between[0] <= between[1] <= limits[unit] or np.isinf(between[1]):
            raise ValueError(
                f"between must be two rising numbers from 0 to {limits[unit]} for unit={unit!r}, but is {between!r}."
            )
        self.between, self.unit = tuple(between), unit

    def count_pairs(self, record: Record) -> int:
        times = record.time[record.static_count :]
        return int(len(times) > 1 and times[0] < times[-1])

    def _sides(self, record: Record, rng: np.random.Generator, pair: int) -> list[tuple[np.ndarray, int]]:
        static = record.static_count
        cut = self._draw_cut(record.time[static:], rng)
        before = record.time <= cut
        # A static row in both views would give the match away.
        before[:static] = rng.random(static) < 0.5
        return [(before, cut), (~before, int(record.time[-1]))]

    def _draw_cut(self, times: np.ndarray, rng: np.random.Generator) -> int:
        draw = rng.uniform(self.between[0], self.between[1])
        if self.unit == "hours" and (cut := int(times[0]) + int(draw * MICROSECONDS_PER_HOUR)) < int(times[-1]):
            return cut
        candidates = times[:-1][times[:-1] < times[1:]]  # every distinct time but the last
        share = draw if self.unit == "record" else 1
        return int(candidates[min(int(share * len(candidates)), len(candidates) - 1)])


class RandomSubsets(Views):
    """Two random subsets of the whole record, each with `share` of its events, so at most half."""

    needs = "two events with known codes"

    def __init__(self, share: float = 0.5, drop_code: float = 0.2) -> None:
        super().__init__(drop_code)
        if not 0 < share <= 0.5:
            raise ValueError(f"share must be above 0 and at most 0.5, but is {share!r}.")
        self.share = share

    def count_pairs(self, record: Record) -> int:
        return int(len(record.time) > 1)

    def _sides(self, record: Record, rng: np.random.Generator, pair: int) -> list[tuple[np.ndarray, int]]:
        subset = rng.permutation(len(record.time)) // max(int(self.share * len(record.time)), 1)
        return [(subset == side, int(record.time[-1])) for side in (0, 1)]


def spared_codes(record: Record, drop_code: float, rng: np.random.Generator) -> np.ndarray:
    """A mask of the record's rows, from which each code is missing with the probability `drop_code`."""
    # A draw for each code of a large vocabulary would cost more than finding the record's own.
    slot = record.code if record.code.max(initial=0) < 2048 else np.unique(record.code, return_inverse=True)[1]
    return (rng.random(int(slot.max(initial=0)) + 1) >= drop_code)[slot]


def thin(view: View, max_events: int, rng: np.random.Generator, latest: bool = False) -> View:
    """`max_events` of the view's rows: at random, or the latest. Static rows are the last to go, and the age stays."""
    room = max_events - bool(view.record.age_code)
    if len(view.rows) <= room:
        return view
    order = np.linspace(1, 0, len(view.rows), endpoint=False) if latest else rng.random(len(view.rows))
    priority = order - (view.rows < view.record.static_count)
    rows = view.rows[np.sort(np.argpartition(priority, room)[:room])]
    # A record of its own, so that a batch does not keep the long ones alive.
    return replace(view, record=select(view.record, rows), rows=np.arange(room))
