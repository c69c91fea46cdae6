"""Which settings were chosen in a file: an experiment, or a config of the user's own. The rest are our defaults."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import OmegaConf


def config_dir() -> Path:
    """The configs inside an installed wheel, or else those at the top of the checkout."""
    here = Path(__file__).resolve().parent
    return here / "configs" if (here / "configs").is_dir() else here.parents[1] / "configs"


def config_folders() -> list[Path]:
    return [Path(source.path) for source in HydraConfig.get().runtime.config_sources if source.schema == "file"]


def keys_from_files() -> dict[str, str]:
    """Each such key, and the choice that brought it, such as `experiment=icu_stays`. Hydra keeps no record of this."""
    job = HydraConfig.get()
    choices = {"": job.job.config_name, **job.runtime.choices}
    return {
        key: f"{group or '--config-name'}={name}"
        for group, name in choices.items()
        if name and not group.startswith("hydra")
        for key in _keys(group, name)
    }


def leaves(node: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in node.items():
        if isinstance(value, dict):
            yield from leaves(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def keys_in(path: Path, group: str) -> Iterator[str]:
    """Those that the file itself sets."""
    content: Any = OmegaConf.to_container(OmegaConf.load(path))
    content.pop("defaults", None)
    is_global = not group or "@package _global_" in path.read_text()
    yield from dict(leaves(content, "" if is_global else f"{group.replace('/', '.')}."))


def _keys(group: str, name: str) -> Iterator[str]:
    paths = (folder / group / f"{name.removesuffix('.yaml')}.yaml" for folder in config_folders())
    path = next(filter(Path.is_file, paths), None)
    if path is None or (path.is_relative_to(config_dir()) and group != "experiment"):
        return
    content: Any = OmegaConf.load(path)
    for base in content.get("defaults", []):
        if isinstance(base, str) and base != "_self_":
            yield from _keys(group, base)
    yield from keys_in(path, group)
