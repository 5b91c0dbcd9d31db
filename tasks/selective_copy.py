"""Selective copying, as in Gu and Dao (2023)."""

import torch
from pydantic import Field
from torch import Tensor

from rnnbench import options
from rnnbench.data.spaces import Symbols
from rnnbench.data.task import Batch, Task

from .draws import distinct


class SelectiveCopy(Task):
    """Copy the symbols in order, and skip the noise between them.

    _ 3 _ _ 0 5 _ 3 -> 3 0 5 3

    The length includes the noise, so a longer input has the same number of symbols and longer delays.
    """

    class Options(options.Options):
        symbols: int = Field(default=4, ge=1)
        """How many symbols there are to copy, and so the shortest length."""
        vocab: int = Field(default=8, ge=2, le=100_000)
        """The number of distinct symbols."""

    recipe = {"lengths": "8..16"}

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self.inputs, self.targets = Symbols([*range(options.vocab), "_"]), Symbols(range(options.vocab))

    def refusal(self, length: int) -> str | None:
        symbols = self.options.symbols
        return f"it is less than task.symbols={symbols}; decrease that option" if length < symbols else None

    def draw(self, count: int, length: int, generator: torch.Generator) -> Batch:
        content = torch.randint(self.targets.size, (count, self.options.symbols), generator=generator)
        positions = distinct(count, self.options.symbols, length, generator).sort().values
        return self.answer(torch.full((count, length), self.targets.size).scatter(1, positions, content))

    def answer(self, inputs: Tensor) -> Batch:
        if not len(content := inputs[inputs != self.targets.size]):
            raise ValueError("the input contains only noise ('_'); expected at least one symbol to copy")
        return Batch(inputs, content.view(len(inputs), -1))
