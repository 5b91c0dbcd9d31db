"""Schlag et al. (2021), "Linear transformers are secretly fast weight programmers": their second retrieval setting."""

import torch
from pydantic import Field
from torch import Tensor

from rnnbench import options
from rnnbench.data.spaces import Symbols
from rnnbench.data.task import Batch, Task

from .draws import distinct


class Overwrite(Task):
    """Read writes of a value to a key, with keys repeated. After `?`, output the latest value of each written key.

    k1 5 k0 2 k1 7 ? k0 k2 k1 -> 2 7

    The length is the number of writes. Every key is queried once, so a fixed state suffices if it can erase.
    """

    class Options(options.Options):
        keys: int = Field(default=8, ge=1, le=100_000)
        """The number of distinct keys."""
        values: int = Field(default=16, ge=2, le=100_000)
        """The number of distinct values."""

    answers = "steps"
    recipe = {"lengths": "1..16"}
    length_unit = "writes"

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self.targets = Symbols(range(options.values))
        self.inputs = Symbols([*range(options.values), *(f"k{key}" for key in range(options.keys)), "?"])

    def draw(self, count: int, length: int, generator: torch.Generator) -> Batch:
        key_count, value_count = self.options.keys, self.options.values
        keys = value_count + torch.randint(key_count, (count, length), generator=generator)
        values = torch.randint(value_count, (count, length), generator=generator)
        queries = value_count + distinct(count, key_count, key_count, generator)
        marker = torch.full((count, 1), self.inputs.size - 1)
        return self._add_targets(torch.cat([torch.stack([keys, values], -1).flatten(1), marker, queries], 1), length)

    def answer(self, inputs: Tensor) -> Batch:
        is_value, is_marker = inputs < self.options.values, inputs == self.inputs.size - 1
        write_count, steps = int(is_value[0].sum()), torch.arange(inputs.shape[1])
        has_layout = (is_value == ((steps % 2 == 1) & (steps < 2 * write_count))) & (
            is_marker == (steps == 2 * write_count)
        )
        batch = self._add_targets(inputs, write_count) if has_layout.all() else None
        if batch is None or not self.scored(batch).any():
            raise ValueError("expected keys with values, then '?', then a written key, as in 'k1 5 k1 7 ? k1'")
        return batch

    def _add_targets(self, inputs: Tensor, write_count: int) -> Batch:
        end = 2 * write_count
        value_steps = torch.arange(1, end + 1, 2).expand(len(inputs), -1)
        latest_steps = inputs.new_zeros(len(inputs), self.inputs.size)
        latest_steps.scatter_reduce_(1, inputs[:, :end:2], value_steps, "amax")
        source_steps = latest_steps.gather(1, inputs)
        source_steps[:, :end] = 0
        scored = source_steps > 0
        return Batch(inputs, inputs.gather(1, source_steps) * scored, scored=scored)
