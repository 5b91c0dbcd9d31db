"""The `Task` base class, which generates examples and declares their spaces independently of the model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar, Literal, NamedTuple

import torch
from torch import Tensor

from rnnbench import options
from rnnbench.data.metrics import ACCURACY, Metric
from rnnbench.data.spaces import Space
from rnnbench.data.streams import stream
from rnnbench.data.trees import Tree


def within(lengths: Tensor, time: int) -> Tensor:
    """Return the (batch, time) padding mask for `lengths`: true at valid steps."""
    return torch.arange(time, device=lengths.device) < lengths.unsqueeze(1)


class Batch(NamedTuple):
    inputs: Tensor
    """(batch, time, ...)"""
    targets: Tensor
    """(batch, answers, ...). A single answer keeps its axis."""
    lengths: Tensor | None = None
    """(batch,) each input's length, if some are padded at the end."""
    target_lengths: Tensor | None = None
    """(batch,) each example's number of answers, if some are padded at the end."""
    scored: Tensor | None = None
    """(batch, answers) mask, if only some answers are scored."""
    trees: Sequence[Tree] | None = None
    """The parse tree of each input, if the task provides them."""
    extra_inputs: dict[str, Tensor] = {}
    """Each example's value, (batch, ...), for each of `Task.extra_inputs`."""
    continues: bool = False
    """Whether each row continues the same row of the previous batch."""
    marks: Tensor | None = None
    """(batch, answers) mask of steps of interest, such as word starts. It is not passed to models."""
    node_targets: Tensor | None = None
    """(batch, nodes) the target at each node of `trees`, or -1 if it has none. Training minimises their loss."""

    def to(self, device: torch.device) -> "Batch":
        return self._map_tensors(lambda tensor: tensor.to(device))

    def repeated(self, times: int) -> "Batch":
        """Return the batch tiled `times` times along its first axis."""
        tiled = self._map_tensors(lambda tensor: torch.cat([tensor] * times))
        return tiled._replace(trees=self.trees and [*self.trees] * times)

    def select(self, rows: slice) -> "Batch":
        return self._map_tensors(lambda tensor: tensor[rows])._replace(trees=self.trees and self.trees[rows])

    def _map_tensors(self, function: Callable[[Tensor], Tensor]) -> "Batch":
        mapped = Batch._make(function(part) if isinstance(part, Tensor) else part for part in self)
        return mapped._replace(extra_inputs={name: function(values) for name, values in self.extra_inputs.items()})


def _get_lengths(values: Tensor, lengths: Tensor | None) -> Tensor:
    return torch.full((len(values),), values.shape[1], device=values.device) if lengths is None else lengths


