"""Check a plug-in's network at the batch sizes and lengths of its trial, before training and after it."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import filterfalse
from typing import NamedTuple

import torch
from torch.autograd.graph import saved_tensors_hooks

from rnnbench.checks.agreement import FUSED_LENGTHS, find_fused_error, perturb_zero_weights
from rnnbench.checks.leaks import (
    Leak,
    caches_first_batch,
    find_leak,
    format_leak,
    is_step_loop,
    reads_ahead_in_training,
)
from rnnbench.data.streams import stream
from rnnbench.data.task import Task
from rnnbench.errors import InputError
from rnnbench.evaluation.scoring import get_batch_size, list_split_lengths
from rnnbench.execution.eager import Executor
from rnnbench.execution.memory import MemoryLimit, get_memory_limit
from rnnbench.model import Steps
from rnnbench.network import Network
from rnnbench.spec.setup import Setup
from rnnbench.states import find_opaque_objects
from rnnbench.store.result import FILE, Length

MAX_LENGTHS_PER_SPLIT = 6
MAX_EAGER_LENGTH = 256
"""Longer batches use the network's own executor. Shorter ones use the eager loop, which defines a cell's result."""
MAX_PREFLIGHT_LENGTH, MAX_PREFLIGHT_LOOP_LENGTH = 2048, 128
MIN_PREFLIGHT_TOKENS, MAX_PREFLIGHT_TOKENS = 2**9, 2**14
MAX_PREFLIGHT_MULTIPLICATIONS = 2**33
"""The limit for one forward pass, estimated as tokens times parameters."""


class SizeLimit(NamedTuple):
    """Bounds the time and memory of one forward pass of the check."""

    max_length: int
    max_tokens: int
    """The maximum of batch size times length."""


TRAINED_LIMIT = SizeLimit(max_length=2**13, max_tokens=2**15)


class BatchShape(NamedTuple):
    length: int
    batch_size: int
    file_split: str = ""
    """If set, the batch is the first one of the task's file for that split, with `length` as the window."""


def has_plugin_model(setup: Setup) -> bool:
    return any(part.sources for part in setup.model.walk())


