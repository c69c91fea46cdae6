"""Signs that label rows would make a model look better or worse than it is."""

import numpy as np
import polars as pl

from lightning_ddpx.meds.cohort import Cohort
from lightning_ddpx.meds.prepare import MICROSECONDS_PER_DAY, STATIC
from lightning_ddpx.meds.vocabulary import BIRTH, DEATH, mark

_NEVER = np.iinfo(np.int64).max
_YEAR = 365 * MICROSECONDS_PER_DAY


def check_times(cohort: Cohort, table: pl.DataFrame, subjects: np.ndarray, until: np.ndarray) -> list[str]:
    """Warnings about rows that lie outside their subject's care. `subjects` holds each row's place in the store."""
    store = cohort.store
    is_birth, is_death = mark(store.codes, BIRTH), mark(store.codes, DEATH)
    distinct, place = np.unique(subjects, return_inverse=True)
    first, last, death = np.full((3, len(distinct)), _NEVER)
    for i, subject in enumerate(distinct):
        rows = cohort.rows(subject)
        time, code = store.time[rows], store.code[rows]
        birth = time[is_birth[code]].max(initial=STATIC)
        first[i] = time[time > birth].min(initial=_NEVER)
        last[i] = time[-1] if first[i] != _NEVER else _NEVER
        death[i] = time[is_death[code]].min(initial=_NEVER)
    faults = {
        "lie before their subject's first clinical event, so only age and static events describe them": (
            until < first[place]
        ),
        f"lie at or after their subject's {DEATH}, which gives the outcome away": until >= death[place],
    }
    is_stale = np.maximum(until, STATIC + _YEAR) - _YEAR > last[place]
    if is_stale.mean() > 0.5:  # a few are usual, but most are a sign of shifted dates
        faults["lie over a year after their subject's last event, as if only the events' dates had been shifted"] = (
            is_stale
        )
    return [
        f"{found.sum():,} of {len(table):,} rows {fault}. One is {_describe(table, int(found.argmax()))}."
        for fault, found in faults.items()
        if found.any()
    ]


def _describe(table: pl.DataFrame, row: int) -> str:
    return f"subject {table['subject_id'][row]} at {table['prediction_time'][row]}"
