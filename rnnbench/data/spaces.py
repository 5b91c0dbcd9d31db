"""Value spaces for one step of an input or target: symbols, bit vectors or real numbers.

A space defines the encoding, the readout's size, the loss and the metrics. Values are (batch, time, ...), and a
network's outputs are (batch, time, size).
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from difflib import get_close_matches
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F


class Space(ABC):
    size: int
    """The width of an encoded value, and of the readout that predicts one."""
    shape: tuple[int, ...] = ()
    """The shape of one step's value."""

    @abstractmethod
    def encode(self, values: Tensor) -> Tensor:
        """Return the (batch, time, size) encoding of the (batch, time, ...) `values`."""

    @abstractmethod
    def decode(self, outputs: Tensor) -> Tensor:
        """Return the most likely values under `outputs`."""

    @abstractmethod
    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return the (batch, time) loss of `outputs` for `targets`, in nats."""

    def measure(self, answers: Tensor, targets: Tensor) -> dict[str, Tensor]:
        """Return named (batch, time) metrics of `answers` against `targets`, including `accuracy`."""
        return {"accuracy": _average_per_step((answers == targets).float())}

    @abstractmethod
    def guess(self, targets: Tensor, scored: Tensor) -> Tensor:
        """Return the input-independent baseline: the (1, time, size) outputs that best fit the `scored` `targets`.

        Counts use add-½ smoothing, so that no probability is zero.
        """

    def spell(self, values: Tensor) -> list[Any]:
        """Decode one example's `values` into a list of JSON-compatible values."""
        return values.tolist()

    def read(self, text: str) -> Tensor:
        """Parse `text`, in the notation that `sample` prints, into (time, ...) values. Raises ValueError."""
        return torch.tensor([self.read_step(word) for word in text.split()])

    def read_step(self, word: str) -> Any:
        raise ValueError(f"cannot parse '{word}': the space {type(self).__name__} does not implement read_step")


def _average_per_step(values: Tensor) -> Tensor:
    return values.flatten(2).mean(2) if values.dim() > 2 else values


class Symbols(Space):
    """Indices into a list of names: (batch, time) integers, encoded one-hot."""

    def __init__(self, names: Iterable[object]) -> None:
        self.names = tuple(map(str, names))
        self.size = len(self.names)
        self.index = {name: index for index, name in enumerate(self.names)}

    def encode(self, values: Tensor) -> Tensor:
        return F.one_hot(values.long(), self.size).float()

    def decode(self, outputs: Tensor) -> Tensor:
        return outputs.argmax(-1)

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(outputs.flatten(0, 1), targets.flatten().long(), reduction="none").view(targets.shape)

    def guess(self, targets: Tensor, scored: Tensor) -> Tensor:
        counts = torch.zeros(targets.shape[1], self.size).scatter_add_(1, targets.T.long(), scored.T.float())
        return ((counts + 0.5) / (counts + 0.5).sum(1, keepdim=True)).log().unsqueeze(0)

    def spell(self, values: Tensor) -> list[Any]:
        return [self.names[index] for index in values.long().tolist()]

    def read(self, text: str) -> Tensor:
        is_character_level = all(len(name) == 1 for name in self.names)
        return super().read(" ".join(text) if is_character_level else text)

    def read_step(self, word: str) -> int:
        if word not in self.index:
            known = " ".join(self.names) if self.size <= 100 else " ".join(get_close_matches(word, self.names, 9, 0))
            raise ValueError(
                f"'{word}' is not a known symbol. {'They are' if self.size <= 100 else 'The nearest are'}: {known}"
            )
        return self.index[word]


