"""Yang et al. (2024), "Parallelizing linear transformers with the delta rule over sequence length".

Its options give Gated DeltaNet (Yang et al. 2025), negative eigenvalues (Grazzi et al. 2025) and DeltaProduct (Siems et
al. 2025).
"""

from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from rnnbench.models.convolution import CausalConvolution, ConvOptions, join_state, split_state
from rnnbench.models.heads import AutoHeadOptions, ConvMatrixCell, Discretisation, normal_linear, read, unit, write
from rnnbench.options import Count

STD = 0.02


class DeltaNet(ConvMatrixCell):
    """The delta rule: each step moves the value that the state associates with a key towards a new value.

    q, k, v = SiLU(conv(W x)), with q and k of unit length;  β = σ(W_β x)
    S' = (I - β k kᵀ) S + β k vᵀ = S + β k (v - Sᵀk)ᵀ
    y = W_o RMSNorm(S'ᵀq / √key)
    """

    class Options(ConvOptions, AutoHeadOptions):
        gated: bool = False
        """Gated DeltaNet: the state first decays as Mamba-2's does, and the output has a gate."""
        negative_eigenvalues: bool = False
        """Double β, so that a step can reflect the state. Parity needs this."""
        reflections: Count = 1
        """Updates for each token, each with its own k, v and β. Two or more make DeltaProduct."""
        clip_beta: bool = False
        """Use clamp(1.2 σ - 0.1, 0, 1) for β's σ, so that a reflection can be exact. The papers do not."""
        activation: Literal["silu", "none"] = "silu"
        """What queries and keys pass through before they are normalised."""

    revision = 2
    earlier_options = {1: {"conv": 0}}

    def __init__(self, inputs: int, options: Options) -> None:
        hidden, heads = options.hidden, options.count_heads()
        width = hidden // heads
        super().__init__(hidden, heads, key=width, value=width)
        self.gated, self.reflections, self.clip_beta = options.gated, options.reflections, options.clip_beta
        self.max_beta = 2 if options.negative_eigenvalues else 1
        self.activation = nn.SiLU() if options.activation == "silu" else nn.Identity()
        self.widths = [hidden, self.reflections * hidden, self.reflections * hidden]
        self.project = normal_linear(inputs, sum(self.widths), STD)
        self.conv = CausalConvolution(sum(self.widths), options)
        self.to_beta = normal_linear(inputs, self.reflections * heads, STD)
        if self.gated:
            self.to_step = normal_linear(inputs, heads, STD)
            self.discretise = Discretisation(16 * (1 - torch.rand(heads)))  # excludes 0, whose logarithm is -inf
            self.to_gate = normal_linear(inputs, hidden, STD)
        self.norm = nn.RMSNorm(width, eps=1e-5)
        self.output = normal_linear(hidden, hidden, STD)

    def betas(self, x: Tensor) -> Tensor:
        """Return the write strengths β for the input `x`: (batch, reflections * heads)."""
        strength: Tensor = self.to_beta(x).sigmoid()
        if self.clip_beta:
            strength = (1.2 * strength - 0.1).clamp(0, 1)
        return self.max_beta * strength

    def forward(self, x: Tensor, state: Any) -> tuple[Tensor, Any]:
        matrix, history = split_state(state)
        projected, history = self.conv(self.project(x), history)
        query, keys, values = projected.split(self.widths, dim=-1)
        if self.gated:
            _, decay = self.discretise(self.to_step(x))
            matrix = decay[..., None, None] * matrix
        updates = (self.activation(keys), F.silu(values), self.betas(x))
        for key, value, beta in zip(*(part.chunk(self.reflections, dim=-1) for part in updates), strict=True):
            key = unit(self.by_head(key))
            error = self.by_head(value) - read(matrix, key)
            matrix = write(matrix, key, beta.unsqueeze(-1) * error)
        query = unit(self.by_head(self.activation(query))) * self.key_width**-0.5
        mixed = self.norm(read(matrix, query)).flatten(1)
        if self.gated:
            mixed = F.silu(self.to_gate(x)) * mixed
        return self.output(mixed), join_state(matrix, history)

    def traces(self, x: Tensor, before: Any, after: Any) -> dict[str, Tensor]:
        return super().traces(x, before, after) | {"β, by head": self.betas(x)}
