"""Run jobs in this process, in worker processes or on a cluster."""

import math
from collections.abc import Sequence
from functools import partial
from importlib.util import find_spec

import torch

from rnnbench.errors import InputError
from rnnbench.execution.devices import is_device_available
from rnnbench.execution.memory import get_memory_limit
from rnnbench.plugins.trust import reject_extra_code
from rnnbench.runner.processes import run_in_processes
from rnnbench.runner.watch import Watcher, catch_stop_signals
from rnnbench.store.result import Result
from rnnbench.training.device import MIN_GPU_PARAMETERS
from rnnbench.training.monitor import Monitor
from rnnbench.training.trial import Job, Trial

WORKER_BYTES = 200e6
"""A worker's private memory, excluding its tensors."""


def _count_gpu_workers(jobs: Sequence[Job]) -> float:
    """Return the worker limit: the GPU count, or infinity if `jobs` use no GPU. Memory estimates are lower bounds."""
    plans = [job.planned for job in jobs if not job.footprint]  # only a trial on the CPU has a footprint
    devices = {plan.train.device for plan in plans}
    if "mps" in devices:
        return 1
    has_large_model = any(plan.train.device == "auto" and plan.parameters >= MIN_GPU_PARAMETERS for plan in plans)
    uses_cuda = "cuda" in devices or (has_large_model and is_device_available("cuda"))
    return torch.cuda.device_count() if uses_cuda else math.inf


def choose_worker_count(jobs: Sequence[Job]) -> int:
    """Return how many of `jobs` fit the cores, memory and GPUs at once, within affinity and container limits."""
    from joblib import cpu_count

    by_cores = int(cpu_count()) // max(job.planned.train.threads for job in jobs)
    by_memory = int(get_memory_limit() / (WORKER_BYTES + max(job.footprint or 0 for job in jobs)))
    return int(max(1, min(by_cores, by_memory, _count_gpu_workers(jobs))))


def execute_jobs(
    jobs: Sequence[Job], workers: int | None, scheduler: str | None, watcher: Watcher
) -> tuple[list[Result], bool]:
    """Return the result of each job, and whether the user interrupted them. With 0 `workers`, use this process."""
    results = [job.planned.to_result("pending") for job in jobs]
    if not jobs:
        return results, False
    for job in jobs:
        if isinstance(job, Trial) and job.sources:
            reject_extra_code(job.directory, job.sources)
    with catch_stop_signals() as stop:
        if scheduler:
            if not find_spec("distributed"):
                raise InputError("--scheduler needs Dask. Install rnnbench with its extra: pip install '.[cluster]'.")
            from rnnbench.runner.cluster import run_on_cluster

            outcomes = run_on_cluster(jobs, scheduler, watcher, stop)
        elif workers == 0 or (workers is None and len(jobs) == 1):
            outcomes = (
                (index, job.run(Monitor(partial(watcher.on_progress, index), stop.is_set)))
                for index, job in enumerate(jobs)
                if not stop.is_set()
            )
        else:
            outcomes = run_in_processes(jobs, min(workers or choose_worker_count(jobs), len(jobs)), watcher, stop)
        watcher.on_start(results)
        for index, result in outcomes:
            results[index] = result
            watcher.on_finish(index, result)
        return results, stop.is_set() and any(result.status not in ("done", "failed") for result in results)
