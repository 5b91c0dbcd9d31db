"""Base class for tasks whose targets are a deterministic function of the input."""

import re
from abc import abstractmethod
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from rnnbench.data.spaces import Symbols
from rnnbench.data.task import Batch, Task


class RuleTask(Task):
    """Symbol inputs and targets. Implement `solve` and, unless the input is uniform, `pose`."""

    inputs: Symbols
    targets: Symbols
    shortest = 1
    """The minimum input length."""
    form = ".*"
    """A regex that every valid input matches, used to validate typed inputs."""

    def pose(self, count: int, length: int, generator: torch.Generator) -> Tensor:
        """Sample (count, time) inputs for `length`."""
        return torch.randint(self.inputs.size, (count, length), generator=generator)

    @abstractmethod
    def solve(self, inputs: Tensor) -> Tensor:
        """Return the (count, answers) targets of the (count, time) `inputs`."""

    def refusal(self, length: int) -> str | None:
        return f"the minimum length is {self.shortest}" if length < self.shortest else None

    def draw(self, count: int, length: int, generator: torch.Generator) -> Batch:
        return self.answer(self.pose(count, length, generator))

    def answer(self, inputs: Tensor) -> Batch:
        """Return `inputs` with their targets, which are scored up to and including the first `.`, if any."""
        targets = self.solve(inputs)
        if "." not in self.targets.names:
            return Batch(inputs, targets)
        ends = (targets == self.targets.names.index(".")).long()
        return Batch(inputs, targets, scored=ends.cumsum(1) - ends == 0)

    def read(self, text: str) -> Batch | Tensor:
        if not self.well_formed("".join(self.inputs.spell(self.inputs.read(text)))):
            raise ValueError(f"{text[:40]!r} is not well formed for this task; 'rnnbench sample' prints valid inputs")
        return super().read(text)

    def well_formed(self, text: str) -> bool:
        return re.fullmatch(self.form, text) is not None

    def trim(self, answers: Tensor, batch: Batch) -> Tensor:
        """Return `answers` up to and including the first predicted `.`."""
        ends = (answers == self.targets.index.get(".", -1)).nonzero()
        return answers[: int(ends[0]) + 1] if len(ends) else answers


def to_texts(symbols: Tensor, space: Symbols) -> list[str]:
    """Return each row of `symbols` as a string. The names in `space` must be single characters."""
    letters = np.frombuffer("".join(space.names).encode(), dtype=np.uint8)[symbols.numpy()]
    return [row.tobytes().decode() for row in letters]


def from_texts(texts: Sequence[str], space: Symbols) -> Tensor:
    """Return the symbol indices of the equal-length `texts`: the inverse of `to_texts`."""
    table = bytes.maketrans("".join(space.names).encode(), bytes(range(space.size)))
    indices = np.frombuffer("".join(texts).encode().translate(table), dtype=np.uint8)
    return torch.from_numpy(indices.astype(np.int64)).view(len(texts), -1)
