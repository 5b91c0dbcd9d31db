"""Graves, Wayne and Danihelka (2014), "Neural Turing Machines". Equation numbers are that paper's."""

from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from rnnbench.models.controlled import Slotted, SlottedOptions, head_traces
from rnnbench.options import Count

EPSILON = 1e-12
MIN_SHARPNESS = 1.5  # the paper has 1, at which a slight blur survives each step and adds up over hundreds


class State(NamedTuple):
    controller: Any
    memory: Tensor  # (batch, width, slots): slots come last, since every operation runs along them
    weights: Tensor  # (batch, heads, slots), read heads first
    read: Tensor  # (batch, read_heads * width)


def match(key: Tensor, strength: Tensor, memory: Tensor) -> Tensor:
    """Content addressing (equations 5, 6): return softmax_j β cos(k, M_j) for `key` k and `strength` β.

    `key` is (batch, heads, width), `memory` is (batch, width, slots), and the result is (batch, heads, slots).
    """
    # ε goes inside the root, whose slope at zero is infinite.
    key = key * (strength * torch.rsqrt(key.square().sum(-1, keepdim=True) + EPSILON))
    return (torch.bmm(key, memory) * torch.rsqrt(memory.square().sum(1, keepdim=True) + EPSILON)).softmax(-1)


def shift_weights(weights: Tensor, shift: Tensor) -> Tensor:
    """Return the circular convolution of `weights` with `shift`, a distribution over -1, 0 and +1 (equation 8)."""
    back, stay, forward = shift.chunk(3, dim=-1)
    ring = torch.cat([weights[..., -1:], weights, weights[..., :1]], dim=-1)
    return (stay * weights).addcmul(back, ring[..., 2:]).addcmul(forward, ring[..., :-2])


def sharpen_weights(weights: Tensor, sharpness: Tensor) -> Tensor:
    """Return `weights` ** `sharpness`, normalized (equation 9). Computed in log space to avoid underflow."""
    return (sharpness * torch.log(weights + EPSILON)).softmax(-1)


class NTM(Slotted):
    """Neural Turing machine: heads address a memory of any size, by content and by location.

    The same weights run with any number of slots: memory starts constant, and every head starts on slot 0.
    """

    class Options(SlottedOptions):
        read_heads: Count = 1
        """The number of read heads."""
        write_heads: Count = 1
        """The number of write heads, which erase and then add."""
        addressing: Literal["both", "content", "location"] = "both"
        """`content` only matches a key against the slots; `location` only moves the last weights."""
        original: bool = False
        """As in the paper: it reads before it writes, no head starts with a preferred move, γ is at least 1, and
        memory starts constant."""

    recipe = {"lr": 1e-2}

    def __init__(self, inputs: int, options: Options) -> None:
        super().__init__(inputs, options, reads=options.read_heads * options.width)
        self.options = options
        self.heads = options.read_heads + options.write_heads
        # The width of each field of a head's interface vector.
        self.fields: dict[str, int] = {}
        if options.addressing != "location":
            self.fields |= {"key": options.width, "strength": 1}
        if options.addressing != "content":
            self.fields |= {"shift": 3, "sharpness": 1}
        if options.addressing == "both":
            self.fields |= {"gate": 1}
        self.to_heads = nn.Linear(self.controller.outputs, self.heads * sum(self.fields.values()))
        self.to_writes = nn.Linear(self.controller.outputs, options.write_heads * 2 * options.width)
        for layer in (self.to_heads, self.to_writes):
            nn.init.xavier_uniform_(layer.weight)
            nn.init.zeros_(layer.bias)
        if not options.original:
            self.prepare_heads()

    def prepare_heads(self) -> None:
        reads = self.options.read_heads
        with torch.no_grad():
            self.to_heads.weight /= 2
            # From random shifts, training often finds solutions that fit only short sequences. So write heads are
            # initialized to shift forwards, and read heads with a weaker bias in that direction.
            if "shift" in self.fields:
                forwards = self.split_heads(self.to_heads.bias[None])["shift"][0, :, 2]
                forwards[:reads], forwards[reads:] = 0.5, 3
            else:  # with no move to keep a head on one slot, its match must be sharp from the start
                self.split_heads(self.to_heads.bias[None])["strength"].fill_(10)

    def split_heads(self, values: Tensor) -> dict[str, Tensor]:
        """Split the interface vector `values` into named (batch, heads, field width) tensors."""
        fields = values.unflatten(1, (self.heads, -1)).split(list(self.fields.values()), dim=-1)
        return dict(zip(self.fields, fields, strict=True))

    def initial_state(self, batch: int, length: int, generator: torch.Generator) -> State:
        template, slots, width = self.to_heads.weight, self.slots_for(length), self.options.width
        weights = template.new_zeros(batch, self.heads, slots)
        weights[..., 0] = 1
        memory = template.new_full((batch, width, slots), 1e-6)
        if "shift" not in self.fields and not self.options.original:
            # Content alone cannot tell equal slots apart, so every write would go to all of them, for ever.
            memory = 0.1 * torch.randn(memory.shape, generator=generator).to(template)
        return State(
            self.controller.initial_state(batch, length, generator),
            memory,
            weights,
            template.new_zeros(batch, self.options.read_heads * width),
        )

    def address(self, hidden: Tensor, state: State) -> Tensor:
        """Return the (batch, heads, slots) weights for the controller output `hidden`, as in the paper's Figure 2."""
        head, weights = self.split_heads(self.to_heads(hidden)), state.weights
        if "key" in head:
            matched = match(head["key"], F.softplus(head["strength"]), state.memory)
            weights = torch.lerp(weights, matched, head["gate"].sigmoid()) if "gate" in head else matched  # equation 7
        if "shift" in head:
            min_gamma = 1.0 if self.options.original else MIN_SHARPNESS
            weights = shift_weights(weights, head["shift"].softmax(-1))
            weights = sharpen_weights(weights, min_gamma + F.softplus(head["sharpness"]))
        return weights

    def forward(self, x: Tensor, state: State) -> tuple[Tensor, State]:
        hidden, controller = self.controller(torch.cat([state.read, x], dim=-1), state.controller)
        weights = self.address(hidden, state)
        reading, writing = weights.split([self.options.read_heads, self.options.write_heads], dim=1)
        erase, add = self.to_writes(hidden).unflatten(1, (2, self.options.width, -1)).unbind(1)

        memory = state.memory
        for amount, head_weights in zip(erase.sigmoid().split(1, dim=2), writing.split(1, dim=1), strict=True):
            memory = memory.addcmul(memory * amount, head_weights, value=-1)  # equation 3
        memory = memory.baddbmm(add.tanh(), writing)  # equation 4
        # Reading after writing lets two heads that move together act as a stack.
        source = state.memory if self.options.original else memory
        read = torch.bmm(reading, source.mT).flatten(1)  # equation 2
        return torch.cat([hidden, read], dim=-1), State(controller, memory, weights, read)

    def traces(self, x: Tensor, before: State, after: State) -> dict[str, Tensor]:
        reads = self.options.read_heads
        return head_traces(after.weights[:, :reads], after.weights[:, reads:], after.memory)
