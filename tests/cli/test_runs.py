"""The real command, in real processes."""

import subprocess
import sys
from functools import partial

import pytest
import torch
from torch.nn.functional import cross_entropy, normalize

from lightning_ddpx.meds import MEDSContrastiveModule, MEDSDataModule, PooledEncoder, warmup_cosine
from tests.cli.conftest import OWN_CONFIGS, Run, command
from tests.meds.folders import real_folder


def assert_same_result(run, expected, tolerance=1e-9):
    torch.testing.assert_close(run.checkpoint["state_dict"], expected.checkpoint["state_dict"], rtol=0, atol=tolerance)
    assert run.summary["global_step"] == expected.summary["global_step"]
    assert run.summary["val_loss"] == pytest.approx(expected.summary["val_loss"], abs=1e-6)


def test_with_no_arguments_it_learns_and_says_so_once(tmp_path):
    line = [sys.executable, "-m", "lightning_ddpx"]
    output = subprocess.check_output(line, cwd=tmp_path, text=True, stderr=subprocess.STDOUT)
    (folder,) = (tmp_path / "outputs").iterdir()
    run = Run(folder, output)
    assert run.summary["world_size"] == (torch.cuda.device_count() or 2)
    assert run.summary["global_step"] == run.checkpoint["global_step"] == 160
    assert run.summary["val_recall_at_1"] > run.summary["before"]["val_recall_at_1"] + 0.1
    assert run.summary["val_loss"] < run.summary["before"]["val_loss"] - 0.5
    assert output.count("val_mrr") == output.count("train: 1,024 subjects") == output.count(str(folder)) == 1
    assert "160/160" in output
    assert not [word for word in ("Tip", "Warning", "Exception", "site-packages", "TPU") if word in output], output
    assert (folder / "logs/version_0/metrics.csv").is_file()
    assert (folder / "curves.png").read_bytes().startswith(b"\x89PNG")
    curves = run.checkpoint["callbacks"]["Curves"]
    assert curves["val_loss"][-1] == pytest.approx([160, run.summary["val_loss"]]) and len(curves["train_loss"]) == 20
    assert [path.name for path in tmp_path.iterdir()] == ["outputs"]


def test_one_rank_equals_a_plain_torch_loop(one_rank, small_cohort):
    data = MEDSDataModule(small_cohort, batch_size=23)
    torch.manual_seed(0)
    encoder = PooledEncoder(len(data.vocabulary))
    network = torch.nn.ModuleDict({"encoder": encoder, "head": MEDSContrastiveModule(encoder, data.vocabulary).head})
    optimizer = torch.optim.AdamW(network.double().parameters(), lr=2e-3, weight_decay=0.05)
    scheduler, loader = warmup_cosine(optimizer, total_steps=6), data.train_dataloader()

    def loss(batch):
        a, b = (normalize(network["head"](encoder(batch[side]))) for side in "ab")
        matches = partial(cross_entropy, target=torch.arange(len(a)))
        return (matches(a @ b.T / 0.2) + matches(b @ a.T / 0.2)) / 2

    for epoch in range(2):
        loader.sampler.set_epoch(epoch)
        for batch in loader:
            optimizer.zero_grad()
            loss(batch).backward()
            optimizer.step()
            scheduler.step()

    saved = one_rank.checkpoint["state_dict"]
    # The loss keeps log(1 / 0.2), rounded to float32 when it was made.
    torch.testing.assert_close({k: saved[k] for k in network.state_dict()}, network.state_dict(), rtol=0, atol=1e-6)
    assert one_rank.summary["val_loss"] == pytest.approx(loss(next(iter(data.val_dataloader()))).item(), abs=1e-5)


def test_three_ranks_with_an_empty_one_equal_one_rank(run, exact, one_rank, small_cohort):
    files = {path: path.stat().st_mtime_ns for path in small_cohort.rglob("*")}
    profile = ["profile=true", "trainer.log_every_n_steps=1"]
    three = run(*exact, "trainer.devices=3", "data.num_workers=1", "model.micro_batch_size=5", *profile)
    assert_same_result(three, one_rank)
    assert "profile/compute_ms" in (three.folder / "logs/version_0/metrics.csv").read_text()
    assert (three.summary["backend"], three.summary["world_size"]) == ("shm", 3)
    assert three.summary["before"] == pytest.approx(one_rank.summary["before"], abs=1e-6)
    assert files == {path: path.stat().st_mtime_ns for path in small_cohort.rglob("*")}


