"""The classes for `pytorch_lightning`. Everything else in `lightning_ddpx` works with both of Lightning's packages."""

import pytorch_lightning as pl

from lightning_ddpx.trainer.module import ContrastiveHooks
from lightning_ddpx.trainer.private.for_pytorch_lightning import StrategyBase
from lightning_ddpx.trainer.profiler import ProfilerHooks
from lightning_ddpx.trainer.strategy import StrategyHooks

__all__ = ["ContrastiveModule", "DDPXStrategy", "StepProfiler"]


class DDPXStrategy(StrategyHooks, StrategyBase):
    __doc__ = StrategyHooks.__doc__


class ContrastiveModule(ContrastiveHooks, pl.LightningModule):
    __doc__ = ContrastiveHooks.__doc__


class StepProfiler(ProfilerHooks, pl.Callback):
    __doc__ = ProfilerHooks.__doc__
