"""Which gradients a step has, as autograd determines them."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rnnbench.compiler.frontend.graph import Port, Step, Tensors, assign_ports


class GradientMask(NamedTuple):
    """Which gradients the backward step computes, beside those of the weights."""

    inputs: tuple[bool, ...]
    state: tuple[bool, ...]
    """True for the differentiable tensors of the state that some output depends on."""
    differentiable_state: tuple[bool, ...]


class _GradientSource(torch.autograd.Function):
    """A scalar whose backward pass returns fixed gradients. Passing `grad_outputs` instead would import SymPy."""

    @staticmethod
    def forward(ctx: Any, gradients: list[Tensor], *results: Tensor) -> Tensor:
        ctx.gradients = gradients
        return torch.zeros(())

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.gradients


def backpropagate(results: Tensors, gradients: Tensors, sources: Tensors) -> list[Any]:
    """Return the gradient of each of `sources`, or None where none reaches it, given the `gradients` of `results`."""
    pairs = [pair for pair in zip(results, gradients, strict=True) if pair[0].requires_grad]
    differentiable = [source for source in sources if source.requires_grad]
    if not pairs or not differentiable:
        return [None] * len(sources)
    total = _GradientSource.apply([gradient for _, gradient in pairs], *(result for result, _ in pairs))  # type: ignore[no-untyped-call]
    source_gradients = iter(torch.autograd.grad(total, differentiable, allow_unused=True, retain_graph=True))
    return [next(source_gradients) if source.requires_grad else None for source in sources]


def _find_reached_sources(results: Tensors, sources: Tensors) -> list[bool]:
    return [gradient is not None for gradient in backpropagate(results, list(map(torch.ones_like, results)), sources)]


def infer_gradient_mask(step: Step, inputs: Tensors, state: Tensors) -> GradientMask:
    """Return the mask for any number of steps, by iterating from the `requires_grad` flags of the arguments.

    A tensor of the state may require a gradient only after some steps, and no output may depend on it.
    """
    while True:
        outputs, next_state = step(inputs, state)
        promoted = [
            old for old, new in zip(state, next_state, strict=True) if new.requires_grad and not old.requires_grad
        ]
        if not promoted:
            break
        for tensor in promoted:
            tensor.requires_grad_()
    is_live = [False] * len(state)
    while True:
        live_state = [tensor for tensor, live in zip(next_state, is_live, strict=True) if live]
        if (is_reached := _find_reached_sources(outputs + live_state, state)) == is_live:
            input_flags, state_flags = (tuple(tensor.requires_grad for tensor in group) for group in (inputs, state))
            return GradientMask(input_flags, tuple(is_live), state_flags)
        is_live = is_reached


def find_dependent_gradients(step: Step, inputs: Tensors, state: Tensors, weights: Tensors) -> dict[Port, set[Port]]:
    """Return, for each incoming gradient of one backward step, the ports of the gradients that it reaches."""
    outputs, next_state = step(inputs, state)
    sources = (
        assign_ports("grad_input", inputs) | assign_ports("grad_state", state) | assign_ports("grad_weight", weights)
    )
    dependents = {}
    for port, result in (assign_ports("grad_output", outputs) | assign_ports("grad_next", next_state)).items():
        is_reached = _find_reached_sources([result], list(sources.values()))
        dependents[port] = {source for source, reached in zip(sources, is_reached, strict=True) if reached}
    return dependents


def find_reached_gradients(
    dependents: Mapping[Port, set[Port]], incoming: frozenset[Port], step_count: int
) -> set[Port]:
    """Return the ports that the `incoming` gradients reach in `step_count` backward steps. The others get None.

    An optimizer skips a gradient of None, and applies momentum and weight decay to one of zero.
    """
    from_outputs = {port for port in incoming if port[0] == "grad_output"}
    seeds: set[Port] = set(incoming)
    reached: set[Port] = set()
    for _ in range(min(step_count, len(dependents))):
        reached = {port for port in reached if port[0] != "grad_state"}.union(*(dependents[port] for port in seeds))
        seeds = from_outputs | {("grad_next", index) for role, index in reached if role == "grad_state"}
    return reached
