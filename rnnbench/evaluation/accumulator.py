"""Accumulate metrics over batches, in chunks of bounded size."""

import math
from collections import defaultdict
from collections.abc import Iterable
from itertools import chain
from statistics import median

import torch
from torch import Tensor
from torch.nn import functional as F

from rnnbench.data.spaces import Bits, Fields, Reals, Space, Symbols
from rnnbench.data.task import Batch, Task

MAX_CHUNK_ELEMENTS = 2**20
"""The maximum number of logits scored at once, unless the task needs an entire example."""
MAX_SPANS = 128


def is_stepwise(space: Space) -> bool:
    """Return whether `space` scores each step independently. A subclass may not: CTC aligns entire sequences."""
    return type(space) in (Symbols, Fields, Bits, Reals)


def needs_all_logits(task: Task) -> bool:
    """Return whether `task` needs all logits of an example in order to score it."""
    return not is_stepwise(task.targets) or type(task).measure is not Task.measure


class PositionAccuracy:
    def __init__(self) -> None:
        self.sums = torch.zeros(2, 0, dtype=torch.float64)
        """At each position, the sum of the accuracies and their number."""
        self.max_length = 0

    def add(self, accuracy: Tensor, scored: Tensor, start: int) -> None:
        stop = start + scored.shape[1]
        self.max_length = max(self.max_length, stop)
        if stop > self.sums.shape[1]:
            self.sums = F.pad(self.sums, (0, stop))  # at least doubled
        self.sums[:, start:stop] += torch.stack([accuracy.where(scored, 0).sum(0), scored.sum(0)]).cpu()

    def list_spans(self) -> list[tuple[int, int, float]]:
        """Return the 1-based first and last position and the accuracy of each span that has a scored target."""
        width, spans = max(1, math.ceil(self.max_length / MAX_SPANS)), []
        for start in range(0, self.max_length, width):
            total, count = self.sums[:, start : start + width].sum(1).tolist()
            if count:
                spans.append((start + 1, min(start + width, self.max_length), total / count))
        return spans


class MetricAccumulator:
    """Averages per-step metrics over scored targets, and per-sequence metrics over sequences."""

    def __init__(self, task: Task, positions: PositionAccuracy | None = None) -> None:
        self.task, self.positions = task, positions
        self.sums: dict[str, float] = defaultdict(float)
        self.counts: dict[str, int] = defaultdict(int)
        self.median_values: dict[str, list[float]] = defaultdict(list)

    def add(self, outputs: Tensor, batch: Batch) -> "MetricAccumulator":
        step_count, size = outputs.shape[1:3]
        row_count = max(1, MAX_CHUNK_ELEMENTS // max(1, outputs[0].numel()))
        for start in range(0, len(outputs), row_count):
            rows = slice(start, start + row_count)
            sub_batch = batch if row_count >= len(outputs) else batch.select(rows)
            steps = max(1, MAX_CHUNK_ELEMENTS // size) if is_stepwise(self.task.targets) else step_count
            self._add_steps(outputs[rows].split(steps, 1), sub_batch)
            self._add_values(self.task.measure(outputs[rows], sub_batch))
        return self

    def add_chunks(self, chunks: Iterable[Tensor], batch: Batch) -> None:
        """Add `batch` from consecutive `chunks` of its logits, which are concatenated only if the task requires it."""
        answer_count, start = batch.targets.shape[1], 0
        chunks = iter(chunks)
        first = next(chunks)
        if first.shape[1] >= answer_count:
            self.add(first, batch)
        elif not needs_all_logits(self.task):
            self._add_steps(chain([first], chunks), batch)
        else:
            logits = first.new_empty(len(first), answer_count, first.shape[2])
            for chunk in chain([first], chunks):
                logits[:, start : start + chunk.shape[1]] = chunk
                start += chunk.shape[1]
            self.add(logits, batch)

    def _add_steps(self, chunks: Iterable[Tensor], batch: Batch) -> None:
        space, all_scored, start = self.task.targets, self.task.scored(batch), 0
        is_correct = all_scored.new_ones(len(all_scored))
        for outputs in chunks:
            stop = start + outputs.shape[1]
            targets, scored = batch.targets[:, start:stop], all_scored[:, start:stop]
            by_step = {"loss": space.loss(outputs, targets)} | space.measure(space.decode(outputs), targets)
            is_correct &= ((by_step["accuracy"] == 1) | ~scored).all(1)
            self._add_values(by_step if scored.all() else {name: values[scored] for name, values in by_step.items()})
            if self.positions:
                self.positions.add(by_step["accuracy"], scored, start)
            start = stop
        self._add_values({"exact": is_correct[all_scored.any(1)]})

    def _add_values(self, metrics: dict[str, Tensor]) -> None:
        for name, values in metrics.items():
            self.sums[name] += values.cpu().double().sum().item()
            self.counts[name] += values.numel()
            if name.startswith("median_"):
                self.median_values[name] += values.flatten().tolist()

    def compute_means(self) -> dict[str, float]:
        means = {name: total / max(1, self.counts[name]) for name, total in self.sums.items()}
        if self.task.metric.name == "perplexity":
            means["perplexity"] = torch.tensor(means["loss"], dtype=torch.float64).exp().item()
        return means | {name: median(values) for name, values in self.median_values.items()}
