"""Our launchers on the classes of `lightning`. They are written out, since spawn pickles them by name."""

from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.strategies.launchers import _MultiProcessingLauncher, _SubprocessScriptLauncher

from lightning_ddpx.trainer.private.launchers import Launching, ProcessLaunching, ScriptLaunching


class ScriptLauncher(ScriptLaunching, _SubprocessScriptLauncher):
    pass


class ProcessLauncher(ProcessLaunching, _MultiProcessingLauncher):
    pass


class StrategyBase(Launching, DDPStrategy):
    launchers = ScriptLauncher, ProcessLauncher
