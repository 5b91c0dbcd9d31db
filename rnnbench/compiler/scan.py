"""The compiler's entry point: a step function that is run over sequences, and compiled on first use."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rnnbench.compiler.autograd import run_compiled_scan, run_eager_scan
from rnnbench.compiler.backend import Backend, RunOptions, Sizes
from rnnbench.compiler.errors import Miscompiled, Unsupported
from rnnbench.compiler.frontend.dynamic_shapes import TRACED_HISTORIES, Shapes, infer_pattern, match_pattern
from rnnbench.compiler.frontend.graph import Step, Tensors
from rnnbench.compiler.frontend.probe import Probe
from rnnbench.compiler.frontend.verification import PROBE_BATCH_SIZE, require_equal_results
from rnnbench.compiler.pipeline import CompiledStep, compile_step

MAX_GUARDED_STEPS = 130
"""The shape guard checks this many first steps of a growing state, and its last step."""
HORIZON_FACTOR = 4
"""A growing state is checked up to this multiple of the requested step count, so that longer calls reuse the check."""


class Signature(NamedTuple):
    """Everything that compiled code is specialized on, except shapes."""

    backend: Backend
    requires_grad: tuple[bool, ...] | None
    dtypes: tuple[torch.dtype, ...]


@dataclass(frozen=True)
class ScanSegment:
    """How to run the next steps of a sequence."""

    step_count: int | None
    """None for all remaining steps. A sliding window has two segments: it first grows, and then keeps its size."""
    compiled: CompiledStep | None = None
    """None if the segment is too short to compile."""
    sizes: Sizes = ()


class ScanResult(NamedTuple):
    outputs: Tensors
    """Each (batch, steps, ...)."""
    state: Tensors
    recomputes: bool
    """Whether the backward pass recomputes activations."""


class Scan:
    """`example_shapes` are shapes that `step` may receive. The sizes in which they differ become variables."""

    def __init__(self, step: Step, example_shapes: Sequence[Shapes] = ()) -> None:
        self.step, self._example_shapes = step, list(example_shapes)
        self._compiled: dict[Any, CompiledStep] = {}
        self._segments: dict[Any, ScanSegment] = {}
        self._horizons: dict[Any, int] = {}

    def isolate_side_effects(self) -> AbstractContextManager[Any]:
        """Return a context manager that undoes the side effects of calling the step."""
        context: AbstractContextManager[Any] = torch.random.fork_rng(devices=[])
        return context

    def require_pure_step(self, call_step: Callable[[], object]) -> None:
        """Raise Unsupported if `call_step` has a side effect, which compiled code would omit. A hook for subclasses."""

    def run_segment(self, segment: ScanSegment, inputs: Tensors, state: Tensors, options: RunOptions) -> ScanResult:
        """Run the steps of `segment` from the start of `inputs`, each (batch, time, ...). May raise OutOfRange."""
        if segment.step_count is not None:
            inputs = [sequence[:, : segment.step_count] for sequence in inputs]
        results: Sequence[Tensor]
        if compiled := segment.compiled:
            batch_size, step_count = inputs[0].shape[:2]
            run = compiled.executable.start_pass(
                segment.sizes, batch_size, step_count, compiled.mask is not None, options
            )
            results, recomputes = run_compiled_scan(self.step, compiled, run, inputs, state), run.recomputes
        else:
            results, recomputes = run_eager_scan(self.step, inputs, state), False
        output_count = len(results) - len(state)
        return ScanResult(results[:output_count], results[output_count:], recomputes)

    def prepare_segment(self, inputs: Tensors, state: Tensors, backend: Backend) -> ScanSegment:
        """Return the first segment of `inputs` from `state`, compiling it if necessary. May raise Unsupported."""
        tensors, (batch_size, step_count) = [*state, *inputs], inputs[0].shape[:2]
        if any(tensor.shape[:1] != (batch_size,) for tensor in state):
            raise Unsupported("a tensor of its state does not have the batch as its first axis")
        shapes = (*((1, *tensor.shape[1:]) for tensor in state), *((1, *tensor.shape[2:]) for tensor in inputs))
        requires_grad = tuple(tensor.requires_grad for tensor in tensors) if torch.is_grad_enabled() else None
        signature = Signature(backend, requires_grad, tuple(tensor.dtype for tensor in tensors))
        key = signature, shapes
        if key not in self._segments or step_count > self._horizons.get(key, step_count):
            with self.isolate_side_effects():
                probe, horizon = (
                    Probe(self.step, [sequence[:, 0] for sequence in inputs], state),
                    HORIZON_FACTOR * step_count,
                )
                self.require_pure_step(lambda: probe.find_growing_axes(shapes))
                growing_axes = probe.find_growing_axes(shapes)
                self._segments[key] = self._plan_segment(probe, signature, shapes, growing_axes, horizon)
                if growing_axes:
                    self._horizons[key] = horizon
        return self._segments[key]

    def _plan_segment(
        self, probe: Probe, signature: Signature, shapes: Shapes, growing_axes: dict[int, int], horizon: int
    ) -> ScanSegment:
        def grow_shapes(step_count: int) -> Shapes:
            return tuple(
                tuple(size + step_count * (growing_axes.get(index) == axis) for axis, size in enumerate(shape))
                for index, shape in enumerate(shapes)
            )

        def has_stopped_growing(step_count: int) -> bool:
            with suppress(Unsupported):  # a history that is longer than its window shrinks
                return probe.find_growing_axes(grow_shapes(step_count)) != growing_axes
            return True

        step_count = None
        if growing_axes and has_stopped_growing(horizon):
            step_count = bisect_left(range(horizon), True, key=has_stopped_growing)
            if min(grow_shapes(step_count)[index][axis] for index, axis in growing_axes.items()) <= max(
                TRACED_HISTORIES
            ):
                return ScanSegment(step_count)
        grown_steps = (step_count or horizon) if growing_axes else 1
        end_shapes = list(dict.fromkeys([shapes, grow_shapes(grown_steps - 1)]))
        guarded_shapes = [*end_shapes, *map(grow_shapes, range(min(grown_steps, MAX_GUARDED_STEPS)))]

        def compile_segment(example_shapes: Sequence[Shapes]) -> ScanSegment:
            # The choice of code depends on these shapes alone, and not on earlier calls, so that resuming is exact.
            key = signature, infer_pattern([*example_shapes, shapes], growing_axes)
            if key not in self._compiled:
                self._compiled[key] = compile_step(probe, key[1], shapes, signature.requires_grad, signature.backend)
            compiled = self._compiled[key]
            if compiled.guard:
                for guarded in guarded_shapes:
                    compiled.guard.require_valid(probe.trace_signature, guarded)
            sizes = [self._verify_compiled_step(probe, compiled, end) for end in end_shapes]
            return ScanSegment(step_count, compiled, sizes[0])

        ranks = list(map(len, shapes))
        if examples := [example for example in self._example_shapes if list(map(len, example)) == ranks]:
            try:
                return compile_segment(examples)
            except Miscompiled:
                raise
            except Exception:  # the step may fail at the traced sizes, or have another graph at this size
                pass
        return compile_segment([])

    def _verify_compiled_step(self, probe: Probe, compiled: CompiledStep, shapes: Shapes) -> Sizes:
        """Compare one compiled step with the eager step at `shapes`, and return the variables' values there."""
        mask, sizes = compiled.mask, tuple(match_pattern(compiled.pattern, shapes).items())

        def run_compiled_step(inputs: Tensors, state: Tensors) -> tuple[list[Tensor], list[Tensor]]:
            result = self.run_segment(
                ScanSegment(1, compiled, sizes), [tensor[:, None] for tensor in inputs], state, RunOptions()
            )
            return [output[:, 0] for output in result.outputs], list(result.state)

        requires_grad = mask.state + mask.inputs if mask else ()
        inputs, state = probe.make_arguments(shapes, PROBE_BATCH_SIZE, requires_grad, probe.device)
        weights = compiled.executable.program.graph.weights if mask else []
        require_equal_results(self.step, run_compiled_step, inputs, state, weights, mask.state if mask else ())
        return sizes
