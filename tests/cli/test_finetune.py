import json
import shutil

import numpy as np
import polars as pl
import pytest
import torch
from torch import nn

from lightning_ddpx.meds import LabelWindows, load_encoder
from tests.cli.conftest import OWN_CONFIGS, command_here
from tests.oracles import assert_same

QUICK = ["task=finetune", "finetune.baselines=false", "probe.resamples=20"]


def report_of(folder):
    return json.loads((folder / "finetune.json").read_text())


def model_of(folder):
    saved = torch.load(folder / "checkpoints/best.ckpt", weights_only=True)
    return {**saved["state_dict"], **{name: saved["meds"]["head"][name] for name in ("weight", "bias")}}


@pytest.fixture(scope="module")
def task(labelled):
    """320 train rows, so that batches of 159 end with one of two: too few for three ranks."""
    inputs = [f"data.root={labelled[0]}", f"data.labels={labelled[1]}", "data.batch_size=159"]
    return [*QUICK, *inputs, "experiment=exact", "model.encoder.width=32", "trainer.max_epochs=3"]


@pytest.fixture(scope="module")
def alone(run, task):
    return run(*task, "trainer.devices=1", "strategy=ddp")


@pytest.mark.parametrize(
    "layout",
    [
        "trainer.devices=3 strategy.shard_optimizer=true",
        "trainer.devices=2 strategy.start_method=fork finetune.held_out=true",
    ],
)
def test_any_number_of_ranks_trains_and_scores_what_one_does(run, task, alone, layout):
    done = run(*task, *layout.split())
    assert_same(model_of(done.folder), model_of(alone.folder), 1e-8)
    assert_same(report_of(done.folder)["history"], report_of(alone.folder)["history"], 1e-9)


def test_the_steps_are_those_of_a_plain_loop_and_the_average_is_theirs(run, task, pretrained, labelled):
    plain = ["finetune.dropout=0", "finetune.drop_code=0", "finetune.weight_decay=0", "finetune.average_epochs=2"]
    plain += ["finetune.encoder_lr=0.01", "finetune.head_lr=0.01", "data.batch_size=320", "trainer.devices=1"]
    done = run(*task, *plain, f"ckpt_path='{pretrained.checkpoint_path}'")

    encoder, vocabulary = load_encoder(pretrained.checkpoint_path)
    train, tuning = (
        LabelWindows(labelled[0], vocabulary, labelled[1], splits=[split]) for split in ("train", "tuning")
    )

    def embed(windows, step=1):
        return encoder(windows.collate([windows[row] for row in range(0, len(windows), step)])["events"])

    def loss(windows):
        return nn.functional.cross_entropy(
            head(embed(windows) / size), windows.table["boolean_value"].to_torch().long()
        )

    size, head = float(f"{embed(train, 5).square().mean().sqrt():.2g}"), nn.Linear(32, 2)
    share = train.table["boolean_value"].mean()
    head.load_state_dict({"weight": torch.zeros(2, 32), "bias": torch.tensor(np.log([1 - share, share]))})
    parameters = list(nn.ModuleList([encoder, head]).double().parameters())
    optimizer, weights = torch.optim.Adam(parameters, lr=0.01), []
    for _ in range(3):
        optimizer.zero_grad()
        loss(train).backward()
        optimizer.step()
        weights.append(nn.utils.parameters_to_vector(parameters).detach())
    expected = {"step": 3, "trained": loss(tuning).item()}
    nn.utils.vector_to_parameters((weights[0] + weights[1]) / 4 + weights[2] / 2, parameters)
    assert report_of(done.folder)["history"][-1] == pytest.approx(
        {**expected, "averaged": loss(tuning).item()}, abs=1e-6
    )


def test_it_stops_on_tuning_keeps_the_best_weights_and_reports_the_baselines(run, task, pretrained):
    settings = [*task, f"ckpt_path='{pretrained.checkpoint_path}'", "trainer.devices=1", "finetune.patience=2"]
    settings += ["finetune.encoder_lr=0.02", "finetune.head_lr=0.02", "finetune.dropout=0", "finetune.drop_code=0"]
    done = run(*settings, "trainer.max_epochs=99", "finetune.baselines=true", "probe.inverse_penalties=[0.1]")
    report = report_of(done.folder)
    losses = [min(entry["trained"], entry["averaged"]) for entry in report["history"]]
    assert np.argmin(losses) == len(losses) - 3 and report["kept"]["tuning_loss"] == min(losses)
    assert [result["features"] for result in report["results"]] == ["finetuned", "summaries", "trees"]
    assert {result["split"] for result in report["results"]} == {"tuning"} and report["results"][0]["auroc"][
        "value"
    ] > 0.7
    shorter = run(*settings, f"trainer.max_epochs={len(losses) - 2}")
    assert_same(model_of(shorter.folder), model_of(done.folder), 0)
    assert "still falling" in shorter.output and "still falling" not in done.output


