"""The binary arithmetic of Delétang et al. (2023), on Python's integers, which have arbitrary precision."""

import math
from abc import abstractmethod

import torch
from torch import Tensor

from rnnbench.data.spaces import Symbols

from .rule import RuleTask, from_texts, to_texts


def sample_positive_bits(fields: Tensor, generator: torch.Generator) -> Tensor:
    """Return uniform bits, resampled until each of the (count, fields, length) masks `fields` covers a 1."""
    bits = torch.zeros(len(fields), fields.shape[2], dtype=torch.long)
    while (zero := (fields & ~(fields & bits.bool().unsqueeze(1)).any(2, keepdim=True)).any(1)).any():
        bits = torch.randint(2, bits.shape, generator=generator).where(zero, bits)
    return bits


class _BinaryOperation(RuleTask):
    targets = Symbols("01.")
    shortest = 3
    recipe = {"lengths": "3..8"}
    form = "[01]+[+*][01]+"
    spare_steps: int

    @abstractmethod
    def operate(self, left: int, right: int) -> int: ...

    def pose(self, count: int, length: int, generator: torch.Generator) -> Tensor:
        sign, positions = torch.randint(1, length - 1, (count, 1), generator=generator), torch.arange(length)
        operands = torch.stack([positions < sign, positions > sign], dim=1)
        return sample_positive_bits(operands, generator).scatter(1, sign, 2)

    def solve(self, inputs: Tensor) -> Tensor:
        answers, steps = [], inputs.shape[1] + self.spare_steps
        for text in to_texts(inputs, self.inputs):
            right, left = text[::-1].split(self.inputs.names[2])
            answers.append(f"{self.operate(int(left, 2), int(right, 2)):b}"[::-1].ljust(steps, "."))
        return from_texts(answers, self.targets)


class BinaryAddition(_BinaryOperation):
    """Add two positive binary numbers. Every number has its least significant bit first.

    0 1 + 1 1 1 -> 1 0 0 1 .
    """

    inputs = Symbols("01+")
    spare_steps = 1

    def operate(self, left: int, right: int) -> int:
        return left + right


class BinaryMultiplication(_BinaryOperation):
    """Multiply two positive binary numbers. Every number has its least significant bit first.

    0 1 * 1 1 1 -> 0 1 1 1 .
    """

    inputs = Symbols("01*")
    spare_steps = 0

    def operate(self, left: int, right: int) -> int:
        return left * right


class SquareRoot(RuleTask):
    """The square root of a positive binary number, rounded down, in half as many bits. The high bit comes first.

    0 1 1 0 1 0 -> 1 0 1
    """

    inputs = targets = Symbols("01")

    def pose(self, count: int, length: int, generator: torch.Generator) -> Tensor:
        return sample_positive_bits(torch.ones(count, 1, length, dtype=torch.bool), generator)

    def solve(self, inputs: Tensor) -> Tensor:
        bits = (inputs.shape[1] + 1) // 2
        roots = [math.isqrt(int(text, 2)) for text in to_texts(inputs, self.inputs)]
        return from_texts([f"{root:0{bits}b}" for root in roots], self.targets)
