"""One layer's forward and backward pass, beside the third-party forms that run on a CPU. It needs `make peers`.

Both sides have the same weights, projections and convolution, and their gradients are compared first. Each peer runs at
its fastest chunk size. Times are process times on one thread.
"""

from collections.abc import Iterator
from functools import partial
from time import process_time
from timeit import timeit

import torch

from benchmarks import references
from rnnbench.cell import as_model
from rnnbench.execution.compiled import CompilingExecutor
from rnnbench.execution.devices import use_torch_settings
from rnnbench.formatting import Table
from rnnbench.model import Steps
from rnnbench.parts import MODELS

SIZES = [(64, 32, 64), (128, 16, 128)]  # hidden, batch, length
LONG_SIZE = (64, 2, 1024)  # for attention, whose short sequences cost little but their projections
CHUNKS = (8, 16, 32, 64)
REPEATS = 3
APPROXIMATE = ("titans", "mesanet")
"""Mixers whose fastest peer approximates them, by mini-batches or a coarser solve. Gradients are not compared."""


def expand_chunks(description, layer, chunks=CHUNKS):
    return {f"{description}, chunks of {chunk}": partial(layer, chunk=chunk) for chunk in chunks}


def list_delta_peers(*packages):
    """Return the chunked delta rules of `packages`, inside a cell's projections."""
    rules = {}
    for package in packages:
        rules |= expand_chunks(package, references.CHUNKED_DELTA_RULES[package], CHUNKS[1:])
    return {description: partial(references.run_deltanet, rule=rule) for description, rule in rules.items()}


PEERS = [
    ({"name": "mamba"}, {"mambapy": references.run_mamba}),
    ({"name": "mamba2"}, expand_chunks("transformers", references.run_mamba2, CHUNKS[1:])),
    ({"name": "deltanet"}, list_delta_peers("transformers", "fla")),
    ({"name": "gated_deltanet"}, list_delta_peers("transformers", "fla, gated")),
    ({"name": "gated_deltanet", "heads": 4}, list_delta_peers("transformers", "fla, gated")),
    (
        {"name": "kda"},
        expand_chunks("transformers", references.run_kda_layer, CHUNKS[:2])
        | expand_chunks("fla", references.run_kda, CHUNKS[:2]),
    ),
    ({"name": "titans", "depth": 1}, expand_chunks("fla", references.run_titans_mini_batches, CHUNKS[:3])),
    ({"name": "mesanet"}, expand_chunks("fla", references.run_mesanet, CHUNKS[2:])),
    ({"name": "rglru"}, {"transformers": references.run_rglru}),
    ({"name": "self_attention", "forget_gate": True}, {"fla": references.run_forgetting_attention}),
]
"""Each mixer's options, and its third-party forms by description."""


def run_compiled(executor, mixer, x):
    """Run `mixer` as training does: (batch, time, inputs) -> (batch, time, hidden)."""
    lengths = torch.full((len(x),), x.shape[1])
    return as_model(mixer)(Steps(x, lengths, lengths, torch.Generator(), executor=executor)).features


def compute_gradients(layer, mixer, x, upstream):
    return torch.autograd.grad(layer(mixer, x), [x, *mixer.parameters()], upstream)


def measure_milliseconds(function):
    return 1000 * timeit(function, timer=process_time, number=1)


def compare_speed(options, peers, hidden, batch, length):
    """Return the table row for the mixer with `options`, beside the fastest of `peers`."""
    torch.manual_seed(0)
    mixer = MODELS.read_part(options | {"hidden": hidden}).build(hidden)
    x, upstream = torch.randn(batch, length, hidden, requires_grad=True), torch.randn(batch, length, hidden)
    compiled_pass = partial(compute_gradients, partial(run_compiled, CompilingExecutor(note=print)), mixer, x, upstream)
    passes = {peer: partial(compute_gradients, layer, mixer, x, upstream) for peer, layer in peers.items()}
    fastest = min(passes, key=lambda peer: min(measure_milliseconds(passes[peer]) for _ in range(2)))
    for actual, expected in zip(compiled_pass(), passes[fastest](), strict=True):
        if options["name"] not in APPROXIMATE and not (actual - expected).norm() <= 1e-3 * expected.norm():
            raise AssertionError(f"the gradients of {options} and {fastest} differ")
    rounds = [[measure_milliseconds(function) for function in (compiled_pass, passes[fastest])] for _ in range(REPEATS)]
    compiled_ms, peer_ms = map(min, zip(*rounds, strict=True))
    label = " ".join(value if key == "name" else f"{key}={value}".lower() for key, value in options.items())
    size = f"{hidden}, {batch}, {length}"
    return [label, size, fastest, f"{peer_ms:.1f}", f"{compiled_ms:.1f}", f"{peer_ms / compiled_ms:.2f}×"]


def run_benchmark() -> Iterator[Table]:
    with use_torch_settings():
        rows = [compare_speed(options, peers, *size) for options, peers in PEERS for size in SIZES]
        rows.append(compare_speed(*PEERS[-1], *LONG_SIZE))
    header = ["mixer", "hidden, batch, length", "fastest peer", "peer", "built-in", "speed-up"]
    yield Table("Milliseconds for one layer's forward and backward pass", header, rows, words=3)
