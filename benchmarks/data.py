"""Time to generate a batch of 128 examples of length 40, for each task."""

from collections.abc import Iterator
from functools import partial

from benchmarks.timing import make_update_step, time_interleaved
from rnnbench.data.streams import stream
from rnnbench.execution.devices import use_torch_settings
from rnnbench.formatting import Table
from rnnbench.parts import TASKS
from rnnbench.plugins import registry

TASK_NAMES = [name for name in registry.TASKS if name != "trees"]  # `trees` needs a data file
OPTIONS = {"recall": {"keys": 64}}


def run_benchmark() -> Iterator[Table]:
    with use_torch_settings():
        tasks = [TASKS.read_part({"name": name} | OPTIONS.get(name, {})).build() for name in TASK_NAMES]
        samplers = [partial(task.draw, 128, 40, stream(0)) for task in tasks]
        lstm_step = make_update_step({"name": "lstm", "hidden": 256}, 128, True)
        lstm_ms, *times = time_interleaved(lstm_step, *samplers, seconds=0.1)
    rows = [[name, f"{ms:.2f}"] for ms, name in sorted(zip(times, TASK_NAMES, strict=True), reverse=True)]
    notes = [f"One update of an LSTM 256: {lstm_ms:.0f} ms."]
    yield Table("Milliseconds to generate 128 examples of length 40", ["task", "ms"], rows, notes)
