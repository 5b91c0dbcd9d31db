"""Vaswani et al. (2017), as a small causal baseline with the norm before each block."""

from typing import Literal

import torch
from torch import Tensor, nn

from rnnbench.data.task import within
from rnnbench.model import Model, Output, Steps
from rnnbench.models.self_attention import AttentionOptions, angles, attend, join_heads, split_heads
from rnnbench.options import Count


class Transformer(Model):
    """A causal transformer. It has no recurrent state: it caches every step's keys and values instead."""

    class Options(AttentionOptions):
        layers: Count = 2
        """Blocks of attention and a feedforward net."""
        positions: Literal["rotary", "sinusoidal", "none"] = "rotary"
        """How it knows the order of the steps. With `none` it has only the causal mask."""
        causal: bool = True
        """`false` lets every step see all the others, as in an encoder."""

    recipe = {"lr": 2e-3}

    def __init__(self, inputs: int, options: Options) -> None:
        super().__init__(outputs=options.hidden)
        self.positions, self.causal = options.positions, options.causal
        self.embed = nn.Linear(inputs, options.hidden)
        nn.init.normal_(self.embed.weight, std=0.5)  # comparable to the amplitude of the sinusoidal encoding
        self.blocks = nn.ModuleList(Block(options) for _ in range(options.layers))
        self.norm = nn.LayerNorm(options.hidden)

    def forward(self, steps: Steps) -> Output:
        x, cache = self.embed(steps.x), []
        if self.positions == "sinusoidal":
            angle = angles(x.shape[1], self.outputs, x)
            x = x + torch.cat([angle.sin(), angle.cos()], dim=-1)
        visible = None if self.causal else within(steps.lengths, x.shape[1])[:, None, None]
        for block in self.blocks:
            x, keys, values = block(x, visible)
            cache += [keys, values]
        return Output(self.norm(x), cache, serial_steps=len(self.blocks))


class Block(nn.Module):
    def __init__(self, options: Transformer.Options) -> None:
        super().__init__()
        hidden, self.heads, self.positions = options.hidden, options.heads, options.positions
        self.project = nn.Sequential(nn.LayerNorm(hidden), nn.Linear(hidden, 3 * hidden))
        self.join = nn.Linear(hidden, hidden)
        self.feedforward = nn.Sequential(
            nn.LayerNorm(hidden), nn.Linear(hidden, 4 * hidden), nn.ReLU(), nn.Linear(4 * hidden, hidden)
        )

    def forward(self, x: Tensor, visible: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        queries, keys, values = split_heads(self.project(x), self.heads)
        x = x + self.join(join_heads(attend(queries, keys, values, self.positions, visible=visible)))
        return x + self.feedforward(x), keys, values
