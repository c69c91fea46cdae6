"""Each kind of label's usual metrics. All take `weights` of [rows, sets], and give a score for each set."""

from collections.abc import Sequence

import numpy as np
import polars as pl
from scipy.special import softmax

from lightning_ddpx.meds.labels.files import BOOLEAN, CATEGORICAL, FLOAT, INTEGER
from lightning_ddpx.meds.supervised.target import UNSEEN, Target

METRICS = {
    BOOLEAN: ("auroc", "auprc", "brier"),
    CATEGORICAL: ("auroc", "accuracy", "f1", "brier"),
    INTEGER: ("auroc", "accuracy", "f1", "brier", "kappa", "mae"),
    FLOAT: ("r2", "rmse", "mae"),
}


class Scorer:
    """Scores outputs for the rows that have these labels."""

    def __init__(self, target: Target, labels: pl.Series) -> None:
        self.target, self.labels, self.truth = target, labels, target.truth(labels)
        self.metrics = METRICS[target.column]

    def mean(self, draws: Sequence[np.ndarray], weights: np.ndarray) -> np.ndarray:
        return np.mean([self(outputs, weights) for outputs in draws], axis=0)

    def __call__(self, outputs: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """[sets, metrics], with NaN for one that a set leaves undefined."""
        with np.errstate(divide="ignore", invalid="ignore"):
            if self.target.column == FLOAT:
                scores = _of_numbers(self.truth, outputs[:, 0], weights)
            elif self.target.column == BOOLEAN:
                scores = ranking_scores(self.truth, outputs[:, 1] - outputs[:, 0], weights)
                scores["brier"] = _mean((softmax(outputs, axis=1)[:, 1] - self.truth) ** 2, weights)
            else:
                scores = _of_classes(self.truth, softmax(outputs, axis=1), weights)
            if self.target.column == INTEGER:
                likeliest = np.array(self.target.classes, np.float64)[outputs.argmax(axis=1)]
                scores |= _of_numbers(self.labels.to_numpy().astype(np.float64), likeliest, weights)
        return np.stack([scores[metric] for metric in self.metrics], axis=1)


def ranking_scores(truth: np.ndarray, prediction: np.ndarray, weights: np.ndarray) -> dict[str, np.ndarray]:
    """AUROC, and AUPRC as average precision."""
    order = np.argsort(-prediction)
    ends = np.flatnonzero(np.diff(prediction[order], append=-np.inf))  # tied rows share one threshold
    weights = weights[order]
    called, hits = weights.cumsum(axis=0)[ends], (weights * truth[order, None]).cumsum(axis=0)[ends]
    positives, negatives = hits[-1], called[-1] - hits[-1]
    new_hits, new_misses = np.diff(hits, axis=0, prepend=0), np.diff(called - hits, axis=0, prepend=0)
    pairs = np.where(positives * negatives > 0, positives * negatives, np.nan)
    return {
        "auroc": (new_misses * (hits - new_hits / 2)).sum(axis=0) / pairs,
        "auprc": (new_hits * hits / np.maximum(called, 1)).sum(axis=0) * negatives / pairs,
    }


def _of_classes(truth: np.ndarray, probabilities: np.ndarray, weights: np.ndarray) -> dict[str, np.ndarray]:
    """AUROC and F1 are means over the classes for which a set defines them, each against the rest."""
    classes = np.arange(probabilities.shape[1])
    is_true, is_called = truth[:, None] == classes, probabilities.argmax(axis=1)[:, None] == classes
    aurocs = [ranking_scores(is_true[:, index], probabilities[:, index], weights)["auroc"] for index in classes]
    f1s = 2 * ((is_true & is_called).T @ weights) / (is_true.T @ weights + is_called.T @ weights)
    return {
        "auroc": _mean_of_defined(np.array(aurocs)),
        "accuracy": _mean((is_true & is_called).any(axis=1), weights),
        "f1": _mean_of_defined(f1s),
        "brier": _mean(((probabilities - is_true) ** 2).sum(axis=1) + (truth == UNSEEN), weights),
    }


def _of_numbers(truth: np.ndarray, prediction: np.ndarray, weights: np.ndarray) -> dict[str, np.ndarray]:
    """`kappa` is Cohen's, with quadratic weights."""
    truth, prediction = truth - truth.mean(), prediction - truth.mean()  # or large labels would cancel below
    squared_error = _mean((prediction - truth) ** 2, weights)
    mean, mean_square = _mean(truth, weights), _mean(truth**2, weights)
    by_chance = mean_square - 2 * mean * _mean(prediction, weights) + _mean(prediction**2, weights)
    return {
        "r2": 1 - squared_error / (mean_square - mean**2),
        "rmse": np.sqrt(squared_error),
        "mae": _mean(np.abs(prediction - truth), weights),
        "kappa": 1 - squared_error / by_chance,
    }


def _mean(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    return values @ weights / weights.sum(axis=0)


def _mean_of_defined(scores: np.ndarray) -> np.ndarray:
    return np.nansum(scores, axis=0) / np.isfinite(scores).sum(axis=0)
