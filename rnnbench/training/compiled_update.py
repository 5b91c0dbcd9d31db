"""The forward and backward pass of a whole network, as recorded kernel calls.

The recurrence runs in one compiled loop. The layers after it, the read-out and the loss run in a second one, on the
scored steps alone. Autograd runs only for a part that needs it: an `nn.Embedding`, a learned initial state, dropout,
or a loss over whole sequences.
"""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rnnbench.cell import Stages
from rnnbench.compiler.cpu.backend import CpuBackend
from rnnbench.compiler.cpu.capture import CapturedPass, PassRecorder
from rnnbench.compiler.errors import OutOfRange, Unsupported
from rnnbench.compiler.frontend.complex_numbers import as_real
from rnnbench.compiler.frontend.gradients import backpropagate
from rnnbench.data.spaces import Symbols
from rnnbench.data.task import Batch
from rnnbench.evaluation.accumulator import is_stepwise
from rnnbench.execution.audit import Results, find_mismatch
from rnnbench.execution.cell_scan import CellScan
from rnnbench.execution.compiled import CompilingExecutor
from rnnbench.execution.eager import Executor, Inputs, compute_step_scalars
from rnnbench.model import Output
from rnnbench.network import Network
from rnnbench.states import refill, tensors_in
from rnnbench.training.compiled_stages import CompiledHead, EmbeddingLookup, HeadResult, ScoredAnswers
from rnnbench.training.flat_parameters import FlatParameters
from rnnbench.training.objective import PassResult, compute_example_losses, compute_objective


class BatchLayout(NamedTuple):
    """What a pass needs of `batch` that does not depend on the weights."""

    batch: Batch
    shape: tuple[int, int]
    """(batch, time)"""
    indices: np.ndarray | None
    """Each step's row of the look-up table, if the input is looked up."""
    answers: ScoredAnswers | None


