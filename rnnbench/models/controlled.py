"""Base classes of the memory cells: a controller cell, and a slot count that depends on the length."""

from functools import cached_property
from typing import Annotated, Literal

from pydantic import Field, PositiveInt
from torch import Tensor

from rnnbench.cell import Cell
from rnnbench.options import Options, SlotCount
from rnnbench.parts import CellPart
from rnnbench.states import KeyPath

MIN_SLOTS = 20


def round_up(length: int) -> int:
    """Return the smallest slot count 20 * 2**k that is at least `length`. This fits 2n + 1 steps for n = 8, 16, ..."""
    slots = MIN_SLOTS
    while slots < length:
        slots *= 2
    return slots


class ControlledOptions(Options):
    controller: CellPart = Field(default="feedforward")  # type: ignore[assignment]
    """The controller cell: `feedforward`, `rnn`, `lstm`, `gru` or your own."""
    hidden: PositiveInt = 64
    """The controller's units."""


class SlottedOptions(ControlledOptions):
    slots: Annotated[PositiveInt | Literal["auto"], SlotCount()] = "auto"
    """Memory slots. `auto` gives each step one, rounded up to 20, 40, 80 and so on. No weight depends on this."""
    width: PositiveInt = 12
    """The width of each slot."""

    def slots_for(self, length: int) -> int:
        return round_up(length) if self.slots == "auto" else self.slots


def head_traces(reading: Tensor, writing: Tensor, memory: Tensor) -> dict[str, Tensor]:
    """Return traces for `show`. `reading` and `writing` are (batch, heads, slots); `memory` has slots last."""
    traces = {"memory, by slot": memory.mT}
    for operation, heads in (("write", writing), ("read", reading)):
        for index, head in enumerate(heads.unbind(1), 1):
            name = f"{operation} head {index}" if heads.shape[1] > 1 else f"{operation} head"
            traces[f"{name}, by slot"] = head
    return traces


class Controlled(Cell):
    """Base class of cells that wrap a controller cell. The state is a NamedTuple with a `controller` field.

    Concatenate `x` last in the controller's input: the last features of `x` are the controller's noise.
    """

    def __init__(self, controller: Cell, outputs: int) -> None:
        super().__init__(outputs)
        self.controller = controller

    @cached_property
    def state_paths(self) -> dict[str, KeyPath]:
        return {"controller": ("controller",)}


class Slotted(Controlled):
    """A controller that reads `reads` features from memory at each step. They are also part of the output."""

    def __init__(self, inputs: int, options: SlottedOptions, reads: int) -> None:
        controller = options.controller.build(reads + inputs, hidden=options.hidden)
        super().__init__(controller, outputs=controller.outputs + reads)
        self.slots_for = options.slots_for

    def state_size(self, length: int) -> int:
        return self.slots_for(length) + super().state_size(length)
