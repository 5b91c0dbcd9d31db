"""Graves et al. (2016), "Hybrid computing using a neural network with dynamic external memory", by its Methods."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from rnnbench.models.controlled import Slotted, SlottedOptions, head_traces
from rnnbench.models.ntm import match
from rnnbench.options import Count


class State(NamedTuple):
    controller: Any
    memory: Tensor  # (batch, width, slots)
    usage: Tensor  # (batch, 1, slots)
    precedence: Tensor  # (batch, 1, slots): how much each slot was the last one written
    links: Tensor  # (batch, slots, slots): how much slot i was written just after slot j
    writing: Tensor  # (batch, 1, slots)
    reading: Tensor  # (batch, read_heads, slots)
    read: Tensor  # (batch, read_heads * width)


def compute_allocation(usage: Tensor) -> Tensor:
    """Return the allocation weights a[φ_j] = (1 - u[φ_j]) ∏_{i<j} u[φ_i], where φ sorts the slots by `usage` u."""
    # ε keeps the logarithm finite. The sort is stable, so that ties break identically on every machine.
    ordered, order = (1e-6 + (1 - 1e-6) * usage).sort(dim=-1, stable=True)
    logs = ordered.log()
    return torch.zeros_like(usage).scatter(-1, order, (1 - ordered) * (logs.cumsum(-1) - logs).exp())


class DNC(Slotted):
    """Differentiable neural computer: a memory that allocates and frees its slots, and records the write order.

    The link matrix is slots × slots, so with one slot per step the state is quadratic in the length.
    """

    class Options(SlottedOptions):
        read_heads: Count = 1
        """The number of read heads. There is one write head."""

    exact_gradients = False  # usage takes the write weights as constants

    def __init__(self, inputs: int, options: Options) -> None:
        super().__init__(inputs, options, reads=options.read_heads * options.width)
        self.heads, self.width = heads, width = options.read_heads, options.width
        self.fields = {
            "read_keys": heads * width,
            "read_strengths": heads,
            "read_modes": heads * 3,
            "free": heads,
            "write_key": width,
            "write_strength": 1,
            "erase": width,
            "content": width,
            "allocation_gate": 1,
            "write_gate": 1,
        }
        self.interface = nn.Linear(self.controller.outputs, sum(self.fields.values()))
        nn.init.xavier_uniform_(self.interface.weight)
        nn.init.zeros_(self.interface.bias)
        with torch.no_grad():
            # Start by writing each step to a fresh slot and keeping it, so that there is something to learn to read.
            bias = dict(zip(self.fields, self.interface.bias.split(list(self.fields.values())), strict=True))
            bias["allocation_gate"] += 3
            bias["write_gate"] += 3
            bias["free"] -= 3

    def initial_state(self, batch: int, length: int, generator: torch.Generator) -> State:
        zeros, slots = self.interface.weight.new_zeros, self.slots_for(length)
        return State(
            self.controller.initial_state(batch, length, generator),
            memory=zeros(batch, self.width, slots) + 1e-6,
            usage=zeros(batch, 1, slots),
            precedence=zeros(batch, 1, slots),
            links=zeros(batch, slots, slots),
            writing=zeros(batch, 1, slots),
            reading=zeros(batch, self.heads, slots),
            read=zeros(batch, self.heads * self.width),
        )

    def forward(self, x: Tensor, state: State) -> tuple[Tensor, State]:
        hidden, controller = self.controller(torch.cat([state.read, x], dim=-1), state.controller)
        values = self.interface(hidden).unsqueeze(1).split(list(self.fields.values()), dim=-1)
        interface = dict(zip(self.fields, values, strict=True))  # each (batch, 1, its width)

        # Write weights: by allocation or by content.
        usage = torch.lerp(state.usage, torch.ones_like(state.usage), state.writing.detach())
        for retained in (1 - interface["free"].mT.sigmoid() * state.reading).split(1, dim=1):
            usage = usage * retained
        matching = match(interface["write_key"], 1 + F.softplus(interface["write_strength"]), state.memory)
        writing = interface["write_gate"].sigmoid() * torch.lerp(
            matching, compute_allocation(usage), interface["allocation_gate"].sigmoid()
        )
        memory = state.memory.addcmul(interface["content"].mT - state.memory * interface["erase"].mT.sigmoid(), writing)

        # Temporal links.
        links = (state.links * (1 - writing.mT - writing)).addcmul(writing.mT, state.precedence)
        links = links * (1 - torch.eye(links.shape[-1], device=links.device, dtype=links.dtype))
        precedence = (1 - writing.sum(-1, keepdim=True)) * state.precedence + writing

        # Read weights: backward links, content or forward links.
        keys = interface["read_keys"].reshape(-1, self.heads, self.width)
        matching = match(keys, 1 + F.softplus(interface["read_strengths"].mT), memory)
        backward, content, forward = interface["read_modes"].reshape(-1, self.heads, 3).softmax(-1).split(1, dim=-1)
        reading = backward * state.reading.bmm(links) + content * matching + forward * state.reading.bmm(links.mT)
        read = torch.bmm(reading, memory.mT).flatten(1)
        state = State(controller, memory, usage, precedence, links, writing, reading, read)
        return torch.cat([hidden, read], dim=-1), state

    def traces(self, x: Tensor, before: State, after: State) -> dict[str, Tensor]:
        return head_traces(after.reading, after.writing, after.memory) | {"usage, by slot": after.usage[:, 0]}
