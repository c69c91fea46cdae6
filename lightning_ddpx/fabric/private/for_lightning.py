"""Our launchers on the classes of `lightning.fabric`. They are written out, since spawn pickles them by name."""

from lightning.fabric.strategies import DDPStrategy
from lightning.fabric.strategies.launchers import _MultiProcessingLauncher, _SubprocessScriptLauncher

from lightning_ddpx.fabric.private.launchers import Launching, ProcessLaunching, ScriptLaunching


class ScriptLauncher(ScriptLaunching, _SubprocessScriptLauncher):
    pass


class ProcessLauncher(ProcessLaunching, _MultiProcessingLauncher):
    pass


class StrategyBase(Launching, DDPStrategy):
    launchers = ScriptLauncher, ProcessLauncher
