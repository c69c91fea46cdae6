import json
import shlex
import shutil
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import yaml
from polars.testing import assert_frame_equal

from tests.cli.conftest import command_here

QUICK = ["probe.inverse_penalties=[0.1]", "probe.resamples=20", "trainer.devices=1"]
TRUE, NOISE = pl.col("boolean_value"), pl.col("subject_id") % 3 == 0
KINDS = {
    "boolean_value": TRUE,
    "integer_value": TRUE * 10 + NOISE,
    "categorical_value": pl.when(TRUE).then(pl.lit("ill")).when(NOISE).then(pl.lit("")).otherwise(pl.lit("well")),
    "float_value": TRUE * 10.0 + NOISE,
}


@pytest.fixture(scope="module")
def probe(run, pretrained, labelled):
    def fitted(labels, *overrides):
        inputs = [f"ckpt_path='{pretrained.checkpoint_path}'", f"data.root={labelled[0]}", f"data.labels={labels}"]
        return run("task=probe", *inputs, *QUICK, "probe.fractions=[1]", "probe.held_out=true", *overrides).folder

    return fitted


@pytest.fixture(scope="module")
def model(probe, labelled):
    return f"ckpt_path='{probe(labelled[1]) / 'checkpoints/probe.ckpt'}'"


def predict(run, *overrides):
    done = run("task=predict", *overrides, *QUICK[1:])
    return pl.read_parquet(done.folder / "predictions.parquet"), json.loads((done.folder / "predict.json").read_text())


@pytest.mark.parametrize("column", KINDS)
def test_a_kept_probe_gives_what_it_gave_with_its_own_window(run, probe, labelled, tmp_path, column):
    labels = pl.read_parquet(labelled[1] / "0.parquet").select(
        "subject_id", "prediction_time", KINDS[column].alias(column)
    )
    labels.write_parquet(tmp_path / "0.parquet")
    folder = probe(tmp_path, "data.lookback_hours=30", "data.max_events=50", "data.keep=latest")
    table, report = predict(
        run, f"ckpt_path='{folder}/checkpoints/probe.ckpt'", f"data.root={labelled[0]}", f"data.labels={tmp_path}"
    )
    risks = pl.col("^predicted_boolean_probability$").cast(pl.Float64)
    assert_frame_equal(table, pl.read_parquet(folder / "predictions/held_out.parquet").with_columns(risks))
    assert table[:, :3].equals(labels.filter(pl.col("subject_id") % 10 == 9))
    more = {"boolean_value": ["predicted_boolean_probability"], "float_value": []}.get(
        column, ["predicted_probabilities"]
    )
    assert table.columns[3:] == [f"predicted_{column}", *more]
    if more == ["predicted_probabilities"]:
        probabilities = np.array(table["predicted_probabilities"].to_list())
        np.testing.assert_allclose(probabilities.sum(axis=1), 1, atol=1e-6)
        assert [report["classes"][i] for i in probabilities.argmax(axis=1)] == table[f"predicted_{column}"].to_list()
    loss, probed = "rmse" if column == "float_value" else "brier", json.loads((folder / "probe.json").read_text())
    assert report["results"][0][loss] == pytest.approx(probed["results"][4][loss])
    assert report["constant"][0][loss] == probed["constant"][1][loss]
    assert report["results"][0][loss]["value"] < report["constant"][0][loss]["value"]


def test_a_new_cohort_needs_neither_splits_nor_outcomes(run, refusal, model, labelled, tmp_path):
    expected, report = predict(
        run, model, f"data.root={labelled[0]}", f"data.labels={labelled[1]}", "predict.split=tuning"
    )
    assert "fitted or chosen on" in report["warnings"][0]
    (tmp_path / "meds/data").mkdir(parents=True)
    shutil.copy(labelled[0] / "data/tuning/0.parquet", tmp_path / "meds/data")
    expected.select("subject_id", "prediction_time").write_csv(tmp_path / "rows.csv")
    table, report = predict(
        run, model, f"data.root={tmp_path}/meds", f"data.labels={tmp_path}/rows.csv", "predict.split=all"
    )
    assert_frame_equal(table, expected.with_columns(boolean_value=pl.lit(None, pl.Boolean)))
    assert "results" not in report and "another cohort" in report["warnings"][0]
    assert report["warnings"][-1].startswith("Nothing is scored")
    assert "set predict.split=all" in refusal("task=predict", model, "data.root=meds")


def test_what_makes_predictions_doubtful_is_said(run, model, labelled, tmp_path):
    def warnings(root, *overrides):
        found = predict(run, model, f"data.root={root}", f"data.labels={labelled[1]}", *overrides)[1]["warnings"]
        return [warning for warning in found if "too few" not in warning]

    assert warnings(labelled[0]) == []
    assert "was None when the head was fitted" in warnings(labelled[0], "data.lookback_hours=40")[0]
    root = shutil.copytree(labelled[0], tmp_path / "meds")
    pl.read_parquet(shard := root / "data/held_out/0.parquet").filter(pl.col("code") != "LAB//3").write_parquet(shard)
    (absent,) = warnings(root)
    assert absent.startswith("Almost no row has 1 of the") and absent.endswith("'LAB//3'.")
    swapped = pl.col("split").replace({"tuning": "held_out", "held_out": "tuning"})
    pl.read_parquet(path := root / "metadata/subject_splits.parquet").with_columns(swapped).write_parquet(path)
    assert "as those of its probing. Unless this is another cohort, the model may have seen" in warnings(root)[1]


def test_what_cannot_be_predicted(refusal, model, pretrained, labelled, tmp_path):
    labels = pl.read_parquet(labelled[1] / "0.parquet")
    labels.rename({"boolean_value": "integer_value"}).write_parquet(tmp_path / "other.parquet")
    labels.head(3).write_parquet(tmp_path / "train.parquet")
    task = ["task=predict", f"data.root={labelled[0]}"]
    assert "an encoder but no head" in refusal(*task, f"ckpt_path='{pretrained.checkpoint_path}'")
    assert "other.parquet has `integer_value`" in refusal(*task, model, "data.labels=other.parquet")
    assert "No row belongs to the held_out split" in refusal(*task, model, "data.labels=train.parquet")


def test_the_meds_dev_commands_lead_to_predictions(labelled, tmp_path):
    commands = yaml.safe_load((Path(__file__).parents[2] / "examples/meds_dev/model.yaml").read_text())["commands"]
    fields = {"dataset_dir": labelled[0], "labels_dir": labelled[1], "split": "held_out"}
    for stage, mode in (("unsupervised", "train"), ("supervised", "train"), ("supervised", "predict")):
        fields |= {"model_initialization_dir": fields.get("output_dir"), "output_dir": tmp_path / f"{stage} {mode}"}
        program, *arguments = shlex.split(commands[stage][mode].format(**fields))
        assert program == "lightning-ddpx"
        command_here(tmp_path, *arguments, "trainer.max_epochs=2", *QUICK)
    table = pl.read_parquet(fields["output_dir"] / "predictions.parquet")
    assert table.height == 40
    assert table.schema == {  # the only types that MEDS-DEV's meds-evaluation, 0.0.3, takes
        "subject_id": pl.Int64,
        "prediction_time": pl.Datetime("us"),
        "boolean_value": pl.Boolean,
        "predicted_boolean_value": pl.Boolean,
        "predicted_boolean_probability": pl.Float64,
    }
