"""The events of one split, in flat arrays that loader workers can slice without polars."""

from dataclasses import dataclass

import numpy as np
import polars as pl

STATIC = np.iinfo(np.int64).min
"""The time of a static event, which sorts before every real one."""


@dataclass(frozen=True)
class Record:
    """One subject's events: the static ones, then the others in order of time."""

    time: np.ndarray  # int64 microseconds, or STATIC
    code: np.ndarray  # int32 vocabulary indices
    value: np.ndarray  # float32 z-scores, NaN where there is none

    @property
    def static_count(self) -> int:
        return int(self.time.searchsorted(STATIC, side="right"))


class Cohort:
    """Subjects in order of their id. One with no events has an empty record."""

    def __init__(self, subject_ids: np.ndarray, events: pl.DataFrame) -> None:
        # Sorting by every column makes the arrays, and so the random views, independent of the files' order.
        events = events.with_columns(pl.col("time").fill_null(STATIC))
        events = events.sort("subject_id", "time", "code", "numeric_value")
        self.subject_ids = np.sort(subject_ids)
        self._offsets = np.append(events["subject_id"].to_numpy().searchsorted(self.subject_ids), events.height)
        self._time = events["time"].to_numpy()
        self._code = events["code"].to_numpy()
        self._value = events["numeric_value"].to_numpy()

    def __len__(self) -> int:
        return len(self.subject_ids)

    def __getitem__(self, index: int) -> Record:
        rows = slice(self._offsets[index], self._offsets[index + 1])
        return Record(self._time[rows], self._code[rows], self._value[rows])
