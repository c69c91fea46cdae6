import json
import shutil
from pathlib import Path

import polars as pl
import pytest
from sklearn.metrics import roc_auc_score

from tests.cli.conftest import command_here
from tests.meds.folders import real_folder
from tests.programs import output_of

QUICK = ["probe.fractions=[0.2,1]", "probe.draws=2", "probe.inverse_penalties=[0.01,1]", "probe.resamples=50"]


@pytest.fixture(scope="module")
def probe(run, pretrained, labelled):
    def results(*overrides, ranks=1):
        inputs = [f"ckpt_path='{pretrained.checkpoint_path}'", f"data.root={labelled[0]}", f"data.labels={labelled[1]}"]
        done = run("task=probe", *inputs, *QUICK, f"trainer.devices={ranks}", *overrides)
        return done, json.loads((done.folder / "probe.json").read_text())["results"]

    return results


def test_it_reports_each_model_and_writes_what_it_scored(probe, labelled):
    done, results = probe("probe.held_out=true", ranks=2)
    by_key = {(result["split"], result["labels"], result["features"]): result["auroc"] for result in results}
    assert set(by_key) == {
        (split, labels, features)
        for split in ("tuning", "held_out")
        for labels in (64, 320)
        for features in ("pretrained", "untrained", "summaries", "trees")
    }
    assert all(score["low"] < score["value"] < score["high"] for score in by_key.values())
    assert by_key["held_out", 320, "pretrained"]["value"] > 0.7
    assert done.output.count("held_out, with 95% intervals") == 1
    report = json.loads((done.folder / "probe.json").read_text())
    assert report["labels"] == str(labelled[1]) and report["checkpoint"].endswith("last.ckpt")
    assert all(f"WARNING: {warning}" in done.output for warning in report["warnings"])
    assert ["too few" in warning for warning in report["warnings"] if "grid's edge" not in warning] == [True, True]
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
    _, (trained, untrained, *_) = probe(f"ckpt_path='{still.checkpoint_path}'", "probe.fractions=[1]")
    assert trained["auprc"] == untrained["auprc"]
    assert untrained["lead"]["auroc"] == {"value": 0, "low": 0, "high": 0}


def test_the_fine_tuning_example_learns(pretrained, labelled, tmp_path):
    example = Path(__file__).parents[2] / "examples" / "meds_finetuning.py"
    output = output_of([example, pretrained.checkpoint_path, *labelled], tmp_path)
    assert float(output.rpartition("tuning_auroc:")[2]) > 0.65


def test_the_summaries_do_not_depend_on_the_codes_that_the_encoder_knows(probe, labelled, tmp_path):
    for shard in shutil.copytree(labelled[0], tmp_path / "meds").glob("data/*/*.parquet"):
        pl.read_parquet(shard).with_columns(pl.col("code").str.replace("LAB//", "LAB//X")).write_parquet(shard)
    (_, before), (done, after) = (
        probe(f"data.root={root}", "probe.fractions=[1]") for root in (labelled[0], tmp_path / "meds")
    )
    assert [result["auroc"] for result in after[2:]] == [result["auroc"] for result in before[2:]]
    assert after[0]["auroc"]["value"] < before[0]["auroc"]["value"]
    assert "of the events in tuning have codes that the model does not know" in done.output


def test_repeated_rows_change_no_score(probe, labelled, tmp_path):
    labels = pl.read_parquet(labelled[1] / "0.parquet").filter(pl.col("subject_id") % 10 != 9)
    pl.concat([labels, labels.filter("boolean_value")]).write_csv(tmp_path / "labels.csv")
    done, results = probe(f"data.labels={tmp_path}/labels.csv", "probe.fractions=[1]")
    assert results == probe("probe.fractions=[1]")[1]
    assert f"WARNING: {labels['boolean_value'].sum()} label rows repeat another" in done.output


def test_a_second_task_moves_the_first_aside(pretrained, labelled, tmp_path):
    pl.read_parquet(labelled[1] / "0.parquet").with_columns(~pl.col("boolean_value")).write_csv(tmp_path / "other.csv")
    task = ["task=probe", f"ckpt_path='{pretrained.checkpoint_path}'", f"data.root={labelled[0]}", "output_dir=out"]
    task += [*QUICK, "probe.fractions=[1]", "trainer.devices=1"]

    def files(folder):
        return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("[!.]*.*")}

    assert not any("moved" in command_here(tmp_path, *task, f"data.labels={labelled[1]}") for _ in range(2))
    first = files(tmp_path / "out")
    assert "WARNING: output_dir held the outputs" in command_here(tmp_path, *task, "data.labels=other.csv")
    assert files(tmp_path / "out/earlier/probe_outcome") == first and len(first) == 5


def test_on_eicu_age_is_seen_and_risks_beat_a_constant(run, tmp_path):
    root = real_folder("eicu_demo_meds")
    births = pl.scan_parquet(root / "data/**/*.parquet").filter(code="MEDS_BIRTH").collect()
    rows = pl.read_parquet(root / "labels/hospital_mortality/**/*.parquet").join(births, on="subject_id")
    is_old = (pl.col("prediction_time") - pl.col("time")).dt.total_days() > 65 * 365.25
    rows.select("subject_id", "prediction_time", boolean_value=is_old).write_parquet(tmp_path / "old.parquet")
    settings = [f"data.root='{root}'", "trainer.devices=1"]
    settings += [
        f"ckpt_path='{run(*settings).checkpoint_path}'",
        "task=probe",
        "probe.held_out=true",
        "probe.fractions=[1]",
    ]

    def held_out(labels, metric):
        report = json.loads((run(*settings, f"data.labels='{labels}'").folder / "probe.json").read_text())
        results = (one for one in report["results"] + report["constant"] if one["split"] == "held_out")
        return {result["features"]: result[metric]["value"] for result in results}

    auroc, brier = held_out(tmp_path / "old.parquet", "auroc"), held_out(root / "labels/hospital_mortality", "brier")
    assert min(auroc["pretrained"], auroc["summaries"], auroc["trees"]) > 0.95
    assert brier["pretrained"] < 0.95 * brier["constant"]
