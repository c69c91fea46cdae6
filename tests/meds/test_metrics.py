import numpy as np
import polars as pl
import pytest
from scipy.special import expit, softmax
from sklearn import metrics

from lightning_ddpx.meds.supervised.bootstrap import resample, with_interval
from lightning_ddpx.meds.supervised.calibration import calibrate, calibration_curve
from lightning_ddpx.meds.supervised.metrics import Scorer
from lightning_ddpx.meds.supervised.target import Target

BOOLEAN = Target("boolean_value", (False, True))


def logits(log_odds):
    return np.stack([np.zeros_like(log_odds), log_odds], axis=1)


def assert_scores(target, labels, outputs, expected):
    weights = np.random.default_rng(1).integers(3, size=(len(labels), 4)).astype(float)
    scorer = Scorer(target, pl.Series(labels))
    wanted = [[expected[name](sample_weight=column) for name in scorer.metrics] for column in weights.T]
    np.testing.assert_allclose(scorer(outputs, weights), wanted)


def test_boolean_metrics_equal_scikit_learns_with_ties():
    rng = np.random.default_rng(0)
    truth, log_odds = rng.random(80) < 0.3, rng.integers(9, size=80) / 3 - 2
    expected = {
        "auroc": lambda **w: metrics.roc_auc_score(truth, log_odds, **w),
        "auprc": lambda **w: metrics.average_precision_score(truth, log_odds, **w),
        "brier": lambda **w: metrics.brier_score_loss(truth, expit(log_odds), **w),
    }
    assert_scores(BOOLEAN, truth, logits(log_odds), expected)


def test_class_metrics_equal_scikit_learns():
    rng = np.random.default_rng(0)
    truth, outputs = rng.integers(2, 6, size=120), rng.normal(size=(120, 4))
    risks, called = softmax(outputs, axis=1), outputs.argmax(axis=1) + 2
    expected = {
        "auroc": lambda **w: metrics.roc_auc_score(truth, risks, multi_class="ovr", **w),
        "accuracy": lambda **w: metrics.accuracy_score(truth, called, **w),
        "f1": lambda **w: metrics.f1_score(truth, called, average="macro", **w),
        "brier": lambda **w: metrics.brier_score_loss(truth, risks, **w),
        "kappa": lambda **w: metrics.cohen_kappa_score(truth, called, weights="quadratic", **w),
        "mae": lambda **w: metrics.mean_absolute_error(truth, called, **w),
    }
    assert_scores(Target("integer_value", (2, 3, 4, 5)), truth, outputs, expected)
    assert_scores(Target("categorical_value", tuple("2345")), truth.astype(str), outputs, expected)


def test_float_metrics_equal_scikit_learns():
    truth, prediction = 1e9 + np.random.default_rng(0).normal(size=(2, 50))
    expected = {
        "r2": lambda **w: metrics.r2_score(truth, prediction, **w),
        "rmse": lambda **w: metrics.root_mean_squared_error(truth, prediction, **w),
        "mae": lambda **w: metrics.mean_absolute_error(truth, prediction, **w),
    }
    assert_scores(Target("float_value", ()), truth, prediction[:, None], expected)


def test_a_class_that_training_lacked_counts_as_wrong_and_one_class_has_no_auroc():
    scorer = Scorer(Target("categorical_value", ("a", "b")), pl.Series(["a", "new"]))
    (scores,) = scorer(np.array([[99.0, 0], [0, 99]]), np.ones((2, 1)))
    assert dict(zip(scorer.metrics, scores, strict=True)) == pytest.approx(
        {"auroc": 1, "accuracy": 0.5, "f1": 0.5, "brier": 1}
    )
    alike = Scorer(BOOLEAN, pl.Series([True, True]))
    scores = resample(lambda weights: alike(np.eye(2), weights), np.arange(2), 20, 0)
    assert with_interval(scores[:, 0]) == {"value": None, "low": None, "high": None}


def test_intervals_have_delongs_width_and_repeated_rows_do_not_narrow_them():
    truth = np.arange(400) < 100
    prediction, subjects = truth + np.random.default_rng(0).normal(size=400), np.arange(400)
    wins = prediction[truth, None] > prediction[~truth]
    error = np.sqrt(wins.mean(axis=1).var() / 100 + wins.mean(axis=0).var() / 300)

    def interval(n):
        scorer, outputs = Scorer(BOOLEAN, pl.Series(truth.repeat(n))), logits(prediction.repeat(n))
        return with_interval(resample(lambda weights: scorer(outputs, weights), subjects.repeat(n), 1000, 0)[:, 0])

    once = interval(1)
    assert once["value"] == pytest.approx(wins.mean())
    assert once["high"] - once["low"] == pytest.approx(2 * 1.96 * error, rel=0.1)
    assert interval(3) == pytest.approx(once)


@pytest.mark.parametrize(("scale", "shift"), [(0.1, -2), (4, 1)])
def test_calibration_recovers_the_true_risks(scale, shift):
    rng = np.random.default_rng(0)
    log_odds = 1.5 * rng.normal(size=20_000) - 2
    truth, outputs = (rng.random(20_000) < expit(log_odds)).astype(int), logits(scale * log_odds + shift)
    calibrated = calibrate(BOOLEAN, outputs, truth)(outputs)
    np.testing.assert_allclose(softmax(calibrated, axis=1)[:, 1], expit(log_odds), atol=0.02)
    before, after = (
        max(abs(point["predicted"] - point["observed"]) for point in calibration_curve(BOOLEAN, one, truth))
        for one in (outputs, calibrated)
    )
    assert after < 0.025 < 0.1 < before


@pytest.mark.parametrize("truth", [[0, 0, 1, 1], [1, 1, 0, 0]])
def test_a_tiny_tuning_split_neither_makes_risks_certain_nor_turns_them_round(truth):
    assert 0.4 < calibrate(BOOLEAN, logits(np.array([-2.0, -1, 1, 2])), np.array(truth)).scale < 2
