"""Graves et al. (2014), section 4.5."""

import torch
from pydantic import PositiveInt
from torch import Tensor

from rnnbench.data.spaces import Bits
from rnnbench.data.task import Batch

from .vectors import BitsAndNumber, VectorOptions, VectorTask


class PrioritySort(VectorTask):
    """Read bit vectors, each with a priority in [-1, 1]. Output the top vectors by descending priority.

    0,1,-0.5 1,1,0.9 0,0,0.2 -> 11 00 01
    """

    class Options(VectorOptions):
        top: PositiveInt = 16
        """The number of vectors to output. A shorter input is output in full."""

    delimiter = True
    recipe = {"lengths": 20}

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self.inputs, self.targets = BitsAndNumber(options.bits), Bits(options.bits)

    def draw(self, count: int, length: int, generator: torch.Generator) -> Batch:
        vectors = self.vectors(count, length, generator)
        priorities = 2 * torch.rand(count, length, 1, generator=generator) - 1
        return self.answer(torch.cat([vectors, priorities], dim=-1))

    def answer(self, inputs: Tensor) -> Batch:
        best = inputs[..., -1:].topk(min(inputs.shape[1], self.options.top), dim=1).indices
        return Batch(inputs, inputs[..., :-1].take_along_dim(best, dim=1).long())
