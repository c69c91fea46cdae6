"""Lightning's source is installed under two names, each with classes of its own, and a process may use both.

So a class that is tested for, raised or made must come from the package of the object at hand. What the other files
import from `lightning` serves as annotations, or is the same in both.
"""

import functools
import sys
from typing import Any

import lightning.pytorch

# For each top-level name, the package of the Trainer and that of Fabric.
PACKAGES = {"lightning": ("lightning.pytorch", "lightning.fabric")} | dict.fromkeys(
    ["pytorch_lightning", "lightning_fabric"], ("pytorch_lightning", "lightning_fabric")
)
PREFIXES = tuple(f"{name}." for name in PACKAGES)  # of the names of their modules
_STRATEGIES = {
    "lightning.pytorch.Trainer": "lightning_ddpx.DDPXStrategy",
    "pytorch_lightning.Trainer": "lightning_ddpx.pytorch_lightning.DDPXStrategy",
    "lightning.fabric.Fabric": "lightning_ddpx.fabric.DDPXStrategy",
    "lightning_fabric.Fabric": "lightning_ddpx.fabric.standalone.DDPXStrategy",
}


def package_of(owner: Any) -> Any:
    """`pytorch_lightning` for one of its classes or their objects, and otherwise `lightning.pytorch`."""
    return sys.modules.get(_names(_class_of(owner))[0], lightning.pytorch)


def fabric_of(owner: Any) -> Any:
    """The copy of Fabric on which that package stands."""
    return sys.modules[_names(_class_of(owner))[1]]


def home_of(owner: Any) -> Any:
    """`lightning`, `pytorch_lightning` or `lightning_fabric`, whose version is the one that counts for the object."""
    return sys.modules[_home(_class_of(owner))]


def is_fabrics(owner: Any) -> bool:
    """Whether it is built on a class of Fabric's, and on none of the Trainer's."""
    modules = [f"{base.__module__}." for base in owner.__class__.__mro__]
    trainers, fabrics = (any(one.startswith(f"{name}.") for one in modules) for name in _names(owner.__class__))
    return fabrics and not trainers


def loaded_packages() -> list[Any]:
    return [sys.modules[name] for name in ("lightning.pytorch", "pytorch_lightning") if name in sys.modules]


def loaded_fabrics() -> list[Any]:
    return [sys.modules[name] for name in ("lightning.fabric", "lightning_fabric") if name in sys.modules]


def is_overridden(hook: str, owner: object, base: str = "LightningModule") -> bool:
    package = package_of(owner)
    return package.utilities.model_helpers.is_overridden(hook, owner, getattr(package, base))


def sigterm_class(owner: object) -> type[SystemExit]:
    return package_of(owner).utilities.exceptions.SIGTERMException


def describe_strategy(user: str) -> str:
    """A `repr`. It is all of ours that a Trainer or a Fabric prints when it refuses another one's strategy."""
    others = "; ".join(f"{name} takes {strategy}" for name, strategy in _STRATEGIES.items() if name != user)
    return f"<DDPXStrategy for {user} ({others})>"


def _class_of(owner: Any) -> type:
    return owner if isinstance(owner, type) else owner.__class__


def _names(kind: type) -> tuple[str, str]:
    return PACKAGES[_home(kind)]


@functools.lru_cache(maxsize=256)
def _home(kind: type) -> str:
    homes = (base.__module__.partition(".")[0] for base in kind.__mro__)
    return next((home for home in homes if home in PACKAGES), "lightning")
