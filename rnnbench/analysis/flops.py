"""Count the floating-point operations (FLOPs) of a forward pass, as two for each multiply-add.

PyTorch's formulas count matrix products and convolutions. They omit elementwise products, which is how a linear RNN
updates and reads its state, and several CPU kernels.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode, sdpa_flop_count

from rnnbench.cell import Cell
from rnnbench.compiler.torch_internals import DispatchMode
from rnnbench.data.padding import compute_total_lengths, extract_example
from rnnbench.data.streams import stream
from rnnbench.data.task import Batch
from rnnbench.evaluation.windows import Inference
from rnnbench.execution.eager import Executor, Inputs, Run, run_eager_loop
from rnnbench.network import Network

SEGMENT_STEPS = 256
"""A cell is counted in segments of this many steps, until two consecutive segments have equal counts."""


def _count_elementwise_product(output: Tensor, *factors: Any) -> int:
    """Return the FLOPs of an elementwise product of `factors`, or 0 if one of them is a scalar."""
    if not all(isinstance(factor, Tensor) and factor.dim() for factor in factors):
        return 0
    return 2 * output.numel() << sum(factor.is_complex() for factor in factors)


def _count_product(first: Tensor, multiply_add_count: int) -> int:
    return (8 if first.is_complex() else 2) * multiply_add_count


def _count_fft(signal: Tensor, dimensions: list[int]) -> int:
    """Return the conventional 5 N log2 N for each transform of `signal` over `dimensions`, or half if it is real."""
    size = math.prod(signal.shape[dimension] for dimension in dimensions)
    return round((5 if signal.is_complex() else 2.5) * signal.numel() * math.log2(size))


FORMULAS: dict[str, Callable[..., int]] = {
    "mul": _count_elementwise_product,
    "addcmul": lambda output, _, first, second: _count_elementwise_product(output, first, second),
    "lerp": lambda output, start, _, weight: _count_elementwise_product(output, start, weight),
    "dot": lambda _, first, second: _count_product(first, first.numel()),
    "mv": lambda _, matrix, vector: _count_product(matrix, matrix.numel()),
    "addmv": lambda _, bias, matrix, vector: _count_product(matrix, matrix.numel()),
    "addr": lambda output, *_: _count_product(output, output.numel()),
    "addbmm": lambda output, _, first, second: _count_product(first, first.numel() * output.shape[1]),
    # nn.Bilinear: `weight` times `first`, and the result times `second`.
    "_trilinear": lambda output, first, weight, second, *_: (
        2 * output.numel() * (weight.shape[1] + 1) * weight.shape[2]
    ),
    "_fft_r2c": lambda _, signal, dimensions, *options: _count_fft(signal, dimensions),
    "_fft_c2c": lambda _, signal, dimensions, *options: _count_fft(signal, dimensions),
    "_fft_c2r": lambda signal, _, dimensions, *options: _count_fft(signal, dimensions),
    "_scaled_dot_product_flash_attention_for_cpu": lambda _, query, key, value, *options: sdpa_flop_count(
        query.shape, key.shape, value.shape
    ),
}
"""By ATen name, a function of the operation's first output and its positional arguments."""


class FlopCounter(DispatchMode):
    """A dispatch mode that adds the FLOPs of each floating-point operation to `total`."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.total = 0
        # Entering `FlopCounterMode` itself would import Dynamo, and try to decompose every operation.
        registry = FlopCounterMode(display=False).flop_registry
        self._torch_formulas = {getattr(packet, "__name__", ""): formula for packet, formula in registry.items()}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **kwargs or {})
        name = op.overloadpacket.__name__.removesuffix("_")  # the in-place variant
        output = result[0] if isinstance(result, tuple) else result
        if isinstance(output, Tensor) and (output.is_floating_point() or output.is_complex()):
            if name in FORMULAS:
                self.total += FORMULAS[name](output, *args)
            elif name in self._torch_formulas:
                self.total += self._torch_formulas[name](*args, out_val=result) * (4 if output.is_complex() else 1)
        return result


class CountingExecutor(Executor):
    """Runs cells in the eager loop, whose operations `counter` sees, and skips the steps that repeat a known count."""

    def __init__(self, counter: FlopCounter) -> None:
        super().__init__()
        self.counter = counter

    def run(self, cell: Cell, inputs: Inputs, state: Any) -> Run:
        runs: list[Run] = []
        counts: list[int] = []
        for start in range(0, inputs.x.shape[1], SEGMENT_STEPS):
            steps, previous_total = slice(start, start + SEGMENT_STEPS), self.counter.total
            x, noise = inputs.x[:, steps], None if inputs.noise is None else inputs.noise[:, steps]
            if len(counts) > 1 and counts[-1] == counts[-2] and x.shape[1] == SEGMENT_STEPS:
                self.counter.total += counts[-1]
                runs.append(runs[-1])
                continue
            if inputs.feed and runs:  # a loop feeds back only from its second step on
                x = torch.cat([inputs.feed(x[:, 0], runs[-1].features[:, -1]).unsqueeze(1), x[:, 1:]], dim=1)
            runs.append(run_eager_loop(cell, Inputs(x, noise, inputs.feed), state))
            state = runs[-1].state
            counts.append(self.counter.total - previous_total)
        scalars = {name: torch.cat([run.scalars[name] for run in runs], 1) for name in runs[0].scalars}
        return Run(torch.cat([run.features for run in runs], 1), state, scalars)


@contextmanager
def _disable_fused_layers() -> Iterator[None]:
    """Context manager in which `torch.nn`'s recurrent and attention layers run as operations that have formulas."""
    previous = torch.backends.mkldnn.enabled, torch.backends.mha.get_fastpath_enabled()
    torch.backends.mkldnn.enabled = False  # type: ignore[assignment]
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mkldnn.enabled = previous[0]
        torch.backends.mha.set_fastpath_enabled(previous[1])


@torch.no_grad()
def count_flops_per_token(network: Network, batch: Batch) -> float:
    """Return the FLOPs of inference on the longest example of `batch`, divided by its number of input and answer steps.

    Both arguments must be on the CPU. This puts `network` in evaluation mode, and replaces its executor.
    """
    example = extract_example(network.task, batch, int(compute_total_lengths(network.task, batch).argmax()))
    counter = FlopCounter()
    network.executor = CountingExecutor(counter)
    with _disable_fused_layers(), counter:
        Inference(network.eval(), example, stream("profile")).finish()
    return counter.total / network.count_tokens(example)
