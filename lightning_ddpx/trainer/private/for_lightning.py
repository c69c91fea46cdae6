"""Our launchers on the classes of `lightning`. They are written out, since spawn pickles them by name."""

from typing import Any

from lightning.pytorch import strategies
from lightning.pytorch.strategies import DDPStrategy

from lightning_ddpx.trainer.private.checking import base_class
from lightning_ddpx.trainer.private.launchers import Launching, ProcessLaunching, ScriptLaunching

_SubprocessScriptLauncher: Any = base_class(strategies, "launchers._SubprocessScriptLauncher")
_MultiProcessingLauncher: Any = base_class(strategies, "launchers._MultiProcessingLauncher")


class ScriptLauncher(ScriptLaunching, _SubprocessScriptLauncher):
    pass


class ProcessLauncher(ProcessLaunching, _MultiProcessingLauncher):
    pass


class StrategyBase(Launching, DDPStrategy):
    launchers = ScriptLauncher, ProcessLauncher
