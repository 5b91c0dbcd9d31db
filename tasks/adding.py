"""The adding problem of Hochreiter and Schmidhuber (1997), in the form of Arjovsky et al. (2016)."""

import torch
from torch import Tensor

from rnnbench.data.metrics import MAE
from rnnbench.data.spaces import Reals
from rnnbench.data.task import Batch, Task


class Adding(Task):
    """Read reals in [0, 1], each with a marker bit, then output the sum of the two marked values.

    0.3,0 0.5,1 0.9,0 0.2,1 -> 0.7

    Each half has one marker. Papers report the squared error, `mse`, which is 1/6 for the input-blind baseline.
    """

    inputs, targets = Reals(2), Reals()
    answers = "one"
    metric = MAE
    recipe = {"lengths": "2..16", "batch": 64, "schedule": "cosine"}

    def refusal(self, length: int) -> str | None:
        return "the minimum length is 2, for the two marked numbers" if length < 2 else None

    def draw(self, count: int, length: int, generator: torch.Generator) -> Batch:
        numbers = torch.rand(count, length, generator=generator)
        halves = ((0, length // 2), (length // 2, length))
        positions = torch.cat([torch.randint(*half, (count, 1), generator=generator) for half in halves], dim=1)
        marks = torch.zeros_like(numbers).scatter(1, positions, 1)
        return self.answer(torch.stack([numbers, marks], dim=-1))

    def answer(self, inputs: Tensor) -> Batch:
        return Batch(inputs, inputs.prod(2).sum(1, keepdim=True))

    def measure(self, outputs: Tensor, batch: Batch) -> dict[str, Tensor]:
        return {"mse": (self.targets.decode(outputs) - batch.targets).square().squeeze(1)}
