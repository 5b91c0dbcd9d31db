"""The regular tasks of Delétang et al. (2023), which a finite automaton can solve."""

import torch
from torch import Tensor

from rnnbench.data.spaces import Symbols

from .rule import RuleTask

BITS, DIGITS = Symbols("01"), Symbols("01234")


class EvenPairs(RuleTask):
    """Is the number of unequal neighbours odd?

    0 0 1 1 0 1 -> 1
    """

    inputs = targets = BITS
    answers = "one"

    def solve(self, inputs: Tensor) -> Tensor:
        return inputs[:, :1] ^ inputs[:, -1:]  # each change flips the symbol


class Parity(RuleTask):
    """Is the number of ones odd?

    1 0 1 1 -> 1
    """

    inputs = targets = BITS
    answers = "one"

    def solve(self, inputs: Tensor) -> Tensor:
        return inputs.sum(1, keepdim=True) % 2


class CycleNavigation(RuleTask):
    """Move by -1 (0), 0 (1) or +1 (2) on a cycle of five positions, from position 0. Output the final position.

    2 2 1 0 2 -> 2
    """

    inputs, targets = Symbols("012"), DIGITS
    answers = "one"

    def solve(self, inputs: Tensor) -> Tensor:
        return (inputs - 1).sum(1, keepdim=True) % 5


class ModularArithmetic(RuleTask):
    """The value of an expression modulo 5, with products first. An even length is rounded down to an odd one.

    1 + 2 * 4 - 3 -> 1
    """

    inputs, targets = Symbols("01234+-*"), DIGITS
    answers = "one"
    form = r"\d([-+*]\d)*"

    def pose(self, count: int, length: int, generator: torch.Generator) -> Tensor:
        symbols = torch.randint(15, (count, length - 1 + length % 2), generator=generator)
        symbols[:, 0::2] %= 5
        symbols[:, 1::2] = 5 + symbols[:, 1::2] % 3
        return symbols

    def solve(self, inputs: Tensor) -> Tensor:
        symbols = inputs.numpy()
        total, term = 0 * symbols[:, 0], symbols[:, 0]
        for operator, digit in zip(symbols[:, 1::2].T, symbols[:, 2::2].T, strict=True):
            times, sign = operator == 7, 1 - 2 * (operator == 6)
            total = total + term * ~times
            term = (term * times + sign * ~times) * digit % 5
        return torch.from_numpy((total + term) % 5).unsqueeze(1)
