"""The memory layout of a program's buffers at given sizes, and the tables of addresses that drive its kernels.

All of it is computed once for each size. A pass only adds the base addresses of its allocations.
"""

import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from functools import cached_property
from itertools import product
from typing import NamedTuple

import numpy as np

from rnnbench.compiler.cpu import outer_products
from rnnbench.compiler.cpu.function import PREFETCH_BASE, PREFETCH_STRIDE, CpuFunction
from rnnbench.compiler.cpu.program import FACTOR_COLUMNS, CpuProgram
from rnnbench.compiler.cpu.rematerialization import CHECKPOINT_INTERVAL
from rnnbench.compiler.frontend.dynamic_shapes import HISTORY, Bindings
from rnnbench.compiler.frontend.graph import Node, Port
from rnnbench.compiler.frontend.sizes import count_elements, evaluate_size
from rnnbench.compiler.lowering.values import Buffer
from rnnbench.compiler.lowering.vectors import OUT_OF_RANGE_FLAG

GROUP, TAPE, BACKWARD = "group", "tape", "backward"
"""The allocations: for all steps of a group of blocks, for one segment of steps, and for its backward pass."""
CACHE_LINE = 64


class BufferAddress(NamedTuple):
    """The address at step t of a block is base + offset + block * block_stride + ((t + shift) & mask) * step_stride."""

    base: Hashable = None
    offset: int = 0
    block_stride: int = 0
    step_stride: int = 0
    shift: int = 0
    mask: int = -1
    """1 for a double buffer, and 0 for a buffer that each step overwrites."""

    def bind_step(self, step: int) -> "BufferAddress":
        offset = self.offset + ((step + self.shift) & self.mask) * self.step_stride
        return BufferAddress(self.base, offset, self.block_stride)


class AddressTable:
    """For each argument list in `calls`, a row for each of `steps` of each block."""

    def __init__(self, calls: Sequence[Sequence[BufferAddress]], block_count: int, steps: Iterable[int] = (0,)) -> None:
        self._bases = [[address.base for address in call] for call in calls]
        fields = np.array([[address[1:] for address in call] for call in calls], dtype=np.int64)
        offset, block_stride, step_stride, shift, mask = np.moveaxis(fields, -1, 0)[:, :, None, None]
        block, step = np.arange(block_count)[:, None, None], np.array(list(steps))[:, None]
        rows = offset + block * block_stride + ((step + shift) & mask) * step_stride
        self._offsets = np.ascontiguousarray(rows).reshape(len(calls), -1, len(calls[0]))

    def resolve_addresses(self, bases: Mapping[Hashable, int]) -> np.ndarray:
        base_addresses = np.array([[[bases[base] for base in call]] for call in self._bases], dtype=np.int64)
        rows: np.ndarray = self._offsets + base_addresses
        return rows.reshape(-1, rows.shape[2])


class BufferSizes:
    """The sizes that do not depend on the batch. `first` and `last` bind the variables at the first and last step."""

    def __init__(self, program: CpuProgram, first: Bindings, last: Bindings, may_recompute: bool) -> None:
        for bindings in (first, last):
            program.require_bounds(bindings)
        self.program, self.first, self.last = program, first, last
        self.instruction_count = max(1, evaluate_size(program.instruction_count, last))
        self.shapes = {
            port: [evaluate_size(size, last) for size in buffer.shape[1:]] for port, buffer in program.ports.items()
        }
        states, skipped = program.get_buffers("state"), program.unchanged | program.histories
        self.rematerialized_states = {index: states.pop(index) for index in program.rematerialized if may_recompute}
        self.taped_states = {index: buffer for index, buffer in states.items() if index not in skipped}
        self.sequences = [*program.get_buffers("input").values(), *program.get_buffers("output").values()]
        self.state_bytes = sum(map(self.count_bytes, self.taped_states.values()))
        self.checkpoint_bytes = sum(map(self.count_bytes, self.rematerialized_states.values()))
        self.sequence_bytes = sum(map(self.count_bytes, self.sequences))
        self.step_bytes = self.state_bytes + self.sequence_bytes + sum(map(self.count_bytes, program.saved_buffers))
        self.step_bytes += self.checkpoint_bytes // CHECKPOINT_INTERVAL
        """The bytes that training saves for one step of one block."""

    def count_elements(self, buffer: Buffer) -> int:
        return evaluate_size(count_elements(buffer.shape), self.last)

    def count_bytes(self, buffer: Buffer) -> int:
        return self.count_elements(buffer) * self.program.lanes * buffer.dtype.itemsize


