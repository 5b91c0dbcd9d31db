"""Find dependency levels that repeat, as those of an unrolled solver do, so that their code is compiled once."""

import re
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from rnnbench.compiler.cuda.function import Nest
from rnnbench.compiler.cuda.kernel import Instruction, Kernel, Synchronization
from rnnbench.compiler.cuda.memory import BlockLocation
from rnnbench.compiler.lowering.values import Buffer

MIN_SAVED_LEVELS = 16
"""A loop must replace this many levels, since it reads its buffers' offsets from a table."""
NUMBERED_NAME = re.compile(r"(?<![\w.])(?:v|loop|if|nest)\d+")


class Repeat(NamedTuple):
    """`repeat_count` equal runs of `period` items, from the index `start`."""

    start: int
    period: int
    repeat_count: int


def find_longest_repeat(items: Sequence[Hashable]) -> Repeat:
    """Return the repeat in `items` that has the most items after its first run."""
    best = Repeat(0, len(items), 1)
    for period in range(1, len(items) // 2 + 1):
        match_count = 0
        for index in range(len(items) - period):
            match_count = match_count + 1 if items[index] == items[index + period] else 0
            if match_count // period * period > (best.repeat_count - 1) * best.period:
                best = Repeat(index + 1 - match_count, period, match_count // period + 1)
    return best


def get_shared_offset(kernel: Kernel, key: Hashable) -> int | None:
    """Return the offset of the nest argument `key` in shared memory, if it is at the same one in every step."""
    if not isinstance(key, Buffer) or not isinstance(location := kernel.locations[key], BlockLocation):
        return None
    layout = kernel.static_layout
    offset = layout.offsets.get(location.allocation, layout.shared_limit)
    return offset if offset < layout.shared_limit and location.allocation.copy_count == 1 else None


def _build_signature(kernel: Kernel, instruction: Instruction) -> Hashable:
    """Return a value that is equal for instructions that differ only in their offsets in shared memory."""
    if not isinstance(instruction, Nest):
        return instruction
    names: dict[str, str] = {}
    text = NUMBERED_NAME.sub(lambda match: names.setdefault(match[0], f"#{len(names)}"), instruction.format_function())
    return text, *(key if get_shared_offset(kernel, key) is None else None for key in instruction.arguments)


def roll_loop(kernel: Kernel) -> list[list[list[Instruction]]]:
    """Split `kernel.loop` at barriers into sections. A section is a list of runs with equal signatures."""
    levels: list[list[Instruction]] = [[]]
    for instruction in kernel.loop:
        levels[-1].append(instruction)
        if instruction is Synchronization.BARRIER:
            levels.append([])
    numbers: dict[Hashable, int] = {}
    signatures = [
        numbers.setdefault(tuple(_build_signature(kernel, instruction) for instruction in level), len(numbers))
        for level in levels
    ]

    def join_levels(start: int, stop: int) -> list[Instruction]:
        return [instruction for level in levels[start:stop] for instruction in level]

    def split_sections(start: int, stop: int) -> list[list[list[Instruction]]]:
        offset, period, repeat_count = find_longest_repeat(signatures[start:stop])
        if (repeat_count - 1) * period < MIN_SAVED_LEVELS:
            return [[join_levels(start, stop)]]
        starts = range(start + offset, start + offset + repeat_count * period, period)
        runs = [join_levels(first, first + period) for first in starts]
        return [*split_sections(start, starts.start), runs, *split_sections(starts.stop, stop)]

    return split_sections(0, len(levels))
