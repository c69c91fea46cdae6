"""What every task does first: seed, find the data, and begin the output folder."""

import shutil
from pathlib import Path
from typing import Any

from filelock import FileLock
from lightning.pytorch import seed_everything
from omegaconf import OmegaConf

from lightning_ddpx.cli.config_files import leaves
from lightning_ddpx.meds import write_synthetic_cohort
from lightning_ddpx.meds.cache import cache_folder
from lightning_ddpx.run.atomic import write_text

_SYNTHETIC = "synthetic-v1"  # rename it when write_synthetic_cohort changes


def seed(value: Any) -> None:
    if type(value) is not int or not 0 <= value < 2**32:
        raise ValueError(f"seed must be an integer from 0 to {2**32 - 1}, but is {value!r}.")
    seed_everything(value, verbose=False)


def as_path(value: Any) -> Path | None:
    return None if value is None else Path(str(value)).expanduser().resolve()


def data_root(settings: dict[str, Any]) -> Path:
    if (root := as_path(settings["data"]["root"])) is None:
        return _synthetic_cohort(cache_folder(settings["data"]["cache_dir"]))
    values = dict(leaves(settings))
    for key in ("output_dir", "logger.save_dir", "trainer.logger.save_dir", "trainer.default_root_dir"):
        if (folder := as_path(values.get(key))) and folder.is_relative_to(root):
            raise ValueError(f"{key} ({folder}) lies inside data.root, which is never written to. Choose another.")
    return root


def begin_output(settings: dict[str, Any], config_name: str) -> None:
    write_text(Path(settings["output_dir"], config_name), OmegaConf.to_yaml(settings))
    if settings["data"]["root"] is None:
        print("No data.root was given, so this run uses a synthetic cohort.", flush=True)
        if not (copy := Path(settings["output_dir"], "synthetic_meds")).exists():
            _write_whole(copy)


def list_outputs(output_dir: Path, *names: str | Path) -> None:
    print(f"\nOutputs are in {output_dir}")
    for name in names:
        if (output_dir / name).exists():
            print(f"  {name}")


def _synthetic_cohort(cache: Path) -> Path:
    try:
        cache.mkdir(parents=True, exist_ok=True)
        with FileLock(cache / f"{_SYNTHETIC}.lock"):
            if not (cache / _SYNTHETIC).exists():
                _write_whole(cache / _SYNTHETIC)
    except OSError as error:
        raise OSError(f"cannot write the cache in {cache}: {error.strerror or error}. Set data.cache_dir.") from error
    return cache / _SYNTHETIC


def _write_whole(root: Path) -> None:
    partial = root.with_name(f".{root.name}.partial")
    shutil.rmtree(partial, ignore_errors=True)
    write_synthetic_cohort(partial).rename(root)
