"""Run a compiled step over a sequence as one node of autograd's graph."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from rnnbench.compiler.backend import Pass
from rnnbench.compiler.frontend.complex_numbers import as_real
from rnnbench.compiler.frontend.graph import Step, Tensors, assign_ports
from rnnbench.compiler.pipeline import CompiledStep

TensorFunction = Callable[[Tensors], Sequence[Any]]
before_eager_backward: ContextVar[Callable[[], None]] = ContextVar("before_eager_backward", default=lambda: None)
"""Read in the forward pass. A backward pass calls it before it evaluates the Python step again."""


def run_eager_scan(step: Step, inputs: Tensors, state: Tensors) -> list[Tensor]:
    """Return the outputs of `step` over `inputs`, each (batch, time, ...), and then the last state."""
    step_outputs = []
    for step_inputs in zip(*(sequence.unbind(1) for sequence in inputs), strict=True):
        outputs, state = step(step_inputs, state)
        step_outputs.append(outputs)
    return [*(torch.stack(tensors, 1) for tensors in zip(*step_outputs, strict=True)), *state]


def run_compiled_scan(
    step: Step, compiled: CompiledStep, run: Pass, inputs: Tensors, state: Tensors
) -> Sequence[Tensor]:
    """Return what `run_eager_scan` does, computed by `run`, a new pass of `compiled`."""
    weights = [as_real(weight) for weight in compiled.executable.program.graph.weights]
    if compiled.mask is None:
        return run.forward(inputs, state, weights)
    results: Sequence[Tensor] = _CompiledScan.apply(step, compiled, run, *inputs, *state, *weights)  # type: ignore[no-untyped-call]
    return results


def _split_arguments(compiled: Any, tensors: Tensors) -> tuple[Tensors, Tensors, Tensors]:
    """Return the inputs, the state and the weights among `tensors`."""
    state_start = len(compiled.mask.inputs)
    weight_start = state_start + len(compiled.mask.state)
    return tensors[:state_start], tensors[state_start:weight_start], tensors[weight_start:]


class _CompiledScan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, step: Step, compiled: Any, run: Pass, *tensors: Tensor) -> tuple[Tensor, ...]:
        # Autograd forbids an in-place change to a view that a function returns, and a padded batch returns views.
        results = [result.detach() for result in run.forward(*_split_arguments(compiled, tensors))]
        ctx.step, ctx.compiled, ctx.run = step, compiled, run
        ctx.before_eager_backward = before_eager_backward.get()
        ctx.save_for_backward(*tensors)
        ctx.set_materialize_grads(False)
        graph_inputs, state_flags = compiled.executable.program.graph.inputs, compiled.mask.differentiable_state
        flags = [
            *(("grad_output", index) in graph_inputs for index in range(len(results) - len(state_flags))),
            *state_flags,
        ]
        ctx.mark_non_differentiable(*(result for result, flag in zip(results, flags, strict=True) if not flag))
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        compiled, live_state = ctx.compiled, ctx.compiled.mask.state
        inputs, state, weights = _split_arguments(compiled, ctx.saved_tensors)
        output_count = len(gradients) - len(state)
        # The compiled backward step omits the tensors of the state that no output depends on: their gradient is usually
        # zero, and zero times infinity is NaN. Nor is it differentiable, as `create_graph=True` requires.
        pairs = zip(gradients[output_count:], live_state, strict=True)
        if torch.is_grad_enabled() or any(gradient is not None and not live for gradient, live in pairs):

            def run_loop(tensors: Tensors) -> list[Tensor]:
                ctx.before_eager_backward()
                return run_eager_scan(ctx.step, tensors[: len(inputs)], tensors[len(inputs) :])

            original_weights = compiled.executable.program.graph.weights
            return None, None, None, *_compute_gradients(run_loop, [*inputs, *state], original_weights, gradients)
        incoming = assign_ports("grad_output", gradients[:output_count]) | assign_ports(
            "grad_next", gradients[output_count:]
        )
        ports = assign_ports("grad_input", inputs) | assign_ports("grad_state", state)
        needed_ports = [port for port, is_needed in zip(ports, ctx.needs_input_grad[3:], strict=False) if is_needed]
        graph_outputs = compiled.executable.program.graph.outputs
        results = ctx.run.backward(incoming, [port for port in needed_ports if port in graph_outputs])
        reached = compiled.find_reached(frozenset(incoming), inputs[0].shape[1])
        ports |= assign_ports("grad_weight", weights)
        return None, None, None, *(results.get(port) if port in reached else None for port in ports)


class _DetachedCall(torch.autograd.Function):
    """Calls `function`, which also reads `weights`, on detached arguments. `tensors` are those, then the weights.

    An argument may depend on the same weights, as the state of an earlier call does. The enclosing backward pass adds
    that path, so a gradient that `function` computes must exclude it.
    """

    @staticmethod
    def forward(ctx: Any, function: TensorFunction, weights: Tensors, *tensors: Tensor) -> tuple[Tensor | None, ...]:
        ctx.function, ctx.weights, ctx.argument_count = function, weights, len(tensors) - len(weights)
        ctx.save_for_backward(*tensors)
        ctx.set_materialize_grads(False)
        with torch.enable_grad():
            arguments = tensors[: ctx.argument_count]
            results = function([tensor.detach().requires_grad_(tensor.requires_grad) for tensor in arguments])
        return tuple(None if result is None else result.detach() for result in results)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        arguments = ctx.saved_tensors[: ctx.argument_count]
        return None, None, *_compute_gradients(ctx.function, arguments, ctx.weights, gradients)


def _compute_gradients(
    function: TensorFunction, arguments: Tensors, weights: Tensors, gradients: Sequence[Tensor | None]
) -> Sequence[Tensor | None]:
    """Return the differentiable gradients of `arguments` and `weights`, given those of the results of `function`."""
    seeds = {index: gradient for index, gradient in enumerate(gradients) if gradient is not None}
    create_graph = torch.is_grad_enabled()

    def differentiate(tensors: Tensors) -> list[Tensor | None]:
        leaves, seed_leaves = tensors[: len(arguments)], tensors[len(arguments) :]
        results, sources = function(leaves), [*leaves, *weights]
        pairs = [(results[index], seed) for index, seed in zip(seeds, seed_leaves, strict=True)]
        pairs = [(result, seed) for result, seed in pairs if result.requires_grad]
        if not pairs:
            return [None] * len(sources)
        total = torch.stack([(result * seed).sum() for result, seed in pairs]).sum()
        differentiable = [source for source in sources if source.requires_grad]
        values = iter(torch.autograd.grad(total, differentiable, allow_unused=True, create_graph=create_graph))
        source_gradients = [next(values) if source.requires_grad else None for source in sources]
        return [None if gradient is None else as_real(gradient) for gradient in source_gradients]

    tensors = [*arguments, *seeds.values(), *map(as_real, weights)]
    source_gradients: Sequence[Tensor | None] = _DetachedCall.apply(differentiate, weights, *tensors)  # type: ignore[no-untyped-call]
    return source_gradients