@pytest.mark.parametrize("method", ["popen", pytest.param("spawn", marks=pytest.mark.full)])
def test_a_run_stopped_within_an_epoch_resumes_on_other_ranks(run, exact, one_rank, method):
    stopped = run(*exact, "trainer.devices=1", "trainer.max_steps=4", "model.scheduler.total_steps=6")
    assert stopped.checkpoint["global_step"] == 4
    resumed = run(
        *exact,
        "model.scheduler.total_steps=6",
        f"strategy.start_method={method}",
        "strategy.backend=gloo",
        f"ckpt_path='{stopped.checkpoint_path}'",
    )
    assert_same_result(resumed, one_rank)
    assert (resumed.summary["backend"], resumed.summary["world_size"]) == ("gloo", 2)
    assert resumed.summary["before"]["val_loss"] == pytest.approx(stopped.summary["val_loss"], abs=1e-6)


def test_spawned_ranks_resume_and_report(run, exact, one_rank):
    settings = [*exact, "model.scheduler.total_steps=6"]
    stopped = run(*settings, "trainer.devices=1", "trainer.max_steps=4")
    settings += ["strategy.start_method=spawn", "trainer.limit_val_batches=0"]  # each validation would spawn again
    resumed = run(*settings, f"ckpt_path='{stopped.checkpoint_path}'")
    torch.testing.assert_close(resumed.checkpoint["state_dict"], one_rank.checkpoint["state_dict"], rtol=0, atol=1e-9)
    assert [resumed.summary[key] for key in ("backend", "world_size", "global_step")] == ["shm", 2, 6]


def test_a_checkpoint_holds_its_vocabulary_and_config(one_rank):
    saved = one_rank.checkpoint["meds"]
    assert saved["format_version"] == 1
    assert "LAB//0" in saved["vocabulary"]["codes"] and len(saved["vocabulary"]["std"]) == 66
    assert saved["config"]["data"]["batch_size"] == 23


def test_a_sweep_runs_each_job_once_on_its_own_ranks(tmp_path, small_cohort):
    overrides = ["model=transformer", "trainer.precision=bf16-mixed", "trainer.max_epochs=1", "output_dir=sweep"]
    output = command(tmp_path, "--multirun", f"data.root={small_cohort}", *overrides, "strategy=ddpx,ddp")
    summaries = [Run(folder, output).summary for folder in sorted((tmp_path / "sweep").iterdir())]
    assert [(summary["backend"], summary["world_size"]) for summary in summaries] == [("shm", 2), ("gloo", 2)]
    assert summaries[0]["val_loss"] == pytest.approx(summaries[1]["val_loss"], abs=0.02)
    assert output.count("Outputs are in") == 2


def test_the_mimic_demo_trains_alike_on_one_two_and_three_ranks(run):
    overrides = ["model.dropout=0", "trainer.precision=64-true", "data.batch_size=23", "trainer.max_epochs=2"]
    overrides += [f"data.root='{real_folder('mimic_iv_demo_meds')}'", "model.encoder.width=32"]
    one, *others = (run(*overrides, f"trainer.devices={n}") for n in (1, 2, 3))
    for other in others:
        assert_same_result(other, one, tolerance=1e-6)


def test_a_step_of_the_default_job_has_the_rounds_of_a_contrastive_step(run, small_cohort):
    count = "trainer.callbacks={_target_:own_parts.CountRounds}"
    done = run(*OWN_CONFIGS, f"data.root={small_cohort}", "data.batch_size=6", "trainer.max_steps=6", count)
    assert sorted(path.name for path in done.folder.parent.glob("rank *")) == ["rank 0, 4 rounds", "rank 1, 4 rounds"]
