"""Base classes of the classic cells: a stack of `layers` layers with `hidden` units each."""

import warnings
from typing import Any

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from rnnbench.cell import Cell
from rnnbench.options import Count, Options

# cuDNN copies a layer's weights into one buffer at each call. Its advice, `flatten_parameters`, is for `torch.nn`.
warnings.filterwarnings("ignore", "RNN module weights are not part of single contiguous", module=__name__)


class LayeredOptions(Options):
    hidden: PositiveInt = 64
    """Units in each layer."""
    layers: Count = 1
    """Layers, each reading the one below."""


class Layer(Cell):
    """The two weight matrices of a classic cell, in the layout of `torch.nn`'s layers: W x + b, and U h + c."""

    def __init__(self, inputs: int, hidden: int, gates: int) -> None:
        super().__init__(outputs=hidden)
        self.from_input = nn.Linear(inputs, gates * hidden)
        self.from_state = nn.Linear(hidden, gates * hidden)

    def initial_state(self, batch: int, length: int, generator: torch.Generator) -> Any:
        return self.from_state.weight.new_zeros(batch, self.outputs)

    def call_kernel(self, kernel: Any, x: Tensor, state: Any) -> Any:
        """Return the result of PyTorch's fused RNN `kernel` on `x` and `state`, with this layer's weights."""
        weights = [self.from_input.weight, self.from_state.weight, self.from_input.bias, self.from_state.bias]
        return kernel(
            x,
            state,
            weights,
            has_biases=True,
            num_layers=1,
            dropout=0.0,
            train=torch.is_grad_enabled(),
            bidirectional=False,
            batch_first=True,
        )


class Layered(Cell):
    """A stack of `options.layers` cells, each reading the one below. Implement `make_layer`."""

    def __init__(self, inputs: int, options: LayeredOptions) -> None:
        super().__init__(outputs=options.hidden)
        widths = [inputs] + [options.hidden] * (options.layers - 1)
        self.layers: Any = nn.ModuleList(self.make_layer(width, options) for width in widths)

    def make_layer(self, inputs: int, options: Any) -> Cell:
        raise NotImplementedError

    def initial_state(self, batch: int, length: int, generator: torch.Generator) -> tuple[Any, ...]:
        return tuple(layer.initial_state(batch, length, generator) for layer in self.layers)

    def forward(self, x: Tensor, state: tuple[Any, ...]) -> tuple[Tensor, tuple[Any, ...]]:
        states = []
        for layer, layer_state in zip(self.layers, state, strict=True):
            x, next_state = layer(x, layer_state)
            states.append(next_state)
        return x, tuple(states)

    def fused(self, x: Tensor, state: tuple[Any, ...]) -> tuple[Tensor, tuple[Any, ...]] | None:
        # On CUDA these are cuDNN's kernels, as in `torch.nn.LSTM`. Other devices keep the loop.
        if x.device.type not in ("cpu", "cuda"):
            return None
        states = []
        for layer, layer_state in zip(self.layers, state, strict=True):
            if (fused_output := layer.fused(x, layer_state)) is None:
                return None
            x, next_state = fused_output
            states.append(next_state)
        return x, tuple(states)
