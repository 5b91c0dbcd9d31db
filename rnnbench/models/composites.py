"""Composition functions, from two concatenated children (nodes, 2 * width) to their parent (nodes, width)."""

import torch
from torch import Tensor, nn


class MLP(nn.Sequential):
    """V relu(U [left; right] + c) + d"""

    def __init__(self, hidden: int) -> None:
        super().__init__(nn.Linear(2 * hidden, 2 * hidden), nn.ReLU(), nn.Linear(2 * hidden, hidden))
        self.width = hidden


class Gated(nn.Module):
    """norm(σ(a) left + σ(b) right + σ(c) new), where a, b, c and new come from an MLP over both children.

    A child can pass through almost unchanged, and the norm bounds the activations of deep trees.
    """

    def __init__(self, hidden: int) -> None:
        super().__init__()
        self.width = hidden
        self.mix = nn.Sequential(nn.Linear(2 * hidden, 2 * hidden), nn.GELU(), nn.Linear(2 * hidden, 4 * hidden))
        self.norm = nn.LayerNorm(hidden)

    def forward(self, children: Tensor) -> Tensor:
        gates, new = self.mix(children).split([3 * self.width, self.width], dim=1)
        parent: Tensor = self.norm((gates.sigmoid() * torch.cat([children, new], dim=1)).view(-1, 3, self.width).sum(1))
        return parent


class TreeLSTM(nn.Module):
    """Tai et al. (2015): an LSTM with a forget gate for each child. A node is its output and its cell state."""

    def __init__(self, hidden: int) -> None:
        super().__init__()
        self.width = 2 * hidden
        self.gates = nn.Linear(2 * hidden, 5 * hidden)

    def forward(self, children: Tensor) -> Tensor:
        left, left_cell, right, right_cell = children.chunk(4, dim=1)
        gates = self.gates(torch.cat([left, right], dim=1))
        input_gate, forget_left, forget_right, output_gate, candidate = gates.chunk(5, dim=1)
        cell_state = input_gate.sigmoid() * candidate.tanh()
        cell_state = cell_state + (forget_left + 1).sigmoid() * left_cell + (forget_right + 1).sigmoid() * right_cell
        return torch.cat([output_gate.sigmoid() * cell_state.tanh(), cell_state], dim=1)


COMPOSITES: dict[str, type[MLP | Gated | TreeLSTM]] = {"mlp": MLP, "gated": Gated, "tree_lstm": TreeLSTM}
