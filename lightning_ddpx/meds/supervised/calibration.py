"""Make predicted risks agree with how often things happen, and show whether they do."""

from dataclasses import dataclass

import numpy as np
from scipy.optimize import minimize
from scipy.special import softmax

from lightning_ddpx.meds.supervised.target import Target

# A normal prior on the log of the scale and on each shift, so that a tuning split of a dozen rows moves little.
_PRIOR_DEVIATION = 0.5
_MOST_BINS, _FEWEST_ROWS_IN_A_BIN = 10, 20


@dataclass(frozen=True)
class Calibration:
    """Outputs become `scale * outputs + shift`. The scale is positive, so boolean risks keep their order."""

    scale: float
    shift: np.ndarray
    loss: float  # of the rows that it was fitted on, with the prior's penalty

    def __call__(self, outputs: np.ndarray) -> np.ndarray:
        return self.scale * outputs + self.shift


def calibrate(target: Target, outputs: np.ndarray, truth: np.ndarray) -> Calibration:
    """Platt scaling, with a shift for each class. Floats are left as they are."""
    if not target.classes:
        return Calibration(1.0, np.zeros(1), target.loss(outputs, truth))
    # Scaling about the mean leaves the prevalence to the shifts.
    centre = outputs.mean(axis=0)
    spread, is_true = outputs - centre, truth[:, None] == np.arange(len(centre))
    precision = 1 / (_PRIOR_DEVIATION**2 * len(truth))

    def loss_and_gradient(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        scaled = np.exp(parameters[0]) * spread
        logits = scaled + centre + parameters[1:]
        error = (softmax(logits, axis=1) - is_true) / len(truth)
        gradient = np.append((error * scaled).sum(), error.sum(axis=0)) + precision * parameters
        return target.loss(logits, truth) + precision * (parameters @ parameters) / 2, gradient

    best = minimize(loss_and_gradient, np.zeros(1 + len(centre)), jac=True, method="BFGS", options={"gtol": 1e-8})
    scale = float(np.exp(best.x[0]))
    return Calibration(scale, best.x[1:] + (1 - scale) * centre, float(best.fun))


def calibration_curve(target: Target, outputs: np.ndarray, truth: np.ndarray) -> list[dict[str, float]]:
    """The mean `predicted` and `observed` in equal bins of rising prediction.

    With more than two classes, these are the likeliest class's probability and how often it is right.
    """
    if not target.classes:
        predicted, observed = outputs[:, 0], truth
    elif len(target.classes) == 2:
        predicted, observed = softmax(outputs, axis=1)[:, 1], truth == 1
    else:
        predicted, observed = softmax(outputs, axis=1).max(axis=1), truth == outputs.argmax(axis=1)
    bins = np.array_split(
        np.argsort(predicted, kind="stable"), np.clip(len(truth) // _FEWEST_ROWS_IN_A_BIN, 1, _MOST_BINS)
    )
    return [
        {"predicted": float(predicted[rows].mean()), "observed": float(observed[rows].mean()), "rows": len(rows)}
        for rows in bins
    ]
