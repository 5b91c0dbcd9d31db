"""The `Model` base class, which maps encoded steps to features independently of the task."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from rnnbench import options
from rnnbench.data.spaces import Space
from rnnbench.data.task import within
from rnnbench.data.trees import Tree
from rnnbench.execution.eager import Executor
from rnnbench.states import find_opaque_objects, map_tensors
from rnnbench.states import refill as refill
from rnnbench.states import tensors_in as tensors_in

Module = TypeVar("Module", bound=nn.Module)


class Window:
    """State shared by the consecutive windows of one long evaluation. No gradient flows between them."""

    def __init__(self, total: int) -> None:
        self.total = total
        """The step count of the full sequence."""
        self.states: dict[nn.Module, Any] = {}
        """Each module's final state, from which its next window starts."""


class Steps(NamedTuple):
    """A model's input: the encoded sequence, then one blank step per answer, then padding."""

    x: Tensor
    """(batch, time, inputs)"""
    lengths: Tensor
    """(batch,) step counts, excluding padding."""
    given: Tensor
    """(batch,) input lengths: the number of steps that hold the input."""
    generator: torch.Generator
    """The CPU generator for all random numbers. Sample on the CPU, then move to the device."""
    feed: Callable[[Tensor, Tensor], Tensor] | None = None
    """Feedback function: (this step's x, the previous step's features) -> x with the previous prediction."""
    context: Any = None
    """Batch-first tensors that a model passes to a nested cell, such as encoder states for a decoder."""
    trees: Sequence[Tree] | None = None
    """The parse tree of each input, if the task provides them."""
    extra_inputs: dict[str, Tensor] = {}
    """The task's per-example (batch, ...) inputs besides the sequence, by name."""
    carried: list[Tensor] | None = None
    """`Output.carry` of the previous window, in truncated backpropagation through time."""
    get_progress: Callable[[], float] = lambda: 1.0
    """Returns `progress`. It is a callback so that the caller can observe whether a model depends on it."""
    executor: Executor | None = None
    """Runs the cells. If None, they use their fused kernel or the eager loop."""
    window: Window | None = None
    """Set if these steps are one window of a longer sequence, which requires `Model.resumes`."""
    wants_nodes: bool = False
    """Whether a tree-structured model should return `Output.nodes`."""
    wants_contents: bool = False
    """Whether the values of `Output.state` will be read, and not only its size."""

    @property
    def progress(self) -> float:
        """The completed fraction of training, from 0 to 1."""
        return self.get_progress()

    def select(self, rows: list[int]) -> "Steps":
        selected: Steps = map_tensors(lambda tensor: tensor[rows], self._replace(trees=None))
        return selected._replace(trees=self.trees and [self.trees[row] for row in rows])

    def mean(self, values: Tensor) -> Tensor:
        """Return the batch mean of each example's mean of the (batch, time, ...) `values`, excluding padding."""
        mask = within(self.lengths, values.shape[1])
        totals = values.reshape(*mask.shape, -1).where(mask.unsqueeze(-1), 0).sum((1, 2))
        return (totals / (self.lengths.clamp(min=1) * values[0, 0].numel())).mean()


class Output(NamedTuple):
    features: Tensor
    """(batch, time, outputs). Features at padded steps are ignored."""
    state: Any = None
    """The recurrent state needed for one more step: tensors in tuples or dataclasses. Its size is measured."""
    summary: Tensor | None = None
    """(batch, outputs) encoding of the whole sequence, if it differs from the last step's features."""
    log_prob: Tensor | None = None
    """(batch,) the log-probability of the choices that were sampled, which REINFORCE trains."""
    bonus: Tensor | None = None
    """A number that training also maximises, such as a policy's entropy."""
    carry: Callable[[], list[Tensor]] | None = None
    """Returns the initial state of the next window."""
    serial_steps: int | None = None
    """The sequential depth: the number of steps that could not run in parallel."""
    trees: Sequence[Tree] | None = None
    """The trees along which the model merged its input."""
    diagnostics: Mapping[str, Tensor | float] = {}
    """Named scalars that training logs. Each is a mean over examples, as `Steps.mean` returns."""
    auxiliary_losses: Mapping[str, Tensor] = {}
    """Named, already weighted scalars that training logs and adds to the loss."""
    nodes: Tensor | None = None
    """(nodes, outputs) if `Steps.wants_nodes`: the features of each node of `trees`, one tree after another."""

    @classmethod
    def of(cls, parts: Sequence["Output"], features: Tensor, state: Any = None, **fields: Any) -> "Output":
        """Return the combined output of the submodels `parts`, which ran in sequence on the whole batch.

        Log-probabilities, bonuses, serial steps and trees are merged. `fields` sets or overrides any field. Diagnostics
        with the same name are averaged and auxiliary losses are summed, including those in `fields`.
        """
        diagnostics = average_by_name([*(part.diagnostics for part in parts), fields.pop("diagnostics", {})])
        losses = sums_by_name([*(part.auxiliary_losses for part in parts), fields.pop("auxiliary_losses", {})])
        return cls(
            features,
            state,
            log_prob=_sum_present(part.log_prob for part in parts),
            bonus=_sum_present(part.bonus for part in parts),
            serial_steps=serial_steps(parts),
            trees=next((part.trees for part in parts if part.trees), None),
            diagnostics=diagnostics,
            auxiliary_losses=losses,
        )._replace(**fields)

    def last(self, lengths: Tensor) -> Tensor:
        """Return the (batch, outputs) sequence encodings: `summary`, or the features at step `lengths - 1`."""
        return at_steps(self.features, lengths.unsqueeze(1) - 1).squeeze(1) if self.summary is None else self.summary


