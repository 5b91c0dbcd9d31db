"""The minimum of a sequence, which a tree finds in log n steps."""

import torch
from torch import Tensor

from rnnbench.data.metrics import MAE
from rnnbench.data.spaces import Reals
from rnnbench.data.task import Batch, Task


class Minimum(Task):
    """Read reals in [-1, 1], then output their minimum.

    0.71 -0.42 0.35 0.98 -> -0.42

    The minimum of many uniform numbers is nearly -1, which a constant predicts. So two bounds a < b are sampled: a is
    at one random position, and the rest are sampled from [b, 1], so that their mean does not reveal a.
    """

    inputs = targets = Reals()
    answers = "one"
    metric = MAE
    recipe = {"lengths": "2..16", "steps": 4000, "batch": 64, "lr": 1e-2, "schedule": "cosine"}

    def draw(self, count: int, length: int, generator: torch.Generator) -> Batch:
        levels = 2 * torch.rand(count, 2, generator=generator) - 1
        smallest, bound = levels.sort(dim=1).values.split(1, dim=1)
        numbers = bound + (1 - bound) * torch.rand(count, length, generator=generator)
        position = torch.randint(length, (count, 1), generator=generator)
        return self.answer(numbers.scatter(1, position, smallest))

    def answer(self, inputs: Tensor) -> Batch:
        return Batch(inputs, inputs.amin(1, keepdim=True))
