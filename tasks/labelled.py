"""Base class and batching for tasks whose examples are variable-length sequences with one label each."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from rnnbench.data.spaces import Symbols
from rnnbench.data.task import Batch, Task
from rnnbench.data.trees import Tree
from rnnbench.errors import InputError

from .files import build_overlap_facts

UNKNOWN = "<unk>"
BATCH_TOKENS = 32_768
MIN_KNOWN_FRACTION = 0.05


class Example(NamedTuple):
    tokens: Sequence[str]
    label: str
    tree: Tree | None = None
    node_labels: dict[int, str] | None = None
    """The labels of the tree's labelled nodes, by node index."""


def vocabulary(words: Iterable[str] | Counter[str], min_count: int) -> Symbols:
    """Return `<unk>` and the `words` that occur at least `min_count` times, most frequent first."""
    frequent = (word for word, count in Counter(words).most_common() if count >= min_count)
    return Symbols(dict.fromkeys([UNKNOWN, *frequent]))


def require_known_tokens(path: Path | None, known_count: int, token_count: int, remedy: str) -> None:
    """Raise InputError if `known_count`, the in-vocabulary tokens, is too small a fraction of `token_count`."""
    if known_count < MIN_KNOWN_FRACTION * token_count:
        raise InputError(
            f"{path}: {token_count - known_count:,} of the {token_count:,} training tokens occur fewer than "
            f"task.min_count times and become {UNKNOWN}, so the inputs are indistinguishable. {remedy}"
        )


def to_batch(examples: Sequence[Example], inputs: Symbols, targets: Symbols) -> Batch:
    """Return the padded batch of `examples`. A token not in `inputs`, or a label not in `targets`, gets index 0."""
    lengths = np.array([len(example.tokens) for example in examples])
    padded = np.zeros((len(examples), lengths.max()), dtype=np.int64)
    padded[np.arange(padded.shape[1]) < lengths[:, None]] = [inputs.index.get(t, 0) for e in examples for t in e.tokens]
    labels = torch.tensor([[targets.index.get(example.label, 0)] for example in examples])
    trees = [example.tree for example in examples if example.tree]
    batch = Batch(torch.from_numpy(padded), labels, torch.from_numpy(lengths), trees=trees or None)
    return batch._replace(node_targets=_build_node_targets(examples, targets)) if examples[0].node_labels else batch


def _build_node_targets(examples: Sequence[Example], targets: Symbols) -> torch.Tensor:
    padded = np.full((len(examples), 2 * max(len(example.tokens) for example in examples) - 1), -1, dtype=np.int64)
    for row, example in zip(padded, examples, strict=True):
        labels = example.node_labels or {}
        row[list(labels)] = [targets.index[label] for label in labels.values()]
    return torch.from_numpy(padded)


def in_batches(examples: Sequence[Example], inputs: Symbols, targets: Symbols) -> Iterator[Batch]:
    """Yield all `examples` in batches, sorted by descending length to minimize padding."""
    ordered, start = sorted(examples, key=lambda example: -len(example.tokens)), 0
    while start < len(ordered):
        size = min(max(1, BATCH_TOKENS // len(ordered[start].tokens)), 256)
        yield to_batch(ordered[start : start + size], inputs, targets)
        start += size


class LabelledFiles(Task):
    """A task that trains and evaluates on fixed splits, ignoring the lengths in the spec."""

    inputs: Symbols
    targets: Symbols
    answers = "one"
    any_length = False
    sets: dict[str, list[Example]]
    """The `train`, `validate` and `test` splits."""

    def require_classes(self, path: Path | None, min_count: int) -> None:
        if len(labels := sorted({example.label for example in self.sets["train"]})) < min_count:
            description = f"one class, '{labels[0]}'" if len(labels) == 1 else f"{len(labels)} classes"
            raise InputError(f"{path}: the training split has only {description}; expected at least {min_count}.")

    @cached_property
    def token_counts(self) -> tuple[int, int]:
        """The number of training tokens in the vocabulary, and the total number."""
        known = [token in self.inputs.index for example in self.sets["train"] for token in example.tokens]
        return sum(known), len(known)

    def draw(self, count: int, length: int, generator: torch.Generator) -> Batch:
        indices = torch.randint(len(self.sets["train"]), (count,), generator=generator).tolist()
        return to_batch([self.sets["train"][index] for index in indices], self.inputs, self.targets)

    def file(self, purpose: str, window: int) -> Iterator[Batch]:
        return in_batches(self.sets[purpose], self.inputs, self.targets)

    def unlabelled(self, tokens: Sequence[str], tree: Tree | None = None) -> Batch:
        """Return a batch of `tokens` with no target. Rare tokens become `<unk>`; unseen ones raise ValueError."""
        if not tokens:
            raise ValueError("the input is empty")
        if unknown := [token for token in tokens if token not in self.inputs.index]:
            training_tokens = {token for example in self.sets["train"] for token in example.tokens}
            for token in (token for token in unknown if token not in training_tokens):
                self.inputs.read_step(token)
        batch = to_batch([Example(tokens, "", tree)], self.inputs, self.targets)
        return batch._replace(targets=-torch.ones_like(batch.targets))

    def facts(self) -> dict[str, float]:
        unknown = [token not in self.inputs.index for example in self.sets["test"] for token in example.tokens]
        trained, validated = ({tuple(example.tokens) for example in self.sets[name]} for name in ("train", "validate"))
        tested = [tuple(example.tokens) for example in self.sets["test"]]
        overlap = (sum(tokens in split for tokens in tested) / len(tested) for split in (trained, validated - trained))
        return {"unknown_share": sum(unknown) / len(unknown)} | build_overlap_facts(*overlap)
