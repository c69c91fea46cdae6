import json
import shutil
from pathlib import Path

import polars as pl
import pytest
from sklearn.metrics import roc_auc_score

from tests.programs import output_of

QUICK = ["probe.fractions=[0.2,1]", "probe.draws=2", "probe.inverse_penalties=[0.01,1]", "probe.resamples=50"]


@pytest.fixture(scope="module")
def probe(run, pretrained, labelled):
    def results(*overrides, ranks=1):
        inputs = [f"ckpt_path='{pretrained.checkpoint_path}'", f"data.root={labelled[0]}", f"data.labels={labelled[1]}"]
        done = run("task=probe", *inputs, *QUICK, f"trainer.devices={ranks}", *overrides)
        return done, json.loads((done.folder / "probe.json").read_text())["results"]

    return results


def test_it_reports_three_kinds_of_features_and_writes_what_it_scored(probe, labelled):
    done, results = probe("probe.held_out=true", ranks=2)
    by_key = {(result["split"], result["labels"], result["features"]): result["auroc"] for result in results}
    assert set(by_key) == {
        (split, labels, features)
        for split in ("tuning", "held_out")
        for labels in (64, 320)
        for features in ("pretrained", "untrained", "summaries")
    }
    assert all(score["low"] < score["value"] < score["high"] for score in by_key.values())
    assert by_key["held_out", 320, "pretrained"]["value"] > 0.7
    assert done.output.count("held_out, with 95% intervals") == 1
    assert "WARNING" not in done.output and json.loads((done.folder / "probe.json").read_text())["warnings"] == []
    assert (done.folder / "probe.png").read_bytes().startswith(b"\x89PNG")

    predictions = pl.read_parquet(done.folder / "predictions/held_out.parquet")
    labels = pl.read_parquet(labelled[1] / "0.parquet").filter(pl.col("subject_id") % 10 == 9)
    assert predictions[:, :3].equals(labels)
    assert predictions[:, 3:].schema == {
        "predicted_boolean_value": pl.Boolean,
        "predicted_boolean_probability": pl.Float32,
    }
    score = roc_auc_score(labels["boolean_value"], predictions["predicted_boolean_probability"])
    assert score == pytest.approx(by_key["held_out", 320, "pretrained"]["value"])


def test_held_out_labels_are_not_needed_unless_asked_for(probe, labelled, tmp_path):
    hidden = pl.when(pl.col("subject_id") % 10 != 9).then("boolean_value")
    pl.read_parquet(labelled[1] / "0.parquet").with_columns(hidden).write_parquet(tmp_path / "0.parquet")
    done, results = probe(f"data.labels={tmp_path}")
    assert results == probe()[1] and {result["split"] for result in results} == {"tuning"}
    assert [path.name for path in (done.folder / "predictions").iterdir()] == ["tuning.parquet"]
    with pytest.raises(SystemExit, match="40 rows have none"):
        probe(f"data.labels={tmp_path}", "probe.held_out=true")


def test_another_train_split_is_said_beside_the_scores(probe, labelled, tmp_path):
    path = shutil.copytree(labelled[0], tmp_path / "meds") / "metadata/subject_splits.parquet"
    pl.read_parquet(path).with_columns(pl.col("split").reverse()).write_parquet(path)
    done, _ = probe(f"data.root={tmp_path}/meds", "probe.fractions=[1]")
    report = json.loads((done.folder / "probe.json").read_text())
    assert report["same_train_split"] is False and "may have seen the subjects" in report["warnings"][0]
    assert f"WARNING: {report['warnings'][0]}" in done.output


def test_the_untrained_baseline_is_the_encoder_that_training_began_with(probe, run, labelled):
    still = run(
        f"data.root={labelled[0]}", "trainer.devices=1", "trainer.max_steps=1", "model.optimizer.lr=0", "seed=5"
    )
    _, (trained, untrained, _) = probe(f"ckpt_path='{still.checkpoint_path}'", "probe.fractions=[1]")
    assert trained["auprc"] == untrained["auprc"]
    assert untrained["lead"]["auroc"] == {"value": 0, "low": 0, "high": 0}


def test_the_fine_tuning_example_learns(pretrained, labelled, tmp_path):
    example = Path(__file__).parents[2] / "examples" / "meds_finetuning.py"
    output = output_of([example, pretrained.checkpoint_path, *labelled], tmp_path)
    assert float(output.rpartition("tuning_auroc:")[2]) > 0.65
