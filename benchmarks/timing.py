"""Timing functions that the benchmarks share."""

import os
import subprocess
import sys
from collections.abc import Callable
from statistics import median
from time import perf_counter
from typing import Any

NTM = {"name": "ntm", "controller": "lstm", "hidden": 100, "slots": 128, "width": 20}
HAS_AFFINITY = hasattr(os, "sched_getaffinity")
CORES = sorted(os.sched_getaffinity(0)) if HAS_AFFINITY else list(range(os.cpu_count() or 1))


def set_cpu_affinity(single_core: bool) -> None:
    """Threads and processes that start later inherit the affinity, which restricts JAX to one core."""
    if HAS_AFFINITY:
        os.sched_setaffinity(0, CORES[:1] if single_core else CORES)


def time_interleaved(*functions: Callable[[], object], seconds: float = 1.5) -> list[float]:
    """Return the median milliseconds of each of `functions`, interleaved so that drift affects them equally."""
    times: list[list[float]] = [[] for _ in functions]
    for function in functions:
        function()
    while len(times[0]) < 6 or sum(map(sum, times)) < seconds * len(functions):
        for function, samples in zip(functions, times, strict=True):
            for _ in range(3):
                start_time = perf_counter()
                function()
                samples.append(perf_counter() - start_time)
    return [1000 * median(samples) for samples in times]


def make_update_step(
    model: Any, batch: int, compile: bool = False, length: int = 20, task: str = "copy"
) -> Callable[[], object]:
    """Return a function that runs one update: batch generation, forward, backward, clipping and Adam."""
    from rnnbench.network import Network
    from rnnbench.parts import MODELS, TASKS
    from rnnbench.spec.schema import Train
    from rnnbench.training.executors import set_executor
    from rnnbench.training.update import Updater

    network = Network(MODELS.read_part(model), TASKS.read_part(task).build())
    train = Train(batch=batch, lr=1e-12, compile=compile)
    set_executor(network, train, note=print)
    updater = Updater(network, train, 0)
    return lambda: updater(1, length)


def time_command(*arguments: object) -> float:
    """Return the wall seconds of `rnnbench` with `arguments`, from a cold start."""
    start_time = perf_counter()
    subprocess.run([sys.executable, "-P", "-m", "rnnbench", *map(str, arguments)], check=True, capture_output=True)
    return perf_counter() - start_time
