import numpy as np
import polars as pl
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import average_precision_score, roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from lightning_ddpx.meds.bootstrap import resampled_scores, weighted_scores, with_interval
from lightning_ddpx.meds.probe import Probe

PENALTIES = [1e-3, 0.1, 10.0]


def probe(**changes):
    settings = {"held_out": True, "fractions": [1.0], "draws": 2, "inverse_penalties": PENALTIES, "resamples": 50}
    return Probe(**settings | changes, summary_codes=9, seed=0)


@pytest.fixture
def task():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(600, 12)) @ rng.normal(size=(12, 12))
    truth = x[:, 0] - x[:, 1] + 2 * rng.logistic(size=600) > 2
    splits = np.repeat(["train", "tuning", "held_out"], 200)
    return x, pl.DataFrame({"subject_id": range(600), "boolean_value": truth, "split": splits})


def test_weighted_scores_equal_scikit_learns_with_ties():
    rng = np.random.default_rng(0)
    truth, prediction, weights = rng.random(80) < 0.3, rng.integers(9, size=80) / 9, rng.integers(3, size=(80, 5))
    metrics = roc_auc_score, average_precision_score
    expected = [[metric(truth, prediction, sample_weight=column) for metric in metrics] for column in weights.T]
    np.testing.assert_allclose(weighted_scores(truth, prediction, weights), expected)


def test_intervals_have_delongs_width_and_repeated_rows_do_not_narrow_them():
    rng = np.random.default_rng(0)
    truth = np.arange(400) < 100
    prediction, subjects = truth + rng.normal(size=400), np.arange(400)
    wins = prediction[truth, None] > prediction[~truth]
    error = np.sqrt(wins.mean(axis=1).var() / 100 + wins.mean(axis=0).var() / 300)
    once, thrice = (
        with_interval(resampled_scores(truth.repeat(n), prediction.repeat(n)[None], subjects.repeat(n), 1000, 0)[:, 0])
        for n in (1, 3)
    )
    assert once["value"] == pytest.approx(wins.mean())
    assert once["high"] - once["low"] == pytest.approx(2 * 1.96 * error, rel=0.1)
    assert thrice == pytest.approx(once)


def test_the_probe_is_fitted_on_train_and_chosen_on_tuning(task):
    x, table = task
    y = table["boolean_value"].to_numpy()
    models = [make_pipeline(StandardScaler(), LogisticRegression(C=c)).fit(x[:200], y[:200]) for c in PENALTIES]
    best = max(models, key=lambda model: roc_auc_score(y[200:400], model.decision_function(x[200:400])))
    expected = best.predict_proba(x[400:])[:, 1]

    (_, ours, _, noise), probabilities = probe().compare({"ours": x, "noise": x[::-1]}, table)
    np.testing.assert_allclose(probabilities["held_out"], expected, atol=1e-6)
    assert (ours["split"], ours["inverse_penalties"]) == ("held_out", [best[-1].C])
    assert ours["auroc"]["value"] == pytest.approx(roc_auc_score(y[400:], expected))
    assert ours["auprc"]["value"] == pytest.approx(average_precision_score(y[400:], expected))
    assert noise["lead"]["auroc"]["value"] == pytest.approx(ours["auroc"]["value"] - noise["auroc"]["value"])
    assert noise["lead"]["auroc"]["low"] > 0


def test_held_out_shapes_no_choice(task):
    x, table = task
    flipped = table.with_columns(pl.col("boolean_value") ^ (pl.col("split") == "held_out"))
    before, after = (probe(fractions=[0.2]).compare({"x": x}, labels) for labels in (table, flipped))
    np.testing.assert_array_equal(before[1]["held_out"], after[1]["held_out"])
    assert before[0][1]["auroc"]["value"] == pytest.approx(1 - after[0][1]["auroc"]["value"])


def test_fractions_are_stratified_nested_and_keep_both_classes():
    truth = np.arange(200) < 20
    (tiny, _), (tenth, other), (half, _), (whole,) = (probe().subsets(truth, share) for share in (1e-6, 0.1, 0.5, 1))
    assert [(len(rows), truth[rows].sum()) for rows in (tiny, tenth, half, whole)] == [
        (2, 1),
        (20, 2),
        (100, 10),
        (200, 20),
    ]
    assert set(tenth) < set(half) and set(tenth) != set(other)


def test_labels_that_cannot_be_scored(task):
    table = task[1].with_columns(prediction_time=0)
    torn = pl.concat([table, table.head(1), table.tail(1).with_columns(~pl.col("boolean_value"))])
    with pytest.raises(ValueError, match=r"1 prediction times are labelled both true and false.* subject 599"):
        probe().check_labels(torn, "there")
    with pytest.raises(ValueError, match="there: the tuning split has 200 labels, of which 0 are true"):
        probe().check_labels(table.with_columns(pl.col("boolean_value") & (pl.col("split") != "tuning")), "there")
    with pytest.raises(ValueError, match="600 rows have none"):
        probe().check_labels(table.with_columns(boolean_value=None), "there")
