"""The nearest right key for a mistyped one."""

import difflib
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from hydra.errors import ConfigCompositionException

from lightning_ddpx.cli.config_files import config_dir, keys_in


def nearest(key: str, known: Iterable[str]) -> str:
    """A sentence to append, or nothing if no key is near."""
    known = sorted(known)
    misplaced = [name for name in known if name.rpartition(".")[2] == key.rpartition(".")[2]]
    near = difflib.get_close_matches(key, known, 1, 0.8) or difflib.get_close_matches(key, misplaced, 1, 0)
    near = near or difflib.get_close_matches(key, known, 1)
    return f" Did you mean {near[0]}?" if near else ""


def check_groups(overrides: Sequence[str], folders: Sequence[Path]) -> None:
    """Hydra takes `data.views=around_code` for a string to put in the place of the views."""
    for key, _, value in (line.lstrip("+").partition("=") for line in overrides):
        group = key.replace(".", "/")
        choices = [path.stem for folder in folders for path in (folder / group).glob("*.yaml")]
        if group != key and choices and re.fullmatch(r"\w+", value) and value != "null":
            choice = difflib.get_close_matches(value, choices, 1, 0)[0]
            raise ValueError(
                f"{key}={value} is not valid: a group is named with a slash. Did you mean {group}={choice}?"
            )


@contextmanager
def explaining_overrides() -> Iterator[None]:
    """Around Hydra, which exits on an unknown key with the advice to add a `+`."""
    try:
        yield
    except SystemExit as stop:
        error = stop.__context__
        found = isinstance(error, ConfigCompositionException) and re.match(r"Could not override '(.+?)'", str(error))
        if found and (hint := _hint(found[1])):
            raise SystemExit(f"lightning-ddpx: {hint}") from error
        raise


def _hint(key: str) -> str:
    choices_with: dict[str, list[str]] = {}
    for path in sorted(config_dir().rglob("*.yaml")):
        group = "/".join(path.relative_to(config_dir()).parts[:-1])
        choices_with.setdefault(group, [])
        for name in keys_in(path, group) if group != "experiment" else ():
            choices_with.setdefault(name, []).append(f"{group}={path.stem}")
    if choices := choices_with.get(key):
        return f"{key} is a key of {' or '.join(choices)}. Choose that too."
    hint = nearest(key, (name for name in choices_with if not name.startswith("hydra.")))
    return hint and f"there is no key {key}.{hint}"
