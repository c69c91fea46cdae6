"""Checkpoints and pickles that a release wrote still open, and give what they gave then."""

import shutil

import pytest
import torch

from tests.cli.conftest import command_here
from tests.oracles import assert_same
from tests.ranks import rank
from tests.released import births, uses
from tests.released.test_interface import RELEASES, each_release

# Events reach an encoder through float32, which another CPU may round differently.
MEDS_TOLERANCE = 1e-5
PICKLES = [path for release in RELEASES for path in sorted(release.glob("pickles/*")) if ".rank" not in path.name]
each_pickle = pytest.mark.parametrize("path", PICKLES, ids=lambda path: f"{path.parents[1].name}-{path.stem}")


def assert_as_released(got, release, name):
    want = torch.load(release / "values.pt", weights_only=True)[name]
    assert_same(released_part(got, want), want, MEDS_TOLERANCE if "meds" in name else 1e-9)


def released_part(got, want):
    """A later version may report more."""
    if isinstance(want, dict):
        return {key: released_part(got[key], want[key]) for key in want}
    return got


@pytest.fixture(scope="session")
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@each_pickle
def test_a_pickled_module_works_as_it_did(float64, cache, path):
    release = path.parents[1]
    assert_as_released(uses.use_pickle(path, release / "cohort", cache), release, path.name)


@each_pickle
def test_a_pickled_module_works_on_two_ranks(ranks, cache, path):
    release = path.parents[1]
    for got in ranks(2).run(uses.use_pickle, path, release / "cohort", cache):
        assert_as_released(got, release, path.name)


@each_release
def test_each_rank_opens_its_own_pickle_of_a_split_table(ranks, release):
    for got in ranks(2).run(uses.use_pickle, release / "pickles/split_table.rank{rank}.pt", None, None):
        assert_as_released(got, release, "split_table")


@each_release
@pytest.mark.parametrize(("name", "table"), [("sharded_optimizer.ckpt", False), ("table.ckpt", True)])
def test_a_checkpoint_of_two_ranks_resumes_on_any_number(ranks, float64, release, name, table):
    assert torch.load(release / name, weights_only=True)["global_step"] == 2
    results = [uses.resume(release / name, table, shard_optimizer=False)]
    results += ranks(2).run(uses.resume, release / name, table, shard_optimizer=True)
    results += ranks(3).run(uses.resume, release / name, table, shard_optimizer=table)
    for got in results:
        assert_as_released(got, release, name)


def add_up_ranks(path):
    metric = torch.load(path, weights_only=False)
    metric.update(rank() + 1)
    return metric.compute().item()


@each_release
def test_a_metric_that_was_pickled_during_a_fit_still_syncs(ranks, release):
    assert ranks(2).run(add_up_ranks, release / "metric_during_a_fit.pt") == [3, 3]


@pytest.fixture
def meds_folder(release, tmp_path):
    shutil.copytree(release / "cohort", tmp_path / "cohort")
    shutil.copy(release / "meds.ckpt", tmp_path)
    return tmp_path


@each_release
def test_the_command_resumes_within_an_epoch_with_its_callbacks_state(release, meds_folder):
    stopped, resumed = torch.load(release / "meds.ckpt", weights_only=True), uses.resume_meds(meds_folder)
    assert_as_released(resumed, release, "resume_meds")
    assert stopped["callbacks"].keys() <= resumed["callbacks"].keys()
    earlier = stopped["callbacks"]["Curves"]["train_loss"]
    assert earlier and resumed["callbacks"]["Curves"]["train_loss"][: len(earlier)] == earlier


@each_release
@pytest.mark.parametrize("use", [uses.embed_meds, uses.load_meds_encoder])
def test_a_meds_checkpoint_embeds_as_it_did(release, meds_folder, use):
    assert_as_released(use(meds_folder), release, use.__name__)


@each_release
def test_a_checkpoint_trained_with_births_embeds_and_resumes_under_its_experiment(release, tmp_path):
    births.copy_cohort(release, tmp_path)
    got = births.use(release / "births.ckpt", tmp_path, command_here)
    assert_same(got, torch.load(release / "births_values.pt", weights_only=True), MEDS_TOLERANCE)
