"""How well a linear probe of the state after the last input step recovers each earlier input."""

from collections.abc import Iterator
from itertools import accumulate, chain
from statistics import fmean
from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from rnnbench.analysis.linear_probe import LinearProbe
from rnnbench.cell import Unrolled
from rnnbench.data.spaces import Bits, Fields, Space, Symbols
from rnnbench.data.streams import seed_global_generators, stream
from rnnbench.data.task import Batch
from rnnbench.errors import Refused
from rnnbench.model import Output, Window
from rnnbench.network import Network
from rnnbench.states import tensors_in

TRAIN_SEQUENCES, TEST_SEQUENCES = 4096, 2048
MIN_SEQUENCES = 16
MAX_FEATURES = 1024
"""A larger state is projected to this width, which bounds the time and memory of the fit."""
MAX_BATCH_SIZE, MAX_BATCH_STEPS = 256, 2**17
Source = Literal["state", "output"]


class MemoryCurve(NamedTuple):
    scores: list[float]
    chance: list[float]
    source: Source
    state_size: int

    @property
    def capacity(self) -> float:
        pairs = zip(self.scores, self.chance, strict=True)
        return sum((score - chance) / (1 - chance) for score, chance in pairs if chance < 1)


def is_categorical(space: Space) -> bool:
    return isinstance(space, Symbols | Fields | Bits)


