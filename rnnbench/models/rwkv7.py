"""Peng et al. (2025), "RWKV-7 'Goose' with expressive dynamic state evolution": the time mixing of its first layer."""

import math
from typing import NamedTuple

import torch
from pydantic import PositiveInt
from torch import Tensor, nn
from torch.nn import functional as F

from rnnbench.models.heads import AutoHeadOptions, HeadNorm, MatrixCell, no_weight_decay, read, unit, write


class State(NamedTuple):
    matrix: Tensor  # (batch, heads, key, value)
    last_input: Tensor  # (batch, inputs)


class LowRank(nn.Module):
    """The low-rank projection f(x A) B. A is initialised to zero, and B to an orthogonal matrix."""

    def __init__(self, inputs: int, rank: int, outputs: int, activation: nn.Module) -> None:
        super().__init__()
        self.activation = activation
        self.down = no_weight_decay(torch.zeros(rank, inputs))
        gain = 0.1 * math.sqrt(max(1, rank / outputs))
        self.up = no_weight_decay(nn.init.orthogonal_(torch.empty(outputs, rank), gain))

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(self.activation(F.linear(x, self.down)), self.up)


def build_projection(inputs: int, outputs: int, gain: float, orthogonal: bool) -> nn.Linear:
    """Return a linear layer that is `gain` times an orthogonal matrix, or else uniform on ±`gain` / (2 √`inputs`)."""
    layer = nn.Linear(inputs, outputs, bias=False)
    if orthogonal:
        nn.init.orthogonal_(layer.weight, gain)
    else:
        bound = 0.5 * gain / math.sqrt(inputs)
        nn.init.uniform_(layer.weight, -bound, bound)
    return layer


class RWKV7(MatrixCell):
    """A delta rule with a decay and a learning rate for each row, which removes under one key and adds under another.

    r, w, k, v, a and g each project a separate interpolation of the current and previous inputs (token shift)
    w = exp(-σ(·) / √e),  a = σ(·),  u = the unit vector along ξ k,  k̃ = k lerp(1, a, α)
    S' = (diag(w) - (a u) uᵀ) S + k̃ vᵀ
    y = W_o (g (GroupNorm(S'ᵀr) + (r · ρ k̃) v))
    """

    class Options(AutoHeadOptions):
        head_width = 64
        rank: PositiveInt = 32
        """The rank of the projections that give the decay, the in-context learning rate and the gate."""
        orthogonal: bool = True
        """Initialise W_r, W_k and W_v as the authors' training script does. `false` is their constructor's uniform."""

    revision = 2
    earlier_options = {1: {"orthogonal": False}}

    def __init__(self, inputs: int, options: Options) -> None:
        hidden, heads = options.hidden, options.count_heads()
        width = hidden // heads
        super().__init__(hidden, heads, key=width, value=width)
        powers = torch.tensor([0.2, 0.9, 0.7, 0.7, 0.9, 0.2]).unsqueeze(1)  # for r, w, k, v, a and g
        self.shift = no_weight_decay(1 - (torch.arange(inputs) / inputs) ** powers)
        self.to_receptance = build_projection(inputs, hidden, 1, options.orthogonal)
        self.to_key = build_projection(inputs, hidden, 0.1, options.orthogonal)
        self.to_value = build_projection(inputs, hidden, 1, options.orthogonal)
        self.to_decay = LowRank(inputs, options.rank, hidden, nn.Tanh())
        self.to_rate = LowRank(inputs, options.rank, hidden, nn.Identity())
        self.to_gate = LowRank(inputs, options.rank, hidden, nn.Sigmoid())
        # The authors' initial values are linear ramps: one across all channels, and one within each head.
        across, within = torch.linspace(-0.5, 0.5, hidden), torch.linspace(-1, 1, width).repeat(heads)
        zigzag = within * within.abs()
        self.decay_bias = nn.Parameter(-2.5 + 6 * across + 2.5 * zigzag)
        self.rate_bias = nn.Parameter(-0.19 + 0.4 * across + 0.3 * zigzag)
        self.removal_scale = nn.Parameter(0.71 - 0.1 * across)  # ξ
        self.replacement_mix = nn.Parameter(torch.full((hidden,), 1.02))  # α
        self.bonus_scale = nn.Parameter(torch.full((hidden,), -0.04))  # ρ
        self.norm = HeadNorm(hidden, eps=64e-5)
        self.norm_bias = nn.Parameter(torch.zeros(hidden))
        self.output = nn.Linear(hidden, hidden, bias=False)
        nn.init.zeros_(self.output.weight)

    def initial_state(self, batch: int, length: int, generator: torch.Generator) -> State:
        return State(super().initial_state(batch, length, generator), self.zeros(batch, self.shift.shape[1]))

    def forward(self, x: Tensor, state: State) -> tuple[Tensor, State]:
        x_r, x_w, x_k, x_v, x_a, x_g = (x + (state.last_input - x) * shift for shift in self.shift.unbind())
        receptance, key, value = self.to_receptance(x_r), self.to_key(x_k), self.by_head(self.to_value(x_v))
        decay = torch.exp(-math.exp(-0.5) * torch.sigmoid(self.decay_bias + self.to_decay(x_w)))
        rate = torch.sigmoid(self.rate_bias + self.to_rate(x_a))
        removal_key = unit(self.by_head(self.removal_scale * key), eps=1e-12)
        key = key * (1 + (rate - 1) * self.replacement_mix)

        removed = read(state.matrix, removal_key)
        matrix = self.by_head(decay).unsqueeze(-1) * state.matrix
        matrix = write(matrix, -self.by_head(rate) * removal_key, removed)
        matrix = write(matrix, self.by_head(key), value)

        mixed = self.norm(read(matrix, self.by_head(receptance))) + self.norm_bias
        bonus = self.by_head(receptance * self.bonus_scale * key).sum(-1, keepdim=True) * value
        return self.output(self.to_gate(x_g) * (mixed + bonus.flatten(1))), State(matrix, x)

    def traces(self, x: Tensor, before: State, after: State) -> dict[str, Tensor]:
        return {"state": after.matrix}
