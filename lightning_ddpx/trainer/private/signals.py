"""Lightning's handler of SIGTERM starts a broadcast, wherever the rank happens to be. Ours waits for the next vote."""

from types import FrameType
from typing import TYPE_CHECKING

from lightning.pytorch import Trainer
from lightning.pytorch.utilities.exceptions import SIGTERMException

from lightning_ddpx.run.patches import extended
from lightning_ddpx.run.processes import status_after_sigterm
from lightning_ddpx.run.scope import Scope

if TYPE_CHECKING:
    from lightning.pytorch.trainer.connectors.signal_connector import _SignalConnector
else:
    _SignalConnector = object


def extend_signals(scope: Scope, trainer: Trainer) -> None:
    scope.enter_context(extended(trainer._signal_connector, SignalConnector, scope=scope))


def mark_terminated(trainer: Trainer) -> None:
    trainer._signal_connector.received_sigterm = True


def stop_for_sigterm(trainer: Trainer) -> SIGTERMException:
    """What to raise once a vote has told of one."""
    mark_terminated(trainer)
    return SIGTERMException(status_after_sigterm())


class SignalConnector(_SignalConnector):
    def _sigterm_notifier_fn(self, signum: int, _: FrameType) -> None:
        scope = vars(self).get("scope")  # Lightning puts the old handler back only after the scope has closed
        if scope is None or scope.sigterm.is_pending:
            return
        scope.sigterm.note()
        if (launcher := self.trainer.strategy.launcher) is not None:
            launcher.kill(signum)
