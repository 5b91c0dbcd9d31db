"""Gu and Dao (2023), "Mamba: linear-time sequence modeling with selective state spaces"."""

import math
from typing import Any

import torch
from pydantic import PositiveInt
from torch import Tensor, nn
from torch.nn import functional as F

from rnnbench import options
from rnnbench.models.convolution import CausalConvolution, ConvOptions, join_state, split_state
from rnnbench.models.heads import ConvMatrixCell, Discretisation, no_weight_decay, read, write
from rnnbench.options import Count


class MambaOptions(options.Options):
    hidden: PositiveInt = 64
    """The width of the output."""
    expand: Count = 2
    """The recurrence has this many times `hidden` channels."""
    state_size: PositiveInt = 16
    """Numbers that each channel keeps: the paper's N."""
    negative_eigenvalues: bool = False
    """Replace each decay a by 2a - 1, which lies between -1 and 1 (Grazzi et al. 2025)."""


class Mamba(ConvMatrixCell):
    """A selective state-space model: the input sets the step size, and each state element has a separate decay.

    u = SiLU(conv(W_u x)),  z = SiLU(W_z x);  B, C and Δ come from u
    h' = exp(Δ A) h + Δ B u,  with h and A of state_size × channels
    y = W_o (z (C h' + D u))
    """

    class Options(ConvOptions, MambaOptions):
        pass

    revision = 2
    earlier_options = {1: {"conv": 0}}

    def __init__(self, inputs: int, options: MambaOptions) -> None:
        channels, size, rank = options.expand * options.hidden, options.state_size, math.ceil(options.hidden / 16)
        super().__init__(options.hidden, heads=1, key=size, value=channels)
        self.project = nn.Linear(inputs, 2 * channels, bias=False)
        self.conv = CausalConvolution(channels, options, bias=True)
        self.widths = [rank, size, size]
        self.select = nn.Linear(channels, sum(self.widths), bias=False)
        self.to_step = nn.Linear(rank, channels, bias=False)  # PyTorch's ±rank^-½ is the authors' range too
        rates = torch.arange(1.0, size + 1).unsqueeze(1).repeat(1, channels)
        self.discretise = Discretisation(rates, options.negative_eigenvalues)
        self.skip = no_weight_decay(torch.ones(channels))  # D
        self.output = nn.Linear(channels, options.hidden, bias=False)

    def forward(self, x: Tensor, state: Any) -> tuple[Tensor, Any]:
        matrix, history = split_state(state)
        value, gate = self.project(x).chunk(2, dim=-1)
        value, history = self.conv(value, history)
        value, gate = F.silu(value).unsqueeze(1), F.silu(gate).unsqueeze(1)  # u and z, each (batch, 1, channels)
        low_rank, key, query = self.select(value).split(self.widths, dim=-1)  # the key is B, and the query C
        step, decay = self.discretise(self.to_step(low_rank))
        matrix = write(decay.unsqueeze(1) * matrix, key, step * value)
        mixed = read(matrix, query) + self.skip * value
        return self.output((gate * mixed).flatten(1)), join_state(matrix, history)
