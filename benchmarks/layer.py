"""`rnnbench.RNN` against the Python loop on outside cells, and against `nn.GRU` on split and padded episodes.

`python -m benchmarks.layer SECONDS` instead measures `torch.compile` of the step, and of PyTorch's `scan`, for as many
cells as start within that many seconds. Every time is process time on one thread, with default process settings.
"""

import os
import sys
from collections.abc import Callable, Iterator
from functools import cache, partial
from statistics import median
from tempfile import TemporaryDirectory
from time import process_time
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from benchmarks.layer_cells import OUTSIDE_CELLS, OutsideCell
from rnnbench.formatting import Table
from rnnbench.layer.rnn import RNN
from rnnbench.states import map_tensors

STEP_COUNT, INPUT_SIZE, HIDDEN = 100, 32, 64
SIZES = {"batch 32": (32, HIDDEN), "batch 1": (1, HIDDEN), "512 units": (32, 512)}
Forward = Callable[[], tuple[Tensor, Any]]


def read_cpu_seconds() -> float:
    """Return the process time, with that of finished child processes such as a C++ compiler."""
    times = os.times()
    return process_time() + times.children_user + times.children_system


@cache
def draw_gradient(shape: torch.Size) -> Tensor:
    return torch.randn(shape)


def time_pass(forward: Forward) -> float:
    start_time = read_cpu_seconds()
    y = forward()[0]
    y.backward(draw_gradient(y.shape))
    return read_cpu_seconds() - start_time


def time_passes(*forwards: Forward, seconds: float = 0.25) -> list[float]:
    """Return the median milliseconds of a forward and backward pass of each of `forwards`, which alternate."""
    samples: list[list[float]] = []
    while len(samples) < 2 or sum(map(sum, samples)) < seconds:
        samples.append(list(map(time_pass, forwards)))
    return [1000 * median(column) for column in zip(*samples, strict=True)]


def build_workload(cell: OutsideCell, batch_size: int, hidden: int) -> tuple[nn.Module, Tensor, Any]:
    torch.manual_seed(0)
    x = torch.randn(batch_size, STEP_COUNT, INPUT_SIZE)
    return cell.build(INPUT_SIZE, hidden), x, cell.build_zeros(batch_size, hidden)


def measure_loops() -> Table:
    rows, ratios = [], {label: [] for label in SIZES}
    for cell in OUTSIDE_CELLS:
        row = [f"{cell.package} {cell.name}"]
        for label, (batch_size, hidden) in SIZES.items():
            if cell.name == "LTCCell" and hidden > HIDDEN:  # its loop would save tens of gigabytes of activations
                row.append("-")
                continue
            module, x, zeros = build_workload(cell, batch_size, hidden)
            layer = RNN(module, **cell.keywords)
            first_seconds = time_pass(partial(layer, x))
            loop_ms, layer_ms = time_passes(partial(cell.run_loop, module, x, zeros), partial(layer, x))
            ratios[label].append(loop_ms / layer_ms)
            row += [f"{first_seconds:.1f}", f"{loop_ms:.1f}", f"{layer_ms:.1f}"] if label == "batch 32" else []
            row.append(f"{loop_ms / layer_ms:.1f}×" + ("" if layer.compiled else " (eager)"))
        rows.append(row)
    for name, statistic in (("median", median), ("minimum", min)):
        rows.append([name, "", "", "", *(f"{statistic(values):.1f}×" for values in ratios.values())])
    header = ["cell", "first call, s", "loop, ms", "RNN, ms", *SIZES]
    return Table(f"A forward and backward pass over {STEP_COUNT} steps, and its speed-up over the loop", header, rows)


def run_padded_episodes(gru: nn.GRU, x: Tensor, resets: Tensor) -> tuple[Tensor, None]:
    """Split the rows of `x` at `resets`, pad the episodes to the longest one, run `gru`, and remove the padding."""
    is_start = resets.index_fill(1, torch.tensor(0), True).flatten()
    lengths = is_start.nonzero()[:, 0].diff(append=torch.tensor([len(is_start)]))
    features = gru(pad_sequence(list(x.flatten(0, 1).split(lengths.tolist())), batch_first=True))[0]
    return features[torch.arange(features.shape[1]) < lengths[:, None]].view(*x.shape[:2], -1), None


