"""Elman (1990), "Finding structure in time"."""

from collections.abc import Callable
from typing import Literal

import torch
from pydantic import NonNegativeFloat
from torch import Tensor, nn

from rnnbench.models.layers import Layer, Layered, LayeredOptions

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
    "relu": torch.relu,
    "linear": torch.positive,
}
KERNELS = {"tanh": torch.rnn_tanh, "relu": torch.rnn_relu}


class RNN(Layered):
    """Elman's plain recurrent network.

    h' = f(U h + W x + b)
    """

    class Options(LayeredOptions):
        activation: Literal["tanh", "sigmoid", "relu", "linear"] = "tanh"
        """The function f."""
        init_scale: NonNegativeFloat = 0.9
        """U starts as this times an orthogonal matrix, so this is each of its singular values."""

    def make_layer(self, inputs: int, options: Options) -> Layer:
        return RNNLayer(inputs, options)


class RNNLayer(Layer):
    def __init__(self, inputs: int, options: RNN.Options) -> None:
        super().__init__(inputs, options.hidden, gates=1)
        self.activation = options.activation
        nn.init.orthogonal_(self.from_state.weight, gain=options.init_scale)

    def forward(self, x: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        hidden = ACTIVATIONS[self.activation](self.from_state(state) + self.from_input(x))
        return hidden, hidden

    def fused(self, x: Tensor, state: Tensor) -> tuple[Tensor, Tensor] | None:
        if self.activation not in KERNELS:
            return None
        features, hidden = self.call_kernel(KERNELS[self.activation], x, state[None])
        return features, hidden[0]
