"""A template cell. In a spec, refer to it by file and class, as in `model: my_cell.py:MyCell`."""

import torch
from torch import Tensor, nn

import rnnbench


class MyCell(rnnbench.Cell):
    """An RNN whose gate interpolates between the state and a candidate state at each step."""

    class Options(rnnbench.Options):
        hidden: int = 64
        """The size of the hidden state."""

    def __init__(self, inputs: int, options: Options) -> None:
        super().__init__(outputs=options.hidden)
        self.project = nn.Linear(inputs + options.hidden, 2 * options.hidden)

    def initial_state(self, batch: int, length: int, generator: torch.Generator) -> Tensor:
        """Return a tensor or a tuple of tensors, each with the batch dimension first."""
        return self.project.weight.new_zeros(batch, self.outputs)

    def forward(self, x: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """Run one step on `x`, (batch, inputs). Return the output, (batch, outputs), and the next state."""
        gate, candidate = self.project(torch.cat([x, state], dim=-1)).chunk(2, dim=-1)
        state = torch.lerp(state, candidate.tanh(), gate.sigmoid())
        return state, state
