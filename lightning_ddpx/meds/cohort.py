"""Subjects' records as a model sees them: in the terms of one vocabulary."""

from dataclasses import dataclass

import numpy as np

from lightning_ddpx.meds.cache import EventStore
from lightning_ddpx.meds.prepare import STATIC
from lightning_ddpx.meds.vocabulary import Vocabulary

_Z_LIMIT = 4.0


@dataclass(frozen=True)
class Record:
    """One subject's events: the static ones, then the others in order of time."""

    time: np.ndarray  # int64 microseconds, or STATIC
    code: np.ndarray  # vocabulary indices
    value: np.ndarray  # float32 z-scores, NaN where there is none

    @property
    def static_count(self) -> int:
        return int(self.time.searchsorted(STATIC, side="right"))


class Cohort:
    """The store's subjects, without the events whose code the vocabulary lacks."""

    def __init__(self, store: EventStore, vocabulary: Vocabulary) -> None:
        self.store = store
        index = {code: i + 1 for i, code in enumerate(vocabulary.codes)}
        self.index_of_code = np.array([index.get(code, 0) for code in store.codes], np.int64)  # 0: unknown
        self._all_known = bool(self.index_of_code.all())
        self._mean = np.append(0, vocabulary.mean)
        self._std = np.append(np.nan, np.where(vocabulary.std > 0, vocabulary.std, np.nan))

    def rows(self, subject: int, until: int | None = None) -> slice:
        """Where the subject's events lie in the store, up to and including the time `until`."""
        start, stop = self.store.offsets[subject : subject + 2].tolist()
        if until is not None:
            stop = start + int(self.store.time[start:stop].searchsorted(until, side="right"))
        return slice(start, stop)

    def record(self, subject: int, until: int | None = None) -> Record:
        rows, store = self.rows(subject, until), self.store
        time, code, value = store.time[rows], self.index_of_code.take(store.code[rows]), store.value[rows]
        if not self._all_known:
            time, code, value = (column[code > 0] for column in (time, code, value))
        z = (value - self._mean[code]) / self._std[code]
        return Record(time, code, np.maximum(np.minimum(z, _Z_LIMIT), -_Z_LIMIT).astype(np.float32))
