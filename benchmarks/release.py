"""Updates and `make run` against the last release, which `make bench` installs in `.release/`."""

import json
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from subprocess import PIPE
from tempfile import TemporaryDirectory
from time import perf_counter

from benchmarks import trial_timing
from benchmarks.timing import NTM, set_cpu_affinity
from rnnbench.formatting import Table

RELEASE = Path(__file__).parent.parent / ".release"
ENVIRONMENTS = [os.environ | {"PYTHONPATH": str(RELEASE)}, os.environ | {"PYTHONPATH": ""}]
ROUND_COUNT = 2
BLOCKS = {"name": "blocks", "mixer": "gru"}
WORKLOADS = {  # model, task, length, batch size, update count
    "LSTM of 1,024": ({"name": "lstm", "hidden": 1024}, "copy", 10, 32, 8),
    "GRU of 1,024": ({"name": "gru", "hidden": 1024}, "copy", 10, 32, 8),
    "GRU of 256, batch 128": ({"name": "gru", "hidden": 256}, "copy", 20, 128, 16),
    "Vocabulary of 50,000": ({"name": "gru", "hidden": 64}, {"name": "mqar", "values": 50_000}, 4, 16, 8),
    "GRU of 64, length 1,000": ({"name": "gru", "hidden": 64}, "min", 1000, 32, 16),
    "Two blocks of 64, length 1,000": (BLOCKS | {"hidden": 64}, "min", 1000, 16, 8),
    "Two blocks of 96": (BLOCKS | {"hidden": 96}, "reverse", 20, 32, 40),
    "NTM": (NTM, "copy", 20, 32, 50),
    "Transformer": ("transformer", "reverse", 20, 32, 50),
}


def iter_update_times() -> Iterator[tuple[str, float, float]]:
    """Yield each workload's title and its best times in the release and now. The two take turns, to cancel drift."""
    command = [sys.executable, "-P", trial_timing.__file__]
    with ExitStack() as stack:
        workers = [
            stack.enter_context(subprocess.Popen(command, stdin=PIPE, stdout=PIPE, env=environment, text=True))
            for environment in ENVIRONMENTS
        ]
        for title, (model, task, length, batch_size, step_count) in WORKLOADS.items():
            spec = {
                "model": model,
                "task": task,
                "train": {"lengths": length, "batch": batch_size},
                "eval": {"lengths": 2},
            }
            times = []
            for worker in workers * ROUND_COUNT:
                print(json.dumps([spec, step_count]), file=worker.stdin, flush=True)
                times.append(float(worker.stdout.readline()))
            yield title, min(times[::2]), min(times[1::2])


def time_first_experiment(environment: dict[str, str]) -> float:
    with TemporaryDirectory() as directory:
        start_time = perf_counter()
        command = [sys.executable, "-P", "-m", "rnnbench", "run", "memory-scaling", "--out", directory]
        subprocess.run(command, env=environment, check=True)
        return perf_counter() - start_time


def run_benchmark() -> Iterator[Table]:
    header = ["workload", "release", "now", "speedup"]
    rows = [[title, f"{old:.1f}", f"{new:.1f}", f"{old / new:.2f}×"] for title, old, new in iter_update_times()]
    yield Table("Milliseconds for one update of a trial", header, rows)
    set_cpu_affinity(single_core=False)
    old, new = map(time_first_experiment, ENVIRONMENTS)
    yield Table("Seconds, on all cores", header, [["make run", f"{old:.0f}", f"{new:.0f}", f"{old / new:.2f}×"]])
