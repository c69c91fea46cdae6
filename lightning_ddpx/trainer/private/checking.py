"""Checks our pins on a release of Lightning that we have not seen, before anything counts on them."""

import functools
import sys
from types import ModuleType
from typing import Any

import lightning
from lightning_utilities.core.rank_zero import rank_zero_warn

from lightning_ddpx.trainer.packages import PACKAGES, home_of, is_fabrics
from lightning_ddpx.trainer.private import pins
from lightning_ddpx.trainer.private.pinning import MISSING, Name, follow
from lightning_ddpx.trainer.private.versions import SEEN, parse

Pins = tuple[Name, ...]
_MOST_SHOWN = 12


def check_lightning(owner: object, needed: Pins | None = None) -> None:
    """Raise unless the package of this strategy, module or callback has what we count on.

    By default that is all that a strategy needs, for a Trainer or for Fabric.
    """
    home = home_of(owner)
    _require(home, needed or (pins.FABRIC if is_fabrics(owner) else pins.TRAINER), RuntimeError)
    if needed is None and parse(home.__version__)[:2] not in {parse(one)[:2] for one in SEEN}:
        _warn_once(_describe(home), _command(home))


def check_imports() -> None:
    _require(lightning, pins.IMPORTED, ImportError)


def holds(package: ModuleType, needed: Pins) -> bool:
    home = sys.modules[package.__name__.partition(".")[0]]
    return home.__version__ in SEEN or not find_faults(home, needed)


def base_class(package: ModuleType, path: str) -> Any:
    """A private class to inherit from. If it is gone, the import must still work: `check_lightning` tells of it."""
    found = follow(package, path)
    return object if found is MISSING else found


@functools.cache
def find_faults(home: ModuleType, needed: Pins) -> list[str]:
    loaded = (sys.modules.get(name, MISSING) for name in PACKAGES[home.__name__])
    roots, version = dict(zip(("pytorch", "fabric"), loaded, strict=True)), parse(home.__version__)
    faults = []
    for pin in needed:
        try:
            faults.append(pin.fault(roots) if pin.since <= version < pin.before else None)
        except Exception as error:  # as without the source, or if a class has become something else
            faults.append(f"{pin.path} cannot be checked ({error!r})")
    return [fault for fault in dict.fromkeys(faults) if fault]


def _require(home: ModuleType, needed: Pins, error: type[Exception]) -> None:
    if home.__version__ in SEEN or not (faults := find_faults(home, needed)):
        return
    more = [f"and {len(faults) - _MOST_SHOWN} more"] if len(faults) > _MOST_SHOWN else []
    listed = "".join(f"\n  - {fault}" for fault in faults[:_MOST_SHOWN] + more)
    raise error(
        f"lightning_ddpx cannot work with {_describe(home)}, which differs from the releases that it knows:{listed}\n"
        f"Upgrade lightning-ddpx, or run: {_command(home)}"
    )


@functools.cache
def _warn_once(release: str, command: str) -> None:
    rank_zero_warn(
        f"lightning_ddpx has not been tested with {release}. All of its hooks are in place, so it goes on. For a "
        f"tested release, run: {command}",
    )


def _distribution(home: ModuleType) -> str:
    return "lightning" if home is lightning else "pytorch-lightning"


def _describe(home: ModuleType) -> str:
    return f"{_distribution(home)} {home.__version__}"


def _command(home: ModuleType) -> str:
    return f'pip install "{_distribution(home)}>={SEEN[0]},<={SEEN[-1]}"'
