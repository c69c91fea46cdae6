"""How the command ends when it cannot do its job: with one message, and a status that says so."""

import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager

from lightning.pytorch import Trainer
from lightning.pytorch.utilities.exceptions import MisconfigurationException, SIGTERMException
from omegaconf.errors import OmegaConfBaseException

FAULTS = (ValueError, TypeError, OSError, ImportError, RuntimeError, MisconfigurationException, OmegaConfBaseException)
_TERMINATED = 128 + signal.SIGTERM


def wants_traceback() -> bool:
    return os.environ.get("HYDRA_FULL_ERROR") == "1"


@contextmanager
def user_errors() -> Iterator[None]:
    """Exit with a message in place of a traceback. Only for the work that comes before any rank starts."""
    try:
        yield
    except (KeyError, *FAULTS) as error:
        if wants_traceback():
            raise
        message = f"the key {error} is needed, but is missing." if isinstance(error, KeyError) else error
        raise SystemExit(f"lightning-ddpx: {message}") from error


@contextmanager
def run_errors() -> Iterator[None]:
    """Around a whole task."""
    try:
        yield
    except OSError as error:  # a full disk, most often
        if wants_traceback():
            raise
        raise SystemExit(f"lightning-ddpx: {error}") from error
    except SIGTERMException as stop:  # Lightning's own has no status, which a shell takes for success
        raise SystemExit(_TERMINATED if stop.code is None else stop.code) from None


def exit_if_terminated(trainer: Trainer) -> None:
    """Lightning forgets a SIGTERM that arrives while it predicts, or in a last batch of validation."""
    if trainer.received_sigterm:
        raise SystemExit(_TERMINATED)


def exit_together(trainer: Trainer, message: str) -> SystemExit:
    """For a fault that all ranks know of. If another rank failed, Lightning would kill the one that launched it."""
    return SystemExit(f"lightning-ddpx: {message}" if trainer.local_rank == 0 else 0)
