"""The context-sensitive string tasks of Delétang et al. (2023)."""

import torch
from torch import Tensor
from torch.nn import functional as F

from rnnbench.data.spaces import Symbols

from .rule import RuleTask

HIDDEN, FILLER = 2, 3


class Duplicate(RuleTask):
    """Output the input twice.

    0 1 1 -> 0 1 1 0 1 1
    """

    inputs = targets = Symbols("01")

    def solve(self, inputs: Tensor) -> Tensor:
        return inputs.repeat(1, 2)


class MissingDuplicate(RuleTask):
    """Read a string of bits twice, with one bit masked. Output that bit. An odd length ends in padding.

    0 1 1 0 ? 1 _ -> 1
    """

    inputs, targets = Symbols("01?_"), Symbols("01")
    answers = "one"
    shortest = 2
    recipe = {"lengths": "2..8"}

    def well_formed(self, text: str) -> bool:
        twice, half = text[: len(text) // 2 * 2], len(text) // 2
        fits = any((filled := twice.replace("?", bit))[:half] == filled[half:] for bit in "01")
        return fits and twice.count("?") == 1 and "_" not in twice and text[2 * half :] in ("", "_")

    def pose(self, count: int, length: int, generator: torch.Generator) -> Tensor:
        twice = torch.randint(2, (count, length // 2), generator=generator).repeat(1, 2)
        position = torch.randint(twice.shape[1], (count, 1), generator=generator)
        return F.pad(twice.scatter(1, position, HIDDEN), (0, length % 2), value=FILLER)

    def solve(self, inputs: Tensor) -> Tensor:
        half, position = inputs.shape[1] // 2, (inputs == HIDDEN).long().argmax(1, keepdim=True)
        return inputs.gather(1, (position + half) % (2 * half))


class OddsFirst(RuleTask):
    """Output the symbols at odd positions, counting from 0, then those at even ones.

    0 1 0 1 1 -> 1 1 0 0 1
    """

    inputs = targets = Symbols("01")

    def solve(self, inputs: Tensor) -> Tensor:
        return torch.cat([inputs[:, 1::2], inputs[:, 0::2]], dim=1)


class BucketSort(RuleTask):
    """Sort digits, smallest first.

    4 1 0 1 3 -> 0 1 1 3 4
    """

    inputs = targets = Symbols("01234")

    def solve(self, inputs: Tensor) -> Tensor:
        return inputs.sort(dim=1).values
