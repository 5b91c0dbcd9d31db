"""The `Cell` base class, an initial state and a pure step function, and the loop that unrolls it."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from rnnbench.data.task import within
from rnnbench.errors import InputError
from rnnbench.execution.eager import METRIC_HOOKS, Executor, Inputs, call_metric_hook
from rnnbench.model import Component, Model, Output, Steps, average_by_name, reunite, sums_by_name
from rnnbench.states import (
    KeyPath,
    get_substate,
    iter_substates,
    list_leaves,
    locate_substates,
    refill,
    reorder_keys,
    replace_substate,
    strip_values,
    tensors_in,
)

HOOKS = ("start", "carry", "noise", "log_prob", *METRIC_HOOKS)
"""The methods that a cell delegates to its nested cells, each with its substate."""


class Cell(Component):
    """Implement `initial_state` and `forward`. The defaults of the other methods delegate to nested cells."""

    gains_by_compiling: bool = True
    """False if `fused` is faster than the compiled loop, or if the step should not be compiled."""

    def initial_state(self, batch: int, length: int, generator: torch.Generator) -> Any:
        """Return the state before the first of `length` steps: batch-first tensors in tuples or dataclasses."""
        raise NotImplementedError(f"{type(self).__name__} needs an initial_state(batch, length, generator) method")

    def forward(self, x: Tensor, state: Any) -> tuple[Tensor, Any]:
        """Return the (batch, outputs) features and the next state, for the (batch, inputs) input `x` and `state`."""
        raise NotImplementedError(f"{type(self).__name__} needs a forward(x, state) method")

    def start(self, steps: Steps) -> Any:
        """Return the initial state for `steps`. Override it if the state depends on more than the batch size."""
        state = self.initial_state(steps.x.shape[0], steps.x.shape[1], steps.generator)
        for cell, path in self._iter_nested("start"):
            state = replace_substate(state, path, cell.start(steps))
        return state

    def carry(self, state: Any, window: int) -> Any:
        """Return the part of `state` to keep after a truncated-backpropagation window of `window` steps."""
        for cell, path in self._iter_nested("carry"):
            state = replace_substate(state, path, cell.carry(get_substate(state, path), window))
        return state

    def state_size(self, length: int) -> int:
        """Return the state's size at `length`, if its shape depends on it. Examples are batched by this value."""
        return sum(cell.state_size(length) for cell in self._inner_cells.values())

    def noise(self, state: Any, generator: torch.Generator) -> Tensor | None:
        """Return (batch, any width) random numbers for one step, which are appended to the `x` of `forward`."""
        samples = [cell.noise(get_substate(state, path), generator) for cell, path in self._iter_nested("noise")]
        parts = [tensor for tensor in samples if tensor is not None]
        return torch.cat(parts, dim=1) if parts else None

    def log_prob(self, state: Any) -> Tensor | None:
        """Return the (batch,) log-probability of the samples drawn in the step that produced `state`."""
        log_probs = [cell.log_prob(get_substate(state, path)) for cell, path in self._iter_nested("log_prob")]
        parts = [tensor for tensor in log_probs if tensor is not None]
        return sum(parts[1:], parts[0]) if parts else None

    def diagnostics(self, state: Any) -> dict[str, Tensor]:
        """Return named (batch, ...) values of the step that produced `state`. Training logs the mean of each."""
        return average_by_name(self._collect_nested_metrics("diagnostics", state))

    def auxiliary_losses(self, state: Any) -> dict[str, Tensor]:
        """Return named, already weighted (batch, ...) losses for `state`. Training logs and adds the mean of each."""
        return sums_by_name(self._collect_nested_metrics("auxiliary_losses", state))

    def _collect_nested_metrics(self, hook: str, state: Any) -> list[dict[str, Tensor]]:
        return [call_metric_hook(cell, hook, get_substate(state, path)) for cell, path in self._iter_nested(hook)]

    def traces(self, x: Tensor, before: Any, after: Any) -> dict[str, Tensor]:
        """Return the named tensors that `show` plots for one step: (batch, n) vectors over time, matrices once."""
        return {
            " ".join(["state", *map(str, path)]): part
            for path, part in iter_substates(after)
            if torch.is_tensor(part) and part.dim() > 1
        }

    def fused(self, x: Tensor, state: Any) -> tuple[Tensor, Any] | None:
        """Return the features and final state for the whole sequence `x` from a fused kernel, or None without one."""
        return None

    def fused_is_faster(self, batch: int) -> bool:
        """Return whether `fused` is faster than the compiled loop on a CPU at batch size `batch`."""
        return False

    def defines(self, hook: str) -> bool:
        """Return whether this cell or a nested cell overrides the method named `hook`."""
        return getattr(type(self), hook) is not getattr(Cell, hook) or bool(self._cells_by_hook.get(hook))

    @cached_property
    def state_paths(self) -> dict[str, KeyPath]:
        """The path of each nested cell's substate, by the cell's attribute name."""
        size = (2, 3, torch.Generator())
        with torch.no_grad():
            inner = {name: cell.initial_state(*size) for name, cell in self._inner_cells.items()}
            return locate_substates(self.initial_state(*size), inner)

    @cached_property
    def _inner_cells(self) -> dict[str, "Cell"]:
        return dict(_iter_child_cells(self))

    @cached_property
    def _cells_by_hook(self) -> dict[str, dict[str, "Cell"]]:
        return {hook: {name: cell for name, cell in _iter_child_cells(self) if cell.defines(hook)} for hook in HOOKS}

    def _iter_nested(self, hook: str) -> Iterator[tuple["Cell", KeyPath]]:
        for name, cell in self._cells_by_hook[hook].items():
            if name not in self.state_paths:
                raise InputError(
                    f"{type(self).__name__} cannot call {hook} of the {type(cell).__name__} inside it, whose state was "
                    f"not found in its own. Keep that state in a field called '{name}' of a NamedTuple or dataclass."
                )
            yield cell, self.state_paths[name]


