"""De et al. (2024), "Griffin: mixing gated linear recurrences with local attention": the recurrent block."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from rnnbench.cell import Cell
from rnnbench.models.convolution import CausalConvolution, ConvOptions, join_state, split_state
from rnnbench.models.heads import AutoHeadOptions, normal_linear
from rnnbench.options import Count

DECAY_EXPONENT = 8


class RGLRU(Cell):
    """Real-gated linear recurrent unit: a diagonal recurrence whose gate r interpolates between updating and holding.

    u = conv(W_u x + b);  i, r = σ(W u + b), with one block of W for each head
    a = exp(-8 softplus(Λ) r),  h' = a h + √(1 - a²) i u
    y = W_o (GELU(W_g x + b) h') + b
    """

    class Options(ConvOptions, AutoHeadOptions):
        head_width = 256
        heads: Count | None = None
        """Diagonal blocks of the gates' weights. By default 1, doubled while each stays at least 256 wide."""

    recipe = {"lr": 3e-3}

    def __init__(self, inputs: int, options: Options) -> None:
        super().__init__(outputs=options.hidden)
        hidden, heads = options.hidden, options.count_heads()
        self.heads, width = heads, hidden // heads
        self.project = normal_linear(inputs, 2 * hidden, inputs**-0.5, bias=True)
        self.conv = CausalConvolution(hidden, options, bias=True)
        if self.conv.bias is not None:
            nn.init.normal_(self.conv.weight, std=(0.01 / self.conv.span) ** 0.5)
            nn.init.zeros_(self.conv.bias)
        self.gate_weight = nn.Parameter(torch.randn(heads, width, 2 * width) * width**-0.5)  # for i, then r
        self.gate_bias = nn.Parameter(torch.zeros(2 * hidden))
        squared_radius = torch.empty(hidden).uniform_(0.9**2, 0.999**2)
        self.rate = nn.Parameter((-0.5 * squared_radius.log()).expm1().log())  # Λ: exp(-softplus(Λ)) is the radius
        self.output = normal_linear(hidden, hidden, hidden**-0.5, bias=True)  # the authors' 2 / blocks, for two

    def initial_state(self, batch: int, length: int, generator: torch.Generator) -> Any:
        return join_state(self.rate.new_zeros(batch, self.outputs), self.conv.create_history(batch))

    def forward(self, x: Tensor, state: Any) -> tuple[Tensor, Any]:
        hidden, history = split_state(state)
        value, output_gate = self.project(x).chunk(2, dim=-1)
        value, history = self.conv(value, history)
        logits = torch.einsum("bhi,hio->bho", value.unflatten(-1, (self.heads, -1)), self.gate_weight)
        gates = torch.sigmoid(logits + self.gate_bias.view(self.heads, -1))
        input_gate, recurrence_gate = (gate.flatten(1) for gate in gates.chunk(2, dim=-1))
        log_decay = -DECAY_EXPONENT * F.softplus(self.rate) * recurrence_gate
        input_scale = (-torch.expm1(2 * log_decay)).clamp(min=1e-12).sqrt()  # the root's gradient is infinite at 0
        hidden = log_decay.exp() * hidden + input_scale * input_gate * value
        return self.output(F.gelu(output_gate, approximate="tanh") * hidden), join_state(hidden, history)

    def traces(self, x: Tensor, before: Any, after: Any) -> dict[str, Tensor]:
        return {"state": split_state(after)[0]}
