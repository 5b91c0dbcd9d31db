"""Reversal, which requires memory that grows with the length."""

from pydantic import Field
from torch import Tensor

from rnnbench import options
from rnnbench.data.spaces import Symbols

from .rule import RuleTask


class Reverse(RuleTask):
    """Read symbols, then output them in reverse order.

    0 1 1 0 1 -> 1 0 1 1 0
    """

    class Options(options.Options):
        vocab: int = Field(default=2, ge=2, le=100_000)
        """The number of distinct symbols."""

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self.inputs = self.targets = Symbols(range(options.vocab))

    def solve(self, inputs: Tensor) -> Tensor:
        return inputs.flip(1)
