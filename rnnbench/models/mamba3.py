"""Lahoti et al. (2026), "Mamba-3: improved sequence modeling using state space principles": the SISO layer."""

import math
from typing import Annotated, NamedTuple

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

from rnnbench.models.heads import AutoHeadOptions, MatrixCell, create_step_bias, read, write
from rnnbench.options import Count

MIN_RATE = 1e-4


class State(NamedTuple):
    matrix: Tensor  # (batch, heads, key, value)
    angle: Tensor  # (batch, heads, key / 4)
    previous_key: Tensor  # (batch, heads, key), rotated
    previous_value: Tensor  # (batch, heads, value)


def rotate_pairs(x: Tensor, angle: Tensor) -> Tensor:
    """Rotate the channels i and n + i of `x` by `angle[..., i]`, for n angles. Later channels are unchanged."""
    count = angle.shape[-1]
    real, imaginary, unrotated = x.split([count, count, x.shape[-1] - 2 * count], dim=-1)
    cos, sin = angle.cos(), angle.sin()
    return torch.cat([real * cos - imaginary * sin, real * sin + imaginary * cos, unrotated], dim=-1)


class Mamba3(MatrixCell):
    """Mamba-2 with a trapezoidal update in place of the convolution, and rotations that the input sets.

    z, u, B, C, Δ, A, λ and ω come from W x;  a = exp(Δ A),  φ' = φ + Δ ω
    k = R(φ') (RMSNorm(B) + b_B),  q = R(φ') (RMSNorm(C) + b_C)
    S' = a S + (1 - λ) Δ a k₋₁ u₋₁ᵀ + λ Δ k uᵀ
    y = W_o (SiLU(z) (S'ᵀq + D u))
    """

    class Options(AutoHeadOptions):
        head_width = 64
        expand: Count = 2
        """The recurrence has this many times `hidden` channels."""
        state_size: Annotated[int, Field(ge=4)] = 64
        """State elements for each channel: the paper's N. Half of them rotate."""

        def count_channels(self) -> int:
            return self.expand * self.hidden

    def __init__(self, inputs: int, options: Options) -> None:
        channels, size, heads = options.count_channels(), options.state_size, options.count_heads()
        super().__init__(options.hidden, heads, key=size, value=channels // heads)
        self.widths = [channels, channels, size, size, heads, heads, heads, size // 4]
        self.project = nn.Linear(inputs, sum(self.widths), bias=False)
        self.step_bias = create_step_bias(heads)
        self.key_norm, self.query_norm = nn.RMSNorm(size, eps=1e-5), nn.RMSNorm(size, eps=1e-5)
        self.key_bias, self.query_bias = (nn.Parameter(torch.ones(heads * size)) for _ in range(2))
        self.skip = nn.Parameter(torch.ones(heads))  # D
        self.output = nn.Linear(channels, options.hidden, bias=False)

    def initial_state(self, batch: int, length: int, generator: torch.Generator) -> State:
        vectors = (self.zeros(batch, self.heads, n) for n in (self.widths[-1], self.key_width, self.value_width))
        return State(super().initial_state(batch, length, generator), *vectors)

    def forward(self, x: Tensor, state: State) -> tuple[Tensor, State]:
        gate, value, key, query, step, rate, trapezoid, frequency = self.project(x).split(self.widths, dim=-1)
        value, rate, trapezoid = self.by_head(value), self.by_head(rate), self.by_head(trapezoid).sigmoid()
        step = self.by_head(F.softplus(step + self.step_bias))
        rate = torch.where(rate >= 0, 1 + rate, 1 / (1 + rate.abs())).clamp(min=MIN_RATE)  # -A
        decay = torch.exp(-step * rate)
        angle = (state.angle + step * math.pi * frequency.tanh().unsqueeze(1)) % math.tau  # keeps float32's precision
        key = rotate_pairs(self.key_norm(key).unsqueeze(1) + self.by_head(self.key_bias), angle)
        query = rotate_pairs(self.query_norm(query).unsqueeze(1) + self.by_head(self.query_bias), angle)

        matrix = decay.unsqueeze(-1) * state.matrix
        matrix = write(matrix, (1 - trapezoid) * step * decay * state.previous_key, state.previous_value)
        matrix = write(matrix, trapezoid * step * key, value)
        mixed = read(matrix, query) + self.skip.unsqueeze(-1) * value
        return self.output(F.silu(gate) * mixed.flatten(1)), State(matrix, angle, key, value)

    def traces(self, x: Tensor, before: State, after: State) -> dict[str, Tensor]:
        return {"state": after.matrix, "angle": after.angle.flatten(1)}
