"""Cho et al. (2014), in the form that `torch.nn.GRU` has."""

import torch
from torch import Tensor

from rnnbench.models.layers import Layer, Layered, LayeredOptions


class GRU(Layered):
    """Gated recurrent unit: a reset gate r and an update gate z control the state.

    r = σ(U_r h + W_r x),  z = σ(U_z h + W_z x)
    h' = z h + (1 - z) tanh(r U h + W x)
    """

    Options = LayeredOptions

    def make_layer(self, inputs: int, options: LayeredOptions) -> Layer:
        return GRULayer(inputs, options.hidden, gates=3)


class GRULayer(Layer):
    def forward(self, x: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        x_reset, x_update, x_candidate = self.from_input(x).chunk(3, dim=-1)
        h_reset, h_update, h_candidate = self.from_state(state).chunk(3, dim=-1)
        candidate = torch.tanh((h_reset + x_reset).sigmoid() * h_candidate + x_candidate)
        hidden = torch.lerp(candidate, state, (h_update + x_update).sigmoid())
        return hidden, hidden

    def fused(self, x: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        features, hidden = self.call_kernel(torch.gru, x, state[None])
        return features, hidden[0]
