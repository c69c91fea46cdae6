"""The strategy for Lightning Fabric. Importing `lightning_ddpx` registers it as `Fabric(strategy="ddpx")`."""

from lightning_ddpx.fabric.strategy import DDPXStrategy

__all__ = ["DDPXStrategy"]
