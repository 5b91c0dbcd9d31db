"""Run work that needs no checkpoint, such as scoring, in a cancellable thread.

The calling thread stays free to handle signals and report progress, even during one long kernel, provided that the
kernel releases the GIL, as PyTorch's operators and `ctypes` calls do. Cancellation is cooperative: the worker checks a
flag at its next module call or progress report. The caller does not wait for that.
"""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from queue import Empty, SimpleQueue
from time import monotonic
from typing import TypeVar

import torch
from torch.nn.modules.module import register_module_forward_pre_hook

from rnnbench.training.monitor import Monitor, Progress

Value = TypeVar("Value")
GRACE_SECONDS = 0.5
"""Work that finishes within this time is never cancelled."""
POLL_SECONDS = 0.1
THREAD_NAME = "rnnbench-background"


def run_interruptibly(work: Callable[[Monitor], Value], monitor: Monitor, progress: Progress | None = None) -> Value:
    """Return the result of `work`, or raise Stopped when `monitor` requests a stop. Requires `use_torch_settings`.

    The latest report of `work`, or else `progress`, is repeated while it runs.
    """
    reports: SimpleQueue[Progress | None] = SimpleQueue()
    future: Future[Value] = Future()
    thread_count, cancelled = torch.get_num_threads(), threading.Event()

    def raise_if_cancelled(*_: object) -> None:
        if cancelled.is_set() and threading.current_thread() is thread:
            raise SystemExit  # a model's `except Exception` does not catch it

    def send_report(report: Progress) -> None:
        raise_if_cancelled()
        reports.put(report)

    def run_work() -> None:
        try:
            torch.set_num_threads(thread_count)  # these two settings are thread-local
            torch.set_flush_denormal(True)
            future.set_result(work(Monitor(send_report, worker_index=monitor.worker_index)))
        except BaseException as error:
            future.set_exception(error)
        reports.put(None)

    thread, start_time = threading.Thread(target=run_work, name=THREAD_NAME), monotonic()
    try:
        thread.start()
        while True:
            with suppress(Empty):
                if (report := reports.get(timeout=POLL_SECONDS)) is None:
                    thread.join()
                    return future.result()
                monitor.report(report)
                progress = progress if report.note else report
            if monotonic() - start_time > GRACE_SECONDS:
                monitor.raise_if_stopping()
                if progress and reports.empty():
                    monitor.report(progress)
    finally:
        cancelled.set()
        if thread.is_alive():
            hook = register_module_forward_pre_hook(raise_if_cancelled)  # only here, since it slows every module call
            future.add_done_callback(lambda _: hook.remove())
            thread.join(POLL_SECONDS)


def has_running_thread() -> bool:
    """Return whether a cancelled thread is still running, which would block interpreter exit."""
    return any(thread.name == THREAD_NAME for thread in threading.enumerate())
