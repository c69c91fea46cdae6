"""Kills, divergence and full disks."""

import shutil
from types import SimpleNamespace

import pytest
import torch
from lightning.pytorch import Trainer

from tests.cli.conftest import OWN_CONFIGS, Run, command, command_here
from tests.cli.test_runs import assert_same_result
from tests.meds.folders import disk_of
from tests.programs import run_python


@pytest.mark.parametrize("sharded", ["false", "true"])
def test_a_run_killed_within_an_epoch_resumes_on_other_ranks(run, exact, one_rank, sharded):
    layout = ["trainer.devices=2", f"model.encoder.sharded={sharded}", f"strategy.shard_optimizer={sharded}"]
    kill = "trainer.callbacks={_target_:own_parts.Kill,step:5}"
    killed = run(*OWN_CONFIGS, *exact, *layout, "checkpoint_every_n_steps=2", kill, fails=True)
    assert killed.checkpoint["global_step"] == 4  # the first of three in the second epoch
    assert not (killed.folder / "summary.json").exists()
    assert_same_result(run(*exact, "trainer.devices=1", f"ckpt_path='{killed.checkpoint_path}'"), one_rank)


def test_parts_of_any_kind_of_length_add_up_to_one_run(run, exact):
    settings = [*exact[:-1], "trainer.devices=1", "model.encoder.width=8", "model.scheduler.total_steps=12"]
    part = run(*settings, "trainer.max_epochs=1")
    for length in ("max_steps=6", "max_steps=7", "max_epochs=4"):
        part = run(*settings, f"trainer.{length}", f"ckpt_path='{part.checkpoint_path}'")
    assert "which had trainer.max_epochs=null (now 4), trainer.max_steps=7 (now -1)\n" in part.output
    assert_same_result(part, run(*settings, "trainer.max_steps=12"))


@pytest.mark.parametrize("step", [1, 5])
def test_sigterm_on_one_device_is_no_success(run, exact, step):
    with pytest.raises(SystemExit) as stop:
        kill = f"trainer.callbacks={{_target_:own_parts.Kill,step:{step},name:SIGTERM}}"
        run(*OWN_CONFIGS, *exact, "trainer.devices=1", "model.encoder.width=8", kill)
    assert stop.value.code == 143


@pytest.mark.parametrize(("step", "rank"), [(1, 1), (5, 0)])  # within an epoch, and in the run's last step
def test_sigterm_on_one_of_two_ranks_stops_both_after_that_step_and_is_no_success(tmp_path, exact, step, rank):
    terminate = f"trainer.callbacks={{_target_:own_parts.Terminate,step:{step},rank:{rank}}}"
    settings = [*exact, "trainer.devices=2", "model.encoder.width=8", terminate, "output_dir=run"]
    status, output = run_python(["-m", "lightning_ddpx", *OWN_CONFIGS, *settings], tmp_path)
    assert status == 143 and "Traceback" not in output, output
    stops = sorted(path.name for path in tmp_path.glob("rank *"))
    assert stops == [f"rank {number}, step {step + 1}, SIGTERMException" for number in range(2)]
    assert not (tmp_path / "run/summary.json").exists()


def test_divergence_on_one_rank_ends_all_and_spares_the_checkpoint(run, exact):
    spoil = ["trainer.callbacks={_target_:own_parts.Spoil}", "trainer.max_epochs=9", "trainer.min_epochs=9"]
    spoiled = run(*OWN_CONFIGS, *exact, *spoil, "checkpoint_every_n_steps=1", fails=True)
    assert spoiled.output.count("training diverged: by step 6 ") == 1 and "Traceback" not in spoiled.output
    assert spoiled.checkpoint["global_step"] == 5 and not (spoiled.folder / "summary.json").exists()


def test_a_fresh_run_that_diverges_leaves_the_earlier_outputs_and_names_them(tmp_path, exact, one_rank, monkeypatch):
    earlier = Run(shutil.copytree(one_rank.folder, tmp_path / "run"), "")
    (earlier.folder / "embeddings.parquet").touch()
    monkeypatch.setattr("lightning_ddpx.cli.pretrain.print", lambda line, **_: said.append(line), raising=False)
    said = []
    with pytest.raises(SystemExit, match="training diverged: by step 1 "):  # where the weights are still finite
        command_here(tmp_path, exact[0], "trainer.devices=1", "model.optimizer.lr=1e30", "output_dir=run")
    assert earlier.checkpoint_path.read_bytes() == one_rank.checkpoint_path.read_bytes()
    assert said[-1].endswith("not updated by this run: embeddings.parquet")


def test_slow_saves_are_spaced_out_but_the_last_is_made(run, exact, monkeypatch):
    settings = [*exact, "trainer.devices=1", "trainer.max_epochs=5", "model.scheduler.total_steps=15"]
    whole, steps, save = run(*settings), [], Trainer.save_checkpoint

    def counted_save(trainer, *args, **kwargs):
        steps.append(trainer.global_step)
        save(trainer, *args, **kwargs)

    monkeypatch.setattr(Trainer, "save_checkpoint", counted_save)
    # By this clock only saves take time.
    monkeypatch.setattr("lightning_ddpx.cli.checkpoints.time", SimpleNamespace(monotonic=lambda: len(steps)))
    part = run(*settings, "trainer.max_epochs=3")
    assert steps == [3, 9]
    assert_same_result(run(*settings, f"ckpt_path='{part.checkpoint_path}'"), whole)


def test_a_full_disk_ends_all_ranks_and_spares_the_checkpoint(tmp_path, exact, one_rank):
    folder = shutil.copytree(one_rank.folder, tmp_path / "run")
    resume = ["trainer.max_epochs=3", "ckpt_path=run/checkpoints/last.ckpt", "output_dir=run", "strategy.backend=gloo"]
    with disk_of(10**6):
        output = command(tmp_path, *exact, *resume, fails=True)
    assert f"cannot write {folder}/checkpoints/last.ckpt: File too large" in output
    assert [path.name for path in (folder / "checkpoints").iterdir()] == ["last.ckpt"]
    torch.testing.assert_close(
        torch.load(folder / "checkpoints/last.ckpt", weights_only=True)["state_dict"], one_rank.checkpoint["state_dict"]
    )


def test_a_full_disk_spares_the_embeddings(tmp_path, exact, one_rank):
    embed = ["task=embed", exact[0], "trainer.devices=1", f"ckpt_path='{one_rank.checkpoint_path}'", "output_dir=."]
    command_here(tmp_path, *embed)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with disk_of(50_000), pytest.raises(SystemExit, match=r"cannot write .*embeddings\.parquet"):
        command_here(tmp_path, *embed)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
