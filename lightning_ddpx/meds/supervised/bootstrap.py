"""Scores of many resamples at once. A call of scikit-learn for each would take minutes."""

from collections.abc import Callable

import numpy as np

_CELLS_AT_ONCE = 500_000


def resample(score: Callable[[np.ndarray], np.ndarray], subjects: np.ndarray, resamples: int, seed: int) -> np.ndarray:
    """[1 + resamples, metrics]: the score of the rows as they are, then that of each resample.

    `score` maps weights of [rows, sets] to [sets, metrics]. Subjects are resampled, since one's rows are not
    independent. The same seed gives the same resamples, so two results can be subtracted.
    """
    ids, subject_of_row = np.unique(subjects, return_inverse=True)
    rng, step = np.random.default_rng(seed), max(_CELLS_AT_ONCE // len(subjects), 1)
    parts = []
    for size in [0, *np.diff([*range(0, resamples, step), resamples])]:
        draws = [np.bincount(rng.integers(len(ids), size=len(ids)), minlength=len(ids)) for _ in range(size)]
        parts.append(score(np.array(draws or [np.ones(len(ids), np.int64)], np.float64).T[subject_of_row]))
    return np.concatenate(parts)


def with_interval(scores: np.ndarray) -> dict[str, float | None]:
    """The first score, and the middle 95% of the resampled ones after it. None for NaN, which JSON lacks."""
    defined = scores[1:][np.isfinite(scores[1:])]
    low, high = np.quantile(defined, [0.025, 0.975]).tolist() if len(defined) else (None, None)
    return {"value": float(scores[0]) if np.isfinite(scores[0]) else None, "low": low, "high": high}
