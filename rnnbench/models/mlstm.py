"""Beck et al. (2024), "xLSTM: extended long short-term memory": the mLSTM."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from rnnbench.models.heads import AutoHeadOptions, HeadNorm, HeadOptions, MatrixCell, normal_linear, read, write


class State(NamedTuple):
    cell: Tensor  # (batch, heads, key, value): C / exp(m)
    normaliser: Tensor  # (batch, heads, key): n / exp(m)
    stabiliser: Tensor  # (batch, heads, 1): m


def exponential_gates(input_logit: Tensor, forget_logit: Tensor, stabiliser: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gates i = exp(ĩ) and f = σ(f̃), rescaled for a state divided by exp(m), and the next `stabiliser` m.

    m' = max(log f + m, ĩ), so neither gate exceeds 1 and nothing overflows.
    """
    log_forget = F.logsigmoid(forget_logit) + stabiliser
    stabiliser = torch.maximum(log_forget, input_logit)
    return torch.exp(input_logit - stabiliser), torch.exp(log_forget - stabiliser), stabiliser


def small_init(inputs: int) -> float:
    """Return the initial standard deviation of Nguyen and Salazar (2019), for a fan-in of `inputs`."""
    return math.sqrt(2 / (5 * inputs))


class MLSTM(MatrixCell):
    """An LSTM whose cell state is a matrix, with an exponential input gate, and gates that see only the input.

    q, k, v, õ = W x;  i = exp(w_i x + b_i),  f = σ(w_f x + b_f)
    C' = f C + i k vᵀ / √key,  n' = f n + i k / √key
    y = W_o (σ(õ) GroupNorm(C'ᵀq / max(|n'·q|, 1)))
    """

    class Options(AutoHeadOptions):
        head_width = 256

    revision = 2
    earlier_options = {1: {}}

    @classmethod
    def revision_for(cls, options: Options) -> int:
        return 1 if options.heads else 2

    def __init__(self, inputs: int, options: HeadOptions) -> None:
        hidden, heads = options.hidden, options.count_heads()
        width = hidden // heads
        super().__init__(hidden, heads, key=width, value=width)
        self.project = normal_linear(inputs, 4 * hidden, small_init(inputs))
        self.to_gates = nn.Linear(inputs, 2 * heads)
        nn.init.zeros_(self.to_gates.weight)
        self.to_gates.bias = nn.Parameter(torch.cat([0.1 * torch.randn(heads), torch.linspace(3, 6, heads)]))
        self.norm = HeadNorm(hidden)
        self.output = normal_linear(hidden, hidden, std=hidden**-0.5)  # the authors' 2 / (blocks √hidden), for two

    def initial_state(self, batch: int, length: int, generator: torch.Generator) -> State:
        cell = super().initial_state(batch, length, generator)
        return State(cell, self.zeros(batch, self.heads, self.key_width), self.zeros(batch, self.heads, 1))

    def forward(self, x: Tensor, state: State) -> tuple[Tensor, State]:
        query, key, value, output_gate = map(self.by_head, self.project(x).chunk(4, dim=-1))
        input_logit, forget_logit = map(self.by_head, self.to_gates(x).chunk(2, dim=-1))
        input_gate, forget_gate, stabiliser = exponential_gates(input_logit, forget_logit, state.stabiliser)
        key = input_gate * key * self.key_width**-0.5
        cell = write(forget_gate.unsqueeze(-1) * state.cell, key, value)
        normaliser = forget_gate * state.normaliser + key
        scaled_one = torch.exp(-stabiliser.clamp(min=-80))  # an overflow here would give NaN gradients
        denominator = torch.maximum((normaliser * query).sum(-1, keepdim=True).abs(), scaled_one) + 1e-6
        hidden = output_gate.sigmoid().flatten(1) * self.norm(read(cell, query) / denominator)
        return self.output(hidden), State(cell, normaliser, stabiliser)

    def traces(self, x: Tensor, before: State, after: State) -> dict[str, Tensor]:
        return {"state": after.cell, "stabiliser, by head": after.stabiliser.flatten(1)}
