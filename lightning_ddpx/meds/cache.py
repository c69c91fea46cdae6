"""A MEDS folder's events, prepared once and mapped into every process that reads them."""

import hashlib
import json
import os
import shutil
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from lightning_ddpx.meds.prepare import COLUMNS, prepare
from lightning_ddpx.meds.reader import find_shards, find_splits_file
from lightning_ddpx.meds.subjects import SPLITS
from lightning_ddpx.meds.vocabulary import BIRTH, Vocabulary, mark
from lightning_ddpx.run.atomic import flush

FORMAT_VERSION = 3
"""Raise it whenever `prepare` would write anything else for the same files."""


class EventStore:
    """All events in order of subject and time, with their raw values. No setting of a run changes them.

    Attributes:
        time, code, value: One entry an event. `code` indexes `codes`, and `value` is NaN where there is none.
        subject_ids, offsets: Subject `i` has the events from `offsets[i]` to `offsets[i + 1]`.
        digests: Of `time`, `code` and `value`, so that two stores are told apart without reading them.
        counts: [split, code] events, with a last row for the subjects in no split.
        clocks: Each kind of time in the shards (see `reader.clock_of`), and a shard that has it.
        text_values: How many events had a `text_value`, which is not kept.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        facts = json.loads((folder / "facts.json").read_text())
        self.codes, self.split_source, self.notes = facts["codes"], facts["split_source"], facts["notes"]
        self.clocks: dict[str, str] = facts["clocks"]
        self.has_values: bool = facts["has_values"]
        self.digests: list[str] = facts["digests"]
        self.text_values: int = facts["text_values"]
        with np.load(folder / "index.npz") as index:
            self.subject_ids, self.offsets, self.counts = index["ids"], index["offsets"], index["counts"]
            self._split, self._mean, self._std = index["split"], index["mean"], index["std"]
        self.time, self.code, self.value = (
            np.asarray(np.memmap(folder / name, dtype, "r", shape=(int(self.offsets[-1]),)))
            for name, dtype in COLUMNS.items()
        )

    def __reduce__(self) -> tuple[Any, ...]:
        # A spawned rank or worker maps the files again, instead of receiving a copy.
        return EventStore, (self.folder,)

    def members(self, split: str) -> np.ndarray:
        if split not in SPLITS:
            raise ValueError(f"split must be one of {', '.join(SPLITS)}, but is {split!r}.")
        return np.flatnonzero(self._split == SPLITS.index(split))

    def has_events(self) -> np.ndarray:
        """For each subject. False for one that only the splits file lists."""
        return np.diff(self.offsets) > 0

    def train_digest(self) -> str:
        """It tells whether two train splits are the same, and does not hold their ids."""
        ids = self.subject_ids[(self._split == SPLITS.index("train")) & self.has_events()]
        return hashlib.sha256(ids.astype("<i8").tobytes()).hexdigest()

    def fit_vocabulary(self) -> Vocabulary:
        """The codes of the train split, with the statistics of its values."""
        if not len(known := np.flatnonzero(self.counts[0])):
            raise ValueError(f"The train split is empty: no subject with events is put in it by {self.split_source}.")
        codes = [self.codes[i] for i in known]
        return Vocabulary(codes, self._mean[known], self._std[known], has_age=bool(mark(codes, BIRTH).any()))


def cache_folder(cache_dir: str | os.PathLike[str] | None) -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "lightning-ddpx")
    return Path(default if cache_dir is None else cache_dir).expanduser().resolve()


def open_store(root: str | os.PathLike[str], cache_dir: str | os.PathLike[str] | None) -> EventStore:
    """Prepare the folder, unless that has been done since its files last changed. One process does; the others wait."""
    root, cache = Path(root).expanduser().resolve(), cache_folder(cache_dir)
    shards = find_shards(root)
    home = cache / _digest(str(root))
    if home.is_relative_to(root):
        raise ValueError(f"cache_dir ({cache}) lies inside the MEDS folder, which is never written to. Choose another.")
    folder = home / f"v{FORMAT_VERSION}-{_fingerprint(root, shards)}"
    if store := _if_whole(folder):
        return store
    try:
        home.mkdir(mode=0o700, parents=True, exist_ok=True)  # it holds a copy of the records
        with FileLock(home / "lock"):
            return _if_whole(folder) or _rebuild(root, shards, folder)
    except OSError as error:
        raise OSError(f"cannot write the cache in {cache}: {error.strerror or error}. Set cache_dir.") from error


def _if_whole(folder: Path) -> EventStore | None:
    try:
        return EventStore(folder)
    except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile):  # missing, or cut short
        return None


def _rebuild(root: Path, shards: list[Path], folder: Path) -> EventStore:
    partial = folder.with_name("partial")
    shutil.rmtree(partial, ignore_errors=True)  # left by a kill
    partial.mkdir()
    try:
        prepare(root, shards, partial)
        for path in partial.iterdir():
            flush(path)
        for stale in folder.parent.glob("v*-*"):
            shutil.rmtree(stale, ignore_errors=True)
        partial.rename(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    return EventStore(folder)


def _fingerprint(root: Path, shards: list[Path]) -> str:
    facts = []
    for path in filter(None, [*shards, find_splits_file(root)]):
        if not path.exists():
            raise FileNotFoundError(f"{path} is a link to a file that is not there.")
        status = path.stat()
        # `cp -p` and rsync keep the modification time, but nothing can keep the change time.
        facts.append((str(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns))
    return _digest(facts)


def _digest(facts: object) -> str:
    return hashlib.blake2b(json.dumps(facts).encode(), digest_size=8).hexdigest()
