"""Hochreiter and Schmidhuber (1997), with the forget gate of Gers et al. (2000)."""

from typing import NamedTuple

import torch
from torch import Tensor

from rnnbench.models.layers import Layer, Layered, LayeredOptions


class LSTM(Layered):
    """Long short-term memory: input, forget and output gates control a fixed-size cell state.

    i, f, g, o = U h + W x + b
    c' = σ(f) c + σ(i) tanh(g)
    h' = σ(o) tanh(c')
    """

    Options = LayeredOptions

    def fused_is_faster(self, batch: int) -> bool:
        """Return whether PyTorch's optimized CPU kernel is faster: at a small `batch`, or with large weights."""
        return batch <= 8 or self.outputs >= 512

    def make_layer(self, inputs: int, options: LayeredOptions) -> Layer:
        return LSTMLayer(inputs, options.hidden)


class State(NamedTuple):
    hidden: Tensor
    cell_state: Tensor


class LSTMLayer(Layer):
    def __init__(self, inputs: int, hidden: int) -> None:
        super().__init__(inputs, hidden, gates=4)
        with torch.no_grad():
            self.from_state.bias[hidden : 2 * hidden] += 1  # start by remembering, so that gradients reach back

    def initial_state(self, batch: int, length: int, generator: torch.Generator) -> State:
        zeros = super().initial_state(batch, length, generator)
        return State(zeros, zeros.clone())

    def forward(self, x: Tensor, state: State) -> tuple[Tensor, State]:
        gates = self.from_state(state.hidden) + self.from_input(x)
        input_gate, forget_gate, candidate, output_gate = gates.chunk(4, dim=-1)
        cell_state = forget_gate.sigmoid() * state.cell_state + input_gate.sigmoid() * candidate.tanh()
        hidden = output_gate.sigmoid() * cell_state.tanh()
        return hidden, State(hidden, cell_state)

    def fused(self, x: Tensor, state: State) -> tuple[Tensor, State]:
        features, hidden, cell_state = self.call_kernel(torch.lstm, x, [state.hidden[None], state.cell_state[None]])
        return features, State(hidden[0], cell_state[0])
