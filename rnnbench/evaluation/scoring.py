"""Score a network, or the input-independent baseline, on batches of examples."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from rnnbench.data.streams import seed_global_generators, stream
from rnnbench.data.task import Batch, Task
from rnnbench.evaluation.accumulator import MetricAccumulator, PositionAccuracy, is_stepwise
from rnnbench.evaluation.state_size import StateSize
from rnnbench.evaluation.windows import Inference
from rnnbench.model import at_steps
from rnnbench.network import Network
from rnnbench.spec.schema import Train
from rnnbench.store.result import FILE, Length

FITTING_LENGTH = 256
FITTING_STEPS = 2**14
"""The baseline is fitted to this many positions at a time."""
CHUNK_STEPS = 16_384
"""Input steps in one batch of evaluation. Changing it changes every test example."""
BASELINE_SAMPLE_FACTOR = 64
"""The baseline is scored on this many times the model's examples, so its standard error is an eighth of the model's."""
MAX_BASELINE_STEPS = 2**19
SUFFICIENT_BASELINE_ANSWERS = 2**16


def list_split_lengths(task: Task, split: str, lengths: Sequence[int]) -> list[Length]:
    selected_lengths: list[Length] = list(lengths) if task.any_length else []
    return selected_lengths if task.file(split, 1) is None else [*selected_lengths, FILE]


def get_batch_size(length: int) -> int:
    return min(max(CHUNK_STEPS // length, 16), 256)


def iter_examples(task: Task, seed: int, split: str, length: Length, samples: int, window: int = 1) -> Iterator[Batch]:
    """Yield `samples` examples of `split` at `length`, the same for every model. `FILE` yields the entire file."""
    if length == FILE:
        yield from task.file(split, window) or ()
        return
    batch_size = get_batch_size(length)
    for start in range(0, samples, batch_size):
        yield _draw_batch(task, min(batch_size, samples - start), length, (seed, split, length, start))


def _draw_batch(task: Task, count: int, length: int, key: tuple[int | str, ...]) -> Batch:
    seed_global_generators(torch.device("cpu"), *key, "task")  # a plug-in may draw from those too
    return task.draw(count, length, stream(*key))


def iter_baseline_examples(
    task: Task, seed: int, split: str, length: Length, samples: int, window: int
) -> Iterator[Batch]:
    """Yield at least `samples` examples, then more until the baseline's variance or cost reaches its limit."""
    if length == FILE:
        yield from iter_examples(task, seed, split, length, samples, window)
        return
    max_examples = max(samples, min(BASELINE_SAMPLE_FACTOR * samples, MAX_BASELINE_STEPS // length))
    example_count = answer_count = 0
    for batch in iter_examples(task, seed, split, length, max_examples):
        example_count, answer_count = example_count + len(batch.inputs), answer_count + int(task.scored(batch).sum())
        yield batch
        del batch  # before the next is drawn
        if example_count >= samples and answer_count >= SUFFICIENT_BASELINE_ANSWERS:
            return


class Evaluation(NamedTuple):
    values: dict[str, float]
    state_bytes: int | None
    examples: int
    by_position: list[tuple[int, int, float]] | None
    seconds_per_token: float


@torch.no_grad()
def score_network(network: Network, batches: Iterable[Batch], key: tuple[int | str, ...]) -> Evaluation:
    """Return the metrics and costs of `network` on `batches`. `key` seeds the model's random generators."""
    task, state_size, was_training = network.task, StateSize(network), network.training
    # A stream's windows begin at arbitrary offsets, so accuracy by position is undefined.
    has_positions = task.answers == "steps" and is_stepwise(task.targets) and not task.streams
    positions = PositionAccuracy() if has_positions else None
    accumulator, carried, seconds, tokens, index = MetricAccumulator(task, positions), None, 0.0, 0, 0
    node_accumulator = MetricAccumulator(task)
    network.eval()
    for batch in batches:
        batch = batch.to(network.device)
        seed_global_generators(network.device, *key, index)
        inference = Inference(network, batch, stream(*key, index, "model"), carried)
        accumulator.add_chunks(inference.iter_logits(), batch)
        if nodes := network.read_out_nodes(inference.output, batch):
            node_accumulator.add(*nodes)
        carried = inference.output.carry() if inference.output.carry and task.streams else None
        state_size.add(batch, inference.output)
        seconds, tokens, index = seconds + inference.seconds, tokens + network.count_tokens(batch), index + 1
        del batch, inference, nodes  # before the next is drawn, which `enumerate` would prevent
    network.train(was_training)
    spans = positions.list_spans() if positions else None
    values = accumulator.compute_means()
    if node_accumulator.counts:
        values["node_accuracy"] = node_accumulator.compute_means()["accuracy"]
    return Evaluation(values, state_size.bytes, accumulator.counts["exact"], spans, seconds / max(1, tokens))


def score_validation_set(network: Network, train: Train, seed: int) -> dict[Length, dict[str, float]]:
    scores = {}
    for length in list_split_lengths(network.task, "validate", train.validation.lengths or ()):
        batches = iter_examples(network.task, seed, "validate", length, train.validation.samples, train.lengths[-1])
        scores[length] = score_network(network, batches, (seed, "validate", length)).values
    return scores


def _fit_constant_predictions(task: Task, seed: int, length: int) -> list[Tensor]:
    """Return two input-independent predictions fitted at `length`: one shared by all steps, and one per step."""
    batch = _draw_batch(task, min(max(16 * CHUNK_STEPS // length, 16), 1024), length, (seed, "baseline", length))
    space, targets, scored = task.targets, batch.targets, task.scored(batch)
    pooled = space.guess(targets.flatten(0, 1).unsqueeze(1), scored.reshape(-1, 1))
    steps = FITTING_STEPS if is_stepwise(space) else targets.shape[1]
    return [pooled, torch.cat(list(map(space.guess, targets.split(steps, 1), scored.split(steps, 1))), 1)]


def score_baseline(task: Task, seed: int, length: Length, batches: Iterable[Batch]) -> float:
    return compute_baseline_metrics(task, seed, length, batches)[task.metric.name]


def compute_baseline_metrics(task: Task, seed: int, length: Length, batches: Iterable[Batch]) -> dict[str, float]:
    """Return the metrics on `batches` of the better of two input-independent predictions."""
    predictions = _fit_constant_predictions(task, seed, FITTING_LENGTH if length == FILE else length)
    accumulators = [MetricAccumulator(task) for _ in predictions]
    for batch in batches:
        count, answers = batch.targets.shape[:2]
        for logits, accumulator in zip(predictions, accumulators, strict=True):
            outputs = logits if logits.shape[1] in (1, answers) else at_steps(logits, torch.arange(answers)[None])
            accumulator.add(outputs.expand(count, answers, -1), batch)
        del batch  # before the next is drawn

    def get_rank(means: dict[str, float]) -> float:
        return task.metric.rank(score) if math.isfinite(score := means[task.metric.name]) else -math.inf

    return max((accumulator.compute_means() for accumulator in accumulators), key=get_rank)
