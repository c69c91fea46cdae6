import json
import shutil
import sys
from datetime import timedelta

import polars as pl
import pytest
import torch
from omegaconf import OmegaConf

from lightning_ddpx.meds import LabelWindows, PooledEncoder, Vocabulary
from tests.meds.folders import real_folder


@pytest.fixture(scope="module")
def embed(run, pretrained):
    def embeddings(root, *overrides):
        checkpoint = f"ckpt_path='{pretrained.checkpoint_path}'"
        ranks = [] if any(item.startswith("trainer.devices") for item in overrides) else ["trainer.devices=1"]
        folder = run("task=embed", checkpoint, f"data.root={root}", *ranks, *overrides).folder
        return pl.read_parquet(folder / "embeddings.parquet")

    return embeddings


@pytest.fixture(scope="module")
def midway(labelled, tmp_path_factory):
    """Labels in the middle of each stay, a second one for some subjects, and a repeated row."""
    rows = pl.read_parquet(labelled[1] / "0.parquet").with_columns(pl.col("prediction_time") - timedelta(hours=24))
    rows = pl.concat([rows, rows.head(9).with_columns(pl.col("prediction_time") - timedelta(hours=30)), rows.tail(1)])
    rows.reverse().write_parquet(path := tmp_path_factory.mktemp("labels") / "0.parquet")
    return path


def test_each_label_row_gets_the_encoders_output_on_any_number_of_ranks(embed, pretrained, labelled, midway):
    # Two batches, so that one of three ranks has none.
    settings = [f"data.labels={midway.parent}", "data.batch_size=300"]
    one, three = (embed(labelled[0], *settings, f"trainer.devices={n}") for n in (1, 3))
    assert one.columns == ["subject_id", "prediction_time", "embedding", "boolean_value", "split"]
    splits = pl.read_parquet(labelled[0] / "metadata/subject_splits.parquet")
    assert one.drop("embedding").equals(pl.read_parquet(midway).join(splits, on="subject_id").sort(pl.all()))
    assert three.drop("embedding").equals(one.drop("embedding"))

    saved = pretrained.checkpoint
    vocabulary = Vocabulary.from_state_dict(saved["meds"]["vocabulary"])
    network = torch.nn.ModuleDict({"encoder": PooledEncoder(len(vocabulary), width=32)})
    assert not network.load_state_dict(saved["state_dict"], strict=False).missing_keys
    windows = LabelWindows(labelled[0], vocabulary, midway)
    alone = torch.cat([network.encoder(windows.collate([windows[row]])["events"]) for row in range(len(windows))])
    for table in (one, three):
        torch.testing.assert_close(torch.tensor(table["embedding"].to_list()), alone, rtol=0, atol=1e-5)


def test_nothing_after_the_prediction_time_counts(embed, labelled, midway, tmp_path):
    last = pl.read_parquet(midway)["prediction_time"].max()
    for shard in shutil.copytree(labelled[0], tmp_path / "meds").glob("data/*/*.parquet"):
        events, late = pl.read_parquet(shard), pl.col("time") > last
        changed = events.filter(late).with_columns(pl.col("numeric_value") * 9, pl.col("code").replace("LAB//1", "X"))
        pl.concat([events.filter(~late.fill_null(False)), changed, changed]).write_parquet(shard)
    assert embed(tmp_path / "meds", f"data.labels={midway}").equals(embed(labelled[0], f"data.labels={midway}"))


def test_without_labels_each_subject_gets_a_row_even_with_only_static_events(embed, labelled, tmp_path):
    shard = shutil.copytree(labelled[0], tmp_path / "meds") / "data/train/0.parquet"
    pl.read_parquet(shard).filter((pl.col("subject_id") != 0) | pl.col("time").is_null()).write_parquet(shard)
    table = embed(tmp_path / "meds")
    assert table["subject_id"].to_list() == list(range(400))
    assert table["prediction_time"].is_null().arg_true().to_list() == [0]
    assert torch.tensor(table["embedding"].to_list()).isfinite().all()


def test_a_table_trained_in_shards_embeds_as_a_whole_one(run, embed, exact, one_rank, small_cohort):
    sharded = run(*exact, "trainer.devices=2", "model.encoder.sharded=true")
    ours, expected = (embed(small_cohort, f"ckpt_path='{done.checkpoint_path}'") for done in (sharded, one_rank))
    torch.testing.assert_close(*(table["embedding"].to_list() for table in (ours, expected)), rtol=0, atol=1e-8)


