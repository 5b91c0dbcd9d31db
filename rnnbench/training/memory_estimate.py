"""Estimate the memory of training and evaluation, to reject a trial that exceeds the limit before it starts.

Growth at short lengths may not continue, as in a model that works in chunks. So an extrapolation is accepted only if it
fits in memory. Otherwise longer lengths are measured, and only a lower bound refuses a trial.
"""

import math
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from itertools import pairwise
from weakref import WeakSet

import psutil
import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from rnnbench.cell import Unrolled
from rnnbench.data.streams import stream
from rnnbench.data.task import Batch
from rnnbench.errors import TooLarge
from rnnbench.evaluation.accumulator import needs_all_logits
from rnnbench.evaluation.scoring import get_batch_size
from rnnbench.evaluation.windows import get_window_steps, runs_in_windows
from rnnbench.execution.memory import (
    MIN_WEIGHT_COPIES,
    MemoryLimit,
    get_free_memory,
    get_memory_limit,
    is_out_of_memory,
)
from rnnbench.formatting import format_bytes
from rnnbench.model import measure_state_bytes
from rnnbench.network import Network
from rnnbench.spec.setup import Setup
from rnnbench.states import tensors_in
from rnnbench.training.device import select_device
from rnnbench.training.executors import build_executor

SHORT_PROBE_LENGTH, MAX_PROBE_LENGTH = 40, 2048
"""The first two probes are at most the former and half of it, at which automatic slot counts differ."""
TEMPORARY_FACTOR = 8
"""`MemoryLimit` also counts temporary tensors, at four bytes per element, so its limit must be this much larger."""
SAMPLE_INTERVAL_SECONDS, SAMPLING_MARGIN = 0.01, 1.25
"""The margin allows for a peak between two samples of the resident memory."""


def extrapolate_bytes(samples: Mapping[int, float], length: int, min_exponent: int = 0, max_exponent: int = 3) -> float:
    """Return the bytes at `length`, from a power law through the last two `samples`, which map lengths to bytes."""
    *shorter, last = sorted(samples)
    exponent = math.log(max(1, samples[last]) / max(1, samples[shorter[-1]]), last / shorter[-1]) if shorter else 1
    return float(samples[last] * (length / last) ** min(max(exponent, min_exponent), max_exponent))


def _try_measure(measure: Callable[[], float]) -> float:
    """Return `measure()`, infinity if it runs out of memory, or 0 after any other error, which the trial reports."""
    try:
        return measure()
    except Exception as error:
        return math.inf if is_out_of_memory(error) else 0


def _draw_example(network: Network, length: int, max_bytes: float) -> Batch:
    with MemoryLimit(TEMPORARY_FACTOR * max_bytes, per_tensor=True):
        return network.task.draw(1, length, stream("probe"))


def _count_initial_state_bytes(model: Unrolled, step_count: int, max_bytes: float) -> float:
    with MemoryLimit(TEMPORARY_FACTOR * max_bytes, per_tensor=True):
        tensors = tensors_in(model.cell.initial_state(1, step_count, stream("probe")))
    byte_counts = {tensor.data_ptr(): min(tensor.nbytes, tensor.untyped_storage().nbytes()) for tensor in tensors}
    return sum(byte_counts.values())


@torch.no_grad()
def _count_static_bytes(network: Network, example: Batch, batch_size: int, max_bytes: float, training: bool) -> float:
    """Return the bytes of the inputs, features, logits and initial state of a batch like `example`, without a pass."""
    model, step_count, answer_count = network.model, network.count_tokens(example), example.targets.shape[1]
    # A single feature vector is broadcast over the steps, but its gradient is not.
    element_count = 0 if model.one_vector and not training else step_count * model.outputs
    if windowed := not training and runs_in_windows(network, [step_count] * batch_size):
        element_count = get_window_steps(network, batch_size) // 2 * model.outputs
    if not windowed or needs_all_logits(network.task):
        element_count += answer_count * network.task.targets.size
    # The cells of an encoder and a decoder each see only their part of the steps.
    cell_steps = min(example.inputs.shape[1], answer_count) if model.answers_after else step_count
    state_sizes = [
        _try_measure(partial(_count_initial_state_bytes, module, cell_steps, max_bytes / batch_size))
        for module in model.modules()
        if isinstance(module, Unrolled)
    ]
    output_bytes = element_count * network.readout.weight.element_size()
    input_bytes = 0 if training else example.inputs.nbytes  # training counts them among the saved tensors
    return batch_size * (input_bytes + output_bytes + max(state_sizes, default=0))


