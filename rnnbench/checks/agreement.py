"""Compare the `fused` kernel of each cell in a model with a loop over its `forward`."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from rnnbench.cell import Cell
from rnnbench.checks.leaks import INPUT_PERTURBATION
from rnnbench.data.streams import stream
from rnnbench.execution.eager import Inputs, run_eager_loop
from rnnbench.formatting import pluralize
from rnnbench.model import Model, Steps
from rnnbench.states import map_tensors, tensors_in

FUSED_LENGTHS = (1, 7, 70)  # the last is past the usual chunk of 64


def draw_normal_like(template: Tensor, *key: int | str) -> Tensor:
    return torch.randn(template.shape, generator=stream("agreement", *key)).to(template)


@torch.no_grad()
def perturb_zero_weights(model: nn.Module) -> None:
    """Add noise to the near-zero parameters of `model`, since zero initialisation masks errors in a branch."""
    for index, parameter in enumerate(model.parameters()):
        if parameter.requires_grad and parameter.numel() and parameter.abs().max() < 1e-3:
            parameter.add_(0.1 * draw_normal_like(parameter, index).abs())


def _get_max_magnitude(values: Tensor) -> float:
    return float(values.detach().abs().nan_to_num(0, 0).max()) if values.numel() else 0.0


@contextmanager
def _force_eager_loop(model: Model) -> Iterator[None]:
    with ExitStack() as stack:
        for module in model.modules():
            if isinstance(module, Cell):  # a cell with a hook runs in the eager loop
                stack.enter_context(module.register_forward_pre_hook(lambda *_: None))
        yield


def _loses_log_prob(model: Model, steps: Steps) -> bool:
    with _force_eager_loop(model):
        is_sampled = model.train()(steps).log_prob is not None
    return is_sampled and model(steps).log_prob is None


def _capture_first_calls(model: Model, steps: Steps) -> dict[Cell, tuple[Tensor, Any]]:
    """Return the input and state of the first step of each cell in `model`, at any depth, that overrides `fused`."""
    calls: dict[Cell, tuple[Tensor, Any]] = {}

    def record_arguments(cell: Cell, arguments: tuple[Any, ...]) -> None:
        if cell not in calls and len(arguments) == 2:
            calls[cell] = _clone_state(arguments)

    fused_cells = [cell for cell in model.modules() if isinstance(cell, Cell) and type(cell).fused is not Cell.fused]
    with ExitStack() as stack, torch.no_grad(), _force_eager_loop(model):
        for cell in fused_cells:
            stack.enter_context(cell.register_forward_pre_hook(record_arguments))
        if fused_cells:
            torch.default_generator.manual_seed(0)
            model.eval()(steps._replace(generator=stream("agreement")))
    return calls


def _clone_state(state: Any) -> Any:
    return map_tensors(lambda tensor: tensor.detach().clone(), state)


def _collect_results(cell: Cell, features: Tensor, state: Any) -> dict[str, list[Tensor]]:
    results = {"outputs": [features], "final state": tensors_in(state)}
    weights = [weight for weight in cell.parameters() if weight.requires_grad]
    if cell.exact_gradients and weights:
        total = (features * draw_normal_like(features, "weights")).sum()
        gradients = torch.autograd.grad(total, weights, materialize_grads=True) if total.requires_grad else None
        flat = [gradient.flatten() for gradient in gradients or map(torch.zeros_like, weights)]
        results["gradients"] = [torch.cat(flat)]
    return results


def _is_different(fused: Tensor, eager: Tensor, perturbed: Tensor) -> bool:
    if fused.shape != eager.shape or (eager.isfinite().all() and not fused.isfinite().all()):
        return True
    if not (eager.is_floating_point() or eager.is_complex()):
        return not torch.equal(fused, eager)
    tolerance = 1e-3 * _get_max_magnitude(eager) + 30 * _get_max_magnitude(perturbed - eager) + 1e-6
    return _get_max_magnitude(fused - eager) > tolerance


def _iter_mismatches(cell: Cell, first_input: Tensor, initial_state: Any, max_length: int) -> Iterator[str]:
    def draw_inputs(length: int) -> Tensor:
        return draw_normal_like(first_input.unsqueeze(1).expand(-1, length, -1), "x", length)

    lengths = sorted({min(length, max_length) for length in (*FUSED_LENGTHS, max_length)})
    cases = [(length, initial_state, f"over {pluralize(length, 'step')}") for length in lengths]
    if max_length > 1:
        with torch.no_grad():
            prefix = Inputs(draw_inputs(min(3, max_length - 1)))
            later_state = run_eager_loop(cell, prefix, _clone_state(initial_state)).state
        cases.append((min(3, max(1, max_length - 3)), later_state, "from a state that is not the initial one"))
    errors = []
    for length, state, context in cases:
        x = draw_inputs(length)
        try:
            fused_output = cell.fused(x, _clone_state(state))
        except Exception as error:  # a kernel that accepts only some lengths must still be correct at those
            errors.append(error)
            continue
        if fused_output is None:
            continue
        fused = _collect_results(cell, *fused_output)
        eager, perturbed = (
            _collect_results(cell, *run_eager_loop(cell, Inputs(sequence), _clone_state(state))[:2])
            for sequence in (x, x * (1 + INPUT_PERTURBATION))
        )
        for name, tensors in eager.items():
            if len(fused[name]) != len(tensors) or any(map(_is_different, fused[name], tensors, perturbed[name])):
                yield f"they differ in their {name}, {context}"
    if errors:
        raise errors[0]


def find_fused_error(model: Model, steps: Steps) -> str | None:
    """Return an error message if a cell's `fused` differs from its eager loop, at up to the length of `steps`."""
    calls = _capture_first_calls(model, steps)
    for cell, (first_input, initial_state) in calls.items():
        reason = next(_iter_mismatches(cell, first_input, initial_state, steps.x.shape[1]), None)
        if not reason and cell.defines("log_prob") and _loses_log_prob(model, steps):
            reason = "it gives no log_prob, so it must return None while the cell samples"
        if reason:
            return f"{type(cell).__name__}.fused disagrees with its forward: {reason}. Correct it, or remove it"
        model.eval()
    return None
