"""Choose, on every call, between the eager loop and code that was compiled for what the step computes at that time.

In a trial, nothing but the trainer runs between two calls. A layer's caller may change any Python value, so each call
records one eager step of one example, and compiled code is reused only for an equal recording.
"""

from collections.abc import Callable, Hashable
from contextlib import nullcontext
from dataclasses import dataclass
from threading import RLock
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from rnnbench.cell import Cell
from rnnbench.compiler import torch_internals
from rnnbench.compiler.errors import Unsupported
from rnnbench.execution.attributes import AttributeFingerprint, snapshot_side_effects
from rnnbench.execution.compiled import CompilingExecutor
from rnnbench.execution.eager import Executor, Inputs, run_checked_step
from rnnbench.execution.recording import StepRecording, record_step
from rnnbench.plugins.step_modules import is_symbolic_context, isolate_module
from rnnbench.states import list_leaves, map_tensors, tensors_in

MAX_CACHED_VARIANTS = 16
MAX_IMMEDIATE_VARIANTS = 8
"""So many variants of a step are compiled at their first call. Later ones must first recur `MIN_RECURRENCES` times."""
MIN_RECURRENCES = 20
SIDE_EFFECT_REASON = "its step changes its attributes, or draws random numbers"


class Result(NamedTuple):
    features: Tensor
    state: Any
    is_compiled: bool = False


class Example(NamedTuple):
    """The arguments of the recorded step, with a batch of one."""

    x: Tensor
    state: Any


@dataclass
class Variant:
    """One computation that the step performs, such as in training mode, or at one value of a global variable."""

    references: Any
    """The objects whose ids are in this variant's key."""
    call_count: int = 0
    executor: CompilingExecutor | None = None


def has_hooks(module: nn.Module) -> bool:
    return any(map(torch_internals.has_hooks, module.modules()))


def find_eager_reason(cell: Cell, x: Tensor) -> str | None:
    """Return why no kernel can run `cell` on `x` in the caller's context, or None."""
    if x.dtype != torch.float32:
        return f"its input is {x.dtype}, and only torch.float32 is compiled"
    if torch.amp.is_autocast_available(x.device.type) and torch.is_autocast_enabled(x.device.type):
        return "autocast is enabled"
    if is_symbolic_context():
        return "a torch.func transform, forward-mode differentiation, a tracer or a dispatch mode is active"
    for module in cell.modules():
        if torch_internals.has_hooks(module):
            return (
                f"its {type(module).__name__} has a hook, which must run at each step; "
                "for weight_norm or spectral_norm, use torch.nn.utils.parametrizations"
            )
    if not all(isinstance(weight, nn.Parameter) for weight in cell.parameters()):
        return "its parameters are replaced by plain tensors, as by torch.func.functional_call"
    return None


def run_eager_loop(cell: Cell, inputs: Inputs, state: Any) -> Result:
    """Return the eager loop's result. Unlike a trial's loop, it casts no output and writes into no buffer."""
    outputs = []
    for step_index, x in enumerate(inputs.append_noise().unbind(1)):
        output, state = cell(x, state) if step_index else run_checked_step(cell, x, state)
        outputs.append(output)
    return Result(torch.stack(outputs, 1), state)


def _put_recent(cache: dict[Any, Any], key: Hashable, value: Any) -> None:
    """Insert or refresh `key` in the least-recently-used `cache`."""
    cache.pop(key, None)
    cache[key] = value
    if len(cache) > MAX_CACHED_VARIANTS:
        del cache[next(iter(cache))]


