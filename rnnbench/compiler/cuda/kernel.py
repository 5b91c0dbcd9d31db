"""Turn the nests of one direction into a time loop: order them, separate them by barriers, and assign their memory."""

from collections.abc import Sequence
from dataclasses import replace
from enum import Enum
from functools import lru_cache

import torch

from rnnbench.compiler.backend import Sizes
from rnnbench.compiler.cuda.function import CudaFunction, Nest
from rnnbench.compiler.cuda.memory import Allocation, BlockLocation, Layout, TensorLocation, count_bytes
from rnnbench.compiler.frontend.sizes import count_elements, is_static
from rnnbench.compiler.lowering.values import Buffer
from rnnbench.compiler.lowering.vectors import make_constant

MAX_PREFETCHED_BYTES = 16 * 1024
"""The size of one step of a sequence up to which it is double-buffered in shared memory."""


class Synchronization(Enum):
    BARRIER = "barrier"
    WAIT = "wait"
    """A thread waits for its own asynchronous copies."""


Instruction = Nest | Synchronization


class Kernel:
    """A block runs `prologue`, then `loop` for each step, and then `epilogue`, as an iteration after the last.

    Declare how the buffers of `code` enter and leave the loop, and then call `schedule`.
    """

    def __init__(self, code: CudaFunction, is_reversed: bool) -> None:
        self.code, self.is_reversed = code, is_reversed
        self.locations: dict[Buffer, TensorLocation | BlockLocation] = {}
        self.prologue: list[Instruction] = []
        self.loop: list[Instruction] = []
        self.epilogue: list[Instruction] = []
        self._inputs: dict[Buffer, TensorLocation] = {}
        self._recurrences: dict[Buffer, Buffer] = {}
        self._reads = {buffer for nest in code.nests for buffer in nest.dependencies}
        self.get_layout = lru_cache(maxsize=512)(self._build_layout)

    @property
    def nests(self) -> list[Nest]:
        return [nest for nest in (*self.prologue, *self.loop, *self.epilogue) if isinstance(nest, Nest)]

    def _add_alias(self, buffer: Buffer, location: TensorLocation | BlockLocation) -> Buffer:
        """Return a new buffer like `buffer`, at `location`."""
        self.locations[alias := replace(buffer)] = location
        return alias

    def _emit_copy(self, source: Buffer, target: Buffer, is_asynchronous: bool = False) -> Nest:
        self.code.emit_copy(source, target, is_asynchronous)
        return self.code.nests.pop()

    def add_input(self, buffer: Buffer, location: TensorLocation) -> None:
        """Declare that the loop only reads `buffer`, if at all, from `location`."""
        if buffer in self.code.accesses:
            self.locations[buffer] = self._inputs[buffer] = location

    def add_output(self, buffer: Buffer) -> None:
        """Store each step's `buffer` in the tensor of that key. If the step also reads it, it keeps a local copy."""
        location = TensorLocation(buffer, "step")
        if buffer in self._reads:
            self.code.emit_copy(buffer, self._add_alias(buffer, location))
        else:
            self.locations[buffer] = location

    def add_recurrence(self, old: Buffer, new: Buffer, result: Buffer, tape: TensorLocation | None = None) -> None:
        """Make `new` the next iteration's `old`.

        The first value comes from the tensor `old`, the last goes to the tensor `result`, and all go to `tape`.
        """
        self._recurrences[old] = new
        self.prologue.append(self._emit_copy(self._add_alias(old, TensorLocation(old, "example")), old))
        self.epilogue.append(self._emit_copy(old, self._add_alias(old, TensorLocation(result, "example"))))
        if tape:
            self.code.emit_copy(old, self._add_alias(old, tape))
            self.epilogue.append(self._emit_copy(old, self._add_alias(old, tape)))

    def add_accumulator(self, buffer: Buffer) -> None:
        """Zero `buffer` before the loop, and afterwards store it in the tensor of that key."""
        code, self.locations[buffer] = self.code, BlockLocation(Allocation(buffer))
        code.emit_nest(buffer.shape, lambda index: buffer.write_element(index, make_constant(code, 0, buffer.dtype)))
        self.prologue.append(code.nests.pop())
        self.epilogue.append(self._emit_copy(buffer, self._add_alias(buffer, TensorLocation(buffer, "example"))))

    def schedule(self, shared_limit: int) -> None:
        """Fill `loop`, and lay out the static buffers in at most `shared_limit` bytes of shared memory."""
        levels = self._assign_levels()
        self._allocate_buffers(levels)
        allocations = dict.fromkeys(
            location.allocation for location in self.locations.values() if isinstance(location, BlockLocation)
        )
        self._dynamic = [allocation for allocation in allocations if not is_static(allocation.buffer.shape)]
        static = [allocation for allocation in allocations if is_static(allocation.buffer.shape)]
        self.static_layout = Layout(shared_limit, {}).extend(static, {})
        self._cache_inputs()
        self._add_barriers(levels)

    def _add_barriers(self, levels: dict[Nest, int]) -> None:
        """Append the levels to `loop`, after its prefetches. Before and after a step, only a race needs a barrier."""
        prefetches, level_count = list(self.loop), max(levels.values(), default=0) + 1
        groups = [[nest for nest in self.code.nests if levels[nest] == level] for level in range(level_count)]
        for group in groups[:-1]:
            self.loop += [*group, Synchronization.BARRIER]
        self.loop += [*groups[-1], *([Synchronization.WAIT] if prefetches else [])]
        first_nests, last_nests = [*prefetches, *groups[0]], [*prefetches, *groups[-1]]
        if self._have_race(last_nests, [*first_nests, *self.epilogue], iteration_distance=1):
            self.loop.append(Synchronization.BARRIER)
        if self._have_race(self.prologue, first_nests, iteration_distance=0):
            self.prologue.append(Synchronization.BARRIER)

    def _have_race(self, earlier: Sequence[Instruction], later: Sequence[Instruction], iteration_distance: int) -> bool:
        """Return whether one group writes memory that the other accesses."""

        def list_accesses(instructions: Sequence[Instruction], iteration: int) -> set[tuple[object, bool]]:
            accesses: set[tuple[object, bool]] = set()
            for nest in (instruction for instruction in instructions if isinstance(instruction, Nest)):
                for buffer in nest.buffers:
                    if isinstance(location := self.locations[buffer], BlockLocation):
                        half = (location.half + iteration) % location.allocation.copy_count
                        accesses.add(((location.allocation, half), buffer in nest.writes))
                    elif location.scope == "example":  # in a sequence, each step has its own row
                        accesses.add((location.key, buffer in nest.writes))
            return accesses

        accesses = list_accesses(later, iteration_distance)
        return any(
            (memory, True) in accesses or (writes and (memory, False) in accesses)
            for memory, writes in list_accesses(earlier, 0)
        )

    def _assign_levels(self) -> dict[Nest, int]:
        """Return each nest's dependency level: the first in which all that it reads has been written."""
        levels: dict[Nest, int] = {}
        ready_levels: dict[object, int] = {}
        for nest in self.code.nests:
            levels[nest] = max((ready_levels.get(buffer, 0) for buffer in nest.dependencies), default=0)
            for buffer in nest.writes:
                ready_levels[buffer] = max(ready_levels.get(buffer, 0), levels[nest] + 1)
        return levels

    def _allocate_buffers(self, levels: dict[Nest, int]) -> None:
        users: dict[Buffer, list[Nest]] = {}
        for nest in self.code.nests:
            for buffer in nest.buffers:
                users.setdefault(buffer, []).append(nest)
        for old, new in self._recurrences.items():
            first_write = min((levels[nest] for nest in users.get(new, [])), default=0)
            in_place = all(
                levels[nest] < first_write or self._updates_elementwise(nest, old, new) for nest in users.get(old, [])
            )
            allocation = Allocation(old, copy_count=1 if in_place else 2)
            self.locations[old], self.locations[new] = BlockLocation(allocation), BlockLocation(allocation, half=1)
        period = max([1, *levels.values()])  # the last level may run together with the next step's first
        for buffer, nests in users.items():
            if buffer not in self.locations:
                live_levels = range(min(map(levels.__getitem__, nests)), max(map(levels.__getitem__, nests)) + 1)
                allocation = Allocation(buffer, levels=frozenset(level % period for level in live_levels))
                self.locations[buffer] = BlockLocation(allocation)

    def _updates_elementwise(self, nest: Nest, old: Buffer, new: Buffer) -> bool:
        """Return whether `nest` alone writes `new`, and reads only the element of `old` that it replaces."""
        if [writer for writer in self.code.nests if new in writer.writes] != [nest]:
            return False
        reads, writes = (self.code.accesses[buffer][nest.index] for buffer in (old, new))
        return len(writes) == 1 and reads == writes

    def _cache_inputs(self) -> None:
        """Give the remaining shared memory to the inputs, the smallest first: sequences, and then constants."""
        typical = self.static_layout.extend(self._dynamic, {})
        free_bytes = typical.shared_limit - 2 * typical.shared_bytes + self.static_layout.shared_bytes
        inputs = [buffer for buffer in self._inputs if is_static(buffer.shape) and count_elements(buffer.shape)]
        for buffer in sorted(
            inputs, key=lambda buffer: (self._inputs[buffer].scope != "step", count_bytes(buffer, {}))
        ):
            location = self._inputs[buffer]
            is_sequence = location.scope == "step"
            if is_sequence and (buffer.dtype != torch.float32 or count_bytes(buffer, {}) > MAX_PREFETCHED_BYTES):
                continue
            allocation = Allocation(buffer, copy_count=2 if is_sequence else 1)
            if allocation.count_bytes({}) > free_bytes:
                continue
            free_bytes -= allocation.count_bytes({})
            self.static_layout = self.static_layout.extend([allocation], {})
            self.locations[buffer] = BlockLocation(allocation)
            self.prologue.append(self._emit_copy(self._add_alias(buffer, location), buffer))
            if is_sequence:
                source = self._add_alias(buffer, location._replace(looks_ahead=True))
                target = self._add_alias(buffer, BlockLocation(allocation, half=1))
                self.loop.append(self._emit_copy(source, target, is_asynchronous=True))

    def _build_layout(self, last_sizes: Sizes) -> Layout:
        return self.static_layout.extend(self._dynamic, dict(last_sizes))
