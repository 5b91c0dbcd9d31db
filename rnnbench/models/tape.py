"""The Tape-RNN of Delétang et al. (2023), "Neural networks and the Chomsky hierarchy"."""

from typing import Any, NamedTuple

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor, nn

from rnnbench.model import Steps, sums_by_name
from rnnbench.models.controlled import Slotted, SlottedOptions
from rnnbench.options import Count
from rnnbench.parts import CellPart

MOVES = 5


class State(NamedTuple):
    controller: Any
    memory: Tensor  # (batch, slots, tapes × width): circular tapes, each rolled so that its head is on slot 0
    actions: Tensor  # (batch, tapes × 5): each tape's mix of moves at this step, by 0, +1, -1, +n and -n
    jump: Tensor  # (batch,): n


class Tape(Slotted):
    """Tape-RNN: a controller writes to a circular tape, then applies a weighted sum of moves by 0, ±1 and ±n.

    Unlike other models, it receives the input length n: a jump of n returns the head to the start of the input.
    """

    class Options(SlottedOptions):
        controller: CellPart = Field(default="rnn")  # type: ignore[assignment]
        """The controller cell: `feedforward`, `rnn`, `lstm`, `gru` or your own."""
        width: PositiveInt = 8
        """The width of each slot."""
        tapes: Count = 1
        """The number of tapes. Each has `slots` slots and an independent head."""
        writer: PositiveInt = 64
        """Hidden units of the MLP that computes the written value."""
        jumps: bool = True
        """`false` withholds n, so that both jumps are no-ops."""
        blur_penalty: NonNegativeFloat = 0.0
        """The weight of an auxiliary loss for mixed moves: 1 - Σ p², where p is each move's probability."""
        test_sharpening: PositiveFloat = 1.0
        """In validation and tests, raise the move probabilities to this power, so that blur does not accumulate."""

    def __init__(self, inputs: int, options: Options) -> None:
        reads = options.tapes * options.width
        super().__init__(inputs, options, reads)
        self.tapes, self.width, self.jumps = options.tapes, options.width, options.jumps
        self.blur_penalty, self.test_sharpening = options.blur_penalty, options.test_sharpening
        hidden = self.controller.outputs
        self.write = nn.Sequential(nn.Linear(hidden, options.writer), nn.ReLU(), nn.Linear(options.writer, reads))
        self.move = nn.Linear(hidden, options.tapes * MOVES)
        with torch.no_grad():
            self.move.bias[1::MOVES] += 3  # a uniform mix of moves would average all written content

    def initial_state(self, batch: int, length: int, generator: torch.Generator) -> State:
        zeros = self.move.weight.new_zeros
        controller = self.controller.initial_state(batch, length, generator)
        memory = zeros(batch, self.slots_for(length), self.tapes * self.width)
        return State(controller, memory, zeros(batch, self.tapes * MOVES), zeros(batch, dtype=torch.long))

    def start(self, steps: Steps) -> State:
        state: State = super().start(steps)
        return state._replace(jump=steps.given) if self.jumps else state

    def forward(self, x: Tensor, state: State) -> tuple[Tensor, State]:
        read = state.memory[:, 0]
        hidden, controller = self.controller(torch.cat([read, x], dim=-1), state.controller)
        written = torch.cat([self.write(hidden).tanh().unsqueeze(1), state.memory[:, 1:]], dim=1)
        logits = self.move(hidden)
        if self.test_sharpening != 1 and not self.training:
            logits = self.test_sharpening * logits
        actions = [tape_logits.softmax(-1) for tape_logits in logits.split(MOVES, -1)]
        moved = [move_tape(*pair, state.jump) for pair in zip(written.split(self.width, -1), actions, strict=True)]
        next_state = State(controller, torch.cat(moved, dim=-1), torch.cat(actions, dim=-1), state.jump)
        return torch.cat([hidden, read], dim=-1), next_state

    def auxiliary_losses(self, state: State) -> dict[str, Tensor]:
        inner = super().auxiliary_losses(state)
        if not self.blur_penalty:
            return inner
        blur = 1 - state.actions.square().sum(-1) / self.tapes
        return sums_by_name([inner, {"blur": self.blur_penalty * blur}])

    def traces(self, x: Tensor, before: State, after: State) -> dict[str, Tensor]:
        moves, tapes = {}, {}
        parts = zip(after.actions.split(MOVES, -1), after.memory.split(self.width, -1), strict=True)
        for index, (actions, tape) in enumerate(parts, 1):
            number = f" {index}" if self.tapes > 1 else ""
            moves[f"moves{number}, by stay/+1/-1/+n/-n"] = actions
            tapes[f"tape{number}, by slot from the head"] = tape
        return moves | {"what it reads": before.memory[:, 0]} | tapes


def move_tape(tape: Tensor, actions: Tensor, jump: Tensor) -> Tensor:
    """Return the (batch, slots, width) `tape` moved by the (batch, 5) probabilities `actions`; `jump` is n."""
    stay, right, left, far_right, far_left = actions[..., None, None].unbind(1)
    moved = (stay * tape).addcmul(right, tape.roll(-1, 1)).addcmul(left, tape.roll(1, 1))
    return moved.addcmul(far_right, roll_per_example(tape, jump)).addcmul(far_left, roll_per_example(tape, -jump))


def roll_per_example(tape: Tensor, offsets: Tensor) -> Tensor:
    """Return `tape` with each example rolled so that its slot `offsets` comes first."""
    batch, slots, width = tape.shape
    rows, positions = (torch.arange(count, device=offsets.device) for count in (batch, slots))
    source = rows.unsqueeze(1) * slots + (positions + offsets.unsqueeze(1)) % slots
    return tape.reshape(-1, width).index_select(0, source.flatten()).view(tape.shape)
