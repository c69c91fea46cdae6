"""Pre-training that begins with another run's weights."""

import shutil

import polars as pl
import pytest

from lightning_ddpx.meds import load_encoder
from lightning_ddpx.meds.cache import open_store
from lightning_ddpx.meds.provenance import has_same_splits
from tests.cli.test_runs import assert_same_result
from tests.meds.folders import add_births
from tests.oracles import assert_same


@pytest.fixture(scope="module")
def transfer(pretrained, small_cohort, tmp_path_factory):
    root = add_births(shutil.copytree(small_cohort, tmp_path_factory.mktemp("other") / "meds"))
    for shard in root.glob("data/*/*.parquet"):
        pl.read_parquet(shard).with_columns(pl.col("code").replace("LAB//1", "AAA")).write_parquet(shard)
    inputs = [f"data.root={root}", f"init_from='{pretrained.checkpoint_path}'"]
    return [*inputs, "experiment=exact", "model.encoder.width=32", "data.batch_size=23", "trainer.devices=1"]


@pytest.mark.parametrize("sharded", ["false", "true"])
def test_known_codes_keep_their_weights_and_new_ones_are_added(run, transfer, pretrained, sharded):
    done = run(*transfer, "trainer.max_steps=1", "model.optimizer.lr=0", f"model.encoder.sharded={sharded}")
    (first, known), (second, vocabulary) = (load_encoder(one.checkpoint_path) for one in (pretrained, done))
    assert vocabulary.codes == (*known.codes, "AAA", "MEDS_BIRTH") and vocabulary.has_age
    assert vocabulary.mean[:-2].tolist() == known.mean.tolist() and "and 2 are added" in done.output
    weights = second.state_dict()
    weights["table.weight"] = weights["table.weight"][:-12]
    assert_same(weights, first.double().state_dict(), 0)
    assert done.summary["global_step"] == 1 and done.summary["data"]["train"]["unknown_code_events"] == 0
    stages, store = done.checkpoint["meds"]["seen"], open_store(transfer[0].partition("=")[2], None)
    assert [has_same_splits(stage, store) for stage in stages] == [False, True]  # so a probe here is warned


def test_it_resumes_and_refuses_another_encoder(run, refusal, transfer):
    settings = [*transfer, "model.scheduler.total_steps=4"]
    part = f"ckpt_path='{run(*settings, 'trainer.max_steps=2').checkpoint_path}'"
    assert_same_result(run(*settings, "trainer.max_steps=4", part), run(*settings, "trainer.max_steps=4"))
    assert "'width': 32}, but this run's is {'kind': 'pooled', 'width': 8}" in refusal(
        *transfer, "model.encoder.width=8"
    )
