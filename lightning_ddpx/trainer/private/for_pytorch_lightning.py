"""Our launchers on the classes of `pytorch_lightning`. They are written out, since spawn pickles them by name."""

from pytorch_lightning.strategies import DDPStrategy
from pytorch_lightning.strategies.launchers import _MultiProcessingLauncher, _SubprocessScriptLauncher

from lightning_ddpx.trainer.private.launchers import Launching, ProcessLaunching, ScriptLaunching


class ScriptLauncher(ScriptLaunching, _SubprocessScriptLauncher):
    pass


class ProcessLauncher(ProcessLaunching, _MultiProcessingLauncher):
    pass


class StrategyBase(Launching, DDPStrategy):
    launchers = ScriptLauncher, ProcessLauncher
