"""Dao and Gu (2024), "Transformers are SSMs": the Mamba-2 layer with one group."""

from typing import Any

import torch
from pydantic import PositiveInt
from torch import Tensor, nn
from torch.nn import functional as F

from rnnbench.models.convolution import CausalConvolution, ConvOptions, join_state, split_state
from rnnbench.models.heads import AutoHeadOptions, ConvMatrixCell, Discretisation, no_weight_decay, read, write
from rnnbench.models.mamba import MambaOptions


class Mamba2(ConvMatrixCell):
    """Mamba with one decay for each head, which makes it a linear attention whose heads share keys and queries.

    u, B, C = SiLU(conv(W x)),  z = SiLU(W_z x),  Δ = softplus(W_Δ x + b)
    S' = exp(Δ A) S + Δ B uᵀ,  with one Δ and one A for each head
    y = W_o RMSNorm(z (S'ᵀC + D u))
    """

    class Options(ConvOptions, MambaOptions, AutoHeadOptions):
        head_width = 64
        state_size: PositiveInt = 64
        """State elements for each channel: the paper's N."""

        def count_channels(self) -> int:
            return self.expand * self.hidden

    revision = 2
    earlier_options = {1: {"conv": 0, "state_size": 16}}

    def __init__(self, inputs: int, options: Options) -> None:
        channels, size, heads = options.expand * options.hidden, options.state_size, options.count_heads()
        super().__init__(options.hidden, heads, key=size, value=channels // heads)
        self.widths = [channels, channels, size, size]
        self.project = nn.Linear(inputs, sum(self.widths) + heads, bias=False)
        self.conv = CausalConvolution(channels + 2 * size, options, bias=True)
        self.discretise = Discretisation(torch.empty(heads).uniform_(1, 16), options.negative_eigenvalues)
        self.skip = no_weight_decay(torch.ones(heads))  # D
        self.norm = nn.RMSNorm(channels, eps=1e-5)
        self.output = nn.Linear(channels, options.hidden, bias=False)

    def forward(self, x: Tensor, state: Any) -> tuple[Tensor, Any]:
        matrix, history = split_state(state)
        gate, vectors, step = self.project(x).split([self.widths[0], sum(self.widths[1:]), self.heads], dim=-1)
        vectors, history = self.conv(vectors, history)
        value, key, query = F.silu(vectors).split(self.widths[1:], dim=-1)  # u, B and C
        value = self.by_head(value)
        step, decay = self.discretise(step)
        matrix = write(decay[..., None, None] * matrix, key.unsqueeze(1), step.unsqueeze(-1) * value)
        mixed = read(matrix, query.unsqueeze(1)) + self.skip.unsqueeze(-1) * value
        return self.output(self.norm(F.silu(gate) * mixed.flatten(1))), join_state(matrix, history)