def _select_lengths(lengths: Sequence[int]) -> list[int]:
    """Return at most `MAX_LENGTHS_PER_SPLIT` lengths: the two longest, and others evenly spaced from the shortest."""
    ordered = sorted(set(lengths))
    if len(ordered) <= MAX_LENGTHS_PER_SPLIT:
        return ordered
    spaced_count = MAX_LENGTHS_PER_SPLIT - 2
    return [*(ordered[index * (len(ordered) - 2) // spaced_count] for index in range(spaced_count)), *ordered[-2:]]


def _limit_shape(task: Task, shape: BatchShape, limit: SizeLimit) -> Iterator[BatchShape]:
    """Yield `shape` if within `limit`. Otherwise yield two smaller shapes, preserving its batch size and its length."""
    length = min(shape.length, limit.max_length, limit.max_tokens // 2)
    size = min(shape.batch_size, limit.max_tokens // 2)
    for max_length in (min(length, limit.max_tokens // size), length):
        if valid_length := next(filterfalse(task.refusal, range(max_length, 0, -1)), None):
            yield BatchShape(valid_length, min(size, limit.max_tokens // valid_length))


def _list_training_shapes(task: Task, setup: Setup, lengths: Sequence[int], limit: SizeLimit) -> list[BatchShape]:
    shapes = (BatchShape(length, setup.train.batch) for length in _select_lengths(lengths))
    return sorted({limited for shape in shapes for limited in _limit_shape(task, shape, limit)})


def _list_evaluation_shapes(
    task: Task, setup: Setup, test_lengths: Sequence[Length], limit: SizeLimit
) -> list[BatchShape]:
    validation = setup.train.validation
    shapes = set(_list_training_shapes(task, setup, setup.train.lengths[-1:], limit))
    for split, lengths, samples in (
        ("validate", list_split_lengths(task, "validate", validation.lengths or ()), validation.samples),
        ("test", test_lengths, setup.eval.samples),
    ):
        if FILE in lengths:
            shapes.add(BatchShape(setup.train.lengths[-1], 0, split))
        for length in _select_lengths([length for length in lengths if isinstance(length, int)]):
            full_size = min(samples, get_batch_size(length))
            for size in {full_size, samples % full_size or full_size}:  # the last batch may be smaller
                shapes.update(_limit_shape(task, BatchShape(length, size), limit))
    return sorted(shapes)


@torch.no_grad()
def _draw_steps(network: Network, shape: BatchShape, limit: SizeLimit, index: int) -> Steps:
    task, generator = network.task, stream("leaks", "batch", index)
    if shape.file_split:
        batch = next(iter(task.file(shape.file_split, shape.length) or ()))
        batch = batch.select(slice(max(2, limit.max_tokens // batch.inputs.shape[1])))
    else:
        batch = task.draw(shape.batch_size, shape.length, generator)
    step_count = network.count_padded_steps(batch)
    if shape.file_split:
        step_count = min(step_count, limit.max_length)
    steps = network.build_step_range(batch.to(network.device), generator, 0, step_count)
    return steps._replace(executor=Executor()) if shape.length <= MAX_EAGER_LENGTH else steps


def _requires_causality(network: Network) -> bool:
    return network.model.causal and (network.task.answers == "steps" or network.task.forecast)


def _describe_leak(leak: Leak, network: Network, shape: BatchShape) -> str:
    sizes = f"at batch size {shape.batch_size} and length {shape.length}"
    input_description = f"on the task's {shape.file_split} file" if shape.file_split else sizes
    return format_leak(leak, network.training, input_description, network.task.forecast)


def _find_cache_leak(setup: Setup, task: Task, limit: SizeLimit) -> str | None:
    """Return an error message if a newly built network keeps values of its first evaluation batch."""
    network = setup.build_network(task=task)
    with suppress(Exception):
        shape = next(_limit_shape(task, BatchShape(setup.train.lengths[-1], batch_size=3), limit))
        if caches_first_batch(network.model, _draw_steps(network.eval(), shape, limit, 0)):
            return _describe_leak(Leak.EARLIER_BATCHES, network, shape)
    return None


def _iter_training_leaks(network: Network, setup: Setup, limit: SizeLimit) -> Iterator[str | None]:
    """Yield an error message or None for each batch shape of training. The passes may update `network`'s buffers."""
    if not _requires_causality(network):
        return
    for shape in _list_training_shapes(network.task, setup, setup.train.lengths, limit):
        draw_steps, has_leak = partial(_draw_steps, network.train(), shape, limit), False
        # Gradients are enabled as in training, but no backward pass follows, so no activation is saved.
        with suppress(Exception), saved_tensors_hooks(lambda _: None, lambda packed: packed):
            has_leak = reads_ahead_in_training(network.model, draw_steps)
        yield _describe_leak(Leak.LATER_STEPS, network, shape) if has_leak else None


def _iter_evaluation_leaks(
    network: Network, setup: Setup, test_lengths: Sequence[Length], limit: SizeLimit
) -> Iterator[str | None]:
    """Yield an error message or None for each batch shape of validation and testing."""
    leaks = [leak for leak in Leak if leak is not Leak.LATER_STEPS or _requires_causality(network)]
    for shape in _list_evaluation_shapes(network.task, setup, test_lengths, limit):
        leak = None
        with suppress(Exception), torch.no_grad():  # the trial reports an exception in the model's code
            leak = find_leak(network.model, partial(_draw_steps, network.eval(), shape, limit), leaks)
        yield leak and _describe_leak(leak, network, shape)


@torch.no_grad()
def _find_carry_error(network: Network, steps: Steps) -> str | None:
    output = network.model.eval()(steps) if network.task.streams else None
    if output is not None and output.carry and (opaque := find_opaque_objects(output.state)):
        return (
            f"its state holds a {type(opaque[0]).__name__}, which cannot be carried from one window to the next. "
            "Use a tuple or a dataclass of tensors"
        )
    return None


def _list_fused_lengths(setup: Setup, task: Task) -> list[int]:
    """Return a training length, and a length above common chunk sizes if the trial uses such a length."""
    max_length, train_length = 2 * FUSED_LENGTHS[-1], setup.train.lengths[-1]
    test_length = max(setup.eval.lengths or [0]) if task.any_length else 0
    lengths = {min(length, max_length) for length in (train_length, max(train_length, test_length))}
    return sorted({next(filterfalse(task.refusal, range(length, 4 * max_length)), train_length) for length in lengths})


def iter_preflight_errors(setup: Setup) -> Iterator[str | None]:
    """Yield an error message or None for each check of the untrained network of `setup`, eagerly and on the CPU."""
    network = setup.build_network()
    perturb_zero_weights(network)
    for length in _list_fused_lengths(setup, network.task):
        batch = network.task.draw(2, length, stream("preflight"))
        steps = network.train().build_steps(batch, stream("preflight"))[0]
        for find_error in (partial(find_fused_error, network.model), partial(_find_carry_error, network)):
            message = None
            with suppress(Exception), MemoryLimit(get_memory_limit()):  # the trial reports an exception
                message = find_error(steps._replace(x=steps.x.detach()))
            yield message
    max_tokens = max(MAX_PREFLIGHT_MULTIPLICATIONS // network.count_parameters(), MIN_PREFLIGHT_TOKENS)
    max_length = MAX_PREFLIGHT_LOOP_LENGTH if is_step_loop(network.model) else MAX_PREFLIGHT_LENGTH
    limit = SizeLimit(max_length, min(max_tokens, MAX_PREFLIGHT_TOKENS))
    yield from _iter_training_leaks(network, setup, limit)
    test_lengths = list_split_lengths(network.task, "test", setup.eval.lengths or ())
    yield from _iter_evaluation_leaks(network, setup, test_lengths, limit)
    yield _find_cache_leak(setup, network.task, limit)


def require_no_leaks(network: Network, setup: Setup, test_lengths: Sequence[Length]) -> None:
    """Raise InputError if a plug-in model leaks with its trained weights, in validation or at `test_lengths`."""
    if has_plugin_model(setup):
        for message in filter(None, _iter_evaluation_leaks(network, setup, test_lengths, TRAINED_LIMIT)):
            raise InputError(f"With its trained weights, {setup.model.name} would give false scores: {message}.")