def measure_resets() -> Table:
    rows = []
    for hidden, probability in ((64, 0.01), (64, 0.05), (256, 0.01), (256, 0.05)):
        torch.manual_seed(0)
        x, resets = torch.randn(32, STEP_COUNT, INPUT_SIZE), torch.rand(32, STEP_COUNT) < probability
        gru, layer = nn.GRU(INPUT_SIZE, hidden, batch_first=True), RNN(nn.GRUCell(INPUT_SIZE, hidden))
        layer.cell.load_state_dict({name.removesuffix("_l0"): weight for name, weight in gru.state_dict().items()})
        forwards = partial(run_padded_episodes, gru, x, resets), partial(layer, x, resets=resets)
        torch.testing.assert_close(forwards[1]()[0], forwards[0]()[0], atol=1e-4, rtol=1e-4)
        padded_ms, layer_ms = time_passes(*forwards, seconds=0.5)
        figures = f"{padded_ms:.1f}", f"{layer_ms:.1f}", f"{padded_ms / layer_ms:.1f}×"
        rows.append([str(hidden), f"{probability:.0%}", *figures])
    header = ["units", "steps with a reset", "split and padded nn.GRU, ms", "RNN, ms", "speed-up"]
    return Table(f"A GRU with resets, at batch 32 and {STEP_COUNT} steps", header, rows, words=0)


def run_scan(cell: OutsideCell, module: nn.Module, x: Tensor, state: Any) -> tuple[Tensor, Any]:
    from torch._higher_order_ops.scan import scan

    def combine(state: Any, step_input: Tensor) -> tuple[Any, Tensor]:
        output, state = cell.run_step(module, step_input, state)
        return state, output.clone()  # scan forbids aliased results

    state, outputs = scan(combine, state, x.transpose(0, 1))
    return outputs.transpose(0, 1), state


def measure_compilers(seconds: float) -> Table:
    rows, start_time = [], read_cpu_seconds()
    for cell in OUTSIDE_CELLS:
        if read_cpu_seconds() - start_time > seconds:
            break
        module, x, zeros = build_workload(cell, *SIZES["batch 32"])
        zeros = map_tensors(Tensor.requires_grad_, zeros)  # otherwise the first step is compiled separately
        loop, row = partial(cell.run_loop, module, x, zeros), [f"{cell.package} {cell.name}"]
        torch.compiler.reset()
        for forward in (
            partial(RNN(module, **cell.keywords), x),
            partial(cell.run_loop, torch.compile(module), x, zeros),
            partial(torch.compile(run_scan, fullgraph=True), cell, module, x, zeros),
        ):
            try:
                first_seconds = time_pass(forward)
                loop_ms, compiled_ms = time_passes(loop, forward)
                row.append(f"{loop_ms / compiled_ms:.1f}× after {first_seconds:.1f} s")
            except Exception as error:
                row.append(f"fails ({type(error).__name__})")
        rows.append(row)
        print(*row, sep=" | ", file=sys.stderr, flush=True)
    header = ["cell", "RNN", "torch.compile of the step", "torch.compile of scan"]
    return Table("Speed-up over the loop at batch 32, and the time of the first call", header, rows)


def run_benchmark() -> Iterator[Table]:
    torch.set_num_threads(1)
    torch.ones(1, requires_grad=True).backward(torch.ones(1))  # the first explicit gradient imports SymPy
    yield measure_loops()
    yield measure_resets()


if __name__ == "__main__":
    torch.set_num_threads(1)
    with TemporaryDirectory() as cache_directory:
        os.environ.update(TORCHINDUCTOR_CACHE_DIR=cache_directory, TORCHINDUCTOR_COMPILE_THREADS="1")
        print(measure_compilers(float(sys.argv[1])).markdown())
