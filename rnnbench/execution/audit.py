"""Compare a compiled run of a cell with the eager loop, in outputs and gradients, on a real batch.

A trace freezes every Python value that the step reads, and it sees one example. The audit detects the effect of either,
wherever the value is stored.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from rnnbench.compiler.frontend.complex_numbers import as_real
from rnnbench.compiler.frontend.gradients import backpropagate
from rnnbench.execution.attributes import preserve_attributes
from rnnbench.execution.eager import Inputs, Run, run_eager_loop
from rnnbench.states import map_tensors, reorder_keys, tensors_in

if TYPE_CHECKING:
    from rnnbench.cell import Cell

Results = Mapping[str, Tensor]
Loop = Callable[["Cell", Inputs, Any], Run]
MAX_AUDITED_STEPS = 32
"""An audit of a cell compares this many steps from the start of a sequence, which bounds its time and memory."""
RELATIVE_TOLERANCE = 1e-3
ABSOLUTE_TOLERANCE = 1e-6
PERTURBATION = 1e-5
"""Relative change of the weights that reveals how far rounding errors can move a result."""
SENSITIVITY_FACTOR = 4


def _add_gradients(outputs: Results, sources: Results) -> Results:
    """Return `outputs`, and the gradient of a fixed random projection of them for each of `sources`."""
    if not torch.is_grad_enabled():
        return outputs
    generator = torch.Generator().manual_seed(0)
    tensors = list(outputs.values())
    projections = [torch.randn(tensor.shape, generator=generator).to(tensor) for tensor in tensors]
    gradients = backpropagate(tensors, projections, list(sources.values()))
    return {
        **outputs,
        **{
            f"the gradient of {name}": torch.zeros_like(source) if gradient is None else gradient
            for (name, source), gradient in zip(sources.items(), gradients, strict=True)
        },
    }


def _compute_distance(actual: Tensor, expected: Tensor) -> float:
    """Return the Euclidean distance. It is infinite if the shapes or the non-finite elements differ."""
    actual, expected = (as_real(tensor.detach()).double() for tensor in (actual, expected))
    if actual.shape != expected.shape:
        return torch.inf
    distance = torch.dist(actual, expected)
    if distance.isfinite():
        return float(distance)
    equal = (actual == expected) | (actual.isnan() & expected.isnan())
    return float((actual - expected).masked_fill(equal, 0).norm().nan_to_num(torch.inf, torch.inf))


def _compute_norm(tensor: Tensor) -> float:
    return float(as_real(tensor.detach()).double().nan_to_num(0, 0, 0).norm())


@contextmanager
def _perturb(sources: Results, scale: float) -> Iterator[None]:
    """Multiply each element of `sources` by a fixed random factor within `scale` of 1, and restore it on exit."""
    generator = torch.Generator().manual_seed(1)
    originals = [(tensor, tensor.data) for tensor in sources.values() if tensor.is_floating_point()]
    try:
        for tensor, data in originals:  # assigning `data` keeps the version that autograd has saved valid
            tensor.data = data * (1 + scale * (2 * torch.rand(data.shape, generator=generator).to(data) - 1))
        yield
    finally:
        for tensor, data in originals:
            tensor.data = data


def find_mismatch(
    run_compiled: Callable[[], Results], run_eager: Callable[[], Results], sources: Results
) -> str | None:
    """Return a description of the first result that differs by more than rounding can explain, or None.

    Both functions return results by name. `sources` are the inputs and weights that they read. A step with a threshold
    or chaotic dynamics amplifies rounding errors, so the tolerance includes the eager loop's sensitivity to `sources`.
    """
    actual, expected = run_compiled(), run_eager()
    if actual.keys() != expected.keys():
        return f"the compiled loop returns {sorted(actual)}, and the eager loop {sorted(expected)}"
    distances = {
        name: distance
        for name, tensor in expected.items()
        if (distance := _compute_distance(actual[name], tensor))
        > RELATIVE_TOLERANCE * _compute_norm(tensor) + ABSOLUTE_TOLERANCE
    }
    for scale in (PERTURBATION, -PERTURBATION):
        if distances:
            with _perturb(sources, scale):
                perturbed = run_eager()
            distances = {
                name: distance
                for name, distance in distances.items()
                if distance > SENSITIVITY_FACTOR * _compute_distance(perturbed[name], expected[name])
            }
    for name, distance in distances.items():
        error = distance / max(_compute_norm(expected[name]), ABSOLUTE_TOLERANCE)
        return f"{name} differs between the compiled and the eager loop, with a relative error of {error:.2g}"
    return None


def _copy_as_leaf(tensor: Tensor) -> Tensor:
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)


def audit_cell(cell: "Cell", inputs: Inputs, state: Any, run_compiled: Loop) -> str | None:
    """Return a description of how `run_compiled` differs from the eager loop on `inputs` and `state`, or None."""
    inputs = map_tensors(lambda tensor: _copy_as_leaf(tensor[:, :MAX_AUDITED_STEPS]), inputs)
    state = map_tensors(_copy_as_leaf, state)
    sources = {"its input": inputs.x, **dict(cell.named_parameters())}
    sources |= {f"tensor {index} of its initial state": tensor for index, tensor in enumerate(tensors_in(state))}

    def compute_results(loop: Loop) -> Results:
        with torch.random.fork_rng(devices=[]), preserve_attributes(cell):
            run = loop(cell, inputs, state)
            trained = {name: value for name, value in run.scalars.items() if not name.startswith("diagnostics/")}
            results = {**_add_gradients({"its output": run.features, **trained}, sources), **run.scalars}
        # Only norms are compared, since rounding decides which of several equivalent memory slots a cell writes.
        for index, tensor in enumerate(tensors_in(reorder_keys(run.state, state))):
            norms = as_real(tensor.detach()).double().unsqueeze(-1).flatten(1).norm(dim=1)
            results[f"tensor {index} of its last state"] = norms
        return results

    return find_mismatch(partial(compute_results, run_compiled), partial(compute_results, run_eager_loop), sources)
