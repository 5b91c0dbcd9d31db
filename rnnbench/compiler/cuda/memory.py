"""Where a kernel's buffers are: in tensors, or in the memory of one block."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

from rnnbench.compiler.frontend.sizes import count_elements, evaluate_size
from rnnbench.compiler.lowering.values import Buffer

ALIGNMENT = 16


class TensorLocation(NamedTuple):
    """A row of the contiguous tensor that a launch binds to `key`. A row has the size of `key` at the last step."""

    key: Buffer
    scope: Literal["batch", "example", "step"]
    """What the tensor has one row for."""
    extra_rows: int = 0
    """The rows of an example beyond its step count."""
    shift: int = 0
    """The row is this many after that of the current step."""
    looks_ahead: bool = False
    """Whether the row is that of the next iteration, if there is one."""


@dataclass(eq=False)
class Allocation:
    """Memory of one block for `copy_count` buffers like `buffer`."""

    buffer: Buffer
    copy_count: int = 1
    levels: frozenset[int] | None = None
    """The dependency levels in which it is live, or None if it is live across steps."""

    def count_bytes(self, sizes: Mapping[str, int]) -> int:
        return -(-self.copy_count * count_bytes(self.buffer, sizes) // ALIGNMENT) * ALIGNMENT

    def overlaps_in_time(self, other: "Allocation") -> bool:
        return self.levels is None or other.levels is None or not self.levels.isdisjoint(other.levels)


class BlockLocation(NamedTuple):
    allocation: Allocation
    half: int = 0
    """The half of a double buffer in even iterations."""


class Layout(NamedTuple):
    """A block's memory is its shared memory, and from the offset `shared_limit` on its scratch in global memory."""

    shared_limit: int
    offsets: Mapping[Allocation, int]
    shared_bytes: int = 0
    scratch_bytes: int = 0

    def extend(self, allocations: Iterable[Allocation], sizes: Mapping[str, int]) -> "Layout":
        """Return the layout with `allocations` appended. They reuse each other's memory, and the largest spill."""
        extents: dict[Allocation, range] = {}
        shared_end, scratch_start = self.shared_bytes, self.shared_limit + self.scratch_bytes
        scratch_end, nbytes = scratch_start, {allocation: allocation.count_bytes(sizes) for allocation in allocations}
        for allocation, size in sorted(nbytes.items(), key=lambda item: item[1]):
            occupied = [extent for other, extent in extents.items() if allocation.overlaps_in_time(other)]
            if (offset := _find_first_fit(occupied, self.shared_bytes, size)) + size <= self.shared_limit:
                shared_end = max(shared_end, offset + size)
            else:
                offset = _find_first_fit(occupied, scratch_start, size)
                scratch_end = max(scratch_end, offset + size)
            extents[allocation] = range(offset, offset + size)
        offsets = {**self.offsets, **{allocation: extent.start for allocation, extent in extents.items()}}
        return Layout(self.shared_limit, offsets, shared_end, scratch_end - self.shared_limit)


def _find_first_fit(occupied: Iterable[range], offset: int, size: int) -> int:
    """Return the first offset from `offset` on at which `size` bytes overlap none of `occupied`."""
    for extent in sorted(occupied, key=lambda extent: extent.start):
        if offset + size <= extent.start:
            break
        offset = max(offset, extent.stop)
    return offset


def count_bytes(buffer: Buffer, sizes: Mapping[str, int]) -> int:
    return evaluate_size(count_elements(buffer.shape), sizes) * buffer.dtype.itemsize