class Dispatcher:
    """Runs `cell`, and calls `warn` with the reason whenever it falls back to the eager loop."""

    def __init__(self, cell: Cell, warn: Callable[[str], None]) -> None:
        self.cell, self.warn = cell, warn
        self._examples: dict[Hashable, Example | str] = {}
        """By fingerprint: the example for a step without side effects, or the reason why it is not compiled."""
        self._variants: dict[Hashable, Variant] = {}
        self._executor_count = 0
        self._lock = RLock()  # an audit perturbs the weights, and another thread must not read them meanwhile

    def run(self, inputs: Inputs, state: Any) -> Result:
        if inputs.x.shape[1] == 1 or not len(inputs.x):  # the recording alone would take longer
            return run_eager_loop(self.cell, inputs, state)
        if reason := find_eager_reason(self.cell, inputs.x):
            result = run_eager_loop(self.cell, inputs, state)
            self.warn(reason)  # not before an error in the cell itself
            return result
        # Tracing needs version counters, and no operation of a probe belongs to an enclosing checkpoint.
        with (
            self._lock,
            torch.inference_mode(False) if (is_inference := torch.is_inference_mode_enabled()) else nullcontext(),
            torch.no_grad() if is_inference else nullcontext(),
        ):
            try:
                with torch_internals.suspend_saved_tensor_hooks():
                    return self._run_variant(inputs, state)
            except Unsupported as error:
                reason = str(error)
            run = Executor().run(self.cell, inputs, state)
        self.warn(reason)
        return Result(run.features, run.state)

    def _run_variant(self, inputs: Inputs, state: Any) -> Result:
        from rnnbench.compiler.autograd import before_eager_backward  # it imports the compiler

        fingerprint = AttributeFingerprint(self.cell)
        example = self._get_example(fingerprint, inputs, state)
        has_autograd, recording = torch.is_grad_enabled(), self._record(example)
        if AttributeFingerprint(self.cell) != fingerprint:
            raise Unsupported(SIDE_EFFECT_REASON)
        executor = self._get_executor((fingerprint, tuple(recording.operations)), recording.external_tensors)

        def validate_eager_backward() -> None:
            with torch.set_grad_enabled(has_autograd):
                if self._record(example).operations != recording.operations:
                    raise RuntimeError(
                        "this backward pass of rnnbench.RNN must evaluate the cell's step again, and a value that the "
                        "step reads has changed since the forward pass. Change that value after the backward pass."
                    )
            self.warn("its backward pass has create_graph=True, or a loss on a state that no output depends on")

        executor.used_methods.clear()
        token = before_eager_backward.set(validate_eager_backward)
        try:
            run = executor.run(self.cell, inputs, state)
        finally:
            before_eager_backward.reset(token)
        if "eager" in executor.used_methods and not inputs.x.is_cpu:
            self.warn(f"it has no compiled kernel on {inputs.x.device.type}")
        return Result(run.features, run.state, "compiled" in executor.used_methods)

    def _get_example(self, fingerprint: AttributeFingerprint, inputs: Inputs, state: Any) -> Example:
        key = fingerprint, inputs.x.shape[-1], inputs.x.device, torch.is_grad_enabled()
        example = self._examples.get(key) or self._build_example(inputs, state)
        _put_recent(self._examples, key, example)
        if isinstance(example, str):
            raise Unsupported(example)
        return example

    def _build_example(self, inputs: Inputs, state: Any) -> Example | str:
        """Return the arguments of the first example's second step, at which a history is not empty."""
        x, state = map_tensors(lambda tensor: tensor[:1].detach().clone() if tensor.dim() else tensor, (inputs, state))
        x = x.append_noise()[:, 0].clone()
        next_state = None

        def has_side_effect() -> bool:
            nonlocal next_state
            with isolate_module(self.cell):
                snapshot = snapshot_side_effects(self.cell)
                next_state = self.cell(x, state)[1]
                return snapshot_side_effects(self.cell) != snapshot

        try:
            if all(has_side_effect() for _ in range(3)):  # one change may come from another thread's random draw
                return SIDE_EFFECT_REASON
            example = Example(x, map_tensors(lambda tensor: tensor.detach().clone(), next_state))
            for tensor in tensors_in(example):
                tensor.requires_grad_(tensor.is_floating_point() or tensor.is_complex())
            with isolate_module(self.cell):
                generator_state = torch.get_rng_state()
                self._record(example)
                return example if torch.equal(generator_state, torch.get_rng_state()) else SIDE_EFFECT_REASON
        except Exception as error:
            return f"its step fails on one example ({type(error).__name__}: {error})".splitlines()[0]

    def _record(self, example: Example) -> StepRecording:
        return record_step(lambda: list_leaves(self.cell(*example)), tensors_in(example))

    def _get_executor(self, key: Hashable, references: Any) -> CompilingExecutor:
        variant = self._variants.get(key) or Variant(references)
        _put_recent(self._variants, key, variant)
        variant.call_count += 1
        if variant.executor is None:
            if self._executor_count >= MAX_IMMEDIATE_VARIANTS and variant.call_count < MIN_RECURRENCES:
                raise Unsupported("its step reads a Python value that keeps changing; keep that value in a buffer")
            self._executor_count += 1
            variant.executor = CompilingExecutor(note=lambda note: self.warn(note.partition("compiled: ")[2][:-1]))
        return variant.executor
