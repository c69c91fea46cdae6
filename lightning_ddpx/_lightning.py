"""Imports `lightning`, which would take over the logger of a `pytorch_lightning` that was imported before it.

Then it checks that `lightning` has what our other modules import from it.
"""

import importlib

from lightning_utilities.core import rank_zero

_before = rank_zero.log
importlib.import_module("lightning")
if _before.name != rank_zero.__name__:
    rank_zero.log = _before

importlib.import_module("lightning_ddpx.trainer.private.checking").check_imports()
