"""The induction-heads task, as in Gu and Dao (2023)."""

import torch
from pydantic import Field
from torch import Tensor

from rnnbench import options
from rnnbench.data.spaces import Symbols
from rnnbench.data.task import Batch, Task

from .shortcuts import compute_mode_accuracy


class Induction(Task):
    """Read random tokens, with one marker inside and one at the end. Output the token after the first marker.

    7 2 * 5 0 2 * -> 5

    The target is at the last marker's step, and no other step is scored.
    """

    class Options(options.Options):
        vocab: int = Field(default=16, ge=2, le=100_000)
        """The number of distinct tokens, beside the marker."""

    answers = "steps"
    recipe = {"lengths": "4..64", "curriculum": 600, "schedule": "cosine", "validate": {"samples": 512}}

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self.inputs, self.targets = Symbols([*range(options.vocab), "*"]), Symbols(range(options.vocab))
        self.marker: int = options.vocab

    def refusal(self, length: int) -> str | None:
        return "the minimum length is 3, for two markers and a token" if length < 3 else None

    def heuristic_baseline(self, length: int) -> float:
        """Return the accuracy of ignoring the markers and predicting the example's most frequent token."""
        return compute_mode_accuracy(length - 2, self.options.vocab)

    def draw(self, count: int, length: int, generator: torch.Generator) -> Batch:
        inputs = torch.randint(self.targets.size, (count, length), generator=generator)
        inputs.scatter_(1, torch.randint(length - 2, (count, 1), generator=generator), self.marker)
        inputs[:, -1] = self.marker
        return self.answer(inputs)

    def answer(self, inputs: Tensor) -> Batch:
        marked = inputs == self.marker
        if not (marked[:, -1] & (marked.sum(1) == 2) & marked[:, :-2].any(1)).all():
            raise ValueError("expected one marker followed by a token, and one marker at the end, as in '3 * 5 0 *'")
        targets, scored = torch.zeros_like(inputs), torch.zeros_like(marked)
        targets[:, -1], scored[:, -1] = inputs[:, 1:][marked[:, :-1]], True
        return Batch(inputs, targets, scored=scored)
