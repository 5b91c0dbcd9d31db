"""Associative recall, a test of content-based addressing."""

import torch
from pydantic import Field, PositiveInt
from torch import Tensor

from rnnbench import options
from rnnbench.data.spaces import Fields, Symbols
from rnnbench.data.task import Batch, Task

from .draws import distinct, too_few_keys
from .shortcuts import compute_mode_accuracy


class Recall(Task):
    """Read key-value pairs, one per step, then some of the keys as queries. Output their values.

    k3:5 k0:2 k9:2 k0:? -> 2

    The length is the number of pairs. Their keys are distinct; the queried keys may repeat.
    """

    class Options(options.Options):
        keys: int = Field(default=16, ge=1, le=100_000)
        """The number of distinct keys, and so the longest length."""
        values: int = Field(default=8, ge=2, le=100_000)
        """The number of distinct values."""
        queries: PositiveInt = 1
        """The number of queries."""

    recipe = {"lengths": 6, "batch": 64, "schedule": "cosine", "validate": {"samples": 512, "hold": 4}}
    length_unit = "key-value pairs"

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self.targets = Symbols(range(options.values))
        self.inputs = Fields(Symbols(f"k{key}" for key in range(options.keys)), Symbols([*range(options.values), "?"]))
        self.answers = "one" if options.queries == 1 else "sequence"

    def refusal(self, length: int) -> str | None:
        return too_few_keys(self.options.keys, length)

    def heuristic_baseline(self, length: int) -> float:
        """Return the accuracy of ignoring the keys and predicting the example's most frequent value."""
        return compute_mode_accuracy(length, self.options.values)

    def draw(self, count: int, length: int, generator: torch.Generator) -> Batch:
        keys = distinct(count, length, self.options.keys, generator)
        values = torch.randint(self.options.values, (count, length), generator=generator)
        indices = torch.randint(length, (count, self.options.queries), generator=generator)
        pairs = torch.stack([keys, values], dim=-1)
        queries = torch.stack([keys.gather(1, indices), torch.full_like(indices, self.options.values)], dim=-1)
        return self.answer(torch.cat([pairs, queries], dim=1))

    def answer(self, inputs: Tensor) -> Batch:
        keys, values = inputs.unbind(-1)
        is_query = values == self.options.values
        query_keys = keys[is_query].view(len(keys), -1, 1) if is_query.any() else None
        matches = None if query_keys is None else (query_keys == keys.unsqueeze(1)) & ~is_query.unsqueeze(1)
        if matches is None or (matches.sum(2) != 1).any():
            raise ValueError("expected a query, such as k3:?, and exactly one value for each queried key")
        return Batch(inputs, values.gather(1, matches.long().argmax(2)))
