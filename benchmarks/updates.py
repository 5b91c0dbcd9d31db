"""A whole update, as a trial times it, against tuned JAX and `nn.LSTM`."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from torch import nn

from benchmarks import jax_blocks, jax_ntm
from benchmarks.timing import NTM, time_interleaved
from benchmarks.trial_timing import time_trial_update
from rnnbench.formatting import Table

ROUND_COUNT = 2
RECALL = {"task": {"name": "mqar", "spacing": 1}, "train": {"lengths": 8, "batch": 32}, "eval": {"lengths": 8}}


class TorchLSTM(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.lstm = nn.LSTM(width, width, batch_first=True)

    def forward(self, x):
        return self.lstm(x)[0]


def make_copy_spec(model: Any, batch_size: int) -> dict[str, Any]:
    return {"model": model, "task": "copy", "train": {"lengths": 20, "batch": batch_size}, "eval": {"lengths": 20}}


def time_fastest(calls: list[Callable[[], object]], updates_per_call: int = 1) -> float:
    return min(time_interleaved(*calls, seconds=1)) / updates_per_call


def iter_workloads() -> Iterator[tuple[str, dict[str, Any], int, str, Callable[[], float]]]:
    """Yield each workload's title, spec and update count, and the peer's name and timing function."""
    for mixer, options in (("deltanet", {"heads": 2, "conv": 0}), ("gru", {})):
        model = {"name": "blocks", "hidden": 32, "layers": 1, "mixer": {"name": mixer, **options}}
        calls = [jax_blocks.make_training_call(*form) for form in jax_blocks.MIXERS[mixer]]
        time_peer = partial(time_fastest, calls, jax_blocks.UPDATES_PER_CALL)
        yield f"{mixer} in a block of 32, mqar", RECALL | {"model": model}, 1500, "tuned JAX", time_peer
    for batch_size, step_count in ((32, 200), (1, 600)):
        time_peer = partial(time_fastest, [jax_ntm.make_gradient_step(batch_size)])
        yield f"NTM, copy, batch {batch_size}", make_copy_spec(NTM, batch_size), step_count, "tuned JAX", time_peer
    time_peer = partial(time_trial_update, make_copy_spec({"name": TorchLSTM, "hidden": 32}, 32), 500)
    yield "LSTM of 32, copy", make_copy_spec({"name": "lstm", "hidden": 32}, 32), 1500, "nn.LSTM", time_peer


def run_benchmark() -> Iterator[Table]:
    rows = []
    for title, spec, step_count, peer, time_peer in iter_workloads():
        rounds = [(time_peer(), time_trial_update(spec, step_count)) for _ in range(ROUND_COUNT)]
        peer_ms, own_ms = map(min, zip(*rounds, strict=True))
        rows.append([title, peer, f"{peer_ms:.2f}", f"{own_ms:.2f}", f"{peer_ms / own_ms:.2f}×"])
    yield Table(
        "Milliseconds for one update of a trial", ["workload", "peer", "peer", "rnnbench", "speedup"], rows, words=2
    )
