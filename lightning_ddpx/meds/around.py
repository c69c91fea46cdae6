"""Views on either side of an index event."""

import copy
import math
import re

import numpy as np

from lightning_ddpx.meds.checks import check_integer
from lightning_ddpx.meds.cohort import Record
from lightning_ddpx.meds.samples import first_few
from lightning_ddpx.meds.views import MICROSECONDS_PER_HOUR, Views
from lightning_ddpx.meds.vocabulary import Vocabulary

_SHOWN_CODES = 10


class AroundCode(Views):
    """The window up to and including an index event, and the window after it, as in event-based contrastive learning.

    Args:
        code: A regular expression that matches the start of the index codes, such as "ICU_ADMISSION".
        before_hours, after_hours: The windows' lengths. None reaches to the record's end.
        max_pairs: A subject gives a pair for each time with an index event. If there are more, an epoch takes this
            many, at random and spread over the record.
    """

    needs = "an index event, and an event with a known code in the window after it"

    def __init__(
        self,
        code: str,
        before_hours: float | None = 48,
        after_hours: float | None = 48,
        max_pairs: int = 8,
        drop_code: float = 0.2,
    ) -> None:
        super().__init__(drop_code)
        check_integer("max_pairs", max_pairs, 1)
        for name, hours in (("before_hours", before_hours), ("after_hours", after_hours)):
            if hours is not None and not 0 < hours < 1e8:
                raise ValueError(f"{name} must be above 0 and below 1e8, or None, but is {hours!r}.")
        try:
            self.code = re.compile(code)
        except re.error as error:
            raise ValueError(f"code={code!r} is not a regular expression: {error}.") from error
        self.max_pairs = max_pairs
        self._before, self._after = (
            math.ceil((hours or 1e8) * MICROSECONDS_PER_HOUR) for hours in (before_hours, after_hours)
        )
        self._is_index = np.zeros(0, bool)
        self._matched: list[str] = []
        self._exact_hint = ""

    def for_vocabulary(self, vocabulary: Vocabulary) -> "AroundCode":
        bound = copy.copy(self)
        bound._is_index = np.array([False, *(bool(self.code.match(code)) for code in vocabulary.codes)])
        bound._matched = [code for code, matches in zip(vocabulary.codes, bound._is_index[1:], strict=True) if matches]
        if (pattern := self.code.pattern) in vocabulary.codes and bound._matched != [pattern]:
            exact = re.sub(r"[.$*+?{}|()\[]", r"[\g<0>]", pattern)  # brackets pass through a shell and Hydra
            bound._exact_hint = f" It is read as a regular expression. For that one code, write '{exact}$'."
        if not bound._matched:
            raise ValueError(f"code={pattern!r} matches the start of no code of the train split.{bound._exact_hint}")
        return bound

    def warnings(self) -> list[str]:
        if self._matched == [self.code.pattern]:
            return []
        shown = first_few([repr(code) for code in self._matched], _SHOWN_CODES)
        return [
            f"The index pattern {self.code.pattern!r} matches {len(self._matched):,} of the codes: {shown}."
            + self._exact_hint
        ]

    def count_pairs(self, record: Record) -> int:
        return min(len(self._index_times(record)), self.max_pairs)

    def _sides(self, record: Record, rng: np.random.Generator, pair: int) -> list[tuple[np.ndarray, int]]:
        times, time, static = self._index_times(record), record.time, record.static_count
        index = int(rng.choice(np.array_split(times, min(len(times), self.max_pairs))[pair]))
        before, after = (index - self._before <= time) & (time <= index), (index < time) & (time <= index + self._after)
        before[:static] = rng.random(static) < 0.5
        after[:static] = ~before[:static]
        return [(before, index), (after, int(time[after][-1]))]

    def _index_times(self, record: Record) -> np.ndarray:
        time, code = record.time[record.static_count :], record.code[record.static_count :]
        times = np.unique(time[self._is_index[code] & (time < time[-1:])])
        if self._is_index[record.age_code] and record.birth is not None and (record.birth < time[-1:]).any():
            times = np.union1d(times, [record.birth])
        return times[time[time.searchsorted(times, side="right")] <= times + self._after]
