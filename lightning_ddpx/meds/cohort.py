"""Subjects' records as a model sees them: in the terms of one vocabulary."""

from dataclasses import dataclass, replace

import numpy as np

from lightning_ddpx.meds.cache import EventStore
from lightning_ddpx.meds.prepare import MICROSECONDS_PER_DAY, STATIC
from lightning_ddpx.meds.vocabulary import BIRTH, Vocabulary, mark

_Z_LIMIT = 4.0
_MICROSECONDS_PER_YEAR = 365.25 * MICROSECONDS_PER_DAY
# Fixed, so that an age means the same in every cohort.
_MEAN_AGE_YEARS, _AGE_DEVIATION_YEARS = 50, 20


@dataclass(frozen=True)
class Record:
    """One subject's events: the static ones, then the others in order of time.

    If the vocabulary has age, the birth is not among them, so nothing that cuts or thins them can meet it.
    """

    time: np.ndarray  # int64 microseconds, or STATIC
    code: np.ndarray  # vocabulary indices
    value: np.ndarray  # float32 z-scores, NaN where there is none
    age_code: int = 0  # the index under which a model is told the age; 0 if the vocabulary has no age
    birth: int | None = None

    @property
    def static_count(self) -> int:
        return int(self.time.searchsorted(STATIC, side="right"))

    def age(self, time: int) -> float:
        """As a z-score, or NaN without a birth."""
        if self.birth is None:
            return np.nan
        years = (time - self.birth) / _MICROSECONDS_PER_YEAR
        return min(max((years - _MEAN_AGE_YEARS) / _AGE_DEVIATION_YEARS, -_Z_LIMIT), _Z_LIMIT)


class Cohort:
    """The store's subjects, without the events whose code the vocabulary lacks."""

    def __init__(self, store: EventStore, vocabulary: Vocabulary) -> None:
        self.store, self.vocabulary = store, vocabulary
        index = {code: i + 1 for i, code in enumerate(vocabulary.codes)}
        self.index_of_code = np.array([index.get(code, 0) for code in store.codes], np.int64)  # 0: unknown
        self._age_code = int(mark(vocabulary.codes, BIRTH).argmax()) + 1 if vocabulary.has_age else 0
        if self._age_code:
            self.index_of_code[mark(store.codes, BIRTH)] = self._age_code
        self._all_known = bool(self.index_of_code.all())
        self._mean = np.append(0, vocabulary.mean)
        self._std = np.append(np.nan, np.where(vocabulary.std > 0, vocabulary.std, np.nan))

    def rows(self, subject: int, until: int | None = None) -> slice:
        """Where the subject's events lie in the store, up to and including the time `until`."""
        start, stop = self.store.offsets[subject : subject + 2].tolist()
        if until is not None:
            stop = start + int(self.store.time[start:stop].searchsorted(until, side="right"))
        return slice(start, stop)

    def events(self, subject: int, until: int | None = None, since: int | None = None) -> Record:
        """The static events and those from `since` to `until`, with raw values, and with 0 for an unknown code."""
        rows, store = self.rows(subject, until), self.store
        events = Record(store.time[rows], self.index_of_code.take(store.code[rows]), store.value[rows], self._age_code)
        if self._age_code:
            events = _take_birth(events)
        return events if since is None else select(events, (events.time >= since) | (events.time == STATIC))

    def record(self, subject: int, until: int | None = None, since: int | None = None) -> Record:
        events = self.events(subject, until, since)
        if not self._all_known:
            events = select(events, events.code > 0)
        z = (events.value - self._mean[events.code]) / self._std[events.code]
        return replace(events, value=np.maximum(np.minimum(z, _Z_LIMIT), -_Z_LIMIT).astype(np.float32))


def select(record: Record, rows: np.ndarray) -> Record:
    return replace(record, time=record.time[rows], code=record.code[rows], value=record.value[rows])


def _take_birth(record: Record) -> Record:
    is_birth = record.code == record.age_code
    times = record.time[is_birth & (record.time != STATIC)]
    if len(times):
        record = replace(record, birth=int(times[0]))
        # Converters stamp sex and ethnicity with the time of birth. As timed events they would stand in for it.
        if record.birth == record.time[record.static_count]:
            record = replace(record, time=np.where(record.time == record.birth, STATIC, record.time))
    return select(record, ~is_birth)
