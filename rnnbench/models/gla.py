"""Yang et al. (2024), "Gated linear attention transformers with hardware-efficient training"."""

from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from rnnbench.models.heads import AutoHeadOptions, MatrixCell, normal_linear, read, write

STD = 0.02
GATE_RANK = 16
GATE_TEMPERATURE = 16


class GLA(MatrixCell):
    """Gated linear attention: each row of the state decays at a rate that the input sets.

    q, k, v, r = W x,  a = σ(W₂ W₁ x + b)^(1/16)
    S' = diag(a) S + k vᵀ
    y = W_o (SiLU(r) RMSNorm(S'ᵀq / √key))
    """

    class Options(AutoHeadOptions):
        decay: Literal["gated", "fixed", "none"] = "gated"
        """`fixed` is RetNet's decay, 1 - 2^(-5 - head). `none` is plain linear attention."""

    fixed_decay: Tensor

    revision = 2
    earlier_options = {1: {}}

    @classmethod
    def revision_for(cls, options: Options) -> int:
        return 1 if options.heads else 2

    def __init__(self, inputs: int, options: Options) -> None:
        hidden, heads = options.hidden, options.count_heads()
        width = hidden // heads
        super().__init__(hidden, heads, key=width, value=width)
        self.decay = options.decay
        self.project = normal_linear(inputs, 4 * hidden, STD)
        if self.decay == "gated":
            self.to_decay = nn.Sequential(
                normal_linear(inputs, GATE_RANK, STD), normal_linear(GATE_RANK, hidden, STD, bias=True)
            )
        elif self.decay == "fixed":
            self.register_buffer("fixed_decay", 1 - 2 ** (-5.0 - torch.arange(self.heads)), persistent=False)
        self.norm = nn.RMSNorm(width, eps=1e-5)
        self.output = normal_linear(hidden, hidden, STD)

    def forward(self, x: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        query, key, value, gate = map(self.by_head, self.project(x).chunk(4, dim=-1))
        if self.decay == "gated":
            decay = torch.exp(F.logsigmoid(self.to_decay(x)) / GATE_TEMPERATURE)
            state = self.by_head(decay).unsqueeze(-1) * state
        elif self.decay == "fixed":
            state = self.fixed_decay[:, None, None] * state
        state = write(state, key, value)
        mixed = self.norm(read(state, query * self.key_width**-0.5))
        return self.output((F.silu(gate) * mixed).flatten(1)), state
