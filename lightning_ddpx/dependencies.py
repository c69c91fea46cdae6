"""Names what a part of this package needs beyond torch and Lightning, for an install that has only those."""

import sys
from importlib.util import find_spec

_DISTRIBUTIONS = {"hydra": "hydra-core", "sklearn": "scikit-learn"}


def require(part: str, *modules: str) -> None:
    """Imports none of them."""
    missing = [module for module in modules if sys.modules.get(module) is None and find_spec(module) is None]
    if missing:
        names = [_DISTRIBUTIONS.get(module, module) for module in missing]
        raise ModuleNotFoundError(
            f"{part} needs what is not installed: {', '.join(names)}. Run: pip install {' '.join(names)}",
            name=missing[0],
        )
