"""The entry point: compose the config, choose the output folder, and run the task."""

import argparse
import functools
import itertools
import os
import shutil
import subprocess
import sys
import tempfile
import uuid
from datetime import datetime
from pathlib import Path
from typing import Any

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from hydra.utils import get_method
from omegaconf import DictConfig, OmegaConf

from lightning_ddpx.cli.config_files import config_dir, config_folders, keys_from_files
from lightning_ddpx.cli.exits import run_errors, user_errors
from lightning_ddpx.cli.hints import check_groups, explaining_overrides
from lightning_ddpx.cli.overrides import (
    Given,
    check_fit,
    check_keys,
    check_paths,
    given_keys,
    quote,
    quote_paths,
    unused_by_task,
)
from lightning_ddpx.cli.quiet import quieten
from lightning_ddpx.cli.restarts import check_resume, follow_launcher
from lightning_ddpx.cli.settings import check_types

_TASKS = ("pretrain", "embed", "probe", "finetune", "predict")
_SCRATCH = "lightning-ddpx-sweep-"


def main() -> None:
    """Run `lightning-ddpx` with the overrides in `sys.argv`."""
    quieten()
    sys.argv[1:] = quote_paths(sys.argv[1:])
    # Hydra makes a sweep's folders before any job can check where they lie, so it is given a place of its own.
    scratch = Path(tempfile.gettempdir(), f"{_SCRATCH}{uuid.uuid4().hex}")
    OmegaConf.register_new_resolver("lightning_ddpx.scratch", lambda: str(scratch), replace=True)
    try:
        with explaining_overrides():
            hydra.main(config_path=str(config_dir()), config_name="config", version_base="1.3")(_run_job)()
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _run_job(config: DictConfig) -> None:
    job = HydraConfig.get()
    # A user's classes may lie beside their configs, or here, where `python -m` would find them too.
    folders = map(str, config_folders())
    sys.path += [path for path in (*folders, job.runtime.cwd) if path not in (*sys.path, str(config_dir()))]
    with user_errors():
        check_groups(job.overrides.task, config_folders())
        given = Given(given_keys(job.overrides.task), keys_from_files())
        if not isinstance(config.task, str) or config.task not in _TASKS:
            raise ValueError(f"task={config.task} does not exist. The tasks are: {', '.join(_TASKS)}.")
        check_paths(config)
        check_resume(config.get("resume"), has_fixed_folder=config.output_dir is not None)
        output_dir = _output_dir(config)
        config.output_dir = str(output_dir).replace("${", r"\${")
        settings: Any = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
        check_keys(settings, given.typed)
        follow_launcher(settings["trainer"])
        check_types(settings)
        check_fit(settings, given)
    arguments = _arguments_to_repeat(output_dir)
    if job.mode == RunMode.MULTIRUN:
        # Lightning starts ranks by repeating the command line, and a process can lead only one set of them. So each
        # job of a sweep is a command of its own.
        if status := subprocess.run([sys.executable, "-m", "lightning_ddpx", *arguments]).returncode:
            raise SystemExit(f"lightning-ddpx: job {job.job.num} failed with status {status}, so the sweep stops.")
    else:
        sys.argv[1:] = arguments
        if (unused := unused_by_task(config.task, given.typed)) and os.environ.get("LOCAL_RANK", "0") == "0":
            print(f"Not used by task={config.task}: {', '.join(unused)}", flush=True)
        with run_errors():
            # Imported only now, since scikit-learn takes a second to load, and pre-training does without.
            get_method(f"lightning_ddpx.cli.{config.task}.{config.task}")(settings, given)


def _output_dir(config: DictConfig) -> Path:
    job = HydraConfig.get()
    if config.output_dir is not None:
        chosen = Path(str(config.output_dir)).expanduser().resolve()
        return chosen / str(job.job.num) if job.mode == RunMode.MULTIRUN else chosen
    if job.mode == RunMode.MULTIRUN and Path(job.sweep.dir).name.startswith(_SCRATCH):
        return _sweep_folder(job.sweep.dir) / str(job.job.num)
    if job.mode == RunMode.MULTIRUN or job.run.dir != ".":
        return Path(job.runtime.output_dir).resolve()
    return _new_folder("outputs")


@functools.cache
def _sweep_folder(sweep: str) -> Path:
    """The same for all jobs of one sweep."""
    return _new_folder("multirun")


def _new_folder(parent: str) -> Path:
    first = Path(parent, datetime.now().strftime("%Y-%m-%d_%H-%M-%S")).resolve()
    later = (first.with_name(f"{first.name}_{n}") for n in itertools.count(2))
    return next(path for path in itertools.chain([first], later) if not path.exists())


def _arguments_to_repeat(output_dir: Path) -> list[str]:
    """This job's command line with the output folder fixed, so that every process it starts uses the same one."""
    parser = argparse.ArgumentParser(add_help=False)
    for flag in ("dir", "name", "path"):
        parser.add_argument(f"--config-{flag}", f"-c{flag[0]}", dest=flag)
    found = vars(parser.parse_known_args()[0])
    # Flags go first: Lightning appends overrides, and Hydra takes them only in one unbroken run.
    flags = [f"--config-{flag}={value}" for flag, value in found.items() if value is not None]
    overrides = HydraConfig.get().overrides
    search_path = [line for line in overrides.hydra if line.startswith("hydra.searchpath")]
    quoted = quote(str(output_dir).replace("${", r"\${"))
    return [*flags, *search_path, *overrides.task, f"output_dir={quoted}"]