def _count_saved_bytes(network: Network, batch: Batch, max_bytes: float) -> int:
    """Return the bytes that a pass over `batch` saves for the backward pass. Raise MemoryError above `max_bytes`."""
    storages, saved_bytes = WeakSet(weight.untyped_storage() for weight in network.parameters()), 0

    def count_and_discard(tensor: Tensor) -> None:
        nonlocal saved_bytes
        if (storage := tensor.untyped_storage()) not in storages:
            storages.add(storage)
            saved_bytes += storage.nbytes()
        if saved_bytes > max_bytes:
            raise MemoryError

    with torch.enable_grad(), saved_tensors_hooks(count_and_discard, lambda packed: packed):
        network(batch, stream("probe"))
    return saved_bytes


def _measure_pass(network: Network, example: Batch, batch_size: int, max_bytes: float, saved_fraction: float) -> float:
    """Return the bytes of a batch like `example`: `saved_fraction` of its saved tensors, or its state if that is 0."""
    with MemoryLimit(max_bytes, per_tensor=True), torch.no_grad():
        if not saved_fraction:
            return batch_size * (measure_state_bytes(network(example, stream("probe"))[1]) or 0)
        counts = sorted({min(2, batch_size), min(4, batch_size)})
        totals = [_count_saved_bytes(network, example.repeated(count), max_bytes / saved_fraction) for count in counts]
    # Tensors that examples share, such as a mask or a function of the weights, count once.
    example_bytes = max(0, totals[-1] - totals[0]) / max(1, counts[-1] - counts[0])
    return saved_fraction * (totals[0] + (batch_size - counts[0]) * example_bytes)


