import multiprocessing
import os
import random
import shutil
import signal
import sys
import time
from pathlib import Path

import pytest

import rnnbench
from tests.helpers import TINY_SPEC, assert_same_runs, start_command, write_spec

pytestmark = pytest.mark.skipif(os.name != "posix", reason="sends SIGKILL")
SWEEP = TINY_SPEC | {
    "train": TINY_SPEC["train"] | {"steps": 80, "early_stop": False, "validate": {"every": 5, "samples": 4}},
    "sweep": {"model": [{"name": "lstm", "hidden": 8}, {"name": "memory", "hidden": 4, "addressing": "hard"}]},
    "train.compile": False,  # each of fifty processes would compile again
    "seeds": 2,
}


class ForkedRun:
    """Runs the sweep in a child process, forked on Linux so that it starts quickly."""

    startup_seconds = 0.1

    def __init__(self):
        context = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
        self.process = context.Process(target=rnnbench.run, args=["exp.yaml"], kwargs={"out": "killed"})
        self.process.start()
        self.is_running = self.process.is_alive

    def kill(self):
        self.process.kill()
        self.process.join()
        return self.process.exitcode


class CommandRun:
    """Runs the sweep through the command line, with two workers."""

    startup_seconds = 6

    def __init__(self):
        self.process = start_command("run", "exp.yaml", "--out", "killed", "--jobs", 2)

    def is_running(self):
        return self.process.poll() is None

    def kill(self):
        if self.is_running():
            random.choice([os.kill, os.killpg])(self.process.pid, signal.SIGKILL)
        assert "Traceback" not in self.process.communicate()[1]
        return self.process.returncode


def list_partial_checkpoints():
    return set(Path("killed").glob("*/.checkpoint-*.partial"))


slow = pytest.mark.skipif(not os.environ.get("RNNBENCH_TEST_SLOW"), reason="RNNBENCH_TEST_SLOW is not set")


@pytest.mark.parametrize("run_class", [ForkedRun, pytest.param(CommandRun, marks=slow)])
@pytest.mark.integration
def test_results_after_fifty_kills_equal_an_uninterrupted_sweep(run_class):
    rnnbench.run(write_spec(SWEEP), out="expected")
    random.seed(0)
    kill_count = partial_write_count = 0
    while kill_count < 50 or partial_write_count < 5:
        partial_files, sweep, phase = (
            list_partial_checkpoints(),
            run_class(),
            random.choice(["start", "write", "write", "work", "work"]),
        )
        while phase != "start" and sweep.is_running() and not list_partial_checkpoints() - partial_files:
            time.sleep(3e-4)
        time.sleep(random.uniform(0, {"start": run_class.startup_seconds, "write": 0, "work": 0.15}[phase]))
        if exit_code := sweep.kill():
            assert exit_code == -signal.SIGKILL
            kill_count, partial_write_count = (
                kill_count + 1,
                partial_write_count + bool(list_partial_checkpoints() - partial_files),
            )
        else:
            assert_same_runs("expected", "killed")
            shutil.rmtree("killed")
    print(f"{kill_count} kills, {partial_write_count} of them inside a checkpoint's write")
    rnnbench.run("exp.yaml", out="killed")
    assert_same_runs("expected", "killed")
    assert not list(Path("killed").rglob("*.partial"))