class CompiledUpdate:
    """Computes the gradients of `network`, whose model has these `stages`, into `flat.gradient`."""

    def __init__(self, network: Network, stages: Stages, flat: FlatParameters) -> None:
        assert isinstance(network.executor, CompilingExecutor)
        self.network, self.stages, self.flat, self.executor = network, stages, flat, network.executor
        task, options = network.task, network.options
        has_one_hot_steps = type(task.inputs) is Symbols and not (
            network.embedding or options.feedback or task.answer_cue
        )
        is_lookup = has_one_hot_steps and not stages.cell.defines("start")
        self._lookup = EmbeddingLookup(network, stages.embed, flat) if is_lookup else None
        self._head = (
            CompiledHead(network, stages.finish, flat) if is_stepwise(task.targets) and not options.dropout else None
        )
        self._recorder = PassRecorder(flat.gradient_views)
        self._scan: CellScan | None = None
        self._is_unsupported = False

    def lay_out_batch(self, batch: Batch) -> BatchLayout | None:
        """Return the layout of `batch`, or None if it needs the general path: its examples differ in state size."""
        network, cell = self.network, self.stages.cell
        if self._is_unsupported:
            return None
        step_counts, step_count = set(network.count_example_steps(batch)), network.count_padded_steps(batch)
        if step_counts != {step_count} and len(set(map(cell.state_size, {step_count, *step_counts}))) > 1:
            return None
        indices = self._lookup.index_steps(batch, step_count) if self._lookup and network.is_aligned(batch) else None
        answers = self._head.select_answers(batch, step_count) if self._head else None
        return BatchLayout(batch, (batch.inputs.shape[0], step_count), indices, answers)

    def compute_gradients(
        self, layout: BatchLayout, make_generator: Callable[[], torch.Generator], carried: list[Tensor] | None
    ) -> PassResult | None:
        """Return `run_pass` on `layout`, after an audit if one is due, or None if the batch needs the general path."""
        executor = self.executor
        if self._is_unsupported:
            return None
        try:
            self.flat.restore_addresses()
            if self not in executor.audited:
                executor.run_audit(lambda: self._find_mismatch(layout, make_generator, carried))
            result = self.run_pass(layout, make_generator(), carried)
        except OutOfRange:
            return None
        except Unsupported:  # the general path compiles each cell separately, and reports those that it cannot
            self._is_unsupported = True
            return None
        if result:
            executor.used_methods |= {"compiled", "compiled_update"}
        return result

    def _find_mismatch(
        self, layout: BatchLayout, make_generator: Callable[[], torch.Generator], carried: list[Tensor] | None
    ) -> str | None:
        network, batch, scored = self.network, layout.batch, self.network.task.scored(layout.batch)
        sources = {name: parameter for name, parameter in network.named_parameters() if parameter.requires_grad}

        def name_results(logits: Tensor, gradients: Iterable[Tensor | None]) -> Results:
            results = {"its output": logits[scored] if self._head else logits}
            for (name, parameter), gradient in zip(sources.items(), gradients, strict=True):
                results[f"the gradient of {name}"] = torch.zeros_like(parameter) if gradient is None else gradient
            return results

        def run_eager() -> Results:
            with torch.random.fork_rng(devices=[]):
                total, _, (logits, _) = compute_objective(network, batch, make_generator(), carried)
            return name_results(logits, backpropagate([total], [torch.ones(())], list(sources.values())))

        with torch.random.fork_rng(devices=[]):
            result = self.run_pass(layout, make_generator(), carried)
        if not result:
            return None
        self.executor.audited.add(self)
        actual = name_results(result.get_logits(), (parameter.grad for parameter in sources.values()))
        network.executor = Executor()
        try:
            return find_mismatch(lambda: actual, run_eager, sources)
        finally:
            network.executor = self.executor

    def run_pass(
        self, layout: BatchLayout, generator: torch.Generator, carried: list[Tensor] | None
    ) -> PassResult | None:
        """Set each parameter's `grad` for `layout`. Return None if its steps cannot all be saved.

        May raise Unsupported or OutOfRange. `carried` is the state after the previous batch of a stream.
        """
        (embed, cell, *_), (batch, shape, indices, answers), x = self.stages, layout, None
        if indices is None:
            steps = self.network.build_step_range(batch, generator, 0, shape[1])
            x, state = steps.x if embed is None else embed(steps.x), cell.start(steps)
        else:
            state = cell.initial_state(*shape, generator)
        if carried is not None and batch.continues:
            state = refill(state, iter(carried[len(carried) - len(tensors_in(state)) :]))
        tensors = list(map(as_real, tensors_in(state)))
        if not (loop := self._get_loop_pass(shape, x, state, tensors)):
            return None
        if x is not None:
            loop.tensors["input", 0].copy_(x.detach())
        elif self._lookup and indices is not None:
            self._lookup.write_input(indices, loop)
        for index, tensor in enumerate(tensors):
            loop.tensors["state", index].copy_(tensor.detach() if tensor.requires_grad else tensor)
        loop.replay_forward()
        self.flat.zero_gradient()
        head_result = self._head.run_pass(batch, answers, loop) if self._head and answers else None
        loss, get_logits, reached = head_result or self._run_autograd_head(batch, loop)
        loop.replay_backward()
        reached |= loop.reached_weights | self._backpropagate_arguments(x, tensors, loop)
        if self._lookup and indices is not None and ("grad_input", 0) in loop.gradient_ports:
            reached |= self._lookup.add_gradients(indices, loop)
        self.flat.assign_gradients(reached)
        return PassResult(
            loss, get_logits, self._carry_state(loop, len(tensors)) if self.network.task.streams else None
        )

    def _get_loop_pass(
        self, shape: tuple[int, int], x: Tensor | None, state: Any, tensors: list[Tensor]
    ) -> CapturedPass | None:
        embed, cell, *_ = self.stages
        x_requires_grad = embed is not None if x is None else x.requires_grad
        key = shape, x_requires_grad, *[(tensor.shape, tensor.requires_grad) for tensor in tensors]
        if key not in self._recorder.passes:
            if x is None:
                width = self.network.channels if embed is None else embed.out_features
                x = torch.zeros(*shape, width, requires_grad=x_requires_grad)
            with self.executor.guard_compilation():
                if cell.noise(state, torch.Generator()) is not None or compute_step_scalars(cell, state):
                    raise Unsupported("it has noise, a log-probability, diagnostics or auxiliary losses")
                scan = self._scan = self._scan or CellScan(cell, Inputs(x), state)
                segment = scan.prepare_segment([x], tensors, CpuBackend.for_batch(len(x), scan.weight_count))
                options = self.executor.get_run_options()
                self._recorder.record_pass(key, segment, [x], tensors, options, self.network.task.streams)
        return self._recorder.passes[key]

    def _run_autograd_head(self, batch: Batch, loop: CapturedPass) -> HeadResult:
        features = loop.tensors["output", 0].detach().requires_grad_()
        logits = self.network.read_out_answers(Output(self.stages.finish(features)), batch)
        loss = compute_example_losses(self.network.task, logits, batch).sum()
        *gradients, feature_gradient = backpropagate([loss], [torch.ones(())], [*self.flat.parameters, features])
        loop.tensors["grad_output", 0].copy_(feature_gradient)
        return HeadResult(loss.item(), logits.detach, self.flat.add_gradients(gradients))

    def _backpropagate_arguments(self, x: Tensor | None, state: list[Tensor], loop: CapturedPass) -> frozenset[int]:
        """Add the gradients of the parameters that `x` and the initial `state` depend on, and return their ids."""
        arguments = {port: state[port[1]] if port[0] == "grad_state" else x for port in loop.gradient_ports}
        if not (results := {port: tensor for port, tensor in arguments.items() if tensor is not None}):
            return frozenset()
        seeds = [loop.tensors[port] for port in results]
        return self.flat.add_gradients(backpropagate(list(results.values()), seeds, self.flat.parameters))

    def _carry_state(self, loop: CapturedPass, tensor_count: int) -> list[Tensor]:
        assert self._scan
        tensors = [loop.tensors.get(("next", index), loop.tensors["state", index]) for index in range(tensor_count)]
        return self.stages.carry(self._scan.unflatten_state(tensors), loop.step_count)
