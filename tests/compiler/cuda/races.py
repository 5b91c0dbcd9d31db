"""A race detector that compares the address ranges of all nests that no barrier separates."""

from functools import lru_cache
from itertools import combinations
from typing import NamedTuple

from rnnbench.compiler.cuda.kernel import Synchronization
from rnnbench.compiler.cuda.memory import BlockLocation, count_bytes

STEP_COUNT = 3


class Access(NamedTuple):
    nest: object
    iteration: int
    buffer: object
    space: object
    """None for the block's memory, and otherwise the key of a tensor."""
    start: int
    stop: int


def list_accesses(kernel, nest, iteration, sizes):
    accesses = []
    for buffer in nest.buffers:
        if isinstance(location := kernel.locations[buffer], BlockLocation):
            allocation, nbytes = location.allocation, count_bytes(location.allocation.buffer, dict(sizes))
            start = kernel.get_layout(sizes).offsets[allocation]
            start += (iteration + location.half) % allocation.copy_count * nbytes
            accesses.append(Access(nest, iteration, buffer, None, start, start + nbytes))
        else:
            row = iteration if location.scope == "step" else 0
            accesses.append(Access(nest, iteration, buffer, location.key, row, row + 1))
    return accesses


def are_conflicting(first, second):
    if first.space is not second.space or first.start >= second.stop or second.start >= first.stop:
        return False
    if first.buffer not in first.nest.writes and second.buffer not in second.nest.writes:
        return False
    if first.iteration != second.iteration:
        return True
    if first.nest is second.nest:  # each thread updates its own elements
        return False
    if first.buffer is second.buffer:  # the parts of a concatenation are disjoint
        return first.buffer in first.nest.dependencies or second.buffer in second.nest.dependencies
    return first.space is None  # a history's new row is beyond its old rows


@lru_cache(maxsize=8192)
def has_conflict(kernel, calls, sizes):
    """Return whether two of `calls`, each a nest and an iteration, must not run concurrently."""
    accesses = [access for call in calls for access in list_accesses(kernel, *call, sizes)]
    return any(are_conflicting(*pair) for pair in combinations(accesses, 2))


def has_race(kernel, size):
    """Return whether `kernel` has a race when its variables are `size`."""
    sizes = (("history", size), ("size0", size))
    sections = [(kernel.prologue, 0), *((kernel.loop, iteration) for iteration in range(STEP_COUNT))]
    concurrent, in_flight = [], []
    for instructions, iteration in [*sections, ([*kernel.epilogue, Synchronization.BARRIER], STEP_COUNT)]:
        for instruction in instructions:
            if instruction is Synchronization.BARRIER:
                if has_conflict(kernel, tuple(concurrent), sizes):
                    return True
                concurrent = list(in_flight)
            elif instruction is Synchronization.WAIT:
                in_flight = []
            else:
                concurrent.append((instruction, iteration))
                in_flight += concurrent[-1:] if instruction.is_asynchronous else []
    return False
