"""A checkpoint of a cohort with births, under an experiment. Both mean more now than they did at the first release."""

import shutil

import polars as pl
import torch

from tests.meds.folders import add_births

RUN = [
    "data.root=cohort",
    "data.cache_dir=cache",
    "data.batch_size=6",
    "data.max_events=40",
    "experiment=physionet2012",
    "model.encoder.width=4",
    "model.projection_width=4",
    "model.scheduler.total_steps=6",
    "trainer.precision=64-true",
    "trainer.devices=1",
]


def copy_cohort(release, cwd):
    add_births(shutil.copytree(release / "cohort", cwd / "cohort"))


def use(path, cwd, command):
    command(cwd, *RUN, "task=embed", f"ckpt_path={path}", "output_dir=used")
    command(cwd, *RUN, "trainer.max_steps=6", f"ckpt_path={path}", "output_dir=used")
    return {
        "embeddings": torch.tensor(pl.read_parquet(cwd / "used/embeddings.parquet")["embedding"].to_list()),
        "resumed": dict(torch.load(cwd / "used/checkpoints/last.ckpt", weights_only=True)["state_dict"]),
    }


def write(release, cwd, command):
    copy_cohort(release, cwd)
    command(cwd, *RUN, "trainer.max_steps=4", "output_dir=run")
    checkpoint = torch.load(cwd / "run/checkpoints/last.ckpt", weights_only=True)
    config = checkpoint["meds"]["config"]  # the command records its output folder in full
    config["output_dir"] = config["trainer"]["default_root_dir"] = "run"
    config["logger"]["save_dir"] = config["trainer"]["logger"]["save_dir"] = "run"
    torch.save(checkpoint, release / "births.ckpt")
    torch.save(use(release / "births.ckpt", cwd, command), release / "births_values.pt")
