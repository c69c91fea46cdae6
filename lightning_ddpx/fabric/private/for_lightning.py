"""Our launchers on the classes of `lightning.fabric`. They are written out, since spawn pickles them by name."""

from typing import Any

from lightning.fabric import strategies
from lightning.fabric.strategies import DDPStrategy

from lightning_ddpx.fabric.private.launchers import Launching, ProcessLaunching, ScriptLaunching
from lightning_ddpx.trainer.private.checking import base_class

_SubprocessScriptLauncher: Any = base_class(strategies, "launchers._SubprocessScriptLauncher")
_MultiProcessingLauncher: Any = base_class(strategies, "launchers._MultiProcessingLauncher")


class ScriptLauncher(ScriptLaunching, _SubprocessScriptLauncher):
    pass


class ProcessLauncher(ProcessLaunching, _MultiProcessingLauncher):
    pass


class StrategyBase(Launching, DDPStrategy):
    launchers = ScriptLauncher, ProcessLauncher
