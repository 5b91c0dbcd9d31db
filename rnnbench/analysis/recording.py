"""Run a network in the eager loop, and record its cells' traces at each step."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from rnnbench.cell import Cell, Unrolled
from rnnbench.data.streams import stream
from rnnbench.data.task import Batch, within
from rnnbench.model import Model, Output, Steps, at_steps
from rnnbench.network import Network, Prediction
from rnnbench.states import tensors_in

SNAPSHOT_COUNT = 5


class MatrixState(NamedTuple):
    """The history of a state that has one matrix per head."""

    snapshots: dict[int, np.ndarray]
    """(heads, key, value) by step index, for `SNAPSHOT_COUNT` steps."""
    changes: list[Tensor]
    """For each step, (key, heads): the norm of the change in each row."""


class Recording(NamedTuple):
    batch: Batch
    prediction: Prediction
    over_time: dict[str, np.ndarray]
    """Each (time, values), of the first example."""
    contents: dict[str, np.ndarray]
    """Each a matrix, at the first example's last input step."""
    matrices: dict[str, MatrixState]
    curves: dict[str, np.ndarray]
    """Each (time,)."""


def _trace_initial_state(cell: Cell, x: Tensor, initial_state: Any, next_state: Any) -> dict[str, Tensor]:
    """Return `cell.traces` of `initial_state`, or no traces if that state lacks tensors of `next_state`."""
    is_complete = len(tensors_in(initial_state)) == len(tensors_in(next_state))
    return cell.traces(x, initial_state, initial_state) if is_complete else {}


class _Recorder:
    """Forward hooks that collect traces. `prefix` identifies the hooked module in the trace names."""

    def __init__(self, input_length: int, length: int) -> None:
        self.input_length = input_length
        self.snapshot_steps = set(np.linspace(0, length - 1, SNAPSHOT_COUNT).round().tolist())
        self.steps: dict[str, int] = defaultdict(int)
        self.rows: dict[str, list[Tensor]] = defaultdict(list)
        self.contents: dict[str, np.ndarray] = {}
        self.matrices: dict[str, MatrixState] = {}
        self._latest: dict[str, Tensor] = {}
        self._is_tracing = False
        """Whether a model's `traces` is running, which may run its cells again."""

    def record_step(self, prefix: str, cell: Cell, arguments: tuple[Tensor, Any], result: tuple[Tensor, Any]) -> None:
        if self._is_tracing:
            return
        step = self.steps[prefix]
        self.steps[prefix] += 1
        x, previous_state = arguments
        for name, value in cell.traces(x, previous_state, result[1]).items():
            if value.dim() <= 2:
                self.rows[prefix + name].append(value[0].float())
            elif value.dim() == 4:
                if not step and name in (initial := _trace_initial_state(cell, x, previous_state, result[1])):
                    self._latest[prefix + name] = initial[name][0].float()
                self._record_matrix(prefix + name, step, value[0].float())
            elif step < self.input_length:
                self.contents[prefix + name] = value[0].flatten(1).float().numpy()

    def _record_matrix(self, name: str, step: int, matrix: Tensor) -> None:
        history, previous = self.matrices.setdefault(name, MatrixState({}, [])), self._latest.get(name, matrix[:, :0])
        # In a matrix that grows, the entries that did not exist at the previous step count as zeros.
        padding = [n for axis in (2, 1, 0) for n in (0, matrix.shape[axis] - previous.shape[axis])]
        history.changes.append((matrix - F.pad(previous, padding)).norm(dim=-1).T)
        self._latest[name] = matrix
        if step in self.snapshot_steps:
            history.snapshots[step] = matrix.numpy()

    def record_sequence(self, prefix: str, model: Model, arguments: tuple[Steps], output: Output) -> None:
        """Record `model.traces` for a mixer that is not a cell, or its features if it has no such method."""
        traces: Any = getattr(model, "traces", None)
        self._is_tracing = True
        self.append_traces(prefix, traces(*arguments) if traces else {"features": output.features})
        self._is_tracing = False

    def append_traces(self, prefix: str, traces: dict[str, Tensor]) -> None:
        """Append `traces`, each (batch, time) or (batch, time, values)."""
        for name, value in traces.items():
            self.rows[prefix + name] += value[0].float().unbind()


