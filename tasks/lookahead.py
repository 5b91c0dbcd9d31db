"""A task whose target at each step depends on later inputs."""

import torch
from pydantic import Field, PositiveInt
from torch import Tensor
from torch.nn import functional as F

from rnnbench import options
from rnnbench.data.spaces import Symbols
from rnnbench.data.task import Batch, Task


class Lookahead(Task):
    """At each step, output the symbol that occurs `ahead` steps later, or `.` if the sequence ends first.

    3 0 2 2 1 -> 2 2 1 . .

    A causal model cannot exceed the input-blind baseline.
    """

    class Options(options.Options):
        vocab: int = Field(default=4, ge=2, le=100_000)
        """The number of distinct symbols."""
        ahead: PositiveInt = 2
        """How far ahead to look."""

    answers = "steps"
    recipe = {"lengths": "4..16", "steps": 1000}

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self.inputs, self.targets = Symbols(range(options.vocab)), Symbols([*range(options.vocab), "."])

    def draw(self, count: int, length: int, generator: torch.Generator) -> Batch:
        return self.answer(torch.randint(self.inputs.size, (count, length), generator=generator))

    def answer(self, inputs: Tensor) -> Batch:
        later = inputs[:, self.options.ahead :]
        return Batch(inputs, F.pad(later, (0, inputs.shape[1] - later.shape[1]), value=self.inputs.size))
