"""Run each job in its own process, so that a crash or an out-of-memory kill fails only that job."""

import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Iterator, MutableMapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from multiprocessing.connection import Connection, wait
from types import ModuleType
from typing import Any, NamedTuple

from rnnbench.runner.watch import Watcher, use_signal_handler
from rnnbench.store.result import Result
from rnnbench.training.monitor import Monitor
from rnnbench.training.trial import Job


class _Worker(NamedTuple):
    job: Job
    job_index: int
    worker_index: int
    process: Any


@contextmanager
def _override_item(mapping: MutableMapping[str, Any], key: str, value: object) -> Iterator[None]:
    previous, mapping[key] = mapping.get(key), value
    try:
        yield
    finally:
        if previous is None:
            del mapping[key]
        else:
            mapping[key] = previous


@contextmanager
def _use_interpreter_environment() -> Iterator[None]:
    """Make a new interpreter ignore SIGINT, and keep the working directory off its `sys.path`."""
    with _override_item(os.environ, "PYTHONSAFEPATH", "1"), use_signal_handler(signal.SIG_IGN, signal.SIGINT):
        yield


def _get_process_context() -> Any:
    """Return a fork server context where that is safe. The server has imported torch, so workers start quickly."""
    if sys.platform in ("win32", "darwin"):  # Windows cannot fork, and macOS's system libraries may crash after one
        return multiprocessing.get_context("spawn")
    from multiprocessing import forkserver

    forkserver.set_forkserver_preload(["rnnbench.runner.preload"])
    with _use_interpreter_environment():
        forkserver.ensure_running()
    return multiprocessing.get_context("forkserver")


def _run_worker(job: Job, worker_index: int, pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # SIGINT reaches the process group, and the parent handles it
    stop = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stop.set())
    threading.Thread(target=_exit_with_parent, daemon=True).start()

    def send_message(message: object) -> None:
        with suppress(BrokenPipeError):
            pipe.send(message)

    # The parent requests a stop through the pipe, which also works on Windows.
    send_message(job.run(Monitor(send_message, lambda: stop.is_set() or pipe.poll(), worker_index)))


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def run_in_processes(
    jobs: Sequence[Job], worker_count: int, watcher: Watcher, stop: threading.Event
) -> Iterator[tuple[int, Result]]:
    context, queue = _get_process_context(), list(enumerate(jobs))[::-1]
    workers: dict[Any, _Worker] = {}
    stop_sent, is_spawn = False, context.get_start_method() == "spawn"
    try:
        while workers or (queue and not stop.is_set()):
            while queue and len(workers) < worker_count and not stop.is_set():
                index, job = queue.pop()
                worker_index = min(set(range(worker_count)) - {worker.worker_index for worker in workers.values()})
                parent_pipe, child_pipe = context.Pipe()
                process = context.Process(target=_run_worker, args=(job, worker_index, child_pipe))
                empty_main = _override_item(sys.modules, "__main__", ModuleType("__main__"))  # or the script reruns
                try:
                    with empty_main, _use_interpreter_environment() if is_spawn else nullcontext():
                        process.start()
                except (EOFError, OSError):
                    if stop.is_set():  # SIGTERM to the process group ended the fork server
                        break
                    raise
                child_pipe.close()
                workers[parent_pipe] = _Worker(job, index, worker_index, process)
            if stop.is_set() and not stop_sent:
                stop_sent = True
                for pipe in workers:
                    with suppress(OSError):
                        pipe.send("stop")
            for pipe in wait(list(workers), timeout=0.1):
                if result := _receive_message(pipe, workers[pipe], watcher, stop):
                    pipe.close()  # type: ignore[union-attr]
                    yield workers.pop(pipe).job_index, result
    finally:
        for worker in workers.values():
            worker.process.kill()
            worker.process.join()


def _receive_message(pipe: Any, worker: _Worker, watcher: Watcher, stop: threading.Event) -> Result | None:
    """Read one message from `pipe`. Return the job's result if `worker` has ended, and otherwise None."""
    try:
        message = pipe.recv()
    except (EOFError, OSError):
        worker.process.join()
        if stop.is_set():
            return worker.job.planned.to_result("interrupted")
        return worker.job.record_failure(_describe_exit_code(worker.process.exitcode))
    if not isinstance(message, Result):
        watcher.on_progress(worker.job_index, message)
        return None
    worker.process.join(timeout=0 if message.status == "interrupted" else 5)
    if worker.process.is_alive():  # a cancelled test is still in a kernel, or a plug-in left a thread running
        worker.process.kill()
    if message.status == "interrupted" and not stop.is_set():
        return worker.job.record_failure("its worker received SIGTERM, and saved a checkpoint")
    return message


def _describe_exit_code(exit_code: int) -> str:
    if exit_code >= 0:
        return f"its worker crashed, with exit status {exit_code}"
    hint = ", perhaps for lack of memory: try fewer --jobs or a smaller train.batch" if exit_code == -9 else ""
    return f"its worker was killed by signal {-exit_code}{hint}"
