"""The interface between the pipeline and a back end."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from rnnbench.compiler.frontend.graph import Graph, Port, Tensors
from rnnbench.compiler.lowering.lowerer import Program

Sizes = tuple[tuple[str, int], ...]
"""The value of each size variable at the first step."""


class RunOptions(NamedTuple):
    thread_count: int = 1
    may_recompute: bool = True
    """Whether training may discard the activations of a long sequence, and recompute them in the backward pass."""


class Pass(Protocol):
    """One forward pass over a batch, and the activations that its backward pass needs."""

    @property
    def recomputes(self) -> bool: ...

    def forward(self, inputs: Tensors, state: Tensors, weights: Tensors) -> list[Tensor]:
        """Return the outputs, each (batch, time, ...), and then the last state. May raise OutOfRange."""

    def backward(self, incoming: Mapping[Port, Tensor], ports: Sequence[Port]) -> dict[Port, Tensor]:
        """Return the gradients `ports` and those of the weights, given those of the outputs and the last state."""


class Executable(Protocol):
    @property
    def program(self) -> Program: ...

    def format_ir(self) -> str: ...

    def start_pass(
        self, sizes: Sizes, batch_size: int, step_count: int, training: bool, options: RunOptions
    ) -> Pass: ...


class Backend(Protocol):
    """It must be hashable, since equal back ends share compiled code."""

    def lower_graph(self, graph: Graph) -> Program: ...

    def build_executable(self, program: Program) -> Executable: ...


def require_type(
    tensor: Tensor, shape: Sequence[Any], dtype: torch.dtype | None, device: torch.device, name: object
) -> None:
    """Kernels receive raw pointers, so a tensor of another shape, dtype or device would corrupt memory."""
    if tensor.shape != shape or tensor.dtype != dtype or tensor.device != device:
        actual = f"{tensor.dtype} {tuple(tensor.shape)} on {tensor.device}"
        raise ValueError(f"the compiled loop expects {dtype} {shape} on {device} for {name}, and received {actual}")
