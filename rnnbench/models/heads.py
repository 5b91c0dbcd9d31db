"""Components shared by the linear RNNs. Most store a key × value matrix S per head, and read it as Sᵀq."""

import math
from typing import Any, ClassVar, Self

import torch
from pydantic import PositiveInt, model_validator
from torch import Tensor, nn
from torch.nn import functional as F

from rnnbench.cell import Cell
from rnnbench.models.convolution import CausalConvolution, join_state, split_state
from rnnbench.options import Count, OptionError, Options


class HeadOptions(Options):
    hidden: PositiveInt = 64
    """The width of the output: a multiple of the heads."""
    heads: Count = 4
    """Heads, each with a state of its own."""

    def count_heads(self) -> int:
        return self.heads

    @model_validator(mode="after")
    def _validate_head_width(self) -> Self:
        # Normalising a head of width 1 would make its output constant.
        if self.hidden % (heads := self.count_heads()) or self.hidden < 2 * heads:
            raise OptionError(
                "hidden", f"must be a multiple of {heads}, the number of heads, and at least {2 * heads}."
            )
        return self


class AutoHeadOptions(HeadOptions):
    """Options whose default head count follows from `head_width`, the width of a head in the authors' models."""

    head_width: ClassVar[int] = 128
    heads: Count | None = None  # type: ignore[assignment]
    """Heads, each with a separate state. By default 1, doubled while each stays as wide as the authors' heads."""

    def count_channels(self) -> int:
        """Return the total width of the heads."""
        return self.hidden

    def count_heads(self) -> int:
        return self.heads or 1 << max(0, (self.count_channels() // self.head_width).bit_length() - 1)


class MatrixCell(Cell):
    """A cell whose state has shape (batch, heads, key, value), and is initialised to zero."""

    recipe = {"lr": 3e-3}

    def __init__(self, outputs: int, heads: int, key: int, value: int) -> None:
        super().__init__(outputs)
        self.heads, self.key_width, self.value_width = heads, key, value

    def zeros(self, *shape: int) -> Tensor:
        return next(self.parameters()).new_zeros(shape)

    def by_head(self, x: Tensor) -> Tensor:
        """Reshape `x` from (batch, heads * width) to (batch, heads, width)."""
        return torch.unflatten(x, -1, (self.heads, -1))

    def initial_state(self, batch: int, length: int, generator: torch.Generator) -> Any:
        return self.zeros(batch, self.heads, self.key_width, self.value_width)

    def traces(self, x: Tensor, before: Any, after: Any) -> dict[str, Tensor]:
        return {"state": after}


class ConvMatrixCell(MatrixCell):
    """A `MatrixCell` whose state also holds the history of its convolution, `conv`."""

    conv: CausalConvolution

    def initial_state(self, batch: int, length: int, generator: torch.Generator) -> Any:
        return join_state(self.create_memory(batch), self.conv.create_history(batch))

    def create_memory(self, batch: int) -> Any:
        """Return the initial state of the recurrence."""
        return self.zeros(batch, self.heads, self.key_width, self.value_width)

    def traces(self, x: Tensor, before: Any, after: Any) -> dict[str, Tensor]:
        return {"state": split_state(after)[0]}


def read(state: Tensor, query: Tensor) -> Tensor:
    """Return Sᵀq: (batch, heads, key, value), (batch, heads or 1, key) -> (batch, heads, value)"""
    return (state * query.unsqueeze(-1)).sum(-2)


def write(state: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Return S + k vᵀ, for `key` (batch, heads or 1, key) and `value` (batch, heads, value)."""
    return state.addcmul(key.unsqueeze(-1), value.unsqueeze(-2))


def unit(x: Tensor, eps: float = 1e-6) -> Tensor:
    """L2-normalise `x` along its last dimension. `eps` is inside the square root, so the gradient at zero is finite."""
    return x * torch.rsqrt(x.square().sum(-1, keepdim=True) + eps)


class HeadNorm(nn.Module):
    """Group norm with a group for each head, and no bias: (batch, heads, width) -> (batch, heads * width)."""

    def __init__(self, hidden: int, eps: float = 1e-5) -> None:
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.ones(hidden)), eps

    def forward(self, x: Tensor) -> Tensor:
        return F.layer_norm(x, x.shape[-1:], eps=self.eps).flatten(1) * self.weight


def normal_linear(inputs: int, outputs: int, std: float, bias: bool = False) -> nn.Linear:
    """Return a linear layer with weights drawn from N(0, `std`²), and a zero bias if `bias` is true."""
    layer = nn.Linear(inputs, outputs, bias=bias)
    nn.init.normal_(layer.weight, std=std)
    if bias:
        nn.init.zeros_(layer.bias)
    return layer


def no_weight_decay(values: Tensor) -> nn.Parameter:
    """Return `values` as a parameter that is excluded from weight decay."""
    parameter = nn.Parameter(values)
    parameter._no_weight_decay = True  # type: ignore[attr-defined]
    return parameter


def create_step_bias(width: int) -> nn.Parameter:
    """Return `width` biases whose softplus is log-uniform on 0.001 to 0.1, the range of Mamba's initial step size."""
    step = torch.empty(width).uniform_(math.log(1e-3), math.log(1e-1)).exp()
    return no_weight_decay(step.expm1().log())  # the inverse of softplus


class Discretisation(nn.Module):
    """Mamba's step size Δ = softplus(s + bias), and its decay exp(Δ A), where A = -exp(log_rate).

    Δ is initialised log-uniformly on 0.001 to 0.1. `rates` initialises -A, and its last dimension is Δ's.
    """

    def __init__(self, rates: Tensor, negative_eigenvalues: bool = False) -> None:
        super().__init__()
        self.bias = create_step_bias(rates.shape[-1])
        self.log_rate = no_weight_decay(rates.log())
        self.negative_eigenvalues = negative_eigenvalues

    def forward(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        step = F.softplus(logits + self.bias)
        decay = torch.exp(step * -self.log_rate.exp())
        return step, 2 * decay - 1 if self.negative_eigenvalues else decay
