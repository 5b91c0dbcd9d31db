"""Joulin and Mikolov (2015), "Inferring algorithmic patterns with stack-augmented recurrent nets"."""

from typing import Any, NamedTuple

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn
from torch.nn import functional as F

from rnnbench.models.controlled import Slotted, SlottedOptions
from rnnbench.parts import CellPart


class State(NamedTuple):
    controller: Any
    memory: Tensor  # (batch, slots, width), the top first
    actions: Tensor  # (batch, 3): this step's mix of push, pop and no-op


class Stack(Slotted):
    """Stack-RNN: a controller reads the top of a stack, then applies a weighted sum of push, pop and no-op.

    s'[0] = push v + pop s[1] + wait s[0]
    s'[i] = push s[i - 1] + pop s[i + 1] + wait s[i]

    Overflow past the last slot is discarded, and an empty stack reads as zeros.
    """

    class Options(SlottedOptions):
        controller: CellPart = Field(default="rnn")  # type: ignore[assignment]
        """The controller cell: `feedforward`, `rnn`, `lstm`, `gru` or your own."""
        width: PositiveInt = 8
        """The width of each slot."""

    def __init__(self, inputs: int, options: Options) -> None:
        super().__init__(inputs, options, reads=options.width)
        self.width = options.width
        self.act = nn.Linear(self.controller.outputs, 3 + options.width)

    def initial_state(self, batch: int, length: int, generator: torch.Generator) -> State:
        zeros = self.act.weight.new_zeros
        controller = self.controller.initial_state(batch, length, generator)
        return State(controller, zeros(batch, self.slots_for(length), self.width), zeros(batch, 3))

    def forward(self, x: Tensor, state: State) -> tuple[Tensor, State]:
        stack, top = state.memory, state.memory[:, 0]
        hidden, controller = self.controller(torch.cat([top, x], dim=-1), state.controller)
        actions, value = self.act(hidden).split([3, self.width], dim=-1)
        actions = actions.softmax(-1)
        push, pop, wait = actions[..., None, None].unbind(1)
        pushed = torch.cat([value.tanh().unsqueeze(1), stack[:, :-1]], dim=1)
        popped = F.pad(stack[:, 1:], (0, 0, 0, 1))
        stack = (wait * stack).addcmul(push, pushed).addcmul(pop, popped)
        return torch.cat([hidden, top], dim=-1), State(controller, stack, actions)

    def traces(self, x: Tensor, before: State, after: State) -> dict[str, Tensor]:
        top = {"what it reads, on top": before.memory[:, 0], "stack, by depth": after.memory}
        return {"actions, by push/pop/wait": after.actions} | top
