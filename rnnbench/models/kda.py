"""Kimi Team (2025), "Kimi Linear: an expressive, efficient attention architecture": Kimi Delta Attention."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from rnnbench.models.convolution import CausalConvolution, ConvOptions, join_state, split_state
from rnnbench.models.heads import AutoHeadOptions, ConvMatrixCell, create_step_bias, normal_linear, read, unit, write

STD = 0.02


class KDA(ConvMatrixCell):
    """Kimi Delta Attention: Gated DeltaNet with a separate decay for each key channel.

    q, k, v = SiLU(conv(W x)), with q and k of unit length;  β = σ(W_β x),  a = exp(A softplus(W₂ W₁ x + b))
    D = diag(a) S,  S' = D + β k (v - Dᵀk)ᵀ
    y = W_o (σ(U₂ U₁ x + c) RMSNorm(S'ᵀq / √key))
    """

    class Options(ConvOptions, AutoHeadOptions):
        negative_eigenvalues: bool = False
        """Double β, so that a step can reflect the state. Parity needs this."""

    def __init__(self, inputs: int, options: Options) -> None:
        hidden, heads = options.hidden, options.count_heads()
        width = hidden // heads
        super().__init__(hidden, heads, key=width, value=width)
        self.max_beta = 2 if options.negative_eigenvalues else 1
        self.project = normal_linear(inputs, 3 * hidden, STD)
        self.conv = CausalConvolution(3 * hidden, options)
        self.to_beta = normal_linear(inputs, heads, STD)
        self.to_step = nn.Sequential(normal_linear(inputs, width, STD), normal_linear(width, hidden, STD))
        self.step_bias = create_step_bias(hidden)  # b
        self.log_rate = nn.Parameter(torch.empty(heads).uniform_(1, 16).log())  # log -A
        self.to_gate = nn.Sequential(normal_linear(inputs, width, STD), normal_linear(width, hidden, STD, bias=True))
        self.norm = nn.RMSNorm(width, eps=1e-5)
        self.output = normal_linear(hidden, hidden, STD)

    def forward(self, x: Tensor, state: Any) -> tuple[Tensor, Any]:
        matrix, history = split_state(state)
        projected, history = self.conv(self.project(x), history)
        query, key, value = map(self.by_head, F.silu(projected).chunk(3, dim=-1))
        query, key = unit(query) * self.key_width**-0.5, unit(key)
        beta = self.max_beta * self.by_head(self.to_beta(x)).sigmoid()
        step = self.by_head(F.softplus(self.to_step(x) + self.step_bias))
        decay = torch.exp(step * -self.log_rate.exp().unsqueeze(-1))
        error = value - read(matrix, decay * key)  # Dᵀk = Sᵀ(a k), so D is never stored
        matrix = write(decay.unsqueeze(-1) * matrix, key, beta * error)
        mixed = self.norm(read(matrix, query)).flatten(1)
        return self.output(self.to_gate(x).sigmoid() * mixed), join_state(matrix, history)