def _iter_child_cells(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, Cell]]:
    """Yield (dotted name, cell) for the outermost cells in `module`, including those in a ModuleList."""
    for name, child in module.named_children():
        if isinstance(child, Cell):
            yield prefix + name, child
        elif not isinstance(child, Model):
            yield from _iter_child_cells(child, f"{prefix}{name}.")


def carry_state(cell: Cell, structure: Any, state: Any, window: int) -> list[Tensor]:
    """Return copies of the tensors of `state` that `cell` carries past a `window` of steps, ordered as `structure`."""
    carried = reorder_keys(cell.carry(state, window), structure)
    return [tensor.detach().clone(memory_format=torch.contiguous_format) for tensor in tensors_in(carried)]


def unroll(cell: Cell, steps: Steps, state: Any) -> Output:
    """Return the output of `cell` over `steps`, from `state`. Padding comes last, so it affects no valid step."""
    x, noise = steps.x, None
    if (first_noise := cell.noise(state, steps.generator)) is not None:
        remaining_noise = [cell.noise(state, steps.generator) for _ in range(x.shape[1] - 1)]
        noise = torch.stack([first_noise, *remaining_noise], 1).to(x)  # type: ignore[list-item]
    run = (steps.executor or Executor()).run(cell, Inputs(x, noise, steps.feed), state)
    log_prob = None
    if "log_prob" in run.scalars:
        log_prob = (run.scalars["log_prob"] * within(steps.lengths, x.shape[1])).sum(1)

    carry = partial(carry_state, cell, strip_values(state), run.state, x.shape[1])
    metrics: dict[str, Any] = {hook: {} for hook in METRIC_HOOKS}
    for key, values in run.scalars.items():
        hook, _, name = key.partition("/")
        if hook in metrics:
            metrics[hook][name] = steps.mean(values)
    return Output(run.features, run.state, log_prob=log_prob, carry=carry, serial_steps=x.shape[1], **metrics)


class Stages(NamedTuple):
    """A model as one recurrence between two functions of single steps. Training compiles a model that has them."""

    embed: nn.Linear | None
    cell: Cell
    finish: Callable[[Tensor], Tensor]
    """From the cell's outputs to the model's features."""
    carry: Callable[[Any, int], list[Tensor]]
    """(last state, step count) -> what `Output.carry` returns. It ends in the state's tensors."""


class Unrolled(Model):
    """Adapter from a `Cell` to a `Model`."""

    feeds_back = True

    def __init__(self, cell: Cell) -> None:
        super().__init__(cell.outputs)
        self.cell = cell

    def resumes(self, lengths: Sequence[int]) -> bool:
        # `start` may read the whole input.
        return not self.cell.defines("start") and len(set(map(self.cell.state_size, set(lengths)))) == 1

    def get_stages(self) -> Stages:
        return Stages(
            None, self.cell, nn.Identity(), lambda state, window: carry_state(self.cell, state, state, window)
        )

    def forward(self, steps: Steps) -> Output:
        if window := steps.window:
            if self not in window.states:
                initial = self.cell.initial_state(len(steps.x), window.total, steps.generator)
                window.states[self] = initial if steps.carried is None else refill(initial, iter(steps.carried))
            output = unroll(self.cell, steps, window.states.pop(self))
            window.states[self] = output.state
            return _ensure_state(output)
        # The state size must depend on each example's length, not on the longest length in the batch.
        groups: dict[int, list[int]] = {}
        lengths = steps.lengths.tolist()
        sizes = {length: self.cell.state_size(length) for length in set(lengths)}
        if len(set(sizes.values())) == 1:
            return self._unroll_to(steps, max(sizes))
        for row, length in enumerate(lengths):
            groups.setdefault(sizes[length], []).append(row)
        outputs = [self._unroll_to(steps.select(rows), max(lengths[row] for row in rows)) for rows in groups.values()]
        return reunite(outputs, list(groups.values()))

    def _unroll_to(self, steps: Steps, length: int) -> Output:
        time = steps.x.shape[1]
        if length < time:
            steps = steps._replace(x=steps.x[:, :length])
        state = self.cell.start(steps)
        if steps.carried is not None:
            state = refill(state, iter(steps.carried))
        output = _ensure_state(unroll(self.cell, steps, state))
        if length == time:
            return output
        return output._replace(features=F.pad(output.features, (0, 0, 0, time - length)))


def _ensure_state(output: Output) -> Output:
    """Return `output` with an empty tensor as the state of a stateless cell, so that it measures 0 bytes."""
    return (
        output
        if list_leaves(output.state)
        else output._replace(state=output.features.new_empty(len(output.features), 0))
    )


def as_model(component: Component) -> Model:
    return component if isinstance(component, Model) else Unrolled(component)  # type: ignore[arg-type]
