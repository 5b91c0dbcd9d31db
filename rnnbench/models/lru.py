"""Orvieto et al. (2023), "Resurrecting recurrent neural networks for long sequences"."""

import math
from typing import Annotated, NamedTuple, Self

import torch
from pydantic import Field, PositiveFloat, PositiveInt, model_validator
from torch import Tensor, nn
from torch.nn import functional as F

from rnnbench import options
from rnnbench.cell import Cell
from rnnbench.models.heads import no_weight_decay, normal_linear
from rnnbench.options import OptionError


class State(NamedTuple):
    real: Tensor  # (batch, hidden)
    imaginary: Tensor


class LRU(Cell):
    """Linear recurrent unit: a complex diagonal recurrence that does not depend on the input.

    λ = exp(-exp ν + i exp θ)
    h' = λ h + γ B x
    y = Re(C h') + D x
    """

    class Options(options.Options):
        hidden: PositiveInt = 64
        """Complex units, and the width of the output."""
        min_radius: Annotated[float, Field(ge=0, lt=1)] = 0.9
        """The inner radius of the ring on which the eigenvalues start."""
        max_radius: Annotated[float, Field(gt=0, le=1)] = 0.999
        """Its outer radius."""
        max_phase: PositiveFloat = 6.28
        """The eigenvalues' phases start between 0 and this."""

        @model_validator(mode="after")
        def _validate_radii(self) -> Self:
            if self.min_radius > self.max_radius:
                raise OptionError("min_radius", f"must be at most max_radius, which is {self.max_radius}.")
            return self

    recipe = {"lr": 3e-3}

    def __init__(self, inputs: int, options: Options) -> None:
        super().__init__(outputs=options.hidden)
        hidden = options.hidden
        # D is diagonal, so it needs an input as wide as the output.
        self.encoder = nn.Identity() if inputs == hidden else nn.Linear(inputs, hidden)
        # Uniform over the ring's area. A radius of exactly 0 or 1, or a phase of 0, would make a logarithm infinite.
        squared_radius = torch.empty(hidden).uniform_(options.min_radius**2, options.max_radius**2)
        squared_radius = squared_radius.clamp(1e-12, 1 - 1e-6)
        self.nu = no_weight_decay(torch.log(-0.5 * squared_radius.log()))
        self.theta = no_weight_decay(torch.log(options.max_phase * (1 - torch.rand(hidden))))
        self.log_gamma = no_weight_decay(0.5 * torch.log(1 - squared_radius))
        self.to_state = no_weight_decay(torch.randn(2 * hidden, hidden) / math.sqrt(2 * hidden))  # Re B above Im B
        self.output = normal_linear(2 * hidden, hidden, std=hidden**-0.5)  # Re C beside -Im C
        self.skip = nn.Parameter(torch.randn(hidden))  # D

    def initial_state(self, batch: int, length: int, generator: torch.Generator) -> State:
        return State(self.nu.new_zeros(batch, self.outputs), self.nu.new_zeros(batch, self.outputs))

    def forward(self, x: Tensor, state: State) -> tuple[Tensor, State]:
        x = self.encoder(x)
        radius, phase, gamma = torch.exp(-self.nu.exp()), self.theta.exp(), self.log_gamma.exp()
        lambda_real, lambda_imaginary = radius * phase.cos(), radius * phase.sin()
        input_real, input_imaginary = F.linear(x, self.to_state).chunk(2, dim=-1)
        real = lambda_real * state.real - lambda_imaginary * state.imaginary + gamma * input_real
        imaginary = lambda_real * state.imaginary + lambda_imaginary * state.real + gamma * input_imaginary
        return self.output(torch.cat([real, imaginary], dim=-1)) + self.skip * x, State(real, imaginary)
