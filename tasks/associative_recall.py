"""Graves et al. (2014), section 4.3."""

import torch
from pydantic import Field, PositiveInt
from torch.nn import functional as F

from rnnbench.data.spaces import Bits
from rnnbench.data.task import Batch

from .shortcuts import compute_mode_accuracy
from .vectors import VectorOptions, VectorTask


class AssociativeRecall(VectorTask):
    """Read a list of items, each a few bit vectors, then one item as a query. Output the item after the match.

    0010 0100 0010 1100 0001 0100 0001 -> 11

    The length is the number of items. The input has two more bits: one marks the step before each item, and the other
    the steps on either side of the query.
    """

    class Options(VectorOptions):
        bits: int = Field(default=6, ge=1)
        """Bits in each vector."""
        vectors: PositiveInt = 3
        """Vectors in each item."""

    recipe = {"lengths": "2..6"}
    length_unit = "items"

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self.inputs, self.targets = Bits(options.bits + 2), Bits(options.bits)

    def refusal(self, length: int) -> str | None:
        return "the minimum length is 2, for the queried item and its successor" if length < 2 else None

    def heuristic_baseline(self, length: int) -> float | None:
        """Return the accuracy of ignoring the query and predicting each bit's majority over items 2 to `length`."""
        if self.options.bits * self.options.vectors < 8:
            return None  # copies of the query are then redrawn so often that the items are not independent
        return compute_mode_accuracy(length - 1, 2)

    def draw(self, count: int, length: int, generator: torch.Generator) -> Batch:
        rows, query_index = torch.arange(count), torch.randint(length - 1, (count,), generator=generator)

        def draw_items() -> torch.Tensor:
            vectors = self.vectors(count, length * self.options.vectors, generator)
            return vectors.view(count, length, -1, self.options.bits)

        items = draw_items()
        query = items[rows, query_index].unsqueeze(1)
        # A second copy of the query in the list would make the answer ambiguous.
        is_distractor = torch.arange(length) != query_index.unsqueeze(1)
        while (duplicates := (items == query).flatten(2).all(2) & is_distractor).any():
            items[duplicates] = draw_items()[duplicates]
        marked = F.pad(torch.cat([items, query], dim=1), (0, 2, 1, 0))
        marked[:, :-1, 0, -2] = marked[:, -1, 0, -1] = 1
        return self.answer(torch.cat([marked.flatten(1, 2), marked[:, -1, :1]], dim=1))

    def answer(self, inputs: torch.Tensor) -> Batch:
        step = self.options.vectors + 1
        if inputs.shape[1] % step != 1 or inputs.shape[1] < 3 * step:
            raise ValueError(
                f"got {inputs.shape[1]} steps; expected 2 or more items and a query ({step} steps each), then a marker"
            )
        items = inputs[:, :-1].reshape(len(inputs), -1, step, inputs.shape[2])[:, :, 1:, :-2]
        matches = (items[:, :-2] == items[:, -1:]).flatten(2).all(2)
        if (matches.sum(1) != 1).any():
            raise ValueError(f"the query matches {int(matches.sum())} of the items before the last; expected 1")
        return Batch(inputs, items[:, 1:-1][matches])
