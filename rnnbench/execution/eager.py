"""The eager loop, which defines a cell's run, and the base class of the executors that may choose a faster method."""

from collections.abc import Callable, Mapping
from time import perf_counter
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from rnnbench.compiler.torch_internals import iter_forward_hooks
from rnnbench.errors import InputError
from rnnbench.states import tensors_in

if TYPE_CHECKING:
    from rnnbench.cell import Cell

Method = Literal["eager", "fused", "compiled", "compiled_update"]
METRIC_HOOKS = ("diagnostics", "auxiliary_losses")
"""The methods of a cell that return named values in training, and the fields of `Output` that hold their means."""


class Inputs(NamedTuple):
    x: Tensor
    """(batch, time, inputs)"""
    noise: Tensor | None = None
    """(batch, time, any width), which is appended to each step's `x`."""
    feed: Callable[[Tensor, Tensor], Tensor] | None = None
    """(a step's x, the previous step's features) -> the x to use, from the second step on."""

    def append_noise(self) -> Tensor:
        return self.x if self.noise is None else torch.cat([self.x, self.noise], dim=-1)


class Run(NamedTuple):
    features: Tensor
    """(batch, time, outputs)"""
    state: Any
    scalars: dict[str, Tensor]
    """The results of `compute_step_scalars`, each (batch, time)."""


def compute_step_scalars(cell: "Cell", state: Any) -> dict[str, Tensor]:
    """Return the log-probability, diagnostics and auxiliary losses of the step that returned `state`, each (batch,)."""
    log_prob = cell.log_prob(state)
    scalars = {} if log_prob is None else {"log_prob": log_prob}
    for hook in list_metric_hooks(cell):
        scalars |= {f"{hook}/{name}": value for name, value in call_metric_hook(cell, hook, state).items()}
    return scalars


def list_metric_hooks(cell: "Cell") -> list[str]:
    return [hook for hook in METRIC_HOOKS if cell.training and cell.defines(hook)]


def call_metric_hook(cell: "Cell", hook: str, state: Any) -> dict[str, Tensor]:
    """Return the values of the method `hook` of `cell`, averaged over all axes except the batch."""
    metrics, tensors = getattr(cell, hook)(state), tensors_in(state)
    batch_shape = tensors[0].shape[:1] if tensors else None
    if not isinstance(metrics, Mapping) or not all(
        isinstance(name, str)
        and isinstance(value, Tensor)
        and value.shape[:1] == batch_shape
        and not value.is_complex()
        for name, value in metrics.items()
    ):
        raise InputError(
            f"{type(cell).__name__}.{hook} must return a dict from names to real tensors with the batch first, as in "
            "the state. Do not average over the batch: rnnbench does that, without the padding."
        )
    floats = {name: value if value.is_floating_point() else value.float() for name, value in metrics.items()}
    return {name: value.flatten(1).mean(1) if value.dim() > 1 else value for name, value in floats.items()}


def run_checked_step(cell: "Cell", x: Tensor, state: Any) -> tuple[Tensor, Any]:
    """Return `cell(x, state)`. Raise InputError unless that is an output of the right shape and a state."""
    result, name, expected = cell(x, state), type(cell).__name__, (len(x), cell.outputs)
    if not isinstance(result, tuple) or len(result) != 2 or not isinstance(result[0], Tensor):
        raise InputError(f"{name}.forward must return a pair: its output and the next state")
    if result[0].shape != expected:
        raise InputError(
            f"{name}.forward returned an output of {tuple(result[0].shape)}, not (batch, outputs) = {expected}"
        )
    return result


def run_eager_loop(cell: "Cell", inputs: Inputs, state: Any) -> Run:
    """Return the run of `cell` over `inputs` from `state`, one step at a time. Every other method must equal it."""
    x, width = inputs.append_noise(), inputs.x.shape[-1]
    outputs: list[Tensor] = []
    scalars: list[dict[str, Tensor]] = []
    # Small outputs, allocated between large short-lived states, would fragment the heap over thousands of steps.
    buffer = None if torch.is_grad_enabled() else x.new_empty(x.shape[1], len(x), cell.outputs)
    for step, step_input in enumerate(x.unbind(1)):
        if inputs.feed and step:
            step_input = torch.cat([inputs.feed(step_input[:, :width], outputs[-1]), step_input[:, width:]], dim=-1)
        output, state = cell(step_input, state) if step else run_checked_step(cell, step_input, state)
        outputs.append(output if buffer is None else buffer[step].copy_(output))
        scalars.append(compute_step_scalars(cell, state))
    features = torch.stack(outputs, 1) if buffer is None else buffer.transpose(0, 1)
    return Run(features, state, {name: torch.stack([values[name] for values in scalars], 1) for name in scalars[0]})


def find_forward_hook(network: nn.Module) -> str | None:
    """Return a description of a forward hook in `network`, or None. Only the eager loop calls hooks at each step."""
    for name, module in network.named_modules():
        for hook in iter_forward_hooks(module):
            owner = f"its module '{name}'" if name else "it"
            return f"{owner} has a forward hook ({getattr(hook, '__name__', type(hook).__name__)})"
    return None


class Executor:
    """Runs a network's cells. This class uses a cell's fused kernel if it can, and otherwise the eager loop."""

    def __init__(self) -> None:
        self.used_methods: set[Method] = set()
        """The methods by which cells have run since this set was last cleared."""
        self.compile_seconds = 0.0
        self.audit_seconds = 0.0
        self.mismatch: str | None = None
        """The first difference that an audit has found between compiled code and the eager loop."""
        self.may_recompute = True
        """Whether training may discard the activations of a long sequence and recompute them in the backward pass."""
        self.recomputed = False
        """Whether a training pass has done so since this was last reset."""

    def read_clock(self) -> float:
        """Return a time in seconds that excludes compilation and audits."""
        return perf_counter() - self.compile_seconds - self.audit_seconds

    def request_audit(self) -> None:
        """Compare each cell's next compiled run with the eager loop, in training and in evaluation."""

    def run(self, cell: "Cell", inputs: Inputs, state: Any) -> Run:
        needs_steps = inputs.feed or find_forward_hook(cell) or list_metric_hooks(cell)
        if not needs_steps and (fused_output := cell.fused(inputs.append_noise(), state)):
            self.used_methods.add("fused")
            return Run(fused_output[0], fused_output[1], {})
        self.used_methods.add("eager")
        return self.run_loop(cell, inputs, state)

    def run_if_compiled(self, cell: "Cell", inputs: Inputs, state: Any) -> Run | None:
        """Return the compiled run of `cell`, or None if it would run in any other way."""
        return None

    def run_loop(self, cell: "Cell", inputs: Inputs, state: Any) -> Run:
        return run_eager_loop(cell, inputs, state)

    def can_recompute(self, cell: "Cell") -> bool:
        """Return whether it may train `cell` on a long sequence in segments, saving only some of its states."""
        return False
