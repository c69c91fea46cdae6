"""Lightning's handlers start a broadcast or a save, wherever the rank happens to be. Ours wait for the next vote."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from types import FrameType
from typing import TYPE_CHECKING, Any

from lightning.pytorch import Trainer

from lightning_ddpx.run.patches import extended
from lightning_ddpx.run.processes import status_after_sigterm
from lightning_ddpx.run.scope import Scope
from lightning_ddpx.run.signals import Terminated, Wish
from lightning_ddpx.trainer.packages import sigterm_class

if TYPE_CHECKING:
    from lightning.pytorch.trainer.connectors.signal_connector import _SignalConnector
else:
    _SignalConnector = object


@contextlib.contextmanager
def handling_signals(scope: Scope, trainer: Trainer) -> Iterator[None]:
    """For the whole run. Lightning would begin only once the checkpoint is loaded."""
    connector: Any = trainer._signal_connector
    with extended(connector, SignalConnector, scope=scope, replaced={}):
        scope.signals.requeue = connector.requeue
        connector.register_signal_handlers()
        try:
            yield
        finally:
            connector.put_handlers_back()
    # One that came after the last vote has its usual effect, or the script would go on to its next run.
    is_late = scope.terminated_at is not None and not trainer.interrupted
    if is_late and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
        signal.raise_signal(signal.SIGTERM)


@contextlib.contextmanager
def stopping_for_sigterm(trainer: Trainer) -> Iterator[None]:
    try:
        yield
    except Terminated:
        raise stop_for_sigterm(trainer) from None


def mark_terminated(trainer: Trainer) -> None:
    trainer._signal_connector.received_sigterm = True


def stop_for_sigterm(trainer: Trainer) -> SystemExit:
    """What to raise once a vote has told of one."""
    mark_terminated(trainer)
    return sigterm_exit(trainer)


def sigterm_exit(owner: object) -> SystemExit:
    """Lightning's exception for it, with our exit status."""
    error = sigterm_class(owner)()
    error.code = status_after_sigterm()
    return error


class SignalConnector(_SignalConnector):
    scope: Scope
    replaced: dict[Any, tuple[Any, Any]]  # for each signal that we handle: the handler before, and ours

    def register_signal_handlers(self) -> None:
        """Lightning calls it a second time. A handler that a hook has set meanwhile is then called as well."""
        before = {number: signal.getsignal(number) for number in signal.valid_signals()}
        super().register_signal_handlers()
        for number, handler in before.items():
            if (ours := signal.getsignal(number)) is not handler:
                original, earlier = self.replaced.get(number, (None, None))
                self.replaced[number] = original if handler is earlier else handler, ours
        self._original_handlers |= {number: original for number, (original, _) in self.replaced.items()}
        self.received_sigterm = self.scope.team.size == 1 and self.scope.terminated_at is not None

    def put_handlers_back(self) -> None:
        if threading.current_thread() is threading.main_thread():
            for number, (original, _) in self.replaced.items():
                signal.signal(number, original)

    def _sigterm_notifier_fn(self, signum: int, _: FrameType) -> None:
        scope = vars(self).get("scope")  # the script may have kept this handler
        if scope is None or not scope.signals.note(Wish.STOP):
            return
        if scope.team.size == 1:  # no other rank must agree, so Lightning's loops and the user's code may see it
            self.received_sigterm = True
        elif (launcher := self.trainer.strategy.launcher) is not None:
            launcher.kill(signum)

    def _slurm_sigusr_handler_fn(self, signum: int, _: FrameType) -> None:
        if (scope := vars(self).get("scope")) is not None:
            scope.signals.note(Wish.REQUEUE)

    def requeue(self) -> None:
        environment: Any = self.trainer.strategy.cluster_environment  # type: ignore[attr-defined]
        super()._slurm_sigusr_handler_fn(environment.requeue_signal, None)  # type: ignore[arg-type]
