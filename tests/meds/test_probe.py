import numpy as np
import polars as pl
import pytest
from scipy.special import softmax
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import average_precision_score, roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from lightning_ddpx.meds.supervised.learners import fit_linear, fit_trees
from lightning_ddpx.meds.supervised.probe import Probe
from lightning_ddpx.meds.supervised.task import Task, splits_to_use

PENALTIES = [1e-3, 0.1, 10.0]
PROBE = Probe(held_out=True, fractions=[1], draws=2, inverse_penalties=PENALTIES, resamples=50, summary_codes=9, seed=0)
RNG = np.random.default_rng(0)
X = RNG.normal(size=(600, 12)) @ RNG.normal(size=(12, 12))
SIGNAL = X[:, 0] - X[:, 1] + 2 * RNG.logistic(size=600)
LABELS = {
    "boolean_value": SIGNAL > 2,
    "integer_value": np.digitize(SIGNAL, [-2, 2]) * 5,
    "categorical_value": np.array(["low", "middle", "high"])[np.digitize(SIGNAL, [-2, 2])],
    "float_value": SIGNAL * 1e-6,
}
TRAIN = np.arange(200)


def task_of(column, labels=None, **columns):
    table = {"subject_id": range(600), "prediction_time": 0, "split": np.repeat(splits_to_use(True), 200)}
    table[column] = LABELS[column] if labels is None else labels
    return Task(pl.DataFrame(table | columns), column, splits_to_use(True), "there")


def compare(task, embeddings, fraction=1):
    subsets = task.subsets(fraction, 2, 0)
    fits = PROBE.fit(task, subsets, embeddings, X)
    return fits, *PROBE.compare(task, fits, subsets, fraction)


def test_the_probe_is_a_calibrated_regression_on_train():
    y = LABELS["boolean_value"]
    fits, results, _ = compare(task_of("boolean_value"), {"ours": X, "noise": X[::-1]})
    ours, noise = (
        result for result in results if result["split"] == "held_out" and result["features"] in ("ours", "noise")
    )
    model = make_pipeline(StandardScaler(), LogisticRegression(C=ours["inverse_penalties"][0])).fit(X[:200], y[:200])
    risk, expected = softmax(fits["ours"][0].outputs, axis=1)[:, 1], model.decision_function(X)
    assert np.corrcoef(np.log(risk / (1 - risk)), expected)[0, 1] > 0.9999
    assert risk[200:400].mean() == pytest.approx(y[200:400].mean(), abs=0.005)
    assert ours["auroc"]["value"] == pytest.approx(roc_auc_score(y[400:], risk[400:]))
    assert ours["auprc"]["value"] == pytest.approx(average_precision_score(y[400:], risk[400:]))
    assert noise["lead"]["auroc"]["value"] == pytest.approx(ours["auroc"]["value"] - noise["auroc"]["value"])
    assert noise["lead"]["auroc"]["low"] > 0


def test_floats_get_the_ridge_regression_with_the_least_error_on_tuning():
    y = LABELS["float_value"]
    candidates = [make_pipeline(StandardScaler(), Ridge(1 / c)).fit(X[:200], y[:200]).predict(X) for c in PENALTIES]
    expected = min(candidates, key=lambda prediction: np.square(prediction - y)[200:400].mean())
    np.testing.assert_allclose(fit_linear(task_of("float_value"), TRAIN, X, PENALTIES).outputs[:, 0], expected)


@pytest.mark.parametrize("column", LABELS)
def test_every_model_beats_a_constant_and_held_out_shapes_none(column):
    fits, results, constant = compare(task_of(column), {}, 0.5)
    loss = "rmse" if column == "float_value" else "brier"
    assert all(result[loss]["value"] < 0.95 * constant[1][loss]["value"] for result in results[2:])
    others, *_ = compare(task_of(column, np.append(LABELS[column][:400], LABELS[column][:200])), {}, 0.5)
    for name, draws in fits.items():
        np.testing.assert_array_equal([fit.outputs for fit in draws], [fit.outputs for fit in others[name]])


def test_trees_learn_what_no_line_can():
    y = np.abs(X[:, 0]) > np.median(np.abs(X[:, 0]))
    task = task_of("boolean_value", y)
    line, trees = (
        roc_auc_score(y[400:], np.diff(fit.outputs[400:]))
        for fit in (fit_linear(task, TRAIN, X, PENALTIES), fit_trees(task, TRAIN, X, 0))
    )
    assert line < 0.7 and trees > 0.95


def test_a_penalty_on_the_grids_edge_is_said():
    results = [
        {"features": name, "split": "tuning", "labels": 9, "inverse_penalties": chosen}
        for name, chosen in {"inside": [0.1, 0.1, 10], "edge": [10, 10, 0.1], "trees": []}.items()
    ]
    (warning,) = PROBE.check_penalties(results)
    assert "at the largest of probe.inverse_penalties (10), for edge with 9 labels." in warning


def test_fractions_are_stratified_nested_and_keep_both_classes():
    truth = np.arange(600) % 10 == 0
    task = task_of("boolean_value", truth)
    (tiny, _), (tenth, other), (half, _), (whole,) = (task.subsets(share, 2, 0) for share in (1e-6, 0.1, 0.5, 1))
    counts = [(len(rows), truth[rows].sum()) for rows in (tiny, tenth, half, whole)]
    assert counts == [(2, 1), (20, 2), (100, 10), (200, 20)]
    assert set(tenth) < set(half) and set(tenth) != set(other)


def test_few_positive_subjects_and_new_classes_are_said():
    assert task_of("boolean_value").warnings() == []
    rows = np.arange(600)
    repeated = task_of("boolean_value", rows % 200 < 60, subject_id=rows // 2, prediction_time=rows)
    assert repeated.warnings()[1].startswith("held_out has only 30 positive subjects, which is too few")
    new = task_of("integer_value", np.where(rows == 300, 7, rows % 2))
    assert new.warnings() == ["tuning has classes that no train label has, whose rows all count as wrong: [7]."]
    assert 300 not in new.tuning


@pytest.mark.parametrize(
    ("column", "labels", "more", "message"),
    [
        (
            "boolean_value",
            np.arange(600) % 2 == 0,
            {"subject_id": [0, *range(599)]},
            "1 prediction times are labelled both true and false.* subject 0",
        ),
        ("boolean_value", np.arange(600) < 100, {}, "the tuning split has 200 labels, of which 0 are true"),
        ("boolean_value", [None, *LABELS["boolean_value"][1:].tolist()], {}, "1 rows have none"),
        ("float_value", np.ones(600), {}, "needs at least two different values"),
        ("integer_value", np.arange(600), {}, "200 classes.* For a count, use `float_value`"),
    ],
)
def test_labels_that_cannot_be_scored(column, labels, more, message):
    with pytest.raises(ValueError, match=f"there: .*{message}"):
        task_of(column, labels, **more)
