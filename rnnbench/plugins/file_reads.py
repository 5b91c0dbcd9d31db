"""Observe the data files that a plug-in reads while it loads, through the interpreter's `open` audit event."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from hashlib import file_digest
from importlib.util import source_from_cache
from pathlib import Path
from types import FrameType
from typing import Any

from rnnbench.plugins.packages import is_library

SYSTEM_DIRECTORIES = ("/dev/", "/etc/", "/proc/", "/sys/", "/usr/lib/", "/usr/share/")
FramePredicate = Callable[[FrameType], bool]

_observer: ContextVar[tuple[FramePredicate, Callable[[Path], None]] | None] = ContextVar("observer", default=None)


def get_file_version(path: Path) -> tuple[int, ...] | None:
    """Return file metadata that changes with every write to `path`, or None if the file does not exist."""
    with suppress(OSError):
        status = path.stat()
        return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return None


def hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return file_digest(file, "sha256").hexdigest()


def _is_requested_by_plugin(frame: FrameType | None, is_plugin_frame: FramePredicate) -> bool:
    """Return False for reads by an import statement or for a traceback, which depend on what the process has cached."""
    while frame and not is_plugin_frame(frame):
        if frame.f_code.co_name == "_find_and_load" or frame.f_globals.get("__name__") == "linecache":
            return False
        frame = frame.f_back
    return frame is not None


def _handle_audit_event(event: str, arguments: tuple[Any, ...]) -> None:
    if event != "open" or (observer := _observer.get()) is None:
        return
    (is_plugin_frame, on_read), (file, _, flags) = observer, arguments
    if isinstance(file, int) or flags & (os.O_WRONLY | os.O_TRUNC | os.O_APPEND):
        return
    if not _is_requested_by_plugin(sys._getframe().f_back, is_plugin_frame):
        return
    path = Path(os.fsdecode(file))
    if path.suffix == ".pyc":  # a module that is loaded by its path
        with suppress(ValueError):
            path = Path(source_from_cache(str(path)))
    if path.is_file() and not str(path).startswith(SYSTEM_DIRECTORIES) and not is_library(str(path.absolute().parent)):
        token = _observer.set(None)
        try:
            on_read(path)
        finally:
            _observer.reset(token)


@cache
def _install_audit_hook() -> None:
    """Install the audit hook once per process, since Python cannot remove audit hooks."""
    sys.addaudithook(_handle_audit_event)


@contextmanager
def observe_reads(is_plugin_frame: FramePredicate, on_read: Callable[[Path], None]) -> Iterator[None]:
    """Call `on_read(path)` before each file that a plug-in's stack frame opens for reading."""
    _install_audit_hook()
    token = _observer.set((is_plugin_frame, on_read))
    try:
        yield
    finally:
        _observer.reset(token)
