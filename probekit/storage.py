"""Output directories: atomic writes, locks and disk space."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from probekit.errors import ProbekitError


def validate_shard(shard: tuple[int, int]) -> None:
    if not 0 <= shard[0] < shard[1]:
        raise ProbekitError(
            f"`shard` is part {shard[0]} of {shard[1]}; expected I/N with I from 0 to N-1."
        )


def check_path_absent(path: Path) -> None:
    if path.exists():
        raise ProbekitError(f"{path} exists. Choose another `out`, or delete it.")


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` once it is complete and flushed to disk."""
    temporary_path = path.with_name(f".{path.name}.partial")
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        yield temporary_path
        with temporary_path.open("rb+") as file:
            os.fsync(file.fileno())
        temporary_path.replace(path)
    except RuntimeError as error:  # torch and HDF5 wrap the OSError of a failed write
        if not isinstance(error.__context__, OSError):
            raise
        raise error.__context__ from None
    finally:
        temporary_path.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")


@contextmanager
def acquire_lock(directory: Path, name: str = "directory", *, timeout: float = 1) -> Iterator[None]:
    """Hold the lock `name` in `directory`. The system releases it if the process dies.

    `timeout=-1` blocks until the lock is acquired. The default lets a killed job's workers exit.
    """
    (directory / ".locks").mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(directory / ".locks" / f"{name}.lock").acquire(timeout=timeout)
    except Timeout as error:
        raise ProbekitError(
            f"Another probekit process is writing to {directory}. "
            "Wait for it to end, or choose another `out`."
        ) from error
    with lock:
        yield


def get_free_disk_bytes(directory: Path) -> int:
    """Return the free space on the disk that holds `directory`, or would hold it."""
    directory = directory.absolute()
    return shutil.disk_usage(next(p for p in (directory, *directory.parents) if p.exists())).free
