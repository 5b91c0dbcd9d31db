"""Wall time of complete commands from a cold start, including the report."""

from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks import jax_ntm
from benchmarks.sweeps import TINY_SWEEP
from benchmarks.timing import time_command, time_interleaved
from rnnbench.formatting import Table


def run_benchmark() -> Iterator[Table]:
    (jax_ms,) = time_interleaved(jax_ntm.make_gradient_step(32))
    with TemporaryDirectory() as name:
        directory = Path(name)
        (directory / "tiny.yaml").write_text(TINY_SWEEP)
        commands = {
            "run copy": ("run", "copy", "--out", directory / "copy"),
            "eval of copy at length 1,000": ("eval", directory / "copy", "--lengths", 1000),
            "make run": ("run", "memory-scaling", "--out", directory / "scaling"),
            "200 tiny trials": ("run", directory / "tiny.yaml", "--out", directory / "tiny"),
            "--help": ("--help",),
        }
        timings = {title: time_command(*arguments) for title, arguments in commands.items()}
    rows = [[title, f"{seconds:.2f}", f"{1000 * seconds / jax_ms:,.0f}"] for title, seconds in timings.items()]
    header = ["command", "seconds", "in tuned-JAX NTM updates"]
    yield Table("Wall time of a command, on one core", header, rows, [f"One JAX update: {jax_ms:.1f} ms."])
