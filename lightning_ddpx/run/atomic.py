"""Writes that a kill or a full disk cannot leave half done."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from io import BytesIO
from pathlib import Path


@contextmanager
def replacing(path: Path) -> Iterator[BytesIO]:
    """A buffer whose content becomes `path`. Libraries write to memory, so that a full disk is always an `OSError`."""
    buffer = BytesIO()
    yield buffer
    partial = partial_path(path)
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.write_bytes(buffer.getbuffer())
        publish(path)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode())


def partial_path(path: Path) -> Path:
    """Always the same name, so that the next write clears away what a kill has left."""
    name = path.name.replace("hpc_ckpt_", "hpc-ckpt-")  # under SLURM, Lightning resumes any file with that in its name
    return path.with_name(f".{name}.partial")


def publish(path: Path) -> None:
    """Put the finished partial file in the place of `path`."""
    flush(partial_path(path))
    partial_path(path).replace(path)


def flush(path: Path) -> None:
    """Or a power cut could keep the new name and lose the content."""
    with path.open("rb+") as file:
        os.fsync(file.fileno())


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if os.path.lexists(partial_path(path)):
            partial_path(path).unlink()
        raise OSError(f"cannot write {path}: {error.strerror or error}. Any earlier version is unchanged.") from error
