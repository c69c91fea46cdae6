"""A module that release 0.1.0 pickled during a run names this class here."""

from lightning_ddpx.run.metrics import StateSync

_StateSync = StateSync