class Fields(Space):
    """Several symbols on one step, such as a key and its value: (batch, time, fields), written `key:value`."""

    def __init__(self, *fields: Symbols) -> None:
        self.fields, self.sizes = fields, [field.size for field in fields]
        self.size, self.shape = sum(self.sizes), (len(fields),)

    def encode(self, values: Tensor) -> Tensor:
        return torch.cat([field.encode(values[..., i]) for i, field in enumerate(self.fields)], dim=-1)

    def decode(self, outputs: Tensor) -> Tensor:
        return torch.stack([part.argmax(-1) for part in outputs.split(self.sizes, dim=-1)], dim=-1)

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        parts = zip(self.fields, outputs.split(self.sizes, dim=-1), targets.unbind(-1), strict=True)
        return torch.stack([field.loss(field_outputs, target) for field, field_outputs, target in parts]).mean(0)

    def guess(self, targets: Tensor, scored: Tensor) -> Tensor:
        return torch.cat([field.guess(targets[..., i], scored) for i, field in enumerate(self.fields)], dim=-1)

    def spell(self, values: Tensor) -> list[Any]:
        columns = [field.spell(values[..., i]) for i, field in enumerate(self.fields)]
        return [":".join(names) for names in zip(*columns, strict=True)]

    def read_step(self, word: str) -> list[int]:
        if len(names := word.split(":")) != len(self.fields):
            raise ValueError(f"'{word}' is not {len(self.fields)} symbols joined by ':'")
        return [field.read_step(name) for field, name in zip(self.fields, names, strict=True)]


class Bits(Space):
    """Vectors of 0 and 1: (batch, time, width). Encoded as -1 and 1, so that none equals a blank step."""

    def __init__(self, width: int) -> None:
        self.size, self.shape = width, (width,)

    def encode(self, values: Tensor) -> Tensor:
        return 2.0 * values - 1

    def decode(self, outputs: Tensor) -> Tensor:
        return (outputs > 0).long()

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return F.binary_cross_entropy_with_logits(outputs, targets.to(outputs.dtype), reduction="none").mean(-1)

    def guess(self, targets: Tensor, scored: Tensor) -> Tensor:
        # Sum in chunks of about 2**20 elements, because `sum` first copies its input to 64 bits.
        parts = (targets * scored.unsqueeze(-1)).split(max(1, 2**20 // targets[0].numel()))
        ones = sum(part.sum(0) for part in parts)
        return ((ones + 0.5) / (scored.sum(0).unsqueeze(-1) + 1)).logit().unsqueeze(0)

    def spell(self, values: Tensor) -> list[Any]:
        return values.long().tolist()

    def read_step(self, word: str) -> list[int]:
        if len(word) != self.size or set(word) - {"0", "1"}:
            raise ValueError(f"'{word}' is not {self.size} bits, each 0 or 1")
        return [int(bit) for bit in word]


class Reals(Space):
    """Real numbers: (batch, time), or (batch, time, width) if a width is given.

    The loss is the absolute error, the negative log-likelihood of a unit Laplace density up to a constant. An answer
    within `tolerance` counts as accurate.
    """

    def __init__(self, width: int | None = None, tolerance: float = 0.02) -> None:
        self.shape = () if width is None else (width,)
        self.size = width or 1
        self.tolerance = tolerance

    def encode(self, values: Tensor) -> Tensor:
        return values.reshape(*values.shape[:2], self.size).float()

    def decode(self, outputs: Tensor) -> Tensor:
        return outputs.reshape(*outputs.shape[:2], *self.shape)

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return _average_per_step((self.decode(outputs) - targets).abs())

    def measure(self, answers: Tensor, targets: Tensor) -> dict[str, Tensor]:
        errors = (answers - targets).abs()
        return {"accuracy": _average_per_step((errors <= self.tolerance).float()), "mae": _average_per_step(errors)}

    def guess(self, targets: Tensor, scored: Tensor) -> Tensor:
        scored_values = self.encode(targets).masked_fill(~scored.unsqueeze(-1), torch.nan)
        return scored_values.nanmedian(0, keepdim=True).values.nan_to_num()

    def read_step(self, word: str) -> Any:
        try:
            numbers = [float(number) for number in word.split(",")]
        except ValueError:
            numbers = []
        if len(numbers) != self.size or not all(abs(number) < 1e30 for number in numbers):
            raise ValueError(f"'{word}' is not {f'{self.size} numbers joined by commas' if self.shape else 'a number'}")
        return numbers if self.shape else numbers[0]
