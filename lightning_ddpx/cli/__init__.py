"""The `lightning-ddpx` command. No other package imports Hydra."""

from lightning_ddpx.cli.app import main

__all__ = ["main"]