def test_classes_that_a_checkpoint_names_are_not_imported(run, refusal, pretrained, labelled, tmp_path):
    (tmp_path / "named.py").write_text("raise SystemExit('imported')")
    checkpoint, task = pretrained.checkpoint, ["task=embed", f"data.root={labelled[0]}", "trainer.devices=1"]
    config = checkpoint["meds"]["config"]
    for node in (config["model"], config["model"]["encoder"], config["data"], config["loss"]):
        node["_target_"] = "named.Thing"
    torch.save(checkpoint, tmp_path / "x.ckpt")
    folder = run(*task, f"ckpt_path={tmp_path}/x.ckpt").folder
    stamp = json.loads(pl.read_parquet_metadata(folder / "embeddings.parquet")["lightning_ddpx"])
    assert (stamp["format_version"], stamp["data"]["rows"]) == (1, 400)

    assert "keeps its model, loss" in refusal(*task[1:], "ckpt_path=x.ckpt")
    checkpoint["meds"]["encoder"]["kind"] = "named.Thing"
    torch.save(checkpoint, tmp_path / "x.ckpt")
    assert "nothing is imported because a file names it" in refusal(*task, "ckpt_path=x.ckpt")
    assert "named" not in sys.modules


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("model.encoder.width=64", "model.encoder.width=32 (now 64)"),
        ("model=transformer", "The encoder comes from the checkpoint"),
        ("trainer.limit_predict_batches=1", "would leave rows out"),
        ("experiment=physionet2012", "model.encoder.decay_hours=null (now 6), model.encoder.width=32 (now 512)"),
        ("strategy=ddp trainer.accelerator=cpu data.batch_size=400", "a batch for each of its 2 ranks"),
        ("trainer.use_distributed_sampler=false trainer.accelerator=cpu", "every rank encode every row"),
        ("data.labels=nowhere", "nowhere do not exist"),
    ],
)
def test_settings_that_cannot_hold(refusal, pretrained, labelled, override, expected):
    task = ["task=embed", f"ckpt_path='{pretrained.checkpoint_path}'", f"data.root={labelled[0]}"]
    assert expected in refusal(*task, *override.split())


def test_the_record_has_the_checkpoints_model_and_an_experiments_max_events(run, pretrained, small_cohort, tmp_path):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment/short.yaml").write_text("# @package _global_\ndata: {max_events: 7}")
    task = ["task=embed", f"ckpt_path='{pretrained.checkpoint_path}'", f"data.root={small_cohort}", "trainer.devices=1"]
    done = run("--config-dir", tmp_path, "experiment=short", *task)
    assert "60 thinned to data.max_events=7" in done.output and "was 4096 in pre-training" in done.output
    record = OmegaConf.load(done.folder / "embed_config.yaml")
    assert (record.model.encoder.width, record.data.max_events) == (32, 7)


def test_weights_that_are_not_finite_get_a_message(embed, pretrained, small_cohort, tmp_path):
    checkpoint = pretrained.checkpoint
    for tensor in checkpoint["state_dict"].values():
        tensor.fill_(torch.nan)
    torch.save(checkpoint, tmp_path / "x.ckpt")
    with pytest.raises(SystemExit, match="NaN or infinity for 60 of 60 rows"):
        embed(small_cohort, f"ckpt_path={tmp_path}/x.ckpt")


def test_all_three_tasks_on_the_mimic_demo(run):
    root = real_folder("mimic_iv_demo_meds")
    labels = root / "labels/short_LOS"
    settings = [f"data.root='{root}'", f"data.labels='{labels}'", "trainer.devices=1", "model.encoder.width=16"]
    settings.append(f"ckpt_path='{run(*settings, 'trainer.max_epochs=2').checkpoint_path}'")
    expected = pl.concat(pl.read_parquet(path, columns=["subject_id"]) for path in labels.rglob("*.parquet"))
    table = pl.read_parquet(run("task=embed", *settings).folder / "embeddings.parquet")
    assert table["subject_id"].to_list() == sorted(expected["subject_id"])
    report = json.loads((run("task=probe", *settings, "probe.fractions=[1]").folder / "probe.json").read_text())
    assert [result["features"] for result in report["results"]] == ["pretrained", "untrained", "summaries", "trees"]
