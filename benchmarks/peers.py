"""Update time against other implementations, on copy at length 20 (41 steps)."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from typing import Any

from dnc import DNC
from torch import nn

from benchmarks.timing import NTM, make_update_step, time_interleaved
from rnnbench import Model, Options, Output, Steps
from rnnbench.execution.devices import use_torch_settings
from rnnbench.formatting import Table
from rnnbench.parts import Part


def wrap_layer(make_layer: Any, outputs: int | None = None) -> Part:
    """Return `make_layer`'s layer as a model, so that its timing includes the same data, read-out and optimiser."""

    class Peer(Model):
        def __init__(self, inputs: int, options: Options) -> None:
            super().__init__(outputs or inputs)
            self.layer = make_layer(inputs)

        def forward(self, steps: Steps) -> Output:
            return Output(self.layer(steps.x)[0])

    return Part("peer", Peer, Options())


def iter_workloads() -> Iterator[tuple[str, dict[str, Any], int, str, Callable[[], object]]]:
    """Yield each workload's title, model spec and batch size, and the peer's name and update function."""
    layer = wrap_layer(partial(DNC, hidden_size=100, num_hidden_layers=1, nr_cells=32, cell_size=20, read_heads=1))
    yield "DNC, LSTM 100, 32×20", NTM | {"name": "dnc", "slots": 32}, 32, "dnc 1.1.0", make_update_step(layer, 32)
    for name, (hidden, batch) in product(("LSTM", "GRU", "RNN"), ((32, 32), (256, 128))):
        layer = wrap_layer(partial(getattr(nn, name), hidden_size=hidden, batch_first=True), hidden)
        yield f"{name} {hidden}", {"name": name, "hidden": hidden}, batch, f"nn.{name}", make_update_step(layer, batch)


def run_benchmark() -> Iterator[Table]:
    rows = []
    with use_torch_settings():
        for title, model, batch, peer, peer_step in iter_workloads():
            times = time_interleaved(peer_step, make_update_step(model, batch), make_update_step(model, batch, True))
            rows.append([f"{title}, batch {batch}", peer, *map("{:.2f}".format, times), f"{times[0] / times[2]:.2f}×"])
    header = ["workload", "peer", "peer", "compile: false", "compile: true", "speedup"]
    yield Table("Milliseconds for one update, against other implementations", header, rows, words=2)
