"""AUROC and AUPRC of many resamples at once. A call of scikit-learn for each would take minutes."""

import numpy as np

METRICS = ("auroc", "auprc")
_CELLS_AT_ONCE = 500_000


def resampled_scores(
    truth: np.ndarray, predictions: np.ndarray, subjects: np.ndarray, resamples: int, seed: int
) -> np.ndarray:
    """[1 + resamples, 2]: `METRICS` on the rows as they are, then on each resample, averaged over `predictions`.

    Subjects are resampled, since one's rows are not independent. The same seed gives the same resamples, so two
    results can be subtracted. A resample that lacks a class gives NaN.
    """
    ids, subject_of_row = np.unique(subjects, return_inverse=True)
    rng, step = np.random.default_rng(seed), max(_CELLS_AT_ONCE // len(truth), 1)
    parts = []
    for size in [0, *np.diff([*range(0, resamples, step), resamples])]:
        draws = [np.bincount(rng.integers(len(ids), size=len(ids)), minlength=len(ids)) for _ in range(size)]
        weights = np.array(draws or [np.ones(len(ids), np.int64)], np.float64).T[subject_of_row]
        parts.append(np.mean([weighted_scores(truth, prediction, weights) for prediction in predictions], axis=0))
    return np.concatenate(parts)


def weighted_scores(truth: np.ndarray, prediction: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """[sets, 2] for `weights` of [rows, sets]. AUPRC is average precision."""
    order = np.argsort(-prediction)
    ends = np.flatnonzero(np.diff(prediction[order], append=-np.inf))  # tied rows share one threshold
    weights = weights[order]
    called, hits = weights.cumsum(axis=0)[ends], (weights * truth[order, None]).cumsum(axis=0)[ends]
    positives, negatives = hits[-1], called[-1] - hits[-1]
    new_hits, new_misses = np.diff(hits, axis=0, prepend=0), np.diff(called - hits, axis=0, prepend=0)
    pairs = np.where(positives * negatives > 0, positives * negatives, np.nan)
    auroc = (new_misses * (hits - new_hits / 2)).sum(axis=0) / pairs
    auprc = (new_hits * hits / np.maximum(called, 1)).sum(axis=0) * negatives / pairs
    return np.stack([auroc, auprc], axis=1)


def with_interval(scores: np.ndarray) -> dict[str, float]:
    """The first score, and the middle 95% of the resampled ones after it."""
    low, high = np.nanquantile(scores[1:], [0.025, 0.975])
    return {"value": float(scores[0]), "low": float(low), "high": float(high)}
