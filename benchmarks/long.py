"""Wall time and peak memory of complete commands on long sequences."""

import json
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter

from rnnbench.formatting import Table

WORKLOADS = [  # model, task, training length, test length
    ("ntm", "copy", 1000, 1),
    ("ntm", "copy", 1, 10_000),
    ("lstm", "parity", 1, 1_000_000),
    ("lstm", "copy", 1, 1_000_000),
    *(("dnc", "copy", 1, length) for length in (125, 250, 500, 1000)),
]


def measure_run(spec: Path) -> list[str]:
    start_time = perf_counter()
    arguments = [sys.executable, "-m", "rnnbench", "run", str(spec), "--out", str(spec.with_name("out"))]
    process = subprocess.Popen(arguments, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    return ["failed"] * 2 if status else [f"{usage.ru_maxrss * 1024 / 1e9:.2f}", f"{perf_counter() - start_time:.1f}"]


def run_benchmark() -> Iterator[Table]:
    if sys.platform != "linux":
        return
    rows = []
    for model, task, train_length, test_length in WORKLOADS:
        with TemporaryDirectory() as name:
            train = {"steps": 1, "batch": 16, "lengths": train_length, "validate": {"lengths": 1}}
            spec = {"model": model, "task": task, "train": train, "eval": {"lengths": test_length, "samples": 16}}
            Path(name, "spec.yaml").write_text(json.dumps(spec))
            workload = f"one update at {train_length:,}" if train_length > 1 else f"a test at {test_length:,}"
            rows.append([f"{model} on {task}", workload, *measure_run(Path(name, "spec.yaml"))])
    yield Table("A command on 16 long sequences", ["configuration", "workload", "peak GB", "seconds"], rows, words=2)
