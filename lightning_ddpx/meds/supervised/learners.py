"""Models of fixed features. Each is fitted on the `used` train rows, and is chosen and calibrated on `tuning`."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.preprocessing import StandardScaler

from lightning_ddpx.meds.supervised.calibration import calibrate
from lightning_ddpx.meds.supervised.head import Head
from lightning_ddpx.meds.supervised.task import Task

_TREES = {"learning_rate": 0.05, "max_depth": 4, "max_features": 0.3, "l2_regularization": 10, "max_bins": 63}
_MOST_TREES, _PATIENCE_IN_TREES = 1000, 20


@dataclass(frozen=True)
class Fit:
    outputs: np.ndarray  # for every row of the task
    head: Head | None = None
    inverse_penalty: float | None = None


def fit_linear(task: Task, used: np.ndarray, features: np.ndarray, inverse_penalties: Sequence[float]) -> Fit:
    """Logistic or ridge regression on standardised features."""
    scaler = StandardScaler().fit(features[task.rows["train"]].astype(np.float64))
    x, y, tuning = scaler.transform(features[used].astype(np.float64)), task.truth[used], features[task.tuning]
    classifier, candidates = LogisticRegression(max_iter=5000, warm_start=True), []
    for value in sorted(inverse_penalties):
        model = classifier.set_params(C=value) if task.target.classes else Ridge(alpha=1 / value)
        model.fit(x, y)
        weight = np.atleast_2d(model.coef_) / scaler.scale_
        bias = model.intercept_ - weight @ scaler.mean_
        if len(task.target.classes) == 2:
            weight, bias = _both_logits(weight, axis=0), _both_logits(bias, axis=0)
        head = Head(task.target, weight, bias)
        calibration = calibrate(task.target, head(tuning), task.truth[task.tuning])
        candidates.append((calibration.loss, value, head.calibrated(calibration)))
    _, value, head = min(candidates, key=lambda candidate: candidate[:2])
    return Fit(head(features), head, value)


def fit_trees(task: Task, used: np.ndarray, features: np.ndarray, seed: int) -> Fit:
    """Gradient-boosted trees, as many as help on `tuning`."""
    leaf = int(np.clip(len(used) // 20, 2, 20))
    # A column that is zero in nearly all rows cannot be split, and most columns of rare codes are.
    useful = np.count_nonzero(features[used], axis=0) >= leaf
    if not useful.any():
        return fit_constant(task, used)
    x, classes = features[:, useful], len(task.target.classes)
    # scikit-learn's stopping rule has an absolute tolerance, which a label in small units would fall below.
    unit = 1 if classes else task.truth[used].std() or 1
    y = task.truth if classes else task.truth / unit
    model = (HistGradientBoostingClassifier if classes else HistGradientBoostingRegressor)(
        **_TREES,
        min_samples_leaf=leaf,
        max_iter=_MOST_TREES,
        early_stopping=True,
        n_iter_no_change=_PATIENCE_IN_TREES,
        random_state=seed,
    )
    model.fit(x[used], y[used], X_val=x[task.tuning], y_val=y[task.tuning])
    outputs = (model.decision_function(x) if classes else model.predict(x) * unit).reshape(len(x), -1)
    if classes == 2:
        outputs = _both_logits(outputs, axis=1)
    return Fit(calibrate(task.target, outputs[task.tuning], task.truth[task.tuning])(outputs))


def fit_constant(task: Task, used: np.ndarray) -> Fit:
    return Fit(np.tile(task.constant(used), (len(task.truth), 1)))


def _both_logits(log_odds: np.ndarray, axis: int) -> np.ndarray:
    """scikit-learn gives one number for two classes."""
    return np.concatenate([np.zeros_like(log_odds), log_odds], axis=axis)
