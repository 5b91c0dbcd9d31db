"""The operations of a growing memory. `access` is their single definition, for training and for long evaluations.

A short sequence takes one call. A long one is split into chunks, and each call receives only the earlier slots
that a search finds near the chunk's queries. No other slot could be read or freed, so the result is the same.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from rnnbench.models.growing_slots import Slots

CHUNK_STEPS = 128
"""Steps per chunk when no gradient is needed."""
SHARPNESS = 6.0
"""The slope of the sigmoid that provides the surrogate gradient of `match`."""
SEARCH_MARGIN = 1e-4
"""The search extends this far below the threshold, so that its rounding error never decides a match."""


class Controls(NamedTuple):
    query: Tensor  # (batch, time, key), of unit length
    key: Tensor  # (batch, time, key): this step's query, or the last step's
    value: Tensor  # (batch, time, width)
    allocate: Tensor  # (batch, time), 0 or 1
    free: Tensor  # (batch, time), 0 or 1


class Access(NamedTuple):
    """The result of `access`. The slot axis has the `earlier` slots, then one slot per step."""

    read: Tensor  # (batch, time, width)
    found: Tensor  # (batch, time, slots), 1 where a step matched a slot in use
    kept: Tensor  # (batch, slots), 1 for those in use after the last step
    mismatch: Tensor  # (batch, time), the mean of 1 - <q, k> over the slots found


class History(NamedTuple):
    read: Tensor  # (batch, time, width)
    mismatch: Tensor  # (batch, time)
    matches: Tensor  # (batch, time), how many slots the step found
    kept: Tensor  # (batch, time), 1 if the step's own slot is in use at the end of its chunk
    used: Tensor  # (batch, time), how many slots are in use after the step


def straight_through(hard: Tensor, soft: Tensor) -> Tensor:
    """Return the value of `hard`, with the gradient of `soft`."""
    return hard + (soft - soft.detach())


def match(similarity: Tensor, threshold: float) -> Tensor:
    """Return 1 where `similarity` exceeds `threshold`, else exactly 0: a soft tail would accumulate over many slots."""
    hard = (similarity > threshold).to(similarity)
    if not similarity.requires_grad:
        return hard
    return straight_through(hard, torch.sigmoid(SHARPNESS * (similarity - threshold)))


def access(controls: Controls, threshold: float, earlier: Sequence[Tensor] = ()) -> Access:
    """Read, free and allocate at every step of `controls`. `earlier` is the stored keys, values and validity mask.

    A slot is in use from its allocation until a step that frees matches it, which is a cumulative product over time.
    """
    keys, values, allocated = controls.key, controls.value, controls.allocate
    if earlier:
        keys, values, allocated = (torch.cat(pair, 1) for pair in zip(earlier, (keys, values, allocated), strict=True))
    time, slots = controls.query.shape[1], keys.shape[1]
    similarity = controls.query @ keys.mT
    matched = match(similarity, threshold).tril(slots - time - 1)  # a step sees only the slots before its own
    # The cost of slots must not reach the keys through here: the cheapest keys would all be equal.
    not_freed = 1 - controls.free.unsqueeze(2) * matched.detach()
    in_use = torch.cat([allocated.unsqueeze(1), not_freed], dim=1).cumprod(1)
    before, kept = in_use.split([time, 1], dim=1)
    found = before * matched
    count = found.sum(2).clamp(min=1)
    mismatch = (found.detach() * (1 - similarity)).sum(2) / count.detach()
    return Access(found @ values / count.unsqueeze(2), found, kept.squeeze(1), mismatch)


class Memory:
    """The slots of a batch of sequences, updated in place across chunks and windows."""

    def __init__(self, template: Tensor, key: int, width: int, threshold: float, indexed: bool) -> None:
        self.threshold = threshold
        self.last_query = template.new_zeros(len(template), 1, key)
        keys, values = _to_numpy(template.new_empty(0, key)), _to_numpy(template.new_empty(0, width))
        self.rows = [Slots(keys, values, indexed) for _ in range(len(template))]
        self.peak_bytes = [0] * len(template)
        self.unstored: tuple[Controls, Tensor] | None = None
        """The slots of the first chunk. Training rarely reads them again, so they are stored lazily."""

    def run(self, controls: Controls) -> History:
        # Gradients do not pass through stored slots, so a sequence that needs them is one chunk.
        size = controls.query.shape[1] if any(tensor.requires_grad for tensor in controls) else CHUNK_STEPS
        self.last_query = controls.query[:, -1:].detach().clone()
        if controls.query.shape[1] <= size:
            return self._run_chunk(controls)
        chunks = zip(*(tensor.split(size, dim=1) for tensor in controls), strict=True)
        histories = [self._run_chunk(Controls(*chunk)) for chunk in chunks]
        return History(*(torch.cat(parts, dim=1) for parts in zip(*histories, strict=True)))

    def _run_chunk(self, controls: Controls) -> History:
        self._flush_unstored()
        time, before = controls.query.shape[1], [row.used for row in self.rows]
        if any(before):
            cutoff = self.threshold - SEARCH_MARGIN
            near = [
                row.find_near(queries, cutoff)
                for row, queries in zip(self.rows, _to_numpy(controls.query), strict=True)
            ]
            accessed = access(controls, self.threshold, self._gather_slots(near))
            for row, slots, kept in zip(self.rows, near, _to_numpy(accessed.kept), strict=True):
                row.free(slots[kept[: len(slots)] == 0])
            self.unstored = controls, accessed.kept[:, -time:]
            self._flush_unstored()
        else:
            accessed = access(controls, self.threshold)
            self.unstored = controls, accessed.kept

        matches = accessed.found.detach().sum(2)
        change = controls.allocate.detach() - controls.free.detach() * matches
        used = change.cumsum(1) + change.new_tensor(before).unsqueeze(1)
        sizes = map(Slots.count_bytes, self.rows, used.amax(1).long().tolist())
        self.peak_bytes = list(map(max, self.peak_bytes, sizes))
        return History(accessed.read, accessed.mismatch, matches, accessed.kept[:, -time:], used)

    def _gather_slots(self, near: list[np.ndarray]) -> list[Tensor]:
        """Return the padded keys, values and validity mask of each row's `near` slots, for `access`."""
        rows = [
            [torch.from_numpy(tensor) for tensor in (row.keys[slots], row.values[slots], np.ones(len(slots)))]
            for row, slots in zip(self.rows, near, strict=True)
        ]
        return [pad_sequence(list(part), batch_first=True).to(self.last_query) for part in zip(*rows, strict=True)]

    def _flush_unstored(self) -> None:
        if self.unstored:
            (controls, kept), self.unstored = self.unstored, None
            arrays = _to_numpy(controls.key), _to_numpy(controls.value), _to_numpy(kept) > 0
            for row, keys, values, mask in zip(self.rows, *arrays, strict=True):
                row.allocate(keys[mask], values[mask])

    def build_peak_state(self) -> Tensor:
        """Return a stride-0 tensor whose `nbytes` is the sum of the rows' peak sizes.

        The final size would understate the memory of a model that frees each slot after reading it, as on `mqar`.
        """
        return torch.zeros(1, dtype=torch.uint8).expand(sum(self.peak_bytes))

    def stack_slots(self, capacity: int) -> Tensor:
        """Return the (batch, capacity, key + width) slots in use, followed by zeros."""
        self._flush_unstored()
        rows = [np.pad(np.hstack([r.keys, r.values])[: r.used], ((0, capacity - r.used), (0, 0))) for r in self.rows]
        return torch.from_numpy(np.stack(rows))

    def to_tensors(self) -> list[Tensor]:
        self._flush_unstored()
        return [self.last_query, *(tensor for row in self.rows for tensor in row.to_tensors())]

    def load(self, carried: list[Tensor]) -> list[Tensor]:
        """Restore the state from `carried`, a result of `to_tensors`, without copying. Return the remaining tensors."""
        tensors = iter(carried)
        self.last_query = next(tensors)
        for row in self.rows:
            row.load(tensors)
        return list(tensors)


def _to_numpy(tensor: Tensor) -> np.ndarray:
    return tensor.detach().cpu().numpy()
