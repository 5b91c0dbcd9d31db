"""Jelassi et al. (2024), "Repeat after me: transformers are better than state space models at copying"."""

import torch
from pydantic import Field
from torch import Tensor

from rnnbench import options
from rnnbench.data.spaces import Symbols
from rnnbench.data.task import Batch, Task


class CopyTokens(Task):
    """Read a marker, random tokens and the marker again. Then predict the same tokens, each from those before it.

    * 7 2 5 * 7 2 -> 7 2 5

    The input holds the correct copy so far, so an error does not propagate, and `exact` is that of greedy decoding.
    """

    class Options(options.Options):
        vocab: int = Field(default=26, ge=2, le=100_000)
        """The number of distinct tokens, beside the marker."""

    answers = "steps"
    forecast = True
    length_unit = "tokens"

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self.inputs, self.targets = Symbols([*range(options.vocab), "*"]), Symbols(range(options.vocab))
        self.marker: int = options.vocab

    def draw(self, count: int, length: int, generator: torch.Generator) -> Batch:
        return self._build_batch(torch.randint(self.marker, (count, length), generator=generator))

    def answer(self, inputs: Tensor) -> Batch:
        marker_steps = (inputs[0] == self.marker).nonzero().flatten().tolist()
        if len(marker_steps) == 2 and marker_steps[1] > 1:
            batch = self._build_batch(inputs[:, 1 : marker_steps[1]], inputs.shape[1])
            if torch.equal(batch.inputs, inputs):
                return batch
        raise ValueError("expected '*', tokens, '*', and at most all but the last token again, as in '* 7 2 5 * 7 2'")

    def _build_batch(self, tokens: Tensor, step_count: int | None = None) -> Batch:
        marked = torch.nn.functional.pad(tokens, (1, 0), value=self.marker)
        inputs = torch.cat([marked, marked[:, :-1]], 1)[:, :step_count]
        targets = torch.cat([torch.zeros_like(marked), tokens], 1)[:, :step_count]
        return Batch(inputs, targets, scored=(torch.arange(inputs.shape[1]) > tokens.shape[1]).repeat(len(inputs), 1))
