"""Loop fusion for large matrices: one nest computes several sums and stores, so that it loads each element once.

The nest traverses the matrices in memory order. A sum over the last axis is accumulated in registers, and any other sum
in its result buffer.
"""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial, reduce
from typing import NamedTuple

import torch

from rnnbench.compiler.frontend.sizes import Shape, Size, estimate_elements, is_static
from rnnbench.compiler.lowering.loops import get_reduced_shape
from rnnbench.compiler.lowering.values import Buffer, Function, Index, Value, bind_buffer
from rnnbench.compiler.lowering.vectors import Vector, get_vector_type, make_constant

MIN_ELEMENTS, MIN_AXIS_SIZE = 1024, 8
"""The smallest tensor that is fused, which exceeds the L1 cache at 16 lanes, and its fewest rows and columns."""
TILE_HEIGHT = 4
"""The rows in one iteration of a nest with a single sum. Several sums fill the registers with one row."""


def is_large_matrix(shape: Shape, dtype: torch.dtype | None) -> bool:
    """Return whether a tensor of `shape` and `dtype` belongs in a `MatrixNest`. Its last two axes are the matrix's."""
    if dtype != torch.float32 or len(shape) < 2 or not is_static(shape):
        return False
    return estimate_elements(shape) >= MIN_ELEMENTS and min(shape[-2:]) >= MIN_AXIS_SIZE  # type: ignore[type-var,operator]


class _Sum(NamedTuple):
    terms: Value
    axes: Sequence[int]
    result: Buffer

    def add_to_result(self, indices: Sequence[Index], vectors: Sequence[Vector]) -> None:
        """Add each of `vectors` to the element of `result` that the term at its index belongs to."""
        groups: dict[tuple[Size, ...], list[Vector]] = {}
        for index, vector in zip(indices, vectors, strict=True):
            key = tuple(0 if axis in self.axes else position for axis, position in enumerate(index))
            groups.setdefault(key, []).append(vector)
        for key, group in groups.items():
            code = group[0].code
            address = self.result.emit_address(code, self.result.compute_offset(key))
            self.result.store(address, reduce(operator.add, group, self.result.load(code, address)))


@dataclass
class MatrixNest:
    """Deferred sums and stores of values of `shape`. None of them may read the result of one of the sums."""

    shape: Shape
    sums: list[_Sum] = field(default_factory=list)
    stores: list[tuple[Value, Buffer]] = field(default_factory=list)

    def add_sum(self, terms: Value, axes: Sequence[int]) -> Buffer:
        """Return the buffer that holds the sum of `terms` over `axes` after `emit_loops`."""
        self.sums.append(_Sum(terms, axes, Buffer(get_reduced_shape(terms, axes), terms.dtype)))
        return self.sums[-1].result

    def add_store(self, value: Value, buffer: Buffer) -> None:
        """Store `value` in `buffer`. The sums of this nest read it from registers, and later nests from `buffer`."""
        self.stores.append((value, buffer))

    def emit_loops(self, code: Function) -> None:
        zero = make_constant(code, 0, torch.float32)
        for total in self.sums:
            code.emit_nest(total.result.shape, partial(total.result.write_element, vector=zero))
        *outer_shape, row_count, column_count = self.shape
        has_single_sum = len(self.sums) == 1 and not self.stores
        tile_height = math.gcd(estimate_elements([row_count]), TILE_HEIGHT) if has_single_sum else 1
        row_sums = [total for total in self.sums if len(self.shape) - 1 in total.axes]
        column_sums = [total for total in self.sums if len(self.shape) - 1 not in total.axes]

        def emit_tile(tile_index: Index) -> None:
            *outer_index, tile = tile_index
            rows = [[*outer_index, tile * tile_height + offset] for offset in range(tile_height)]
            initial = [zero.name] * (len(row_sums) * tile_height)
            with code.open_loop(column_count, get_vector_type(code, torch.float32), initial) as loop:
                indices = [[*row, loop.index] for row in rows]
                # All loads precede all stores, so that a stored value can overwrite an operand.
                row_terms = [total.terms.read(code, index) for total in row_sums for index in indices]
                column_terms = [[total.terms.read(code, index) for index in indices] for total in column_sums]
                stored = [
                    (buffer, index, value.read(code, index)) for value, buffer in self.stores for index in indices
                ]
                loop.carried = [
                    (Vector(code, name, torch.float32) + term).name
                    for name, term in zip(loop.carried, row_terms, strict=True)
                ]
                for total, vectors in zip(column_sums, column_terms, strict=True):
                    total.add_to_result(indices, vectors)
                for buffer, index, vector in stored:
                    buffer.write_element(index, vector)
            registers = iter(loop.carried)
            for total in row_sums:
                total.add_to_result(
                    [[*row, 0] for row in rows], [Vector(code, next(registers), torch.float32) for _ in rows]
                )

        code.emit_nest([*outer_shape, estimate_elements([row_count]) // tile_height], emit_tile)
        for value, buffer in self.stores:
            bind_buffer(value, buffer)
