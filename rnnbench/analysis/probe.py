"""Measure a trial's memory curve and find its shortest failures."""

import math

from rnnbench.analysis import memory_curve
from rnnbench.analysis.failure_search import find_failures, search_failures
from rnnbench.analysis.networks import choose_lengths, load_networks
from rnnbench.data.task import Batch
from rnnbench.execution.devices import use_torch_settings
from rnnbench.network import Network
from rnnbench.store.probes import Probe
from rnnbench.training.executors import set_executor
from rnnbench.training.trial import Retest

SUFFICIENT_SEQUENCES = 1000
"""With fewer distinct inputs, as at 9 bits, the default length is increased."""


def _sample_sequences(network: Network, lengths: list[int]) -> tuple[int, Batch]:
    """Return the first length in the range of `lengths` that has enough distinct inputs, or the last, and its batch."""
    length = lengths[0]
    while True:
        batch = memory_curve.sample_distinct_sequences(network, length)
        if len(batch.inputs) >= SUFFICIENT_SEQUENCES or length == lengths[-1]:
            return length, batch
        longer_lengths = range(math.ceil(1.2 * length), lengths[-1])
        length = next((n for n in longer_lengths if not network.task.refusal(n)), lengths[-1])


def probe_trial(job: Retest, name: str, task_title: str, length: int | None) -> Probe:
    """Return the probe of the best weights of `job` at `length`. Raise Refused if it has no memory curve."""
    with use_torch_settings():
        untrained, trained = load_networks(job, untrained=False).values()
        task, train = trained.task, job.load_setup().train
        for network in (untrained, trained):
            set_executor(network, train, compiles=True)
        lengths = choose_lengths(job, task, length)
        if task.any_length or task.streams:
            length, batch = _sample_sequences(trained, lengths)
            test_batches = None
        else:
            batch = memory_curve.sample_distinct_sequences(trained, lengths[0], step_count=length)
            length, test_batches = batch.inputs.shape[1], task.file("test", lengths[0])
        curve, untrained_curve = (memory_curve.compute_memory_curve(network, batch) for network in (trained, untrained))
        limit = lengths[-1] if test_batches is None else None
        failures = search_failures(trained, limit) if limit else find_failures(trained, test_batches or ())
    train_count = memory_curve.count_train_sequences(batch)
    return Probe(
        memory_metric="accuracy" if memory_curve.is_categorical(task.inputs) else "r2",
        memory_curve=curve.scores,
        untrained_curve=untrained_curve.scores,
        chance_curve=curve.chance,
        capacity=curve.capacity,
        untrained_capacity=untrained_curve.capacity,
        source=curve.source,
        state_size=curve.state_size,
        feature_count=min(curve.state_size, memory_curve.MAX_FEATURES),
        train_sequences=train_count,
        test_sequences=len(batch.inputs) - train_count,
        length=length,
        failures=failures,
        failure_search_limit=limit,
        name=name,
        task=task_title,
        trial=job.planned.trial,
        seed=job.planned.seed,
        step=job.planned.best_step,
    )
