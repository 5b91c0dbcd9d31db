"""One layer's forward and backward pass on a GPU in float32, against the eager loop and other implementations."""

import os
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from typing import Any

import torch
from torch.nn import functional as F

from benchmarks.timing import NTM, time_interleaved
from rnnbench.execution.compiled import CompilingExecutor
from rnnbench.execution.devices import use_torch_settings
from rnnbench.execution.eager import Executor, Inputs, run_eager_loop
from rnnbench.formatting import Table
from rnnbench.parts import MODELS

WORKLOADS = [  # model, input width, batch size, step count
    (NTM, 9, 32, 41),
    (NTM, 9, 128, 41),
    ({"name": "lstm", "hidden": 64}, 64, 128, 256),
    ({"name": "lstm", "hidden": 256}, 256, 128, 256),
    ({"name": "deltanet", "hidden": 64, "heads": 2, "conv": 0}, 64, 128, 256),
    ({"name": "deltanet", "hidden": 128, "heads": 2, "conv": 0}, 128, 256, 128),
    ({"name": "stack", "hidden": 256, "slots": 128}, 4, 128, 81),
    ({"name": "slstm", "hidden": 128}, 128, 128, 256),
    ({"name": "mamba", "hidden": 128}, 128, 128, 256),
]


def measure_pass(run_layer: Callable[..., Any], cell: Any, x: torch.Tensor) -> float:
    """Return the median milliseconds of `run_layer` and of the weights' gradients."""
    state = cell.initial_state(*x.shape[:2], torch.Generator())

    def run_pass() -> None:
        features = run_layer(cell, Inputs(x), state)[0]
        torch.autograd.grad(features.square().mean(), list(cell.parameters()), allow_unused=True)
        torch.cuda.synchronize()

    return time_interleaved(run_pass, seconds=0.2)[0]


def run_fla_deltanet(cell: Any, inputs: Inputs, state: Any) -> tuple[torch.Tensor]:
    from fla.ops.delta_rule import fused_recurrent_delta_rule

    query, key, value = F.silu(cell.project(inputs.x)).unflatten(-1, (3, 2, -1)).unbind(2)
    beta = cell.to_beta(inputs.x).sigmoid()
    mixed, _ = fused_recurrent_delta_rule(F.normalize(query, dim=-1), F.normalize(key, dim=-1), value, beta)
    return (cell.output(cell.norm(mixed).flatten(2)),)


def measure_jax(model: dict[str, Any], batch: int, step_count: int) -> float | None:
    if model["name"] not in ("ntm", "lstm", "deltanet") or not find_spec("jax"):
        return None
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # it shares the GPU with PyTorch
    import jax

    from benchmarks import gpu_jax, jax_ntm

    if jax.default_backend() != "gpu":
        return None
    if model["name"] == "ntm":
        return time_interleaved(jax_ntm.make_gradient_step(batch), seconds=0.2)[0]
    return min(
        time_interleaved(*gpu_jax.list_gradient_steps(model["name"], model["hidden"], batch, step_count), seconds=0.2)
    )


def measure_workload(model: dict[str, Any], width: int, batch: int, step_count: int) -> list[str]:
    cell, x = MODELS.read_part(model).build(width).cuda(), torch.randn(batch, step_count, width, device="cuda")
    executor = CompilingExecutor(note=print, allows_cuda=True)
    compiled = measure_pass(executor.run, cell, x)
    peers = [
        measure_pass(run_eager_loop, cell, x),
        measure_jax(model, batch, step_count),
        measure_pass(Executor().run, cell, x) if model["name"] == "lstm" else None,
        measure_pass(run_fla_deltanet, cell, x) if model["name"] == "deltanet" and find_spec("fla") else None,
    ]
    return [
        f"{model['name']} {model['hidden']}, batch {batch}, {step_count} steps",
        f"{compiled:.2f}" if executor.used_methods == {"compiled"} else "not compiled",
        *("" if time is None else f"{time:.2f} ({time / compiled:.1f}×)" for time in peers),
    ]


def run_benchmark() -> Iterator[Table]:
    if not torch.cuda.is_available():
        print("The benchmark 'gpu' is skipped: there is no CUDA GPU.\n")
        return
    with use_torch_settings():
        rows = [measure_workload(*workload) for workload in WORKLOADS]
    header = ["workload", "kernels", "eager loop", "tuned JAX", "cuDNN", "fla-core"]
    yield Table(f"Milliseconds for a forward and backward pass on {torch.cuda.get_device_name()}", header, rows)
