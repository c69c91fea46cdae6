"""The baseline that needs no network: a few statistics of each code."""

import numpy as np

from lightning_ddpx.meds.windows import LabelWindows

_STATISTICS = 7
# As z-scores, from 10 to 90 years. Risk is not linear in age, and one column among thousands would be penalised away.
_DECADES = np.arange(-2, 2.5, 0.5, dtype=np.float32)


def summarise_codes(windows: LabelWindows, max_codes: int) -> np.ndarray:
    """[rows, codes * 7]: presence, log(1 + count), and the z-scores' mean, min, max, first and last (0 without any).

    The codes are the `max_codes` with the most events in the train split. If the vocabulary has age, the last
    columns hold it, and how far it lies above each decade.
    """
    index, counts = windows.cohort.index_of_code, windows.cohort.store.counts[0]
    chosen = index[index > 0][np.argsort(-counts[index > 0], kind="stable")[:max_codes]]
    column = np.full(index.max() + 1, -1)
    column[np.sort(chosen)] = np.arange(len(chosen))
    features = np.zeros((len(windows), len(chosen), _STATISTICS), np.float32)
    age = np.zeros((len(windows), 1), np.float32)
    for row, summary in enumerate(features):
        view = windows.view(row)
        record = view.record
        age[row] = np.nan_to_num(record.age(view.end))
        code = column[record.code]
        count = np.bincount(code[code >= 0], minlength=len(chosen))
        summary[:, 0], summary[:, 1] = count > 0, np.log1p(count)
        if len(valued := np.flatnonzero((code >= 0) & ~np.isnan(record.value))):
            valued = valued[np.argsort(code[valued], kind="stable")]  # by code, and within it by time
            code, z = code[valued], record.value[valued]
            first = np.flatnonzero(np.diff(code, prepend=-1))
            last = np.append(first[1:], len(z)) - 1
            total, low, high = (fold.reduceat(z, first) for fold in (np.add, np.minimum, np.maximum))
            summary[code[first], 2:] = np.stack([total / (last - first + 1), low, high, z[first], z[last]], axis=1)
    ages = [age, np.maximum(age - _DECADES, 0)] if windows.cohort.vocabulary.has_age else []
    return np.hstack([features.reshape(len(windows), -1), *ages])
