"""Arora et al. (2023), "Zoology: measuring and improving recall in efficient language models"."""

from typing import Literal, Self

import torch
from pydantic import Field, model_validator
from torch import Tensor

from rnnbench import options
from rnnbench.data.spaces import Symbols
from rnnbench.data.streams import gumbel
from rnnbench.data.task import Batch, Task

from .draws import distinct, too_few_keys
from .shortcuts import compute_mode_accuracy


class MQAR(Task):
    """Multi-query associative recall: read alternating keys and values. Then each key is queried once, among filler.

    k3 5 k0 2 _ k0 _ k3 -> 2 5

    The length is the number of pairs, and there are `2 + spacing` steps for each. The target is the value at each
    query step, and no other step is scored. The paper's Figure 2 has `keys: 4095, values: 4096, distinct_values: true,
    power: 0.01` and blank filler, with 4, 8 or 16 pairs at `spacing: 14`, and 64 pairs at `spacing: 6`.
    """

    class Options(options.Options):
        keys: int = Field(default=64, ge=1, le=100_000)
        """The number of distinct keys, and so the longest length."""
        values: int = Field(default=16, ge=2, le=100_000)
        """The number of distinct values."""
        spacing: int = Field(default=2, ge=1, le=1000)
        """Steps for each query, of which all but one are filler."""
        distinct_values: bool = False
        """Draw an example's values without replacement, as its keys are."""
        power: float | None = Field(default=None, gt=0, le=1)
        """Query on every second step, the g-th with weight g^(power − 1). By default, on any step, uniformly."""
        filler: Literal["blank", "random"] = "blank"
        """`random` fills with any values, and with keys that the example does not use."""

        @model_validator(mode="after")
        def _validate_spacing(self) -> Self:
            if self.power is not None and self.spacing < 2:
                raise options.OptionError("spacing", "must be at least 2 with `power`, which queries every second step")
            return self

    answers = "steps"
    recipe = {"batch": 64}
    length_unit = "key-value pairs"

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self.targets = Symbols(range(options.values))
        self.inputs = Symbols([*range(options.values), *(f"k{key}" for key in range(options.keys)), "_"])

    def refusal(self, length: int) -> str | None:
        if self.options.distinct_values and length > self.options.values:
            return f"it exceeds task.values={self.options.values}; increase that option"
        return too_few_keys(self.options.keys, length)

    def heuristic_baseline(self, length: int) -> float:
        """Return the accuracy of ignoring the keys and predicting the example's most frequent value."""
        return 1 / length if self.options.distinct_values else compute_mode_accuracy(length, self.options.values)

    def draw(self, count: int, length: int, generator: torch.Generator) -> Batch:
        keys = self.options.values + distinct(count, length, self.options.keys, generator)
        if self.options.distinct_values:
            values = distinct(count, length, self.options.values, generator)
        else:
            values = torch.randint(self.options.values, (count, length), generator=generator)
        query_steps = self.options.spacing * length
        positions = self._sample_query_positions(count, length, query_steps, generator)
        pairs = torch.stack([keys, values], dim=-1).flatten(1)
        inputs = torch.cat([pairs, self._sample_filler(keys, query_steps, generator)], dim=1)
        positions += 2 * length
        targets, scored = torch.zeros_like(inputs), torch.zeros_like(inputs, dtype=torch.bool)
        return Batch(
            inputs.scatter_(1, positions, keys),
            targets.scatter_(1, positions, values),
            scored=scored.scatter_(1, positions, True),
        )

    def _sample_query_positions(self, count: int, queries: int, steps: int, generator: torch.Generator) -> Tensor:
        if self.options.power is None:
            return distinct(count, queries, steps, generator)
        log_weights = (self.options.power - 1) * torch.arange(1, steps // 2 + 1).log()
        noise = gumbel((count, steps // 2), generator)  # the top k are then drawn without replacement
        return 2 * torch.topk(log_weights + noise, queries).indices

    def _sample_filler(self, keys: Tensor, steps: int, generator: torch.Generator) -> Tensor:
        (count, used), blank = keys.shape, self.inputs.size - 1
        if self.options.filler == "blank":
            return torch.full((count, steps), blank)
        rank = torch.randint(blank - used, (count, steps), generator=generator)  # among the symbols not in use
        unused_below = keys.sort().values - torch.arange(used)
        return rank + torch.searchsorted(unused_below, rank, right=True)

    def answer(self, inputs: Tensor) -> Batch:
        values, following = self.options.values, inputs.roll(-1, 1)
        following[:, -1] = self.inputs.size - 1
        keys = (inputs >= values) & (inputs < self.inputs.size - 1)
        is_stored = keys & (following < values)
        if self.options.filler == "random":
            is_stored[:, 2 * self._count_pairs(inputs.shape[1]) :] = False
        table = torch.full((len(inputs), self.inputs.size), -1)
        table.scatter_(1, inputs * is_stored, following.where(is_stored, -1))
        targets, is_query = table.gather(1, inputs), keys & ~is_stored
        if self.options.filler == "random":
            is_query &= targets >= 0
        if not is_query.any() or (targets[is_query] < 0).any():
            raise ValueError("the input has no query; repeat a key that has a value, as in 'k3 5 _ k3'")
        return Batch(inputs, targets * is_query, scored=is_query)

    def _count_pairs(self, steps: int) -> int:
        """Return the number of pairs in an input of `steps` steps. Random filler can resemble a pair."""
        pairs, remainder = divmod(steps, 2 + self.options.spacing)
        if remainder:
            raise ValueError(f"got {steps} steps; filler=random requires {2 + self.options.spacing} steps per pair")
        return int(pairs)
