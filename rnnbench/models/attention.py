"""Cheng, Dong and Lapata (2016). Equation numbers are those of Solberg's "Extensions to Recurrent Neural Network"."""

from typing import Any, Literal, NamedTuple

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn

from rnnbench.errors import Refused
from rnnbench.model import Steps, refill, tensors_in
from rnnbench.models import history
from rnnbench.models.controlled import Controlled, ControlledOptions
from rnnbench.parts import CellPart


class State(NamedTuple):
    controller: Any
    query: Tensor  # (batch, key): V s, the previous state's term of the next query
    keys: Tensor  # (batch, past, key)
    states: Tensor  # (batch, past, all of the controller's state)


class Attention(Controlled):
    """Attention over the cell's state history: each step starts from a weighted mean of all earlier states.

    Memory is linear in the length, and time is quadratic.
    """

    class Options(ControlledOptions):
        controller: CellPart = Field(default="lstm")  # type: ignore[assignment]
        """The cell whose states are kept: `rnn`, `lstm`, `gru` or your own."""
        score: Literal["dot", "additive"] = "dot"
        """`dot` is <U x + V s, W s_i>; `additive` is <v, tanh(U x + V s + W s_i)>."""
        key: PositiveInt = 32
        """The width of queries and keys."""
        window: PositiveInt | None = None
        """Attend to only this many of the latest states. On `text`, by default, the last window's and this one's."""

    def __init__(self, inputs: int, options: Options) -> None:
        controller = options.controller.build(inputs, hidden=options.hidden)
        super().__init__(controller, outputs=controller.outputs)
        if isinstance(controller, Controlled) or not tensors_in(controller.initial_state(1, 1, torch.Generator())):
            raise Refused(f"attention requires a controller with a fixed-size state, got {options.controller.name}")
        self.window = options.window
        self.from_input = nn.Linear(inputs, options.key)  # U
        self.from_state = nn.Linear(self.outputs, 2 * options.key, bias=False)  # V and W
        self.vote = nn.Linear(options.key, 1, bias=False) if options.score == "additive" else None  # v

    def initial_state(self, batch: int, length: int, generator: torch.Generator) -> State:
        return self._build_initial_state(self.controller.initial_state(batch, length, generator), batch, length)

    def start(self, steps: Steps) -> State:
        return self._build_initial_state(self.controller.start(steps), *steps.x.shape[:2])

    def _build_initial_state(self, controller: Any, batch: int, length: int) -> State:
        query, key = self.from_state(self.from_state.weight.new_zeros(batch, self.outputs)).chunk(2, dim=-1)
        capacity = min(length, 2 * (self.window or length))
        return State(controller, query, *(history.begin(row, capacity) for row in (key, _flatten_state(controller))))

    def carry(self, state: State, window: int) -> State:
        limit = self.window or window
        states = state.states[:, -limit:]
        if self.controller.defines("carry"):  # the next step starts from the history, not from the last state
            past = (_unflatten_state(row, state.controller) for row in states.unbind(1))
            states = torch.stack([_flatten_state(self.controller.carry(entry, window)) for entry in past], dim=1)
        return State(self.controller.carry(state.controller, window), state.query, state.keys[:, -limit:], states)

    def attend(self, x: Tensor, state: State) -> Tensor:
        """Return the (batch, 1, past) attention weights over the past states, for the input `x`."""
        query = (self.from_input(x[:, : self.from_input.in_features]) + state.query).unsqueeze(1)
        if self.vote is None:
            return torch.bmm(query, state.keys.mT).softmax(-1)  # equations 21 and 19
        return (self.vote.weight * torch.tanh(query + state.keys)).sum(-1).unsqueeze(1).softmax(-1)  # equation 18

    def forward(self, x: Tensor, state: State) -> tuple[Tensor, State]:
        mixed = torch.bmm(self.attend(x, state), state.states).squeeze(1)  # equation 16
        hidden, controller = self.controller(x, _unflatten_state(mixed, state.controller))  # equation 22
        query, key = self.from_state(hidden).chunk(2, dim=-1)
        keys, states = history.append(state.keys, key), history.append(state.states, _flatten_state(controller))
        if self.window:
            keys, states = keys[:, -self.window :], states[:, -self.window :]
        return hidden, State(controller, query, keys, states)

    def traces(self, x: Tensor, before: State, after: State) -> dict[str, Tensor]:
        weights = self.attend(x, before)[:, 0]
        return {"attention, by steps back": weights.flip(1)} if self.window else {"attention, by past state": weights}


def _flatten_state(state: Any) -> Tensor:
    return torch.cat([part.reshape(len(part), -1) for part in tensors_in(state)], dim=1)


def _unflatten_state(flat: Tensor, template: Any) -> Any:
    parts = tensors_in(template)
    pieces = flat.split([part.shape[1:].numel() for part in parts], dim=1)
    return refill(template, (piece.reshape(part.shape) for piece, part in zip(pieces, parts, strict=True)))
