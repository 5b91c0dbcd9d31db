"""A context-free task of Delétang et al. (2023)."""

import numpy as np
import torch
from torch import Tensor

from rnnbench.data.spaces import Symbols

from .rule import RuleTask

POP, PUSH, END = 2, 3, 2


class StackManipulation(RuleTask):
    """Read a stack of bits, bottom first, then actions: pop (p), push 0 (a), push 1 (b). Output the stack, top first.

    0 1 1 p a b -> 1 0 1 0 .

    A pop of an empty stack does nothing. An input of length 1 is one bit, with no action.
    """

    inputs, targets = Symbols("01pab"), Symbols("01.")
    form = "[01]+[pab]*"

    def pose(self, count: int, length: int, generator: torch.Generator) -> Tensor:
        depth = torch.randint(1, max(2, length), (count, 1), generator=generator)
        drawn = torch.randint(6, (count, length), generator=generator)
        return torch.where(torch.arange(length) < depth, drawn % 2, POP + drawn % 3)

    def solve(self, inputs: Tensor) -> Tensor:
        symbols = inputs.numpy()
        pushes = symbols != POP
        walk = np.cumsum(2 * pushes - 1, axis=1)
        # What is pushed stays if the walk never again falls below that height. Pops of an empty stack change nothing
        # in this, since they come only when nothing stays.
        stays = pushes & (walk == np.minimum.accumulate(walk[:, ::-1], axis=1)[:, ::-1])
        above = stays.sum(1, keepdims=True) - stays.cumsum(1)
        targets = np.full((len(symbols), symbols.shape[1] + 1), END)
        targets[stays.nonzero()[0], above[stays]] = symbols[stays] % PUSH
        return torch.from_numpy(targets)
