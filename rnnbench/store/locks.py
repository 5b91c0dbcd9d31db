"""File locks that the operating system releases on process exit, so that no lock becomes stale."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock

from rnnbench.errors import InputError


@contextmanager
def hold_lock(path: Path, timeout: float = -1) -> Iterator[None]:
    """Context manager that locks `path`. Raises `filelock.Timeout` after `timeout` seconds, unless that is negative."""
    # A soft lock is a marker file: it survives a kill, and a process on another host never removes it.
    lock = FileLock(path, timeout=timeout, fallback_to_soft=False)
    try:
        lock.acquire()
    except OSError as error:
        if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
            raise
        raise InputError(
            f"cannot lock {path}: its file system does not support flock ({error.strerror}). "
            "Put the results on another file system with --out, or mount this one with flock enabled."
        ) from None
    try:
        yield
    finally:
        lock.release()
