"""Help, loggers, and a user's own config folder. test_runs.py has the sweep."""

import shutil
from pathlib import Path
from types import SimpleNamespace

import polars as pl
import pytest
import torch

from lightning_ddpx.cli import main
from lightning_ddpx.cli.config_files import config_dir
from lightning_ddpx.cli.overrides import quote_paths
from tests.cli.conftest import OWN_CONFIGS, command_here


def test_help_shows_the_tasks_common_overrides_and_every_choice(monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["lightning-ddpx", "--help"])
    monkeypatch.setattr("hydra.core.hydra_config.HydraConfig.set_config", lambda *_: None)
    with pytest.raises(SystemExit) as stop:
        main()
    shown, choices = capsys.readouterr().out, [path.stem for path in config_dir().glob("*/**/*.yaml")]
    assert not stop.value.code
    assert not [
        word for word in ("task=pretrain", "task=embed", "task=probe", "devices", *choices) if word not in shown
    ]


@pytest.mark.parametrize("name", ["données (2024), Zoë's [1]", "1.10", "2024_01", "true"])
def test_paths_need_no_quotes(tmp_path, small_cohort, one_rank, name):
    shutil.copytree(small_cohort, tmp_path / name / name)
    shutil.copy(one_rank.checkpoint_path, tmp_path / name / f"{name}.ckpt")
    paths = [f"data.root={name}", f"ckpt_path={name}.ckpt", f"data.cache_dir=../{name}", f"output_dir={name}0"]
    command_here(tmp_path / name, "task=embed", "trainer.devices=1", *paths)
    assert pl.read_parquet(tmp_path / name / f"{name}0/embeddings.parquet", glob=False).height == 60


def test_commas_still_sweep_over_paths():
    arguments = ["-m", "data.root=é,b", "ckpt_path=${oc.env:RUN,a}/x", "data.labels=null", "output_dir='a,b'"]
    assert quote_paths(arguments) == ["-m", "data.root='é','b'", "ckpt_path='${oc.env:RUN,a}/x'", *arguments[3:]]


def test_an_experiment_without_its_header_is_refused(refusal, tmp_path):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment/mine.yaml").write_text("seed: 1")
    assert "must begin with the line" in refusal("--config-dir", tmp_path, "experiment=mine")


def test_tensorboard_gets_the_curves(run, exact):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    done = run(*exact, "trainer.devices=1", "logger=tensorboard")
    log = events.EventAccumulator(str(done.folder / "logs/version_0")).Reload()
    assert log.Scalars("val_loss")[-1].value == pytest.approx(done.summary["val_loss"], abs=1e-6)
    assert (done.folder / "curves.png").exists() and not list(done.folder.rglob("*.csv"))


def test_an_encoder_of_ones_own_trains_and_embeds(run, refusal, small_cohort):
    data = [f"data.root={small_cohort}", "trainer.devices=1"]
    trained = run(*OWN_CONFIGS, "model=own_encoder", *data, "trainer.max_epochs=1")
    embed = ["task=embed", *data, f"ckpt_path='{trained.checkpoint_path}'"]
    assert "Repeat the --config-dir" in refusal(*embed)
    table = pl.read_parquet(run(*OWN_CONFIGS, "model=own_encoder", *embed).folder / "embeddings.parquet")

    saved = trained.checkpoint
    codes = pl.read_parquet(small_cohort / "data/train/0.parquet").filter(subject_id=0)["code"]
    rows = [saved["meds"]["vocabulary"]["codes"].index(code) + 1 for code in codes]
    expected = saved["state_dict"]["encoder.bag.weight"][rows].mean(dim=0)
    torch.testing.assert_close(table["embedding"][0].to_torch(), expected)


def test_a_module_of_ones_own_trains_on_two_ranks_as_on_one(run, refusal, small_cohort):
    settings = [*OWN_CONFIGS, "model=own_module", f"data.root={small_cohort}", "trainer.precision=64-true"]
    one, two = (run(*settings, "trainer.max_epochs=2", f"trainer.devices={n}") for n in (1, 2))
    assert {"first.bag.weight", "second.bag.weight"} < two.checkpoint["state_dict"].keys()
    torch.testing.assert_close(two.checkpoint["state_dict"], one.checkpoint["state_dict"], rtol=0, atol=1e-9)
    assert two.summary["val_loss"] != two.summary["before"]["val_loss"]
    assert "needs a model that was given" in refusal(*settings, "task=embed", f"ckpt_path='{two.checkpoint_path}'")


def test_settings_that_a_task_does_not_use_are_named(run, exact, one_rank):
    embedded = run("task=embed", *exact, "trainer.devices=1", f"ckpt_path='{one_rank.checkpoint_path}'")
    assert "Not used by task=embed: trainer.max_epochs\n" in embedded.output


def test_a_bug_in_ones_own_encoder_has_a_traceback_on_request(refusal, small_cohort, tmp_path, monkeypatch):
    settings = [
        *OWN_CONFIGS,
        "model=own_encoder",
        "model.encoder._target_=own_parts.Buggy",
        f"data.root={small_cohort}",
    ]
    assert "KeyError: 'oops' (HYDRA_FULL_ERROR=1 shows" in refusal(*settings)
    monkeypatch.setenv("HYDRA_FULL_ERROR", "1")
    with pytest.raises(ValueError, match="oops") as caught:
        command_here(tmp_path, *settings)
    assert isinstance(caught.value.__cause__, KeyError)


def test_a_sweep_makes_no_folder_before_a_job_has_checked_it(tmp_path, monkeypatch):
    jobs = []
    monkeypatch.setattr("subprocess.run", lambda line: jobs.append(line[-1]) or SimpleNamespace(returncode=0))
    command_here(tmp_path, "-m", "data.root=.", "seed=0,1")
    first, second = (Path(job.removeprefix("output_dir=").strip("'")) for job in jobs)
    assert (first.parents[1], first.name, second) == (tmp_path / "multirun", "0", first.with_name("1"))
    assert not list(tmp_path.iterdir())
