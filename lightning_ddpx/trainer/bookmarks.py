"""Keeps a bookmark during a fit, and puts it in every whole checkpoint that the Trainer saves, then or later."""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from lightning_ddpx.comm.groups import world_team
from lightning_ddpx.comm.team import Solo, Team
from lightning_ddpx.run.evenness import Evenness
from lightning_ddpx.run.resume import bookmark
from lightning_ddpx.run.resume.bookmark import Position
from lightning_ddpx.sync.reducer import Reducer
from lightning_ddpx.trainer.endings import STOPPED_BY
from lightning_ddpx.trainer.private.bookmarking import Keeper, counters_of
from lightning_ddpx.trainer.private.checking import check_lightning
from lightning_ddpx.trainer.private.marks import Marks

Entry = dict[str, Any]

# During a fit its keeper, and afterwards the position at which it ended, with the entry for that on rank 0.
_KEEPERS: "weakref.WeakKeyDictionary[Trainer, Keeper]" = weakref.WeakKeyDictionary()
_ENDS: "weakref.WeakKeyDictionary[Trainer, tuple[Position | None, Entry | None]]" = weakref.WeakKeyDictionary()


@contextlib.contextmanager
def keeping_bookmark(
    trainer: Trainer,
    team: Team,
    evenness: Evenness,
    buffers_source: Callable[[], int | None] = lambda: 0,
    reducer: Callable[[], Reducer | None] = lambda: None,
) -> Iterator[Marks]:
    """Around a fit, from before its checkpoint is loaded. It works under any strategy."""
    if trainer in _KEEPERS:  # a hook has started the same fit again
        yield _KEEPERS[trainer].marks
        return
    _ENDS.pop(trainer, None)
    keeper = _KEEPERS[trainer] = Keeper(trainer, team, Marks(trainer, team, evenness, buffers_source, reducer))
    try:
        with keeper.following_loops():
            yield keeper.marks
    finally:
        del _KEEPERS[trainer]


def note_end(trainer: Trainer, is_together: bool) -> None:
    """At the end of a fit, for checkpoints that are saved after it. With `is_together`, all ranks call it."""
    if trainer in _KEEPERS:
        _ENDS[trainer] = position_of(trainer), _entry(_KEEPERS[trainer], is_together)


def position_of(trainer: Trainer) -> Position | None:
    """Where a checkpoint would resume. It involves no other rank."""
    if (keeper := _KEEPERS.get(trainer)) is None:
        return _ENDS.get(trainer, (None, None))[0]
    if keeper.resumption is not None:
        return keeper.resumption.position
    mark = keeper.marks.current()
    return None if mark is None else mark.position


def is_restored(trainer: Trainer) -> bool:
    """Whether a fit is under way that has all of its checkpoint, if it was given one."""
    return trainer in _KEEPERS and _KEEPERS[trainer].is_restored


def add_bookmark(trainer: Trainer, checkpoint: dict[str, Any], is_together: bool) -> None:
    """With `is_together`, all ranks call it."""
    if "optimizer_states" not in checkpoint:
        return
    keeper = _KEEPERS.get(trainer)
    entry = _ENDS.get(trainer, (None, None))[1] if keeper is None else _entry(keeper, is_together)
    if entry is not None:
        put_entry(checkpoint, entry)


def put_entry(checkpoint: dict[str, Any], entry: Entry) -> None:
    checkpoint[bookmark.KEY] = entry | {"counters": counters_of(checkpoint.get("loops"))}


class KeepBookmark(Callback):
    """Under other strategies than ours, which keeps one anyway. It must come before the callbacks that save."""

    def __init__(self) -> None:
        check_lightning(self)
        self._until_end: contextlib.ExitStack | None = None
        self._is_needed = False

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit" and trainer not in _KEEPERS:
            team = world_team() if trainer.world_size > 1 else Solo()
            self._until_end, self._is_needed = contextlib.ExitStack(), True
            self._until_end.enter_context(keeping_bookmark(trainer, team, Evenness(team)))

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if self._is_needed:
            add_bookmark(trainer, checkpoint, is_together=True)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._end(trainer)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._end(trainer)

    def _end(self, trainer: Trainer) -> None:
        if self._until_end is not None:
            with self._until_end:
                self._until_end = None
                note_end(trainer, is_together=not trainer.interrupted)


def _entry(keeper: Keeper, is_together: bool) -> Entry | None:
    if keeper.resumption is not None and keeper.loaded_entry is not None:
        return keeper.loaded_entry | {"position": keeper.resumption.position._asdict()}
    if is_together and keeper.marks.stage == bookmark.ENDED:
        _ = keeper.trainer.callback_metrics  # reading them takes in the epoch's values, which a scheduler may follow
    mark = keeper.marks.current()
    entry = None if mark is None else bookmark.write(keeper.team, mark.position, mark.share, is_together)
    return entry | {STOPPED_BY: sorted(keeper.stopped_by)} if entry and keeper.stopped_by else entry
