"""A cell with no state."""

import torch
from torch import Tensor, nn

from rnnbench.cell import Cell
from rnnbench.models.layers import Layered, LayeredOptions


class Feedforward(Layered):
    """A stateless cell: a baseline, or a controller that must use its external memory.

    h = tanh(W x + b)
    """

    Options = LayeredOptions
    gains_by_compiling = False

    def make_layer(self, inputs: int, options: LayeredOptions) -> Cell:
        return FeedforwardLayer(inputs, options.hidden)


class FeedforwardLayer(Cell):
    def __init__(self, inputs: int, hidden: int) -> None:
        super().__init__(outputs=hidden)
        self.from_input = nn.Linear(inputs, hidden)
        nn.init.xavier_uniform_(self.from_input.weight)

    def initial_state(self, batch: int, length: int, generator: torch.Generator) -> tuple[()]:
        return ()

    def forward(self, x: Tensor, state: tuple[()]) -> tuple[Tensor, tuple[()]]:
        return self.from_input(x).tanh(), state

    def fused(self, x: Tensor, state: tuple[()]) -> tuple[Tensor, tuple[()]]:
        return self.forward(x, state)