def test_an_interrupted_run_goes_on_and_a_finished_one_stays(task, alone, refusal, tmp_path):
    settings = [*OWN_CONFIGS, *task, "trainer.devices=1", "resume=auto", "output_dir=out"]
    with pytest.raises(SystemExit) as stop:
        command_here(tmp_path, *settings, "trainer.callbacks={_target_:own_parts.Kill,step:3,name:SIGTERM}")
    assert stop.value.code == 143 and not (tmp_path / "out/checkpoints/best.ckpt").exists()
    assert "finetune.head_lr=0.001 (now 0.1)" in refusal(*settings, "finetune.head_lr=0.1")
    for _ in range(2):
        assert "Resuming" in command_here(tmp_path, *settings)
        assert_same(model_of(tmp_path / "out"), model_of(alone.folder), 1e-9)
        assert_same(report_of(tmp_path / "out")["history"], report_of(alone.folder)["history"], 1e-9)


def test_a_resume_is_refused_after_its_inputs_or_settings_have_changed(task, pretrained, labelled, refusal, tmp_path):
    checkpoint, labels = pretrained.checkpoint, pl.read_parquet(labelled[1] / "0.parquet")
    torch.save(checkpoint, tmp_path / "x.ckpt")
    labels.write_parquet(tmp_path / "0.parquet")
    plain = [*task, "ckpt_path=x.ckpt", "data.labels=0.parquet", "trainer.devices=1", "resume=auto", "output_dir=out"]
    settings = [*plain, "model.dropout=0.3", "trainer.accumulate_grad_batches=2"]
    command_here(tmp_path, *settings)
    assert "model.encoder.dropout=0.3 (now 0.0)" in refusal(*plain)
    assert "accumulate_grad_batches=2 (now 1)" in refusal(*settings[:-1])
    labels.tail(-1).write_parquet(tmp_path / "0.parquet")
    checkpoint["state_dict"]["encoder.bias"] += 1
    torch.save(checkpoint, tmp_path / "x.ckpt")
    assert "which has other labels, other weights in ckpt_path." in refusal(*settings)
    assert "were moved to" in command_here(tmp_path, *settings, "resume=null")


def test_a_resume_follows_events_that_have_moved_and_refuses_corrected_ones(task, labelled, refusal, tmp_path):
    settings = [*task, "trainer.devices=1", "trainer.max_epochs=1", "resume=auto", "output_dir=out", "data.root=meds"]
    shard = min(shutil.copytree(labelled[0], tmp_path / "meds").glob("data/train/*.parquet"))
    command_here(tmp_path, *settings)
    events = pl.read_parquet(shard)
    for correction in (pl.col("numeric_value") * 18, pl.col("time") + pl.duration(hours=5)):
        events.with_columns(correction).write_parquet(shard)
        assert "which has other events." in refusal(*settings)
    output = command_here(tmp_path, *settings, f"data.root={labelled[0]}")
    assert "Resuming" in output and "were moved to" not in output


def test_a_probe_of_a_fine_tuned_encoder_says_that_it_has_seen_labels(run, task, alone):
    probe = ["task=probe", "probe.fractions=[0.2]", "probe.draws=1", "probe.inverse_penalties=[1]", "trainer.devices=1"]
    output = run(*task, *probe, f"ckpt_path='{alone.folder}/checkpoints/best.ckpt'").output
    assert "WARNING: The encoder has already been fine-tuned" in output and "may have seen" not in output


def test_a_share_of_float_labels_with_an_encoder_of_ones_own(run, labelled, tmp_path):
    groups = pl.read_parquet(labelled[0] / "data/*/*.parquet").filter(pl.col("code").str.starts_with("GROUP"))
    labels = pl.read_parquet(labelled[1] / "0.parquet").join(groups, on="subject_id")
    days = 500.0 + 100 * (pl.col("code") == "GROUP//1")
    labels.select("subject_id", "prediction_time", float_value=days).write_parquet(tmp_path / "0.parquet")
    settings = [
        *OWN_CONFIGS,
        "model=own_encoder",
        f"data.root={labelled[0]}",
        f"data.labels={tmp_path}",
        "trainer.devices=1",
    ]
    rates = ["finetune.encoder_lr=0.1", "finetune.head_lr=0.03", "finetune.fraction=0.5", "trainer.max_epochs=15"]
    done = run(*settings, *QUICK, *rates, "data.max_events=1")
    (result,) = report_of(done.folder)["results"]
    assert result["labels"] == 160 and result["r2"]["value"] > 0.8
    applied = run(*settings, "task=predict", "predict.split=tuning", f"ckpt_path='{done.folder}/checkpoints/best.ckpt'")
    predictions = pl.read_parquet(applied.folder / "predictions.parquet")
    error = (predictions["predicted_float_value"] - predictions["float_value"]).abs().mean()
    assert error == pytest.approx(result["mae"]["value"], abs=1e-3)


@pytest.mark.parametrize(
    ("override", "message"),
    [("finetune.encoder_lr=1e200", "training diverged"), ("trainer.max_steps=1", "no weights to choose")],
)
def test_a_run_without_usable_weights_fails(run, task, override, message):
    with pytest.raises(SystemExit, match=message):
        run(*task, "trainer.devices=1", override)
