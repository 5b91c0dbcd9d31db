import json
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

import rnnbench
from rnnbench.api.experiments import plan_run
from rnnbench.runner.execute import choose_worker_count
from tests.helpers import (
    TINY_SPEC,
    assert_same_runs,
    list_trials,
    run_cli,
    run_without_report,
    start_command,
    wait_until,
    write_spec,
)

SWEEP = TINY_SPEC | {
    "train": TINY_SPEC["train"] | {"steps": 500, "early_stop": False, "validate": {"every": 50, "samples": 8}},
    "sweep": {"model": [{"name": "lstm", "hidden": 8}, {"name": "gru", "hidden": 8}]},
    "seeds": 2,
}


@pytest.fixture(scope="module")
def expected_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("expected")
    run_without_report(SWEEP, out=directory)
    return directory


def list_training_processes(parent_pid):
    """Return the descendants of `parent_pid` whose open `metrics.jsonl` is large enough to imply a checkpoint."""
    processes = []
    for process in psutil.Process(parent_pid).children(recursive=True):
        try:
            logs = [Path(file.path) for file in process.open_files() if file.path.endswith("metrics.jsonl")]
        except psutil.Error:
            continue
        processes += [process for log in logs if log.stat().st_size > 10_000]
    return processes


def filter_running(processes):
    def is_alive(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return [process for process in processes if is_alive(process)]


def read_statuses(directory):
    return sorted(json.loads((trial / "result.json").read_text())["status"] for trial in list_trials(directory))


def run_sweep_with_fault(inject_fault, parent_pid, *options):
    """Return the command's result. A thread calls `inject_fault` on a descendant of `parent_pid` that is training."""
    with ThreadPoolExecutor(1) as pool:
        fault = pool.submit(lambda: inject_fault(wait_until(lambda: list_training_processes(parent_pid))[0]))
        result = run_cli("run", write_spec(SWEEP), "--out", "out", *options)
        fault.result()
    return result


@pytest.mark.integration
def test_a_killed_worker_fails_one_trial_and_results_are_independent_of_worker_count(expected_directory):
    result = run_sweep_with_fault(psutil.Process.kill, os.getpid(), "--jobs", 2)
    assert result.exit_code == 1 and "killed by signal 9" in result.stderr and "Traceback" not in result.stderr
    assert read_statuses("out") == ["done", "done", "done", "failed"] and "1 failed" in result.stdout
    assert run_cli("run", "exp.yaml", "--out", "out", "--jobs", 1).exit_code == 0
    assert_same_runs(expected_directory, "out")


@pytest.mark.integration
def test_workers_exit_when_the_command_is_signalled(expected_directory):
    for signal_number, send_signal in (
        (signal.SIGKILL, os.kill),
        (signal.SIGINT, os.killpg),
        (signal.SIGTERM, os.kill),
    ):
        process = start_command("run", write_spec(SWEEP), "--out", "out", "--jobs", 2)
        wait_until(lambda process=process: list_training_processes(process.pid))
        descendants = psutil.Process(process.pid).children(recursive=True)
        send_signal(process.pid, signal_number)
        error = process.communicate()[1]
        wait_until(lambda descendants=descendants: not filter_running(descendants), timeout=10)
        if signal_number != signal.SIGKILL:
            assert process.returncode == 130 and "same command" in error and "Traceback" not in error
    rnnbench.run(SWEEP, out="out")
    assert_same_runs(expected_directory, "out")


def test_default_worker_count_is_limited_by_cores_and_memory(monkeypatch):
    monkeypatch.setattr("joblib.cpu_count", lambda: 8)
    assert [choose_worker_count(plan_run(TINY_SPEC, {"train.threads": n}).trials) for n in (1, 3, 16)] == [8, 2, 1]
    monkeypatch.setattr("rnnbench.runner.execute.get_memory_limit", lambda: 1e9)
    large = plan_run(TINY_SPEC, {"model.hidden": 1000}).trials  # 16 MB of weights, ten times over
    assert [choose_worker_count(plan_run(TINY_SPEC).trials), choose_worker_count(large)] == [4, 2]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """A real scheduler and two workers, on loopback only."""
    pytest.importorskip("distributed")
    directory = tmp_path_factory.mktemp("dask")
    dask, file = [sys.executable, "-m", "dask"], directory / "scheduler.json"
    common_arguments = [
        "--host",
        "127.0.0.1",
        "--no-dashboard",
        "--dashboard-address",
        "127.0.0.1:0",
        "--scheduler-file",
        file,
    ]
    popen_options = {
        "stdout": subprocess.DEVNULL,
        "stderr": subprocess.DEVNULL,
        "start_new_session": True,
        "cwd": directory,
    }
    popen_options["env"] = os.environ | {"DASK_TEMPORARY_DIRECTORY": str(directory)}
    processes = [
        subprocess.Popen([*dask, "scheduler", "--port", "0", *common_arguments], **popen_options),
        subprocess.Popen(
            [*dask, "worker", "--nworkers", "2", "--nthreads", "1", "--memory-limit", "0", *common_arguments],
            **popen_options,
        ),
    ]
    try:
        wait_until(lambda: file.exists() and file.read_text().endswith("}"))
        yield json.loads(file.read_text())["address"], processes[1].pid
    finally:
        for process in processes:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()


@pytest.mark.integration
def test_on_dask_trials_stop_with_the_command_and_a_killed_worker_is_retried(cluster, expected_directory):
    address, workers = cluster
    process = start_command("run", write_spec(SWEEP), "--out", "out", "--scheduler", address)
    wait_until(lambda: list_training_processes(workers))
    process.kill()
    process.communicate()
    wait_until(lambda: "running" not in read_statuses("out"))
    assert "interrupted" in read_statuses("out")

    result = run_sweep_with_fault(psutil.Process.kill, workers, "--scheduler", address)
    assert result.exit_code == 0, result.stderr
    assert_same_runs(expected_directory, "out")


@pytest.mark.integration
def test_on_dask_the_command_does_not_busy_wait_and_worker_indices_are_distinct(cluster):
    from distributed import Client

    from rnnbench.runner.execute import execute_jobs
    from rnnbench.runner.watch import SILENT
    from rnnbench.training.trial import Job

    class WorkerIndexJob(Job):
        def run(self, monitor):
            time.sleep(1)
            return self.planned.to_result("done").model_copy(update={"steps": monitor.worker_index})

    with Client(cluster[0], set_as_default=False) as client:
        client.wait_for_workers(2, timeout=60)
    jobs = [WorkerIndexJob(Path("trial").absolute(), plan_run(TINY_SPEC).trials[0].planned)] * 4
    polls = []
    stop_is_set = threading.Event.is_set
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(threading.Event, "is_set", lambda event: polls.append(1) or stop_is_set(event))
        start_time = time.monotonic()
        results = execute_jobs(jobs, None, cluster[0], SILENT)[0]
    assert len(polls) < 100 * (time.monotonic() - start_time)  # a busy loop polls thousands of times a second
    assert {result.steps for result in results} == {0, 1}


@pytest.mark.integration
def test_on_dask_a_retired_worker_saves_a_checkpoint_and_another_resumes(cluster, expected_directory):
    """Dask retires a worker at the end of its --lifetime."""
    from distributed import Client

    with Client(cluster[0], set_as_default=False) as client:
        client.wait_for_workers(2, timeout=60)
        addresses = {pid: address for address, pid in client.run(os.getpid).items()}
        result = run_sweep_with_fault(
            lambda process: client.retire_workers([addresses[process.pid]]), cluster[1], "--scheduler", cluster[0]
        )
    assert result.exit_code == 0, result.stderr
    assert_same_runs(expected_directory, "out")


@pytest.mark.integration
def test_a_missing_shared_file_system_is_reported_before_training(cluster, monkeypatch):
    # Simulate workers that do not share this machine's file system.
    monkeypatch.setattr("rnnbench.runner.cluster.write_atomically", lambda path, data: None)
    from distributed import Client

    with Client(cluster[0], set_as_default=False) as client:
        client.wait_for_workers(1, timeout=60)
    result = run_cli("run", write_spec(), "--scheduler", cluster[0])
    assert result.exit_code == 2 and "cannot see" in result.stderr and not list_trials("results/exp")
