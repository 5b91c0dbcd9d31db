"""The interface between a trial and its runner: progress reports and stop requests."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple


class Progress(NamedTuple):
    phase: str
    step: int = 0
    steps: int = 0
    loss: float | None = None
    score: float | None = None
    """The main metric at the last validation."""
    note: str | None = None
    """A message to print once."""


class Stopped(Exception):
    """The trial received a stop request, and has saved its progress."""


@dataclass(frozen=True)
class Monitor:
    report: Callable[[Progress], None] = lambda progress: None
    stopping: Callable[[], bool] = lambda: False
    worker_index: int = 0
    """The index of the parallel worker, which selects its GPU."""

    def note(self, message: str) -> None:
        self.report(Progress("training", note=message))

    def raise_if_stopping(self) -> None:
        if self.stopping():
            raise Stopped