def _estimate_batch_bytes(
    network: Network, length: int, batch_size: int, max_bytes: float, saved_fraction: float = 0
) -> float:
    """Return the bytes of one batch. A result above `max_bytes` is a lower bound.

    `saved_fraction` is the fraction of all saved tensors that training holds at once, and 0 for evaluation.
    """
    example = _draw_example(network.eval(), length, max_bytes / batch_size)
    lower_bound = _count_static_bytes(network, example, batch_size, max_bytes, training=saved_fraction > 0)
    step_count, samples = network.count_tokens(example), dict[int, float]()
    max_length = MAX_PROBE_LENGTH if saved_fraction else SHORT_PROBE_LENGTH
    halvings = [length >> shift for shift in reversed(range(length.bit_length()))]
    probe_lengths = [probe for probe in halvings if SHORT_PROBE_LENGTH // 4 < probe <= max_length]
    for probe_length in probe_lengths if length > SHORT_PROBE_LENGTH else [length]:
        if lower_bound > max_bytes:
            return lower_bound
        if network.task.refusal(probe_length):
            continue
        probe = _draw_example(network, probe_length, max_bytes / batch_size)
        if probe_bytes := _try_measure(partial(_measure_pass, network, probe, batch_size, max_bytes, saved_fraction)):
            samples[network.count_tokens(probe)], lower_bound = probe_bytes, max(lower_bound, probe_bytes)
        if len(samples) > 1 and (estimate := extrapolate_bytes(samples, step_count)) <= max_bytes:
            return max(lower_bound, estimate)
    slopes = [(samples[long] - samples[short]) / (long - short) for short, long in pairwise(sorted(samples))]
    if saved_fraction and len(slopes) > 1 and slopes[-1] >= 0.95 * slopes[-2] > 0:
        # Growth has not slowed, so each further step saves at least as much as the last ones did.
        return max(lower_bound, samples[max(samples)] + slopes[-1] * (step_count - max(samples)))
    return lower_bound


def _iter_requirements(
    network: Network, setup: Setup, training: bool, max_bytes: int
) -> Iterator[tuple[str, str, float]]:
    """Yield the spec key, a description and the bytes of each phase of a trial."""

    def estimate_evaluation(network: Network, length: int, samples: int) -> float:
        estimate = partial(_estimate_batch_bytes, network, length, min(samples, get_batch_size(length)), max_bytes)
        return _try_measure(estimate) if network.task.any_length else 0

    train, train_length = setup.train, setup.train.lengths[-1]
    if training:
        weights = [weight for weight in network.parameters() if weight.layout == torch.strided]  # these have `nbytes`
        moment_count = 2 if train.optimizer in ("adam", "adamw") else 0  # each is copied while it is saved
        copy_counts = {False: MIN_WEIGHT_COPIES - 1, True: MIN_WEIGHT_COPIES + 2 * moment_count}
        weight_bytes = sum(weight.nbytes * copy_counts[weight.requires_grad] for weight in weights)
        yield "model", "training its weights", weight_bytes
        recomputes = any(map(build_executor(train).can_recompute, network.list_cells()))
        saved_fraction = train_length**-0.5 if recomputes else 1
        batch_size = train.batch * network.model.samples
        estimate = partial(_estimate_batch_bytes, network, train_length, batch_size, max_bytes, saved_fraction)
        yield "train", f"training on batches of {train.batch:,} at length {train_length:,}", _try_measure(estimate)
        if (length := max(train.validation.lengths or [0])) > train_length:
            phase = f"validating at length {length:,}"
            yield "train.validate.lengths", phase, estimate_evaluation(network, length, train.validation.samples)
    if length := max(setup.eval.lengths or [0]):
        phase = f"testing at length {length:,}"
        yield "eval.lengths", phase, estimate_evaluation(network, length, setup.eval.samples)
        for _, slots, resized in setup.list_resized_configs()[-1:]:
            required_bytes = estimate_evaluation(resized.build_network(task=network.task), length, setup.eval.samples)
            yield "eval.slots", f"{phase} with {slots:,} slots", required_bytes


def estimate_memory(network: Network, setup: Setup, trains: bool = True) -> float:
    """Return the estimated peak bytes of a trial, or raise TooLarge. `network` is left in evaluation mode."""
    max_bytes, peak_bytes = get_memory_limit(), 0.0
    if select_device(setup).type != "cpu":  # a GPU's allocator raises an error, so the process is not killed
        return 0
    for key, phase, required_bytes in _iter_requirements(network, setup, trains, max_bytes):
        if required_bytes > max_bytes:
            capacity = format_bytes(max_bytes)
            amount = f"at least {format_bytes(required_bytes)}" if math.isfinite(required_bytes) else f"over {capacity}"
            remedy = "the model" if key == "model" else "the lengths, the batch or the model"
            message = f"{phase} needs {amount} of memory, and this machine has {capacity}. Make {remedy} smaller."
            raise TooLarge(key, message)
        peak_bytes = max(peak_bytes, required_bytes)
    return peak_bytes


class PeakRecorder:
    """Records the peak resident memory of a length search's tests, including temporaries, which a probe omits."""

    def __init__(self) -> None:
        self.process = psutil.Process()
        self.initial_bytes = self.process.memory_info().rss
        self.peaks: dict[int, float] = {}
        """The largest `_read_added_bytes` at each length."""

    def _read_added_bytes(self) -> int:
        return max(0, int(self.process.memory_info().rss - self.initial_bytes))

    def can_fit(self, length: int) -> bool:
        """Return whether a test at `length` is expected to fit in the free memory, given linear to quadratic growth."""
        if not self.peaks or length <= max(self.peaks):
            return True
        estimate = SAMPLING_MARGIN * extrapolate_bytes(self.peaks, length, min_exponent=1, max_exponent=2)
        return estimate <= get_free_memory() + self._read_added_bytes()

    @contextmanager
    def record_peak(self, length: int) -> Iterator[None]:
        peak_bytes, finished = 0, threading.Event()

        def sample_memory() -> None:
            nonlocal peak_bytes
            while not finished.wait(SAMPLE_INTERVAL_SECONDS):
                peak_bytes = max(peak_bytes, self._read_added_bytes())

        threading.Thread(target=sample_memory, daemon=True).start()
        try:
            yield
        finally:
            finished.set()
        self.peaks[length] = peak_bytes
