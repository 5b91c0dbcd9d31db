"""Progress callbacks for running jobs, and the signal handlers that interrupt them."""

import signal
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from rnnbench.formatting import format_score

if TYPE_CHECKING:
    from rnnbench.store.result import Result
    from rnnbench.training.monitor import Progress


class Watcher:
    """Receives the events of a run. The base class ignores them."""

    def show_note(self, message: str) -> None:
        pass

    def on_start(self, planned_results: "Sequence[Result]") -> None:
        """Called before a batch of jobs starts. The `index` of later calls refers to `planned_results`."""

    def on_progress(self, index: int, progress: "Progress") -> None:
        pass

    def on_finish(self, index: int, result: "Result") -> None:
        pass


SILENT = Watcher()


def format_progress(planned: "Result", progress: "Progress") -> list[str]:
    """Return the text fields of a progress bar: the phase, step, loss and score in `progress`."""
    fields = [] if progress.phase == "training" else [progress.phase]
    if progress.step or progress.steps:
        fields.append(f"{progress.step}/{progress.steps}" if progress.steps else str(progress.step))
    if progress.loss is not None:
        fields.append(f"loss {format_score(progress.loss)}")
    if progress.score is not None:
        fields.append(f"{planned.metric.name} {format_score(progress.score)}")
    return fields


@contextmanager
def catch_stop_signals() -> Iterator[threading.Event]:
    """Yield an event that SIGINT or SIGTERM sets, so that trials can save. A second SIGINT raises at once."""
    stop = threading.Event()

    def request_stop(signal_number: int, frame: Any) -> None:
        if stop.is_set() and signal_number == signal.SIGINT:
            raise KeyboardInterrupt
        stop.set()

    with use_signal_handler(request_stop, signal.SIGINT, signal.SIGTERM):
        yield stop


@contextmanager
def use_signal_handler(handler: Any, *signals: signal.Signals) -> Iterator[None]:
    """Context manager that installs `handler` for `signals`. It has no effect outside the main thread."""
    is_main_thread = threading.current_thread() is threading.main_thread()
    previous_handlers = {signum: signal.signal(signum, handler) for signum in signals if is_main_thread}
    try:
        yield
    finally:
        for signum, previous in previous_handlers.items():
            signal.signal(signum, previous or signal.SIG_DFL)
