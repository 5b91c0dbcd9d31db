"""Von Oswald et al. (2025), "MesaNet: sequence modeling by locally optimal test-time training"."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from rnnbench.models.convolution import CausalConvolution, ConvOptions, join_state, split_state
from rnnbench.models.heads import AutoHeadOptions, ConvMatrixCell, normal_linear, read, unit, write
from rnnbench.options import Count

STD = 0.02
MIN_RIDGE = 0.25
TINY = 1e-30
"""Prevents 0 / 0 after convergence."""


class Memory(NamedTuple):
    key_key: Tensor  # H: (batch, heads, key, key)
    key_value: Tensor  # G: (batch, heads, key, value)


class RidgeSolve(torch.autograd.Function):
    """Solves by conjugate gradients. The backward pass is a second solve, so no iterate is stored."""

    generate_vmap_rule = True

    @staticmethod
    def forward(matrix: Tensor, ridge: Tensor, target: Tensor, iterations: int) -> Tensor:
        scale = target.abs().amax(-1, keepdim=True).clamp(min=TINY)  # so that TINY is relative to the target
        residual = direction = target / scale
        solution = torch.zeros_like(target)
        squared_norm = residual.square().sum(-1, keepdim=True)
        for _ in range(iterations):
            product = read(matrix, direction) + ridge * direction
            step = squared_norm / ((direction * product).sum(-1, keepdim=True) + TINY)
            solution, residual = solution + step * direction, residual - step * product
            previous, squared_norm = squared_norm, residual.square().sum(-1, keepdim=True)
            direction = residual + squared_norm / (previous + TINY) * direction
        return scale * solution

    @staticmethod
    def setup_context(context: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        matrix, ridge, _, context.iterations = inputs
        context.save_for_backward(matrix, ridge, output)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        matrix, ridge, solution = context.saved_tensors
        adjoint = solve_ridge(matrix, ridge, gradient, context.iterations)  # the matrix is symmetric
        return -solution.unsqueeze(-1) * adjoint.unsqueeze(-2), -solution * adjoint, adjoint, None


def solve_ridge(matrix: Tensor, ridge: Tensor, target: Tensor, iterations: int) -> Tensor:
    """Return (`matrix` + diag `ridge`)⁻¹ `target`, where `ridge` and `target` are (batch, heads, key)."""
    solution: Tensor = RidgeSolve.apply(matrix, ridge, target, iterations)  # type: ignore[no-untyped-call]
    return solution


class MesaNet(ConvMatrixCell):
    """At each step, the ridge regression of all earlier values on their keys, evaluated at the query.

    q, k = SiLU(conv(W x)), of unit length;  v = W_v x,  β = σ(·),  γ = σ(·),  λ = ¼ + softplus(·)
    H' = γ H + β k kᵀ,  G' = γ G + β k vᵀ
    y = W_o RMSNorm(G'ᵀ (H' + diag λ)⁻¹ q)
    """

    class Options(ConvOptions, AutoHeadOptions):
        iterations: Count = 30
        """Conjugate-gradient iterations of each solve."""

    def __init__(self, inputs: int, options: Options) -> None:
        hidden, heads = options.hidden, options.count_heads()
        width = hidden // heads
        super().__init__(hidden, heads, key=width, value=width)
        self.iterations = options.iterations
        self.project = normal_linear(inputs, 2 * hidden, STD)
        self.conv = CausalConvolution(2 * hidden, options)
        self.to_value = normal_linear(inputs, hidden, STD)
        self.to_beta = normal_linear(inputs, heads, STD, bias=True)
        self.to_decay = normal_linear(inputs, heads, STD, bias=True)
        self.ridge = nn.Parameter(torch.full((hidden,), math.log(math.expm1(1 - MIN_RIDGE))))  # λ starts at 1
        self.norm = nn.RMSNorm(width, eps=1e-5)
        self.output = normal_linear(hidden, hidden, STD)

    def create_memory(self, batch: int) -> Memory:
        return Memory(super().create_memory(batch), super().create_memory(batch))

    def forward(self, x: Tensor, state: Any) -> tuple[Tensor, Any]:
        memory, history = split_state(state)
        projected, history = self.conv(self.project(x), history)
        query, key = (unit(self.by_head(part)) for part in F.silu(projected).chunk(2, dim=-1))
        weighted_key = self.by_head(self.to_beta(x)).sigmoid() * key
        decay = self.to_decay(x).sigmoid()[..., None, None]
        key_key = write(decay * memory.key_key, weighted_key, key)
        key_value = write(decay * memory.key_value, weighted_key, self.by_head(self.to_value(x)))
        ridge = self.by_head(MIN_RIDGE + F.softplus(self.ridge)).expand_as(query)
        mixed = self.norm(read(key_value, solve_ridge(key_key, ridge, query, self.iterations)))
        return self.output(mixed.flatten(1)), join_state(Memory(key_key, key_value), history)

    def traces(self, x: Tensor, before: Any, after: Any) -> dict[str, Tensor]:
        memory = split_state(after)[0]
        return {"state": memory.key_value, "key covariance": memory.key_key}