class Task(ABC):
    """Set `inputs` and `targets`, as class attributes or in `__init__`, and implement `draw`."""

    Options: ClassVar[type[options.Options]] = options.Options
    recipe: ClassVar[Mapping[str, Any]] = {}
    """Default `train` options. The spec's take precedence; the model's do so only for `lr`."""
    revision: ClassVar[int] = 1
    """Built-in tasks increment this when their examples or a default change, so that no trial is reused."""
    earlier_options: ClassVar[Mapping[int, Mapping[str, Any]]] = {}
    """The options that reproduce each earlier revision. Stored trials of that revision open with them."""
    length_unit: ClassVar[str] = "sequence length"
    """The unit of length, as an axis label, such as `key-value pairs`."""

    inputs: Space
    targets: Space
    answers: Literal["one", "sequence", "steps"] = "sequence"
    """One answer after the input, a sequence of them after it, or one at each of its steps."""
    delimiter: bool = False
    """Whether a delimiter step separates the input from the answers."""
    forecast: bool = False
    """Whether each target is the next input, which requires a causal model."""
    metric: Metric = ACCURACY
    has_trees: bool = False
    """Whether batches include the parse tree of each input."""
    has_node_targets: bool = False
    """Whether batches include a target per tree node, in addition to the root's in `targets`."""
    extra_inputs: Mapping[str, Space] = {}
    """The spaces of per-example inputs besides the sequence, by name. Values are in `Steps.extra_inputs`."""
    answer_cue: str | None = None
    """The extra input whose encoding replaces the answer flag, so that every model receives it."""
    streams: bool = False
    """Whether training uses truncated backpropagation through time, with state carried between batches.

    The task then has one training length, the window.
    """
    any_length: bool = True
    """False for a task that is evaluated only on files, whose example lengths are fixed."""

    def __init__(self, options: Any) -> None:
        self.options = options

    @classmethod
    def revision_for(cls, options: Any) -> int:
        """Return the last revision that changed the examples for `options`."""
        return cls.revision

    @classmethod
    def retest_options(cls, trained: Mapping[str, Any], options: Any) -> dict[str, Any]:
        """Return the overrides of `options` with which `eval` keeps the training data of the `trained` options."""
        return {}

    @abstractmethod
    def draw(self, count: int, length: int, generator: torch.Generator) -> Batch:
        """Sample `count` examples of `length`, using only `generator` for randomness."""

    def training_batch(self, count: int, length: int, seed: int, step: int) -> Batch:
        return self.draw(count, length, stream(seed, "train", step))

    def file(self, purpose: str, window: int) -> Iterable[Batch] | None:
        """Return the fixed split `purpose` (`validate` or `test`), or None. `window` is the training length."""
        return None

    def facts(self) -> dict[str, float]:
        """Return statistics to report with the score on the test file, such as a classical baseline."""
        return {}

    def relatives(self) -> "dict[str, Task]":
        """Return additional test tasks for the same network, keyed by the prefix of their metrics."""
        return {}

    def partition_by_length(self) -> "dict[int, Task]":
        """Return a task for each range of lengths in the test file, keyed by its longest length, to score as well."""
        return {}

    def get_length_ranges(self) -> dict[str, tuple[int, int]]:
        """Return the minimum and maximum `trained` and `validated` lengths, if files determine them, not the spec."""
        return {}

    def ignored(self) -> dict[str, str]:
        """Return the spec keys that have no effect on this task, such as `train.curriculum`, each with the reason."""
        if self.any_length:
            return {}
        keys = ["train.curriculum", "train.validate.lengths", "train.validate.samples"]
        keys += ["eval.lengths", "eval.samples", "eval.up_to"]
        if self.streams:
            return dict.fromkeys(keys, "it is read in windows of one length, and scored on fixed held-out parts")
        return dict.fromkeys(["train.lengths", *keys], "its examples and their lengths are fixed")

    def refusal(self, length: int) -> str | None:
        """Return the reason why `length` is invalid for this task, or None if it is valid."""
        return None

    def floor(self, length: int) -> float | None:
        """Return the Bayes-optimal expected score at `length`, or None if a perfect score is possible."""
        return None

    def heuristic_baseline(self, length: int) -> float | None:
        """Return the expected score at `length` of the best known input-dependent shortcut, or None."""
        return None

    def measure(self, outputs: Tensor, batch: Batch) -> dict[str, Tensor]:
        """Return task-specific metrics of `outputs`. Each is reduced by the mean or, if named `median_…`, median."""
        return {}

    def answer(self, inputs: Tensor) -> Batch | None:
        """Return `inputs` with their targets, or None if those cannot be computed. Raises ValueError if malformed."""
        return None

    def read(self, text: str) -> Batch | Tensor:
        """Parse `text` into a batch of one example or, if its target is unknown, into (1, time, ...) inputs.

        Targets that are all -1 also mean unknown.
        """
        if not len(inputs := self.inputs.read(text)):
            raise ValueError("the input is empty")
        return self.answer(inputs[None]) or inputs[None]

    def trim(self, answers: Tensor, batch: Batch) -> Tensor:
        """Return the elements of one example's `answers` to display."""
        return answers[self.scored(batch)[0]]

    def write(self, symbols: list[Any]) -> str:
        """Format the generated `symbols` as text."""
        return " ".join(symbols)

    def input_lengths(self, batch: Batch) -> Tensor:
        return _get_lengths(batch.inputs, batch.lengths)

    def answer_lengths(self, batch: Batch) -> Tensor:
        return _get_lengths(batch.targets, batch.lengths if self.answers == "steps" else batch.target_lengths)

    def scored(self, batch: Batch) -> Tensor:
        """Return the (batch, answers) mask of the answers of `batch` that are scored."""
        if batch.scored is not None and batch.lengths is None and batch.target_lengths is None:
            return batch.scored
        mask = within(self.answer_lengths(batch), batch.targets.shape[1])
        return mask if batch.scored is None else mask & batch.scored

    def spell(self, batch: Batch) -> list[dict[str, list[Any]]]:
        """Decode each example of `batch` into its input and scored targets, as JSON-compatible values."""
        examples = zip(batch.inputs, self.input_lengths(batch).tolist(), batch.targets, self.scored(batch), strict=True)
        return [
            {"input": self.inputs.spell(inputs[:length]), "target": self.targets.spell(targets[scored])}
            for inputs, length, targets, scored in examples
        ]
