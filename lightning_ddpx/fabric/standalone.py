"""The strategy for `lightning_fabric`, the copy of Fabric that comes with `pytorch_lightning`."""

from lightning_ddpx.fabric.private.for_lightning_fabric import StrategyBase
from lightning_ddpx.fabric.strategy import StrategyHooks


class DDPXStrategy(StrategyHooks, StrategyBase):
    __doc__ = StrategyHooks.__doc__