def count_train_sequences(batch: Batch) -> int:
    """Return how many rows of `batch` the probe is fitted to. The other rows are held out."""
    return len(batch.inputs) - min(len(batch.inputs) // 2, TEST_SEQUENCES)


def sample_distinct_sequences(network: Network, length: int, step_count: int | None = None) -> Batch:
    """Return sequences of `step_count` independent steps: by default the median for the task's examples of `length`.

    Each step is shuffled across those examples, or else the probe could infer a forgotten input from correlated ones.
    No two sequences are equal, or else it could memorise a training sequence that is also a test sequence.
    """
    task, generator = network.task, stream("probe", length)
    seed_global_generators(torch.device("cpu"), "probe", length)
    batch = task.draw(TRAIN_SEQUENCES + TEST_SEQUENCES, length, generator)
    lengths = task.input_lengths(batch)
    needs_trees = network.model.needs_trees  # a prefix has no parse tree
    step_count = step_count or int(lengths.mode().values if needs_trees else lengths.median())
    rows = (lengths == step_count if needs_trees else lengths >= step_count).nonzero()[:, 0]
    if not len(rows):
        raise Refused(f"no example has {step_count} steps. The longest has {int(lengths.max())}, so lower --length.")
    steps = batch.inputs[:, :step_count].unbind(1)
    inputs = torch.stack([values[rows[torch.randperm(len(rows), generator=generator)]] for values in steps], dim=1)
    distinct = torch.tensor(list({values.numpy().tobytes(): index for index, values in enumerate(inputs)}.values()))
    distinct = distinct[torch.randperm(len(distinct), generator=generator)]  # frequent sequences came first
    inputs, rows = inputs[distinct], rows[distinct]
    answer_count = step_count if task.answers == "steps" else int(task.answer_lengths(batch).median())
    return Batch(
        inputs,
        inputs.roll(-1, 1) if task.forecast else batch.targets[rows, :answer_count],  # only a forecast's are fed back
        scored=None if batch.scored is None else batch.scored[rows, :answer_count],
        trees=batch.trees and [batch.trees[row] for row in rows.tolist()],
        extra_inputs={name: values[rows] for name, values in batch.extra_inputs.items()},
    )


def run_input_steps(network: Network, batch: Batch, generator: torch.Generator) -> Output:
    """Return the output after the last input step of `batch`, from a state that is sized for the full example."""
    model, total = network.model, network.count_padded_steps(batch)
    # A decoder has no state before its first step.
    stop = int(network.get_first_answer_step(batch)) + 1 if model.answers_after else batch.inputs.shape[1]
    steps, window = network.build_step_range(batch, generator, 0, stop), Window(total)
    if isinstance(model, Unrolled):
        window.states[model] = model.cell.start(network.build_step_range(batch, generator, 0, total))
    resumes = isinstance(model, Unrolled) or model.resumes([total])
    output: Output = model(steps._replace(window=window if resumes else None, wants_contents=True))
    return output


def _flatten_state(state: object, batch_size: int) -> list[Tensor]:
    """Return the tensors of `state` as (batch, values), the smallest first, or [] unless all are batch-first."""
    tensors = list({id(tensor): tensor for tensor in tensors_in(state)}.values())
    if any(tensor.shape[:1] != (batch_size,) for tensor in tensors):
        return []
    parts = []
    for tensor in (tensor.to_dense() for tensor in tensors):
        # A broadcast axis repeats its values, and its size may depend on the batch.
        tensor = tensor[:, *(slice(None if stride else 1) for stride in tensor.stride()[1:])]
        parts.append((torch.view_as_real(tensor) if tensor.is_complex() else tensor).reshape(batch_size, -1).float())
    return sorted(parts, key=Tensor.numel)


def _iter_states(network: Network, batch: Batch) -> Iterator[tuple[Source, list[Tensor]]]:
    batch_size = min(max(MAX_BATCH_STEPS // batch.inputs.shape[1], 16), MAX_BATCH_SIZE)
    for start in range(0, len(batch.inputs), batch_size):
        seed_global_generators(network.device, "probe", start)
        output = run_input_steps(
            network, batch.select(slice(start, start + batch_size)), stream("probe", "model", start)
        )
        parts = _flatten_state(output.state, len(output.features))
        yield ("state", parts) if parts else ("output", [output.features[:, -1].float()])


def _concatenate_finite(parts: list[Tensor]) -> Tensor:
    return torch.cat(parts, dim=1).nan_to_num(0, 0, 0)


class _CountSketch:
    """A linear map to `MAX_FEATURES` values: the first `exact_count`, then randomly signed sums of the others."""

    def __init__(self, sample: Tensor, exact_count: int) -> None:
        self.exact_count, sample = exact_count, sample[:, exact_count:]
        generator, width = stream("probe", "sketch"), sample.shape[1]
        self.mean, deviation = sample.mean(0), sample.double().std(0)
        signs = 2 * torch.randint(2, (width,), generator=generator) - 1
        # The floor keeps the rounding error of a nearly constant value from being amplified.
        self.weights = (signs / (deviation + 0.01 * deviation.mean())).float().nan_to_num(0, 1, -1)
        self.order = torch.randperm(width, generator=generator)

    def __call__(self, values: Tensor) -> Tensor:
        (exact, others), sum_count = values.tensor_split([self.exact_count], dim=1), MAX_FEATURES - self.exact_count
        shuffled = ((others - self.mean) * self.weights).gather(1, self.order.expand_as(others))
        sums = F.pad(shuffled, (0, -len(self.order) % sum_count)).view(len(values), -1, sum_count).sum(1)
        return torch.cat([exact, sums], dim=1)


def _score_step(probe: LinearProbe, space: Space, values: Tensor) -> tuple[float, float]:
    """Return the score and chance level for one step's `values`, averaged over their fields, bits or channels."""
    if is_categorical(space):
        accuracies, chances = zip(*map(probe.score_classes, values.reshape(len(values), -1).T), strict=True)
        return fmean(accuracies), fmean(chances)
    scores = [score for score in map(probe.score_reals, space.encode(values[:, None])[:, 0].T) if score is not None]
    return fmean(scores or [0]), 0


@torch.no_grad()
def compute_memory_curve(network: Network, batch: Batch) -> MemoryCurve:
    """Return the curve of `network` on `batch`, a result of `sample_distinct_sequences`. May raise Refused."""
    states, train_count = _iter_states(network, batch), count_train_sequences(batch)
    if len(batch.inputs) < MIN_SEQUENCES:
        raise Refused(
            f"the task gave {len(batch.inputs)} distinct inputs of this length, and a probe needs at least "
            f"{MIN_SEQUENCES}. Choose another --length."
        )
    source, first = next(states)
    cumulative_sizes = list(accumulate(part.shape[1] for part in first))
    if not (state_size := cumulative_sizes[-1]):
        raise Refused("it has no state, so it remembers no input.")
    # Small tensors, such as a controller's state, would be lost in sums with a large memory.
    exact_count = max(size for size in [0, *cumulative_sizes] if size <= MAX_FEATURES // 2)
    sketch = _CountSketch(_concatenate_finite(first)[:train_count], exact_count) if state_size > MAX_FEATURES else None
    features = []
    for _, parts in chain([(source, first)], states):
        if (values := _concatenate_finite(parts)).shape[1] != state_size:
            raise Refused(
                f"its state has {state_size} values in one batch and {values.shape[1]} in another of the "
                "same length. A linear probe needs one layout: pad the state to a size that depends only on the length."
            )
        features.append(sketch(values) if sketch else values)
    probe = LinearProbe(torch.cat(features), train_count)
    results = [_score_step(probe, network.task.inputs, values) for values in reversed(batch.inputs.unbind(1))]
    return MemoryCurve([score for score, _ in results], [chance for _, chance in results], source, state_size)
