"""Base classes for the tasks of Graves et al. (2014), on sequences of random bit vectors."""

from typing import Any

import torch
from pydantic import PositiveInt
from torch import Tensor

from rnnbench.data.spaces import Reals
from rnnbench.data.task import Batch, Task
from rnnbench.options import Options


class VectorOptions(Options):
    bits: PositiveInt = 8
    """Bits in each vector."""


class BitsAndNumber(Reals):
    """A vector of bits with one real after it."""

    def __init__(self, bits: int) -> None:
        super().__init__(bits + 1)

    def encode(self, values: Tensor) -> Tensor:
        return torch.cat([2 * values[..., :-1] - 1, values[..., -1:]], dim=-1)

    def spell(self, values: Tensor) -> list[Any]:
        return [[*map(int, bits), number] for *bits, number in values.tolist()]


class VectorTask(Task):
    def vectors(self, count: int, length: int, generator: torch.Generator, dtype: torch.dtype = torch.long) -> Tensor:
        return torch.randint(2, (count, length, self.options.bits), generator=generator, dtype=dtype)

    def measure(self, outputs: Tensor, batch: Batch) -> dict[str, Tensor]:
        return {"bit_errors": ((self.targets.decode(outputs) != batch.targets).sum(2) * self.scored(batch)).sum(1)}
