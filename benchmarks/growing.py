"""Accuracy, slot count, index consistency and step time of the growing memory over a million steps.

`python -m benchmarks growing` trains ten seeds with the default recipe, and takes about ten minutes. Times are CPU
times on one thread.
"""

import sys
from contextlib import redirect_stdout
from copy import deepcopy
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from time import process_time

import torch

import rnnbench
from rnnbench.data.streams import stream
from rnnbench.execution.compiled import CompilingExecutor
from rnnbench.execution.devices import use_torch_settings
from rnnbench.execution.eager import Executor, Inputs
from rnnbench.formatting import Table
from rnnbench.model import Window, measure_state_bytes
from rnnbench.parts import MODELS, TASKS

SEEDS = range(10)
LENGTH = 1_000_000
COMPARED_STEPS = 100_000
"""The prefix length on which indexed and exhaustive search are compared. Exhaustive search takes quadratic time."""
WINDOW_STEPS = 4096
SMALL_KEY_COUNT, LARGE_KEY_COUNT = 1000, 200_000


def time_call(function, *arguments):
    start_time = process_time()
    return function(*arguments), process_time() - start_time


def train_network(seed, task="key_value", **options):
    """Return the trained network and the CPU seconds of the trial."""
    spec = {"model": "growing", "task": task, "train": options, "eval": {"lengths": [8]}, "seeds": [seed]}
    with TemporaryDirectory() as directory, redirect_stdout(sys.stderr):
        _, seconds = time_call(lambda: rnnbench.run(spec, out=directory))
        (result,) = Path(directory).glob("*/result.json")
        return rnnbench.load(result.parent), seconds


def iter_window_outputs(network, batch, length, window=None):
    """Yield the model's output for each window of the first `length` steps of `batch`."""
    window = window or Window(length)
    for start in range(0, length, WINDOW_STEPS):
        steps = network.build_step_range(batch, stream("model"), start, min(start + WINDOW_STEPS, length))
        yield network.model(steps._replace(window=window))


def run_stream(network, batch, length):
    """Return the predictions and read vectors of the first `length` steps, and the last window's output."""
    answers, reads = [], []
    for output in iter_window_outputs(network, batch, length):
        answers.append(network.read_out(output, None)[0].argmax(-1))
        reads.append(output.features[0, :, -network.model.options.width :].clone())
    return torch.cat(answers), torch.cat(reads), output


def copy_with_exhaustive_search(network):
    network_copy = deepcopy(network)
    network_copy.model.options = network_copy.model.options.model_copy(update={"search": "exhaustive"})
    return network_copy


@torch.no_grad()
def evaluate_long_stream(network, seed):
    batch = network.task.draw(1, LENGTH, stream(seed, "test", LENGTH))
    (answers, reads, output), seconds = time_call(run_stream, network, batch, LENGTH)
    accuracy = (answers == batch.targets[0])[batch.scored[0]].double().mean()
    slots, live_keys = int(output.diagnostics["slots_in_use"]), int(network.task.traces(batch)["live keys"][0, -1])

    exhaustive_reads = run_stream(copy_with_exhaustive_search(network), batch, COMPARED_STEPS)[1]
    mismatch_count = (~torch.isclose(exhaustive_reads, reads[:COMPARED_STEPS], atol=1e-5)).any(1).sum()
    is_repeatable = torch.equal(run_stream(network, batch, COMPARED_STEPS)[1], reads[:COMPARED_STEPS])
    cells = [
        f"{accuracy:.6f}",
        f"{slots:,}",
        f"{live_keys:,}",
        f"{measure_state_bytes(output) / 1e6:.0f}",
        f"{seconds:.1f}",
    ]
    return [*cells, f"{mismatch_count:,} of {COMPARED_STEPS:,}", "yes" if is_repeatable else "no"]


