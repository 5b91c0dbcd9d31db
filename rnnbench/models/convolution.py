"""The short causal convolution that many mixers apply after their input projections, one step at a time."""

from typing import Any, NamedTuple

import torch
from pydantic import NonNegativeInt
from torch import Tensor, nn

from rnnbench.options import Options

DEFAULT_SPAN = 4


class ConvOptions(Options):
    """Options of a mixer that contains its convolution. `blocks` passes its span to it, and adds none in front."""

    conv: NonNegativeInt | None = None
    """Steps that the convolution after the projections spans: by default `conv` of `blocks`, or else 4. With 0 it has
    none, and `blocks` convolves its input."""


class ConvState(NamedTuple):
    memory: Any  # the state of the recurrence
    history: Tensor  # (batch, span - 1, channels): the convolution's previous inputs, oldest first


def join_state(memory: Any, history: Tensor | None) -> Any:
    """Return a cell's state, which is `memory` alone if the convolution has no `history`."""
    return memory if history is None else ConvState(memory, history)


def split_state(state: Any) -> tuple[Any, Tensor | None]:
    """Return the `memory` and `history` that `join_state` combined."""
    return state if isinstance(state, ConvState) else (state, None)


class CausalConvolution(nn.Module):
    """A depthwise filter over `channels`, initialised as `nn.Conv1d` is. With a span of 0 it is the identity."""

    def __init__(self, channels: int, options: Options, bias: bool = False) -> None:
        super().__init__()
        span = options.conv if isinstance(options, ConvOptions) else 0
        self.span = DEFAULT_SPAN if span is None else span
        self.bias = None
        if self.span:
            bound = self.span**-0.5
            self.weight = nn.Parameter(torch.empty(self.span, channels).uniform_(-bound, bound))
            self.weight._no_muon = True  # type: ignore[attr-defined]
            self.bias = nn.Parameter(torch.empty(channels).uniform_(-bound, bound)) if bias else None

    def create_history(self, batch: int) -> Tensor | None:
        """Return the zero inputs that precede the first step, or None if the span is below 2."""
        return self.weight.new_zeros(batch, self.span - 1, self.weight.shape[1]) if self.span > 1 else None

    def forward(self, x: Tensor, history: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """Return the filtered `x`, (batch, channels), and the next `history`."""
        if not self.span:
            return x, None
        filtered = self.weight[-1] * x
        if history is not None:
            filtered = filtered + (self.weight[:-1] * history).sum(1)
            history = torch.cat([history[:, 1:], x.unsqueeze(1)], dim=1)
        return filtered if self.bias is None else filtered + self.bias, history
