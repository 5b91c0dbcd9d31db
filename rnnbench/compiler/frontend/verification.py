"""Checks on synthetic values: that a trace of one example represents a step, and that compiled code equals it."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

import torch
from torch import Tensor

from rnnbench.compiler.errors import Miscompiled, Unsupported
from rnnbench.compiler.frontend.gradients import backpropagate
from rnnbench.compiler.frontend.graph import Step, Tensors

PROBE_BATCH_SIZE = 2
TOLERANCE, STRICT_TOLERANCE = 0.01, 1e-5
"""Relative tolerances for results of different algorithms, and for results that should be bitwise equal."""
GRADIENT_SCALE = 2.0**16
"""A power of two, so that scaling is exact."""
ROUNDING_FACTORS = [1 + count * 2.0**-22 for count in range(1, 13)]
"""Each changes a state by a few rounding errors."""
SMALL_STATE_FACTOR = 2.0**-6


def _are_close(actual: Tensors, expected: Tensors, tolerance: float = TOLERANCE) -> bool:
    """Compare tensors by norm, since a single element may be a small difference of large terms."""
    if [tensor.shape for tensor in actual] != [tensor.shape for tensor in expected]:
        return False
    for pair in zip(actual, expected, strict=True):
        first, second = (tensor.detach().float().nan_to_num(0, 0, 0) for tensor in pair)
        if torch.dist(first, second) > tolerance * torch.linalg.vector_norm(second) + 1e-4:
            return False
    return True


def _scale_state(state: Tensors, factor: float) -> Tensors:
    return [factor * tensor if tensor.is_floating_point() else tensor for tensor in state]


def _agree_if_stable(
    actual: Callable[[Tensors], Tensors], expected: Callable[[Tensors], Tensors], state: Tensors
) -> bool:
    """Return whether two functions agree at `state`, or near zero if `expected` amplifies rounding errors there.

    A synthetic state may be one that the step never reaches, such as an indefinite matrix for a solver.
    """
    results = expected(state)
    if _are_close(actual(state), results):
        return True
    if all(_are_close(expected(_scale_state(state, factor)), results) for factor in ROUNDING_FACTORS):
        return False
    small_state = _scale_state(state, SMALL_STATE_FACTOR)
    return _are_close(actual(small_state), expected(small_state))


def _run_with_gradients(
    step: Step, inputs: Tensors, state: Tensors, weights: Tensors, live_state: Sequence[bool], scale: float = 1.0
) -> tuple[list[Tensor], list[Tensor]]:
    """Return the results of `step`, and all gradients as one vector, if there are any.

    The outputs and the `live_state` get random gradients, times `scale`. The returned ones are divided by `scale`.
    """
    outputs, next_state = step(inputs, state)
    results = outputs + [tensor for tensor, live in zip(next_state, live_state, strict=False) if live]
    generator = torch.Generator().manual_seed(0)
    seeds = [scale * (torch.rand(result.shape, generator=generator) - 0.3).to(result.device) for result in results]
    sources = [tensor for tensor in (*inputs, *state, *weights) if tensor.requires_grad]
    pairs = zip(backpropagate(results, seeds, sources), sources, strict=True)
    gradients = [(torch.zeros_like(source) if gradient is None else gradient).flatten() for gradient, source in pairs]
    return outputs + next_state, [torch.cat(gradients).real / scale] if gradients else []


@torch.no_grad()
def require_independent_examples(step: Step, inputs: Tensors, state: Tensors) -> None:
    """Raise Unsupported if the first example's results depend on the second example, or vary between calls."""

    def run_first_example(
        state: Tensors, batch_size: int = PROBE_BATCH_SIZE, fill_value: float | None = None
    ) -> list[Tensor]:
        arguments = [[tensor[:batch_size].clone() for tensor in group] for group in (inputs, state)]
        for tensor in (*arguments[0], *arguments[1]):
            if fill_value is not None and tensor.is_floating_point():
                tensor[1:] = fill_value
        outputs, next_state = step(*arguments)
        return [tensor[:1] for tensor in outputs + next_state]

    expected = run_first_example(state)
    if not _are_close(run_first_example(state), expected, STRICT_TOLERANCE):
        raise Unsupported("its step is not deterministic: two calls with equal arguments return different results")
    is_independent = _agree_if_stable(partial(run_first_example, batch_size=1), run_first_example, state)
    for fill_value in (math.nan, 1e4):  # NaN propagates through a weight of zero, and 1e4 crosses a threshold
        with suppress(RuntimeError, IndexError, ValueError, AssertionError):  # the value may be an invalid index
            is_independent &= _are_close(run_first_example(state, fill_value=fill_value), expected, STRICT_TOLERANCE)
    if not is_independent:
        raise Unsupported("its step mixes the examples of a batch")


def require_linear_gradients(
    step: Step, inputs: Tensors, state: Tensors, weights: Tensors, live_state: Sequence[bool]
) -> None:
    """Raise Unsupported unless the backward step is linear in its incoming gradients.

    Compiled code sums the examples' gradients, and gives padding examples gradients of zero, which must stay zero.
    """
    scales = GRADIENT_SCALE, 1 / GRADIENT_SCALE
    large, small = (_run_with_gradients(step, inputs, state, weights, live_state, scale)[1] for scale in scales)
    if not _are_close(large, small, STRICT_TOLERANCE):
        raise Unsupported("its backward pass clips its gradients, or is otherwise not linear in them")


def require_equal_results(
    step: Step, compiled_step: Step, inputs: Tensors, state: Tensors, weights: Tensors, live_state: Sequence[bool]
) -> None:
    """Raise Miscompiled or Unsupported if `compiled_step` differs from `step` in results or gradients."""

    def is_equal(inputs: Tensors, state: Tensors) -> bool:
        def run_step(function: Step, state: Tensors) -> Tensors:
            results, gradients = _run_with_gradients(function, inputs, state, weights, live_state)
            return results + gradients

        return _agree_if_stable(partial(run_step, compiled_step), partial(run_step, step), state)

    if is_equal(inputs, state):
        return
    if is_equal([tensor[:1] for tensor in inputs], [tensor[:1] for tensor in state]):
        raise Unsupported("its gradients depend on the batch size, or on the other examples of a batch")
    raise Miscompiled("the compiled step differs from the eager step on one example")
