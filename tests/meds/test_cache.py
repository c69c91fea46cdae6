import os
import pickle
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import polars as pl
import pytest

from lightning_ddpx.meds import LabelWindows, MEDSDataModule, cache
from lightning_ddpx.meds.cache import open_store
from lightning_ddpx.meds.prepare import STATIC
from tests.meds.folders import disk_of, table, write_folder
from tests.meds.test_reading import ROWS, SPLITS


@pytest.fixture
def root(tmp_path):
    return write_folder(tmp_path / "meds", table(ROWS), SPLITS)


@pytest.fixture
def prepare():
    with mock.patch.object(cache, "prepare", wraps=cache.prepare) as spy:
        yield spy


@pytest.mark.parametrize("rows_at_once", [70, 1000, 10**6])
def test_the_store_equals_one_sorted_table_however_little_is_held_at_once(cohort, tmp_path, monkeypatch, rows_at_once):
    events = pl.read_parquet(cohort / "data/train/0.parquet").sort(pl.all())
    root = write_folder(tmp_path / "meds", events.head(0), {"train": events["subject_id"].unique()})
    for number, shard in enumerate(events.sample(fraction=1, shuffle=True, seed=0).iter_slices(2000)):
        shard.write_parquet(root / "data" / f"{number}.parquet")
    monkeypatch.setattr("lightning_ddpx.meds.prepare.ROWS_AT_ONCE", rows_at_once)
    store = open_store(root, tmp_path / "cache")

    np.testing.assert_array_equal(np.repeat(store.subject_ids, np.diff(store.offsets)), events["subject_id"])
    np.testing.assert_array_equal(store.time, events["time"].dt.epoch("us").fill_null(STATIC))
    np.testing.assert_array_equal(store.value, events["numeric_value"].to_numpy())
    assert [store.codes[code] for code in store.code] == events["code"].to_list()
    value = pl.col("numeric_value").cast(pl.Float64)
    value = value.clip(value.quantile(0.01, "linear"), value.quantile(0.99, "linear"))
    moments = events.group_by("code").agg(mean=value.mean(), std=value.std(0)).fill_null(0).sort("code")
    vocabulary = store.fit_vocabulary()
    np.testing.assert_allclose([vocabulary.mean, vocabulary.std], moments.select("mean", "std").to_numpy().T)


def test_it_is_prepared_once_for_all_readers_and_settings(root, tmp_path, prepare):
    with ThreadPoolExecutor(3) as pool:
        stores = list(pool.map(open_store, [root] * 3, [tmp_path / "cache"] * 3))
    data = MEDSDataModule(root, max_events=2, cache_dir=tmp_path / "cache")
    assert next(iter(data.train_dataloader()))["a"].code.shape == (4, 2)
    assert prepare.call_count == 1 and len({store.folder for store in stores}) == 1


def test_another_process_is_sent_the_path_and_not_the_events(cohort):
    store = open_store(cohort, None)
    copy = pickle.loads(sent := pickle.dumps(store))
    assert len(sent) < 500 and isinstance(copy.time.base, np.memmap)
    np.testing.assert_array_equal(copy.time, store.time)


def test_it_follows_every_change_and_keeps_one_copy(root, tmp_path):
    def store():
        return open_store(root, tmp_path / "cache")

    assert store().codes == ["A", "B", "STATIC"]
    before = (shard := root / "data/0.parquet").stat()
    table(ROWS).with_columns(pl.col("code").replace("B", "C")).write_parquet(shard)
    os.utime(shard, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert store().codes == ["A", "C", "STATIC"]
    table([(1, 9, "D", None)]).write_parquet(root / "data/1.parquet")
    assert "D" in store().codes
    (root / "data/1.parquet").unlink()
    assert "D" not in store().codes
    pl.DataFrame({"subject_id": [6], "split": ["train"]}).write_parquet(root / "metadata/subject_splits.parquet")
    assert store().members("train").tolist() == [5]
    assert len(list(tmp_path.glob("cache/*/v*"))) == 1


@pytest.mark.parametrize("name", ["time", "index.npz", "facts.json"])
def test_a_damaged_cache_is_rebuilt(root, tmp_path, prepare, name):
    folder = open_store(root, tmp_path / "cache").folder
    os.truncate(folder / name, 20)
    (folder.parent / "partial").mkdir()
    (folder.parent / "partial/time").write_text("left by a kill")
    assert (open_store(root, tmp_path / "cache").time == STATIC).sum() == 6
    assert prepare.call_count == 2


def test_a_full_disk_is_named_and_leaves_no_cache(cohort, tmp_path):
    with disk_of(2000), pytest.raises(OSError, match=r"cannot write the cache in .*Set cache_dir"):
        open_store(cohort, tmp_path)
    assert [path.name for path in tmp_path.glob("*/*")] in ([], ["lock"])


def test_the_folder_is_only_read(root):
    paths = [root, *root.rglob("*")]
    for path in paths:
        path.chmod(0o555)
    before = [path.stat().st_ctime_ns for path in paths]
    assert MEDSDataModule(root).counts["train"]["pairs"] == 4
    assert [path.stat().st_ctime_ns for path in paths] == before
    with pytest.raises(ValueError, match="lies inside the MEDS folder"):
        MEDSDataModule(root, cache_dir=root / "cache")
    for path in paths:
        path.chmod(0o755)


def test_a_million_events_of_one_subject_do_not_widen_a_batch(root):
    seconds = pl.int_range(10**6) * 10**6
    giant = pl.select(time=seconds.cast(pl.Datetime("us")), subject_id=1, code=pl.lit("A"))
    giant.write_parquet(root / "data/giant.parquet")
    data = MEDSDataModule(root)
    (batch,) = data.train_dataloader()
    assert batch["a"].code.shape == batch["b"].code.shape == (4, 4096)
    _, view = LabelWindows(root, data.vocabulary)[0]
    assert len(view.record.time) == 4096 and view.record.static_count == 1