def sums_by_name(parts: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    names = dict.fromkeys(name for part in parts for name in part)
    return {name: sum(part[name] for part in parts if name in part) for name in names}


def average_by_name(parts: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    return {name: total / sum(name in part for part in parts) for name, total in sums_by_name(parts).items()}


def _sum_present(tensors: Iterable[Tensor | None]) -> Tensor | None:
    present = [tensor for tensor in tensors if tensor is not None]
    return torch.stack(present).sum(0) if present else None


class Component(nn.Module):
    """Base class of models and cells. Subclasses are constructed as `cls(inputs, options)`."""

    Options: ClassVar[type[options.Options]] = options.Options
    recipe: ClassVar[Mapping[str, Any]] = {}
    """Default `train` options. Those of the task and the spec take precedence."""
    revision: ClassVar[int] = 1
    """Built-in models increment this when their computation or a default changes, so that no trial is reused."""
    earlier_options: ClassVar[Mapping[int, Mapping[str, Any]]] = {}
    """The options that reproduce each earlier revision. Stored trials of that revision open with them."""
    exact_gradients: bool = True
    """False if a gradient is deliberately stopped or replaced, so that `check` does not report it as an error."""

    def __init__(self, outputs: int) -> None:
        super().__init__()
        self.outputs = outputs

    @classmethod
    def revision_for(cls, options: Any) -> int:
        """Return the last revision that changed what a built-in model computes with `options`."""
        return cls.revision


class Model(Component):
    """Processes a whole sequence in one call. To define a single step, use `Cell`."""

    causal: bool = True
    """Whether a step's features depend on no later step."""
    one_vector: bool = False
    """Whether the model returns one vector per sequence, and so only one answer."""
    answers_after: bool = False
    """Whether the model returns features only after reading the whole input."""
    feeds_back: bool = False
    """Whether the model honours `Steps.feed`."""
    needs_trees: bool = False
    """Whether the model needs `Steps.trees`."""
    gives_nodes: bool = False
    """Whether the model can return `Output.nodes` for `Steps.trees`, and so train on per-node targets."""
    samples: int = 1
    """Copies of each training example, whose sampled choices serve as each other's REINFORCE baseline."""

    def build_for(self, extra_inputs: Mapping[str, Space]) -> None:
        """Create the parameters that depend on the task's `extra_inputs`. Called once, also on nested models."""

    def resumes(self, lengths: Sequence[int]) -> bool:
        """Return whether windowed evaluation gives the same features as a single pass, for these `lengths`."""
        return False

    def forward(self, steps: Steps) -> Output:
        raise NotImplementedError(f"{type(self).__name__} needs a forward(steps) method")


def convert_to_double(module: Module) -> Module:
    """Convert `module` to double precision in place, including its complex tensors, and return it."""
    for tensor in (*module.double().parameters(), *module.buffers()):
        if tensor.is_complex():
            tensor.data = tensor.data.to(torch.complex128)
    return module


def reunite(parts: Sequence[Output], rows: Sequence[list[int]]) -> Output:
    """Merge the outputs `parts`, computed for the row groups `rows`, into one output in batch order."""
    order = torch.tensor([row for group in rows for row in group]).argsort()

    def concatenate_rows(tensors: list[Any]) -> Any:
        return None if tensors[0] is None else torch.cat(tensors)[order]

    def average_groups(mappings: list[Mapping[str, Any]]) -> dict[str, Any]:
        weighted = zip(mappings, fractions, strict=True)
        return sums_by_name([{name: weight * values[name] for name in values} for values, weight in weighted])

    # Bonuses and metrics are means over examples, so each group is weighted by its fraction of the batch.
    fractions = [len(group) / len(order) for group in rows]
    bonuses = [fraction * part.bonus for part, fraction in zip(parts, fractions, strict=True) if part.bonus is not None]
    trees = [tree for part in parts for tree in part.trees or ()]
    return Output(
        concatenate_rows([part.features for part in parts]),
        [part.state for part in parts],
        concatenate_rows([part.summary for part in parts]),
        concatenate_rows([part.log_prob for part in parts]),
        bonus=_sum_present(bonuses),
        serial_steps=max(part.serial_steps or 0 for part in parts),
        trees=[trees[row] for row in order.tolist()] if trees else None,
        diagnostics=average_groups([part.diagnostics for part in parts]),
        auxiliary_losses=average_groups([part.auxiliary_losses for part in parts]),
    )


def serial_steps(outputs: Iterable[Output]) -> int:
    """Return the total sequential depth of `outputs`, for submodels that run in sequence."""
    return sum(output.serial_steps or 0 for output in outputs)


def at_steps(values: Tensor, index: Tensor) -> Tensor:
    """Gather the (batch, time, width) `values` at the (batch, count) steps `index`; return (batch, count, width).

    An out-of-range index denotes padding, and is clamped.
    """
    batch, time, width = values.shape
    rows = index.clamp(0, time - 1) + torch.arange(0, batch * time, time, device=index.device).unsqueeze(1)
    return values.reshape(-1, width).index_select(0, rows.flatten()).view(batch, -1, width)


def measure_state_bytes(output: Output) -> int | None:
    """Return the per-sequence state size of the unpadded `output`, or None unless the state consists of tensors."""
    unique_tensors = {id(tensor): tensor for tensor in tensors_in(output.state)}
    if not unique_tensors or find_opaque_objects(output.state):
        return None
    return sum(tensor.nbytes for tensor in unique_tensors.values()) // len(output.features)
