"""Ways to make two views of one subject's record."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from lightning_ddpx.meds.checks import check_fraction
from lightning_ddpx.meds.cohort import Record

_MICROSECONDS_PER_HOUR = 3_600_000_000


@dataclass(frozen=True)
class View:
    """Some rows of a record, in rising order, seen from the time `end`."""

    record: Record
    rows: np.ndarray
    end: int


class RandomCut:
    """The events up to a random cut, and those after it. No event is in both views, and neither view is empty.

    Args:
        between: The range that the cut is drawn from, uniformly.
        unit: With "record", the range is a share of the subject's distinct times, which suits any length of record and
            is not stretched by a birth date. With "hours", it counts from the subject's first timed event; a cut
            past the record's end moves back to its last time but one.
        drop_code: The probability that a view loses all its events of a code.
    """

    def __init__(
        self,
        between: Sequence[float] = (0.25, 0.75),
        unit: Literal["record", "hours"] = "record",
        drop_code: float = 0.2,
    ) -> None:
        limits = {"record": 1.0, "hours": np.inf}
        if unit not in limits:
            raise ValueError(f"unit must be 'record' or 'hours', but is {unit!r}.")
        if len(between) != 2 or not 0 <= between[0] <= between[1] <= limits[unit] or np.isinf(between[1]):
            raise ValueError(
                f"between must be two rising numbers from 0 to {limits[unit]} for unit={unit!r}, but is {between!r}."
            )
        check_fraction("drop_code", drop_code)
        self.between, self.unit, self.drop_code = tuple(between), unit, drop_code

    def can_pair(self, record: Record) -> bool:
        """Whether the record has the two distinct times that a cut needs."""
        times = record.time[record.static_count :]
        return len(times) > 1 and bool(times[0] < times[-1])

    def __call__(self, record: Record, rng: np.random.Generator) -> tuple[View, View]:
        static = record.static_count
        cut = self._draw_cut(record.time[static:], rng)
        before = record.time <= cut
        # A static row in both views would give the match away.
        before[:static] = rng.random(static) < 0.5
        codes, code_of_row = np.unique(record.code, return_inverse=True)
        views = []
        for side, end in ((before, cut), (~before, int(record.time[-1]))):
            kept = side & (rng.random(len(codes)) >= self.drop_code)[code_of_row]
            views.append(View(record, (kept if kept.any() else side).nonzero()[0], end))
        return views[0], views[1]

    def _draw_cut(self, times: np.ndarray, rng: np.random.Generator) -> int:
        candidates = times[:-1][times[:-1] < times[1:]]  # every distinct time but the last
        draw = rng.uniform(self.between[0], self.between[1])
        if self.unit == "record":
            return int(candidates[min(int(draw * len(candidates)), len(candidates) - 1)])
        cut = int(times[0]) + int(draw * _MICROSECONDS_PER_HOUR)
        return cut if cut < int(times[-1]) else int(candidates[-1])


def thin(view: View, max_events: int, rng: np.random.Generator) -> View:
    """A random `max_events` of the view's rows. Static rows are the last to go."""
    if len(view.rows) <= max_events:
        return view
    priority = rng.random(len(view.rows)) - (view.rows < view.record.static_count)
    chosen = np.argpartition(priority, max_events)[:max_events]
    return View(view.record, view.rows[np.sort(chosen)], view.end)
