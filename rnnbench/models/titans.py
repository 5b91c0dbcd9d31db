"""Behrouz et al. (2025), "Titans: learning to memorize at test time": the neural memory, updated at every token.

Without momentum and decay it is the test-time training (TTT) of Sun et al. (2024), with a mini-batch of one token.
"""

import math
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from rnnbench.models.convolution import CausalConvolution, ConvOptions, join_state, split_state
from rnnbench.models.heads import AutoHeadOptions, ConvMatrixCell, normal_linear, read, unit, write
from rnnbench.options import Count

STD = 0.02
EPS = 1e-6
DECAY_BIAS = -5
"""The initial logit of α, which gives the memory a half-life of about 100 steps."""


class Memory(NamedTuple):
    weights: tuple[Tensor, ...]  # W: (batch, heads, inputs, outputs) for each layer
    momenta: tuple[Tensor, ...]  # M: the same shapes, or empty without momentum


def standardise(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return `x` with zero mean and unit variance along its last dimension, and 1 / its standard deviation."""
    centred = x - x.mean(-1, keepdim=True)
    scale = torch.rsqrt(centred.square().mean(-1, keepdim=True) + EPS)
    return centred * scale, scale


def differentiate_gelu(x: Tensor) -> Tensor:
    return 0.5 * (1 + torch.erf(x / math.sqrt(2))) + x * torch.exp(-0.5 * x.square()) / math.sqrt(math.tau)


class Titans(ConvMatrixCell):
    """The state is the weights W of a small network f, which gradient descent trains to map each key to its value.

    q, k, v = SiLU(conv(W_x x)), with q and k of unit length;  θ = σ(·) / key,  η = σ(·),  α = σ(·)
    f(k; W) = k + LayerNorm(W₁ᵀk), or k + LayerNorm(W₂ᵀ GELU(W₁ᵀk)) at depth 2
    M' = η M - θ ∇ ½‖f(k; W) - v‖²,  W' = (1 - α) W + M'
    y = W_o (GELU(W_g x) LayerNorm(f(q; W')))
    """

    class Options(ConvOptions, AutoHeadOptions):
        head_width = 64
        depth: Literal[1, 2] = 2
        """Layers of the memory network."""
        expand: Count = 1
        """At depth 2, the memory network's hidden layer is this many times as wide as a head. TTT-MLP has 4."""
        momentum: bool = True
        """`false` sets η to 0."""
        decay: bool = True
        """`false` sets α to 0. With neither momentum nor decay, the cell is TTT."""

    def __init__(self, inputs: int, options: Options) -> None:
        hidden, heads = options.hidden, options.count_heads()
        width = hidden // heads
        super().__init__(hidden, heads, key=width, value=width)
        self.project = normal_linear(inputs, 3 * hidden, STD)
        self.conv = CausalConvolution(3 * hidden, options)
        self.to_rate = normal_linear(inputs, heads, STD, bias=True)
        self.to_momentum = normal_linear(inputs, heads, STD, bias=True) if options.momentum else None
        self.to_decay = normal_linear(inputs, heads, STD, bias=True) if options.decay else None
        if self.to_decay:
            nn.init.constant_(self.to_decay.bias, DECAY_BIAS)
        # Keys have unit length, so a standard normal W₁ gives GELU inputs of unit variance. A small W₁ recalls poorly.
        inner = options.expand * width if options.depth == 2 else width
        hidden_layers = [torch.randn(heads, width, inner) for _ in range(options.depth - 1)]
        self.initial_weights = nn.ParameterList([*hidden_layers, STD * torch.randn(heads, inner, width)])
        self.memory_scale, self.memory_bias = nn.Parameter(torch.ones(hidden)), nn.Parameter(torch.zeros(hidden))
        self.to_gate = normal_linear(inputs, hidden, STD)
        self.norm = nn.LayerNorm(hidden, eps=EPS)
        self.output = normal_linear(hidden, hidden, STD)

    def create_memory(self, batch: int) -> Memory:
        weights = tuple(weight.repeat(batch, 1, 1, 1) for weight in self.initial_weights)
        return Memory(weights, tuple(map(torch.zeros_like, weights)) if self.to_momentum else ())

    def run_memory(self, weights: tuple[Tensor, ...], x: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return f(`x`; `weights`), and for its gradient: W₁ᵀx, and the two results of `standardise`."""
        first = read(weights[0], x)
        normalised, scale = standardise(read(weights[1], F.gelu(first)) if weights[1:] else first)
        output = x + self.by_head(self.memory_scale) * normalised + self.by_head(self.memory_bias)
        return output, first, normalised, scale

    def backpropagate(self, weights: tuple[Tensor, ...], key: Tensor, value: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Return each layer's input and output gradient, whose outer product is the loss's gradient of its weight."""
        prediction, first, normalised, scale = self.run_memory(weights, key)
        error = (prediction - value) * self.by_head(self.memory_scale)
        error = scale * (error - error.mean(-1, True) - normalised * (error * normalised).mean(-1, True))
        if len(weights) == 1:
            return [(key, error)]
        return [(key, differentiate_gelu(first) * read(weights[1].mT, error)), (F.gelu(first), error)]

    def forward(self, x: Tensor, state: Any) -> tuple[Tensor, Any]:
        memory, history = split_state(state)
        projected, history = self.conv(self.project(x), history)
        query, key, value = map(self.by_head, F.silu(projected).chunk(3, dim=-1))
        rate = self.by_head(self.to_rate(x)).sigmoid() / self.key_width
        factors = self.backpropagate(memory.weights, unit(key), value)
        weights, momenta = [], []
        for layer, (weight, (layer_input, error)) in enumerate(zip(memory.weights, factors, strict=True)):
            if self.to_decay:
                weight = (1 - self.to_decay(x).sigmoid())[..., None, None] * weight
            if self.to_momentum:
                momentum = self.to_momentum(x).sigmoid()[..., None, None] * memory.momenta[layer]
                momenta.append(write(momentum, layer_input, -rate * error))
                weights.append(weight + momenta[-1])
            else:
                weights.append(write(weight, layer_input, -rate * error))
        memory = Memory(tuple(weights), tuple(momenta))
        mixed = self.norm(self.run_memory(memory.weights, unit(query))[0].flatten(1))
        return self.output(F.gelu(self.to_gate(x)) * mixed), join_state(memory, history)

    def traces(self, x: Tensor, before: Any, after: Any) -> dict[str, Tensor]:
        return {f"weights of layer {index + 1}": weight for index, weight in enumerate(split_state(after)[0].weights)}
