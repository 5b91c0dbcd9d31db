"""Mishra et al. (2026), "M²RNN: non-linear RNNs with matrix-valued states for scalable language modeling"."""

from typing import Any

import torch
from pydantic import PositiveInt
from torch import Tensor, nn
from torch.nn import functional as F

from rnnbench.models.convolution import CausalConvolution, ConvOptions, join_state, split_state
from rnnbench.models.heads import AutoHeadOptions, ConvMatrixCell, Discretisation, normal_linear, read, write

STD = 0.02


class M2RNN(ConvMatrixCell):
    """A non-linear RNN whose state is a matrix. Its heads share keys and queries, and its gate sees only the input.

    q, k, v = SiLU(conv(W_x x));  f = exp(A softplus(W_f x + b))
    S' = f S + (1 - f) tanh(S W + k vᵀ)
    y = W_o RMSNorm(SiLU(W_g x) (S'ᵀq + D v))
    """

    class Options(ConvOptions, AutoHeadOptions):
        head_width = 16
        state_size: PositiveInt = 16
        """State elements for each channel: the width of keys and queries."""

    def __init__(self, inputs: int, options: Options) -> None:
        hidden, heads, size = options.hidden, options.count_heads(), options.state_size
        super().__init__(hidden, heads, key=size, value=hidden // heads)
        self.widths = [size, size, hidden]
        self.project = normal_linear(inputs, sum(self.widths) + heads + hidden, STD)
        self.conv = CausalConvolution(sum(self.widths), options)
        self.discretise = Discretisation(16 * (1 - torch.rand(heads)))  # excludes 0, whose logarithm is -inf
        self.transition = nn.Parameter(torch.eye(self.value_width).repeat(heads, 1, 1))  # W
        self.skip = nn.Parameter(torch.ones(hidden))  # D
        self.norm = nn.RMSNorm(hidden, eps=1e-5)
        self.output = normal_linear(hidden, hidden, STD)

    def forward(self, x: Tensor, state: Any) -> tuple[Tensor, Any]:
        matrix, history = split_state(state)
        vectors, step, gate = self.project(x).split([sum(self.widths), self.heads, self.outputs], dim=-1)
        vectors, history = self.conv(vectors, history)
        query, key, value = F.silu(vectors).split(self.widths, dim=-1)
        _, forget_gate = self.discretise(step)
        recurrent = torch.einsum("bhki,hio->bhko", matrix, self.transition)
        candidate = write(recurrent, key.unsqueeze(1), self.by_head(value)).tanh()
        matrix = candidate + forget_gate[..., None, None] * (matrix - candidate)
        mixed = read(matrix, query.unsqueeze(1)).flatten(1) + self.skip * value
        return self.output(self.norm(F.silu(gate) * mixed)), join_state(matrix, history)
