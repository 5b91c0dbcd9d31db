"""Adapt a cell to the compiler, which takes a step on flat lists of real tensors."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from rnnbench.compiler.errors import Unsupported
from rnnbench.compiler.frontend.complex_numbers import as_real
from rnnbench.compiler.frontend.dynamic_shapes import Shapes
from rnnbench.compiler.frontend.graph import Tensors
from rnnbench.compiler.scan import Scan
from rnnbench.execution.attributes import preserve_attributes, snapshot_side_effects
from rnnbench.execution.eager import Inputs, compute_step_scalars, run_checked_step
from rnnbench.states import list_leaves, refill, reorder_keys, strip_values, tensors_in

if TYPE_CHECKING:
    from rnnbench.cell import Cell

PROBE_LENGTHS = (3, 50)
"""The sizes in which the initial states for these lengths differ become variables."""


class CellScan(Scan):
    """With feedback, the flat state ends in two more tensors: the previous features, and whether they exist."""

    def __init__(self, cell: "Cell", inputs: Inputs, state: Any) -> None:
        self.cell, self.feed = cell, inputs.feed
        self.weight_count = sum(weight.numel() for weight in cell.parameters())
        self.state_template = strip_values(state)
        self.scalar_names: list[str] = []
        super().__init__(self._run_step, self._probe_shapes(inputs))

    @contextmanager
    def isolate_side_effects(self) -> Iterator[None]:
        """A cell may store the length in an attribute, or running statistics in a buffer."""
        with super().isolate_side_effects(), preserve_attributes(self.cell):
            yield

    def require_pure_step(self, call_step: Callable[[], object]) -> None:
        def has_side_effect() -> bool:
            with self.isolate_side_effects():
                snapshot = snapshot_side_effects(self.cell)
                call_step()
                return snapshot_side_effects(self.cell) != snapshot

        # One change may come from another thread that draws from Python's generator.
        if all(has_side_effect() for _ in range(3)):
            raise Unsupported("its step changes its attributes, or draws random numbers; use the state, or noise()")

    def flatten_arguments(self, inputs: Inputs, state: Any) -> tuple[list[Tensor], list[Tensor]]:
        tensors, x = list(map(as_real, tensors_in(reorder_keys(state, self.state_template)))), inputs.x
        if self.feed:
            tensors += [x.new_zeros(len(x), self.cell.outputs), x.new_zeros(len(x), 1)]
        return [x] if inputs.noise is None else [x, inputs.noise], tensors

    def unflatten_state(self, tensors: Tensors) -> Any:
        pairs = zip(tensors, tensors_in(self.state_template), strict=False)
        restored = (torch.view_as_complex(tensor) if template.is_complex() else tensor for tensor, template in pairs)
        return refill(self.state_template, restored)

    def _run_step(self, inputs: Tensors, tensors: Tensors) -> tuple[list[Tensor], list[Tensor]]:
        x, *noise = inputs
        if self.feed:
            x = torch.where(tensors[-1] > 0.5, self.feed(x, tensors[-2]), x)
        output, next_state = run_checked_step(self.cell, torch.cat([x, *noise], dim=-1), self.unflatten_state(tensors))
        next_state = reorder_keys(next_state, self.state_template)
        if get_static_values(next_state) != get_static_values(self.state_template):
            raise Unsupported("its state changes in something other than its tensors' values")
        scalars = compute_step_scalars(self.cell, next_state)
        self.scalar_names = list(scalars)
        # A diagnostic has a gradient of zero, whose product with an infinite derivative would be NaN.
        values = [value.detach() if name.startswith("diagnostics/") else value for name, value in scalars.items()]
        feedback = [output, torch.ones_like(tensors[-1])] if self.feed else []
        return [output, *values], [*map(as_real, tensors_in(next_state)), *feedback]

    @torch.no_grad()
    def _probe_shapes(self, inputs: Inputs) -> list[Shapes]:
        """Return the shapes at `PROBE_LENGTHS`. If the cell fails there, it is compiled once for each size."""
        shapes = []
        with suppress(Exception), self.isolate_side_effects():
            for length in PROBE_LENGTHS:
                state = self.cell.initial_state(1, length, generator := torch.Generator())
                x, tensors = self.flatten_arguments(Inputs(inputs.x[:1, 0], self.cell.noise(state, generator)), state)
                shapes.append(tuple(tuple(tensor.shape) for tensor in (*tensors, *x)))
        return shapes


def get_static_values(state: Any) -> tuple[Any, ...]:
    """Return what a trace treats as constant in `state`: its leaves, with each tensor as whether it is complex."""
    values = list_leaves(state)
    for value in values:
        if not isinstance(value, Tensor | int | float | str | None):
            raise Unsupported(f"its state holds a {type(value).__name__}, which is not a tensor")
    return tuple((value.is_complex(),) if isinstance(value, Tensor) else value for value in values)
