"""The stages of a compiled update before and after the recurrence: the embedding look-up, and the head."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from rnnbench.compiler.cpu.backend import CpuBackend
from rnnbench.compiler.cpu.capture import CapturedPass, PassRecorder
from rnnbench.compiler.frontend.graph import Tensors
from rnnbench.compiler.scan import Scan
from rnnbench.data.task import Batch
from rnnbench.model import Output
from rnnbench.network import Network
from rnnbench.training.flat_parameters import FlatParameters

HEAD_LANES = 16
ROW_COUNT_BITS = 4
"""The head's row count is rounded up to this many significant bits, which bounds the number of recordings."""


class EmbeddingLookup:
    """Replaces the product of one-hot steps with `embed` by a look-up. Without `embed`, it writes the one-hot steps."""

    def __init__(self, network: Network, embed: nn.Linear | None, flat: FlatParameters) -> None:
        self.network, self._mark_indices = network, dict[tuple[int, int], np.ndarray]()
        self._table = np.eye(network.channels, embed.out_features if embed else None, dtype=np.float32)
        parameters = [embed.weight, embed.bias] if embed else []
        self._weights = [parameter.detach().numpy().T for parameter in parameters]
        self._gradients = {id(p): flat.gradient_views[id(p)].numpy().T for p in parameters if p.requires_grad}

    def index_steps(self, batch: Batch, step_count: int) -> np.ndarray | None:
        """Return the active channel of each step of `batch`, flattened, or None if a symbol is out of range."""
        symbols = batch.inputs.numpy()
        if (key := (symbols.shape[1], step_count)) not in self._mark_indices:  # the marks depend on the shape alone
            marks = self.network.build_step_range(batch, torch.Generator(), 0, step_count).x[0, key[0] :]
            self._mark_indices[key] = marks.argmax(-1).numpy()
        indices = np.empty((len(symbols), step_count), np.int64)
        indices[:, : key[0]], indices[:, key[0] :] = symbols, self._mark_indices[key]
        is_valid = indices[:, : key[0]].view(np.uint64).max(initial=0) < self.network.task.inputs.size
        return indices.ravel() if is_valid else None

    def write_input(self, indices: np.ndarray, loop: CapturedPass) -> None:
        if self._weights:
            np.add(self._weights[0], self._weights[1], out=self._table)
        self._table.take(indices, 0, loop.rows["input", 0], "clip")

    def add_gradients(self, indices: np.ndarray, loop: CapturedPass) -> frozenset[int]:
        """Add the gradients of `embed` that follow from those of the input of `loop`. Return its parameters' ids."""
        loop.get_scatter(self._table, ("grad_input", 0)).sum_rows(indices)
        for gradient in self._gradients.values():
            gradient += self._table if gradient.ndim == 2 else self._table.sum(0)
        return frozenset(self._gradients)


class ScoredAnswers(NamedTuple):
    """All but `indices` are padded to the row count of a recorded pass."""

    indices: np.ndarray
    """Into the flattened (batch, answers)."""
    rows: np.ndarray
    """Into the flattened (batch, time)."""
    targets: np.ndarray
    weights: np.ndarray
    """Each answer's weight in the loss."""


class HeadResult(NamedTuple):
    loss: float
    get_logits: Callable[[], Tensor]
    reached: frozenset[int]
    """The ids of the parameters that have got a gradient."""


class CompiledHead:
    """`finish`, the readout and the loss as one stateless step, whose examples are the scored answers of a batch."""

    def __init__(self, network: Network, finish: Callable[[Tensor], Tensor], flat: FlatParameters) -> None:
        self.network, self._finish = network, finish
        self._scan, self.recorder = Scan(self._run_step), PassRecorder(flat.gradient_views)

    def _run_step(self, inputs: Tensors, _: Tensors) -> tuple[list[Tensor], list[Tensor]]:
        features, targets = (tensor.unsqueeze(1) for tensor in inputs)
        logits = self.network.read_out(Output(self._finish(features)), None)
        return [self.network.task.targets.loss(logits, targets).squeeze(1), logits.squeeze(1).detach()], []

    def select_answers(self, batch: Batch, step_count: int) -> ScoredAnswers | None:
        """Return the scored answers of `batch`, which has `step_count` steps, or None if it has none."""
        targets = batch.targets.numpy()
        (answers,), answer_count = self.network.task.scored(batch).numpy().ravel().nonzero(), targets.shape[1]
        if not (count := len(answers)):
            return None
        unit = HEAD_LANES << max(0, math.ceil(count / HEAD_LANES).bit_length() - ROW_COUNT_BITS)
        padded = np.concatenate([answers, answers[:1].repeat(-count % unit)])  # a real row cannot cause a new NaN
        examples, first_answer = padded // answer_count, self.network.get_first_answer_step(batch)
        offsets = first_answer if isinstance(first_answer, int) else first_answer.numpy()[examples, 0]
        weights = np.zeros(len(padded), np.float32)
        weights[:count] = 1 / count
        rows = padded + examples * (step_count - answer_count) + offsets
        return ScoredAnswers(answers, rows, targets.reshape(-1, *targets.shape[2:]).take(padded, 0), weights)

    def _get_pass(self, width: int, targets: np.ndarray) -> CapturedPass | None:
        if (shape := (HEAD_LANES, len(targets) // HEAD_LANES)) not in self.recorder.passes:
            executor: Any = self.network.executor
            with executor.guard_compilation(), torch.enable_grad():
                dtype = torch.float32 if targets.dtype.kind == "f" else torch.int64
                inputs = [
                    torch.zeros(*shape, width, requires_grad=True),
                    torch.zeros(*shape, *targets.shape[1:], dtype=dtype),
                ]
                segment = self._scan.prepare_segment(inputs, [], CpuBackend(HEAD_LANES))
                self.recorder.record_pass(shape, segment, inputs, [], executor.get_run_options(), returns_state=False)
        return self.recorder.passes[shape]

    def run_pass(self, batch: Batch, answers: ScoredAnswers, loop: CapturedPass) -> HeadResult | None:
        """Write `loop`'s output gradient and accumulate weight gradients. Return None if no pass fits `answers`."""
        features, count = loop.rows["output", 0], len(answers.indices)
        if not (head := self._get_pass(features.shape[1], answers.targets)):
            return None
        features.take(answers.rows, 0, head.rows["input", 0], "clip")
        head.rows["input", 1][:], head.rows["grad_output", 0][:] = answers.targets, answers.weights
        head.replay_forward()
        head.replay_backward()
        head.get_scatter(loop.rows["grad_output", 0], ("grad_input", 0)).sum_rows(answers.rows[:count])

        def get_logits() -> Tensor:
            logits = torch.zeros(*batch.targets.shape[:2], self.network.task.targets.size)
            logits.flatten(0, 1).numpy()[answers.indices] = head.rows["output", 1][:count]
            return logits

        return HeadResult(float(head.rows["output", 0].dot(answers.weights)), get_logits, head.reached_weights)
