"""A job that terminates its Dask worker does not cause other jobs to fail."""

from pathlib import Path
from typing import ClassVar

import pytest

from rnnbench.api.experiments import plan_run
from rnnbench.runner.execute import execute_jobs
from rnnbench.runner.watch import SILENT
from rnnbench.training.trial import Job
from tests.helpers import TINY_SPEC, wait_until

distributed = pytest.importorskip("distributed")


class SucceedingJob(Job):
    def run(self, monitor):
        return self.planned.to_result("done")


class CrashingJob(Job):
    """Removes its worker from the scheduler, like `os._exit`, and starts a replacement, like a Dask nanny."""

    cluster: ClassVar = None
    workers: ClassVar = []

    @classmethod
    async def replace_worker(cls):
        if cls.workers:
            await cls.cluster.scheduler.remove_worker(cls.workers[-1].address, stimulus_id="crash")
        options = {"nthreads": 1, "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "memory_limit": 0}
        cls.workers.append(await distributed.Worker(cls.cluster.scheduler_address, local_directory=".", **options))

    def run(self, monitor):
        if len(self.workers) == 1:  # the other job must be assigned to this worker too
            wait_until(lambda: len(self.cluster.scheduler.workers[self.workers[0].address].processing) == 2)
        self.cluster.sync(self.replace_worker)
        return self.planned.to_result("pending")


def test_a_job_queued_on_a_crashing_worker_succeeds(monkeypatch):
    planned, directory = plan_run(TINY_SPEC).trials[0].planned, Path("trial").absolute()
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "protocol": "tcp", "scheduler_port": 0}
    scheduler_options = {"allowed_failures": 0, "dashboard": False}
    with distributed.LocalCluster(n_workers=0, scheduler_kwargs=scheduler_options, **options) as cluster:
        monkeypatch.setattr(CrashingJob, "cluster", cluster)
        monkeypatch.setattr(CrashingJob, "workers", [])
        cluster.sync(CrashingJob.replace_worker)
        try:
            jobs = [CrashingJob(directory, planned), SucceedingJob(directory, planned)]
            results, _ = execute_jobs(jobs, None, cluster.scheduler_address, SILENT)
        finally:
            for worker in CrashingJob.workers:
                cluster.sync(worker.close)
    assert [result.status for result in results] == ["failed", "done"] and "KilledWorker" in results[0].error
