"""The settings with which one command line serves every start of a job, on whichever machines it then has."""

import os
from pathlib import Path
from typing import Any

from lightning.pytorch.plugins.environments import SLURMEnvironment, TorchElasticEnvironment

from lightning_ddpx.cli.assemble import CHECKPOINT
from lightning_ddpx.cli.inputs import as_path


def check_resume(resume: Any, has_fixed_folder: bool) -> None:
    if resume not in (None, "auto"):
        raise ValueError(f"resume={resume} is not valid. It takes auto or null. To resume a file, set ckpt_path.")
    if resume and not has_fixed_folder:
        raise ValueError("resume=auto looks in output_dir, and without one each start gets a new folder. Set it.")


def find_checkpoint(settings: dict[str, Any]) -> Path | None:
    """The one that pre-training goes on from."""
    given, last = as_path(settings["ckpt_path"]), Path(settings["output_dir"], CHECKPOINT)
    if not settings.get("resume"):
        return given
    if given not in (None, last.resolve()):
        raise ValueError(
            f"resume=auto goes on from {last}, which contradicts ckpt_path={given}. "
            "To start from that file, copy it there and leave ckpt_path out."
        )
    require_checkpointing(settings)
    return last if last.exists() else None


def require_checkpointing(settings: dict[str, Any]) -> None:
    if settings["trainer"]["enable_checkpointing"] is False or settings["trainer"]["barebones"]:
        raise ValueError("resume=auto needs checkpoints, which the trainer's settings switch off.")


def follow_launcher(trainer: dict[str, Any]) -> None:
    """Fill in the trainer's `num_nodes` and `devices`, where they are auto."""
    nodes, ranks_here = _launched_layout()
    if trainer.get("num_nodes") == "auto":
        trainer["num_nodes"] = nodes
    if trainer.get("devices") == "auto" and ranks_here is not None:
        trainer["devices"] = ranks_here


def _launched_layout() -> tuple[int, int | None]:
    """The number of nodes, and of ranks on each if a launcher has started them. torchrun may run under SLURM."""
    if TorchElasticEnvironment.detect():
        ranks, ranks_here = int(os.environ["WORLD_SIZE"]), int(os.environ["LOCAL_WORLD_SIZE"])
        return int(os.environ.get("GROUP_WORLD_SIZE", ranks // ranks_here)), ranks_here
    if SLURMEnvironment.detect():
        nodes = int(os.environ.get("SLURM_NNODES", 1))
        return nodes, int(os.environ["SLURM_NTASKS"]) // nodes
    return 1, None
