"""Run jobs on a Dask cluster whose workers share the experiment directory."""

import logging
import platform
import threading
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from queue import Empty, SimpleQueue
from time import monotonic
from typing import Any, cast
from uuid import uuid4

from distributed import Client, KilledWorker, get_worker
from distributed.core import Status
from filelock import BaseFileLock, FileLock, Timeout

from rnnbench.errors import InputError
from rnnbench.runner.watch import Watcher
from rnnbench.store.files import write_atomically
from rnnbench.store.result import Result
from rnnbench.training.monitor import Monitor, Progress
from rnnbench.training.trial import VERSIONS, Job

CONNECT_TIMEOUT_SECONDS = 10
REPORT_INTERVAL_SECONDS = 1


def _find_worker_error(marker: Path, version: str) -> str | None:
    """Return why the calling worker is unusable (its version is not `version`, or it lacks `marker`), or None."""
    if version != VERSIONS["rnnbench"]:
        return f"has rnnbench {VERSIONS['rnnbench']}, and this machine has {version}. Install the same on both"
    with suppress(OSError):
        if marker in marker.parent.iterdir():  # listing bypasses a network file system's cache
            return None
    return f"cannot see {marker.parent}. Put --out on a file system that every worker has at the same path"


@cache
def _acquire_worker_index(directory: Path) -> tuple[int, BaseFileLock]:
    """Return the lowest index that is not locked in `directory`, and its lock, which this process holds until exit."""
    worker_index = 0
    while True:
        lock = FileLock(directory / f"rnnbench-{platform.node()}-{worker_index}.lock", timeout=0, thread_local=False)
        with suppress(Timeout):
            lock.acquire()
            return worker_index, lock
        worker_index += 1


def _run_on_worker(job: Job, index: int, marker: Path, version: str) -> Result:
    worker, last_report_time = get_worker(), 0.0
    key = worker.get_current_task()
    if error := _find_worker_error(marker, version):  # it may have joined after the check at the start
        return job.planned.to_result("failed", f"worker {worker.address} {error}")

    def report_progress(progress: Progress) -> None:
        nonlocal last_report_time
        if progress.note or monotonic() - last_report_time > REPORT_INTERVAL_SECONDS:
            last_report_time = monotonic()
            worker.log_event(marker.name, [index, *progress])

    def is_cancelled() -> bool:
        # However the command ends, the scheduler releases its tasks, and a running one is then marked as cancelled.
        # A worker closes at the end of its --lifetime, and the scheduler has then handed its task to another.
        return worker.status in (Status.closing, Status.closed) or worker.state.tasks[key].state == "cancelled"

    # The local directories of a machine's workers have a common parent.
    worker_index, _ = _acquire_worker_index(Path(worker.local_directory).parent)
    return job.run(Monitor(report_progress, is_cancelled, worker_index))


def _check_workers(client: Any, marker: Path, watcher: Watcher) -> None:
    threads = client.nthreads()
    if not threads:
        watcher.show_note("The scheduler has no workers yet. Waiting for some.")
    elif max(threads.values()) > 1:
        watcher.show_note("A worker runs one trial at a time. Start more workers, each with --nthreads 1.")
    try:
        errors = client.run(_find_worker_error, marker, VERSIONS["rnnbench"])
    except ImportError as error:
        raise InputError(f"a worker cannot import rnnbench ({error}). Install it where the workers run.") from None
    for address, reason in errors.items():
        if reason:
            raise InputError(f"worker {address} {reason}.")


def _wait_for_result(future: Any, stop: threading.Event) -> Result | None:
    """Return the result of `future`, or None once `stop` is set. Dask reschedules the task if its worker exits."""
    while not stop.is_set():
        if future.done():
            return cast(Result, future.result())
        stop.wait(0.1)
    return None


def run_on_cluster(
    jobs: Sequence[Job], address: str, watcher: Watcher, stop: threading.Event
) -> Iterator[tuple[int, Result]]:
    """Yield the index and result of each of `jobs`, run by the scheduler at `address`.

    Dask reschedules a dead worker's tasks, but counts the death against all of them, running or not. So a job that
    exceeds the limit is retried in isolation, and fails only if its workers die then too.
    """
    marker = jobs[0].directory.parent / f".shared-{uuid4().hex}"
    logging.getLogger("distributed").setLevel(logging.CRITICAL)
    try:
        client: Any = Client(address, timeout=CONNECT_TIMEOUT_SECONDS, set_as_default=False)
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"cannot connect to a Dask scheduler at {address}: {error}") from None
    with client:
        write_atomically(marker, b"")
        try:
            _check_workers(client, marker, watcher)
            client.subscribe_topic(marker.name, lambda event: watcher.on_progress(event[1][0], Progress(*event[1][1:])))
            futures: dict[Any, int] = {}
            completed: SimpleQueue[Any] = SimpleQueue()

            def submit_job(index: int) -> None:
                future = client.submit(_run_on_worker, jobs[index], index, marker, VERSIONS["rnnbench"], pure=False)
                futures[future] = index
                future.add_done_callback(completed.put)

            for index in range(len(jobs)):
                submit_job(index)
            to_isolate: list[int] = []
            is_isolated = len(jobs) == 1
            while (futures or to_isolate) and not stop.is_set():
                if not futures:
                    is_isolated = True
                    submit_job(to_isolate.pop(0))
                try:
                    future = completed.get(timeout=0.1)
                except Empty:
                    continue
                index = futures.pop(future)
                try:
                    result = _wait_for_result(future, stop)
                except Exception as error:
                    if isinstance(error, KilledWorker) and not is_isolated:
                        to_isolate.append(index)
                        continue
                    result = jobs[index].record_failure(f"its Dask task failed: {type(error).__name__}: {error}")
                if result and result.status == "interrupted":  # its worker is closing
                    submit_job(index)
                elif result:
                    yield index, result
        finally:
            marker.unlink(missing_ok=True)
