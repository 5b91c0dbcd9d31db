"""The compiler's passes, in order. `RNNBENCH_DUMP=graph,loops,ir` prints those stages to standard error."""

import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial

from rnnbench.compiler.backend import Backend, Executable
from rnnbench.compiler.frontend.dynamic_shapes import Pattern, ShapeGuard, Shapes, generalize_graph, list_variables
from rnnbench.compiler.frontend.gradients import (
    GradientMask,
    find_dependent_gradients,
    find_reached_gradients,
    infer_gradient_mask,
)
from rnnbench.compiler.frontend.graph import Graph, Port
from rnnbench.compiler.frontend.probe import Probe
from rnnbench.compiler.frontend.simplification import simplify_trace
from rnnbench.compiler.frontend.tracing import trace_step
from rnnbench.compiler.frontend.verification import (
    PROBE_BATCH_SIZE,
    require_independent_examples,
    require_linear_gradients,
)
from rnnbench.compiler.lowering.operations import OPERATIONS


@dataclass(frozen=True)
class CompiledStep:
    executable: Executable
    pattern: Pattern
    mask: GradientMask | None
    """None if it has no backward pass."""
    guard: ShapeGuard | None
    """None if `pattern` has no variable."""
    find_reached: Callable[[frozenset[Port], int], set[Port]]
    """(ports of the incoming gradients, step count) -> the ports that autograd gives a gradient other than None."""


def compile_step(
    probe: Probe, pattern: Pattern, shapes: Shapes, requires_grad: Sequence[bool] | None, backend: Backend
) -> CompiledStep:
    """Compile `probe.step` for all shapes that match `pattern`, of which `shapes` is one. May raise Unsupported.

    `requires_grad` has a flag for each tensor of the state and each input, or is None to compile no backward pass.
    """
    step = probe.step

    # Frontend: from the step to one graph of primitive operations, forward and backward.
    mask = infer_gradient_mask(step, *probe.make_arguments(shapes, 1, requires_grad)) if requires_grad else None

    def build_graph(shapes: Shapes) -> Graph:
        trace = trace_step(step, *probe.make_arguments(shapes), mask)
        return simplify_trace(trace, OPERATIONS)

    graph = generalize_graph(build_graph, pattern)
    guard = ShapeGuard(probe.trace_signature, pattern) if list_variables(pattern) else None
    _dump_stage("graph", graph.__str__)

    # Checks that the graph of one example is valid for a batch.
    require_independent_examples(step, *probe.make_arguments(shapes, PROBE_BATCH_SIZE))
    dependents: dict[Port, set[Port]] = {}
    if mask:
        inputs, state = probe.make_arguments(shapes, PROBE_BATCH_SIZE, mask.state + mask.inputs)
        dependents = find_dependent_gradients(step, inputs, state, graph.weights)
        require_linear_gradients(step, inputs, state, graph.weights, mask.state)

    # Back end: from the graph to loop nests, and from their IR to machine code.
    graph.weights = [probe.host_copies.get_original(weight) for weight in graph.weights]
    program = backend.lower_graph(graph)
    _dump_stage("loops", program.format_loops)
    executable = backend.build_executable(program)
    _dump_stage("ir", executable.format_ir)
    return CompiledStep(executable, pattern, mask, guard, lru_cache(512)(partial(find_reached_gradients, dependents)))


def _dump_stage(stage: str, format_stage: Callable[[], str]) -> None:
    if stage in os.environ.get("RNNBENCH_DUMP", "").split(","):
        print(f"== {stage}\n{format_stage()}", file=sys.stderr)