@torch.no_grad()
def measure_bounded_state(network):
    task = TASKS.read_part({"name": "key_value", "max_live": SMALL_KEY_COUNT}).build()
    batch = task.draw(1, LENGTH, stream("max_live"))
    sizes = [measure_state_bytes(output) for output in iter_window_outputs(network, batch, LENGTH)]
    rows = [[f"{min(LENGTH, (index + 1) * WINDOW_STEPS):,}", f"{sizes[index]:,}"] for index in (2, 24, len(sizes) - 1)]
    return Table(f"With max_live: {SMALL_KEY_COUNT}", ["steps", "state_bytes"], rows)


def make_growing_timer(network, live_keys, timed_steps):
    """Fill the memory with `live_keys` keys. Return a function that times further steps, and the slot count."""
    task = TASKS.read_part({"name": "key_value", "max_live": live_keys}).build()
    fill_steps = 5 * live_keys + 30 * SMALL_KEY_COUNT  # one step in five adds a key
    batch, window = task.draw(1, fill_steps + timed_steps, stream("speed")), Window(fill_steps + timed_steps)
    *_, diagnostics = (output.diagnostics for output in iter_window_outputs(network, batch, fill_steps, window))
    position = fill_steps

    def time_steps(count):
        nonlocal position
        steps = network.build_step_range(batch, stream("model"), position, position + count)._replace(window=window)
        position += count
        return time_call(network.model, steps)[1] / count

    return time_steps, int(diagnostics["slots_in_use"])


def make_memory_timer(network, slots):
    """Return a function that times one step of `memory` with `slots` slots, in the faster executor."""
    cell = MODELS.read_part({"name": "memory", "slots": slots}).build(network.channels).eval()
    state, x = cell.initial_state(1, 1, stream("memory")), torch.randn(1, 16, network.channels)
    executors = Executor(), CompilingExecutor(note=print)
    return lambda: min(time_call(executor.run, cell, Inputs(x), state)[1] for executor in executors) / x.shape[1]


@torch.no_grad()
def measure_step_times(network, rounds=15):
    """Interleave the sizes for `rounds` rounds, so that clock drift affects them equally."""
    timers = [
        (*make_growing_timer(network, live_keys, rounds * (WINDOW_STEPS + 50)), make_memory_timer(network, live_keys))
        for live_keys in (SMALL_KEY_COUNT, LARGE_KEY_COUNT)
    ]
    times = [[], []]
    for _ in range(rounds):
        for samples, (time_steps, _, time_memory_step) in zip(times, timers, strict=True):
            samples.append((time_steps(WINDOW_STEPS), median(time_steps(1) for _ in range(50)), time_memory_step()))
    rows = [
        [f"{slots:,}", *(f"{1e6 * median(column):,.1f}" for column in zip(*samples, strict=True))]
        for samples, (_, slots, _) in zip(times, timers, strict=True)
    ]
    return Table("Microseconds for a step", ["slots", "growing, in a stream", "growing, alone", "memory"], rows)


def evaluate_recall(seed):
    network, seconds = train_network(
        seed, {"name": "mqar", "keys": 512}, lengths=16, steps=500, batch=32, validate={"every": 100}
    )
    batch = network.task.draw(64, 256, stream(seed, "test", 256))
    with torch.no_grad(), use_torch_settings():
        correct = network(batch, stream("model")).outputs.argmax(-1) == batch.targets
    return [str(seed), f"{seconds:.0f}", f"{correct[batch.scored].double().mean():.4f}"]


def run_benchmark():
    networks, rows = [], []
    for seed in SEEDS:
        network, seconds = train_network(seed)
        networks.append(network)
        with use_torch_settings():
            rows.append([str(seed), f"{seconds:.0f}", *evaluate_long_stream(network, seed)])
        print(*rows[-1], file=sys.stderr)
    columns = ["seed", "training s", "accuracy", "slots", "live keys", "MB", "s", "reads that differ", "repeatable"]
    yield Table(f"Trained on 32 steps of key_value, tested on {LENGTH:,}", columns, rows)
    with use_torch_settings():
        yield measure_bounded_state(networks[0])
        yield measure_step_times(networks[0])
    columns = ["seed", "training s", "accuracy"]
    yield Table("Trained on 16 pairs of mqar, tested on 256", columns, [evaluate_recall(seed) for seed in SEEDS])