def _inline_feedback(model: Model, steps: Steps) -> Steps:
    """Return `steps` with the model's feedback written into `x`, so that each layer runs once over the sequence."""
    if not steps.feed:
        return steps
    features, x = model(steps._replace(generator=stream("show"))).features, steps.x.clone()
    for time in range(1, x.shape[1]):
        x[:, time] = steps.feed(x[:, time], features[:, time - 1])
    return steps._replace(x=x, feed=None)


@torch.no_grad()
def record_traces(network: Network, batch: Batch) -> Recording:
    steps, answer_steps = network.build_steps(batch, stream("show"))
    steps = _inline_feedback(network.model, steps)._replace(wants_nodes=True)
    recorder = _Recorder(int(steps.given[0]), int(steps.lengths[0]))
    with ExitStack() as stack:
        for name, module in network.model.named_modules():
            prefix = f"{name.replace('s.', ' ').removesuffix('.mixer')}: " if name else ""
            if isinstance(module, Unrolled):
                stack.enter_context(module.cell.register_forward_hook(partial(recorder.record_step, prefix)))
            elif isinstance(module, Model) and (hasattr(module, "traces") or name.endswith(".mixer")):
                stack.enter_context(module.register_forward_hook(partial(recorder.record_sequence, prefix)))
        output = network.model(steps)
    prediction = Prediction(network.read_out(output, answer_steps), output)
    if traces := getattr(network.task, "traces", None):
        recorder.append_traces("", traces(batch))
    curves = {name: torch.stack(rows).numpy() for name, rows in recorder.rows.items() if not rows[0].dim()}
    over_time = {
        name: pad_sequence(rows, batch_first=True, padding_value=np.nan).numpy()
        for name, rows in recorder.rows.items()
        if name not in curves
    }
    return Recording(batch, prediction, over_time, recorder.contents, recorder.matrices, curves)


@torch.no_grad()
def decode_nodes(network: Network, output: Output) -> list[Any]:
    """Return the decoded read-out of each node of the first example's tree, or [] if `output` has no nodes."""
    if output.nodes is None or not output.trees:
        return []
    space, nodes = network.task.targets, output.nodes[: len(output.trees[0].heights)]
    return space.spell(space.decode(network.read_out(Output(nodes.unsqueeze(0)), None))[0])


def compute_gradient_norms(network: Network, batch: Batch) -> np.ndarray:
    """Return, for each k, the mean gradient norm of the last answer's loss with respect to the input k steps earlier.

    `network` should be in double precision, since the norms span hundreds of orders of magnitude.
    """
    steps, answer_steps = network.build_steps(batch, stream("show"))
    x = steps.x.detach().requires_grad_()
    outputs = network.read_out(network.model(steps._replace(x=x)), answer_steps)
    scored = network.task.scored(batch)
    last = (scored * torch.arange(scored.shape[1])).argmax(1, keepdim=True)
    (gradient,) = torch.autograd.grad(network.task.targets.loss(outputs, batch.targets).gather(1, last).sum(), x)
    last_step = last if answer_steps is None else answer_steps.gather(1, last)
    distances = torch.arange(int(last_step.max()) + 1)
    mask = within(last_step[:, 0] + 1, len(distances))
    return np.asarray(((at_steps(gradient, last_step - distances).norm(dim=-1) * mask).sum(0) / mask.sum(0)).numpy())


@torch.no_grad()
def compute_mean_states(network: Network, batches: Iterator[Batch], max_symbols: int) -> tuple[list[str], np.ndarray]:
    """Return the `max_symbols` most frequent input symbols, and each one's mean state before and after it.

    These are Elman's context and hidden units, concatenated. In a trained network the later state encodes only the next
    symbol, so it cannot distinguish a sentence-final noun from a sentence-final verb.
    """
    size = network.task.inputs.size
    sums, counts = torch.zeros(size, 2 * network.model.outputs), torch.zeros(size)
    for batch in batches:
        symbols, features = batch.inputs[:, 1:].flatten(), network(batch, stream("show")).model.features
        sums.index_add_(0, symbols, torch.cat([features[:, :-1], features[:, 1:]], dim=-1).flatten(0, 1))
        counts += symbols.bincount(minlength=size)
    frequent = counts.argsort(descending=True, stable=True)[: min(max_symbols, int(counts.count_nonzero()))]
    return network.task.inputs.spell(frequent), (sums[frequent] / counts[frequent, None]).numpy()
