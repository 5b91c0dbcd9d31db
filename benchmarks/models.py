"""Update time of every model at two sizes, in the eager loop and the compiled loop."""

from collections.abc import Iterator
from itertools import product

from benchmarks.timing import make_update_step, time_interleaved
from rnnbench.execution.devices import use_torch_settings
from rnnbench.formatting import Table
from rnnbench.plugins import registry

SIZES = {"small": (32, 16, 16), "large": (128, 64, 64)}  # hidden, batch, length


def compare_models(models: list[tuple[str, bool]], hidden: int, batch: int, length: int, seconds: float) -> list[str]:
    """Return the update times of two `models`, each a name and a `compile` flag, and the second's speedup."""
    steps = (make_update_step({"name": name, "hidden": hidden}, batch, flag, length, "min") for name, flag in models)
    with use_torch_settings():
        first_ms, second_ms = time_interleaved(*steps, seconds=seconds)
    return [f"{first_ms:.1f}", f"{second_ms:.1f}", f"{first_ms / second_ms:.2f}×"]


def run_benchmark() -> Iterator[Table]:
    rows = [[name] for name in registry.MODELS]
    for row, size in product(rows, SIZES.values()):
        row += compare_models([(row[0], False), (row[0], True)], *size, seconds=0.3)
    header = ["model", *(column for size in SIZES for column in (f"{size}, eager", "compiled", "speedup"))]
    notes = [f"{size.capitalize()}: {h} units, batch {b}, min at length {n}." for size, (h, b, n) in SIZES.items()]
    yield Table("Milliseconds for one update of every model", header, rows, notes)

    models = [("lstm", True), ("recursive", True)]
    rows = [[str(hidden), *compare_models(models, hidden, 32, 1024, seconds=1.5)] for hidden in (16, 64)]
    yield Table("Milliseconds for one update, batch 32, length 1,024", ["units", "lstm", "recursive", "speedup"], rows)