class MemoryPlan:
    """The memory of a segment of `step_count` of the `total_steps` of `block_count` blocks.

    Unless it `saves_all_steps`, it holds only the latest. Each allocation begins with the buffers that do not depend
    on `step_count`, so that one segment can continue from another.
    """

    def __init__(
        self, sizes: BufferSizes, block_count: int, total_steps: int, step_count: int, saves_all_steps: bool
    ) -> None:
        self.sizes, self.block_count, self.total_steps = sizes, block_count, total_steps
        self.step_count, self.saves_all_steps = step_count, saves_all_steps
        self.nbytes = dict.fromkeys((GROUP, TAPE, BACKWARD), 0)
        program = self.program = sizes.program
        self._addresses: dict[Hashable, BufferAddress] = {
            **{name: BufferAddress(offset=size) for name, size in sizes.first.items()},
            **{buffer: BufferAddress(buffer) for buffer in program.precomputed.values()},
            HISTORY: BufferAddress(HISTORY, step_stride=1),
            OUT_OF_RANGE_FLAG: self._allocate_bytes(GROUP, program.lanes),
        }
        self._allocate_states()
        self._allocate_checkpoints()
        self._allocate_sequences(TAPE, sizes.sequences)
        self._allocate_gradients()
        self._allocate_ring_buffer()
        self._allocate_temporaries()
        self._copy_tables: dict[Sequence[Port], dict[int, AddressTable]] = {}

    def _allocate_bytes(self, allocation: str, nbytes: int) -> BufferAddress:
        offset = self.nbytes[allocation]
        self.nbytes[allocation] += math.ceil(nbytes / CACHE_LINE) * CACHE_LINE
        return BufferAddress(allocation, offset)

    def _allocate_records(self, allocation: str, buffers: Sequence[Buffer], record_count: int) -> int:
        """Allocate `record_count` records per block, each holding all `buffers`. Return the bytes of one record."""
        record_bytes = sum(map(self.sizes.count_bytes, buffers))
        offset = self._allocate_bytes(allocation, self.block_count * record_count * record_bytes).offset
        step_stride = record_bytes if record_count > 1 else 0
        for buffer in buffers:
            self._addresses[buffer] = BufferAddress(allocation, offset, record_count * record_bytes, step_stride)
            offset += self.sizes.count_bytes(buffer)
        return record_bytes

    def _allocate_sequences(self, allocation: str, buffers: Iterable[Buffer]) -> None:
        for buffer in buffers:
            self._allocate_records(allocation, [buffer], self.step_count)

    def _link_steps(self, current: Buffer, following: Buffer, mask: int) -> None:
        """Make `following` the same memory as the next step's `current`."""
        self._addresses[current] = self._addresses[current]._replace(mask=mask)
        self._addresses[following] = self._addresses[current]._replace(shift=1)

    def _allocate_states(self) -> None:
        program, ports, states = self.program, self.program.ports, self.sizes.taped_states
        self.record_count = self.step_count + 1 if self.saves_all_steps else 2
        buffers = [*states.values(), *(program.saved_buffers if self.saves_all_steps else ())]
        self.record_bytes = self._allocate_records(TAPE, buffers, self.record_count)
        for index, buffer in states.items():
            mask = -1 if self.saves_all_steps else 0 if ("next", index) in program.in_place_ports else 1
            self._link_steps(buffer, ports["next", index], mask)
        for index in sorted(program.unchanged | program.histories):
            self._allocate_records(GROUP, [ports["next", index]], 1)
            self._addresses[ports["state", index]] = self._addresses[ports["next", index]]

    def _allocate_checkpoints(self) -> None:
        """Update the rematerialized states in place, but move to the next record after each checkpoint."""
        states, interval = self.sizes.rematerialized_states, CHECKPOINT_INTERVAL
        self._checkpoints = self._allocate_bytes(TAPE, 0)
        record_count = math.ceil(self.step_count / interval) + 1 if self.saves_all_steps else 1
        record_bytes = self._allocate_records(TAPE, list(states.values()), record_count)
        rounding = {
            "step_stride": record_bytes // interval * self.saves_all_steps,
            "shift": interval - 1,
            "mask": -interval,
        }
        self._checkpoints = self._checkpoints._replace(block_stride=record_count * record_bytes, **rounding)
        for index, buffer in states.items():
            self._addresses[buffer] = address = self._addresses[buffer]._replace(**rounding)
            self._addresses[self.program.ports["next", index]] = address._replace(shift=interval)

    def _allocate_ring_buffer(self) -> None:
        """Allocate the rematerialized states of the steps from one checkpoint to the next, for the backward pass."""
        record_bytes, record_count = self.sizes.checkpoint_bytes, min(self.step_count, CHECKPOINT_INTERVAL) + 1
        self.ring_buffer = self._allocate_bytes(BACKWARD, record_count * record_bytes)
        self._ring_addresses: dict[Hashable, BufferAddress] = {}
        offset = self.ring_buffer.offset
        for index, buffer in self.sizes.rematerialized_states.items():
            address = BufferAddress(BACKWARD, offset, step_stride=record_bytes, mask=CHECKPOINT_INTERVAL - 1)
            self._ring_addresses[buffer] = address
            self._ring_addresses[self.program.ports["next", index]] = address._replace(offset=offset + record_bytes)
            offset += self.sizes.count_bytes(buffer)

    def locate_states(self, step: int) -> list[tuple[BufferAddress, int]]:
        """Return the address and the bytes of the taped and of the rematerialized states before `step` of a block.

        `step` is 0 or, in a plan that saves all steps, a checkpoint or `step_count`.
        """
        taped = BufferAddress(TAPE, 0, self.record_count * self.record_bytes, self.record_bytes)
        return [
            (taped.bind_step(step), self.sizes.state_bytes),
            (self._checkpoints.bind_step(step), self.sizes.checkpoint_bytes),
        ]

    def _allocate_gradients(self) -> None:
        program, sizes, start = self.program, self.sizes, self.nbytes[GROUP]
        self.totals: dict[Node, tuple[list[int], list[int], int]] = {}
        """The sums for the weights' gradients, as the shape, strides and offset of a view of the group's floats."""
        for node, buffer in program.sums.items():
            self._addresses[buffer] = address = self._allocate_bytes(GROUP, sizes.count_bytes(buffer))
            self.totals[node] = [sizes.count_elements(buffer), program.lanes], [program.lanes, 1], address.offset // 4
        for node in program.factors:
            heads, rows, columns = (evaluate_size(size, {}) for size in node.shape)
            height, width = outer_products.pad_to_tiles(rows, columns)
            address = self._allocate_bytes(GROUP, 4 * heads * height * width)
            self.totals[node] = [heads, rows, columns], [height * width, width, 1], address.offset // 4
        for index, grad_next in program.get_buffers("grad_next").items():
            grad_state = program.ports["grad_state", index]
            record_count = 1 if ("grad_state", index) in program.in_place_ports else 2
            self._allocate_records(GROUP, [grad_next], record_count)
            self._addresses[grad_state] = self._addresses[grad_next]
            self._link_steps(grad_state, grad_next, record_count - 1)
        self.accumulators = slice(start, self.nbytes[GROUP])
        """The bytes of the group that must be zero when the backward pass starts."""

        # An odd row stride keeps the rows from mapping to the same cache sets.
        unit = max(1, outer_products.ROW_ALIGNMENT // program.lanes)
        self.factor_columns = unit * (math.ceil(self.block_count * self.step_count / unit) | 1)
        self._addresses[FACTOR_COLUMNS] = BufferAddress(offset=self.factor_columns)
        vector_bytes, self.factor_rows = 4 * program.lanes, 0
        for factor in dict.fromkeys(factor for pair in program.factors.values() for factor in pair):
            address = self._allocate_bytes(BACKWARD, self.factor_columns * sizes.count_bytes(factor))
            self._addresses[factor] = address._replace(
                block_stride=vector_bytes * self.step_count, step_stride=vector_bytes
            )
            self.factor_rows += sizes.count_elements(factor)
        for role in ("grad_output", "grad_input"):
            self._allocate_sequences(BACKWARD, program.get_buffers(role).values())

    def _allocate_temporaries(self) -> None:
        """Give each temporary the slot of a dead one of equal size, if there is one, so that all stay in the cache."""
        slots: list[tuple[BufferAddress, int]] = []
        functions = [self.program.forward, self.program.backward, self.program.rematerialization]
        for code in functions if self.saves_all_steps else functions[:1]:
            last_use, allocation = dict.fromkeys(slots, -1), TAPE if code is self.program.forward else BACKWARD
            for buffer in (key for key in code.accesses if isinstance(key, Buffer) and key not in self._addresses):
                nbytes, nests = self.sizes.count_bytes(buffer), code.accesses[buffer]
                free_slots = [slot for slot in slots if slot[1] == nbytes and last_use[slot] < min(nests)]
                if not free_slots:
                    slots.append((self._allocate_bytes(allocation, nbytes), nbytes))
                slot = max(free_slots, key=last_use.__getitem__) if free_slots else slots[-1]
                self._addresses[buffer], last_use[slot] = slot[0], max(nests)

    def _build_step_table(self, code: CpuFunction, direction: int) -> AddressTable:
        record_bytes = self.record_bytes if self.saves_all_steps else 0
        prefetch_stride = min(2 * CACHE_LINE, math.ceil(record_bytes / max(1, code.prefetch_count)))
        addresses = self._addresses | {
            PREFETCH_BASE: BufferAddress(TAPE, 0, self.record_count * record_bytes, record_bytes, direction),
            PREFETCH_STRIDE: BufferAddress(offset=prefetch_stride),
        }
        if code is not self.program.forward:
            addresses |= self._ring_addresses
        return AddressTable(
            [[addresses[key] for key in code.columns]], self.block_count, range(self.step_count)[::direction]
        )

    @cached_property
    def forward_table(self) -> AddressTable:
        return self._build_step_table(self.program.forward, +1)

    @cached_property
    def backward_table(self) -> AddressTable:
        return self._build_step_table(self.program.backward, -1)

    @cached_property
    def rematerialization_table(self) -> AddressTable:
        return self._build_step_table(self.program.rematerialization, +1)

    @cached_property
    def product_table(self) -> AddressTable:
        calls = []
        for node, (left, right) in self.program.factors.items():
            (heads, rows, columns), (head_stride, _, _), start = self.totals[node]
            length = self.sizes.count_elements(left) // (heads * rows) * self.factor_columns * self.program.lanes
            panels = outer_products.iter_panels(rows, columns, length)
            for head, (left_offset, right_offset, result_offset, sizes) in product(range(heads), panels):
                left_offset = self._addresses[left].offset + 4 * (head * rows * length + left_offset)
                right_offset = self._addresses[right].offset + 4 * (head * columns * length + right_offset)
                calls.append(
                    [
                        BufferAddress(BACKWARD, left_offset),
                        BufferAddress(BACKWARD, right_offset),
                        BufferAddress(GROUP, 4 * (start + head * head_stride + result_offset)),
                        *(BufferAddress(offset=size) for size in sizes),
                    ]
                )
        return AddressTable(calls, block_count=1)

    def get_copy_tables(self, ports: Sequence[Port]) -> dict[int, AddressTable]:
        """Return the transposer's tables for `ports`, by item size. The bases are the addresses of their tensors."""
        if ports not in self._copy_tables:
            calls: dict[int, list[list[BufferAddress]]] = {}
            for port in ports:
                buffer, role = self.program.ports[port], port[0].removeprefix("grad_")
                bindings = self.sizes.first if role == "state" else self.sizes.last
                count = stride = evaluate_size(count_elements(buffer.shape), bindings)
                if role in ("input", "output"):
                    count, stride = count * self.step_count, count * self.total_steps
                examples = BufferAddress(port, block_stride=self.program.lanes * stride * buffer.dtype.itemsize)
                block = self._addresses[buffer].bind_step(self.step_count - 1 if role == "next" else 0)
                calls.setdefault(buffer.dtype.itemsize, []).append(
                    [BufferAddress(offset=count), examples, BufferAddress(offset=stride), block]
                )
            self._copy_tables[ports] = {
                itemsize: AddressTable(rows, self.block_count) for itemsize, rows in calls.items()
            }
        return self._copy_tables[ports]
