"""Add rows to a table at given indices. `index_add_` and `np.add.at` take a microsecond for each row."""

from functools import cache

import numpy as np

from rnnbench.compiler.cpu import jit
from rnnbench.compiler.cpu.function import CpuFunction
from rnnbench.compiler.frontend.sizes import Size, make_variable

LANES = 8


@cache
def _compile_scatter_kernel() -> jit.Kernel:
    code = CpuFunction(LANES)
    table, indices, rows = (code.load_argument(name, "ptr") for name in ("table", "indices", "rows"))
    row_count, width = (make_variable(code.load_argument(name, "i64")) for name in ("row_count", "width"))
    vector_count = code.emit_quotient(width, LANES)
    with code.open_loop(row_count) as row:
        index = make_variable(code.emit_pure(f"load i64, ptr {code.emit_address(indices, 'i64', row.index)}"))

        def add_columns(ir_type: str, column: Size) -> None:
            target = code.emit_address(table, "float", index * width + column)
            source = code.emit_address(rows, "float", row.index * width + column)
            old, new = (code.emit_pinned(f"load {ir_type}, ptr {address}, align 4") for address in (target, source))
            code.emit_statement(
                f"store {ir_type} {code.emit_pinned(f'fadd {ir_type} {old}, {new}')}, ptr {target}, align 4"
            )

        with code.open_loop(vector_count) as vector:
            add_columns(f"<{LANES} x float>", vector.index * LANES)
        with code.open_loop(width - vector_count * LANES) as remainder:
            add_columns("float", vector_count * LANES + remainder.index)
    return jit.compile_module(code.format_module())


class RowScatter:
    """Sums `rows` into `table` by index. Both are contiguous float32 matrices of equal width, at fixed addresses."""

    def __init__(self, table: np.ndarray, rows: np.ndarray) -> None:
        is_valid = all(array.dtype == np.float32 and array.flags.c_contiguous for array in (table, rows))
        if not is_valid or table.shape[1:] != rows.shape[1:]:
            raise ValueError(f"cannot add rows of {rows.dtype} {rows.shape} to {table.dtype} {table.shape}")
        self.table, self.rows, self._indices = table, rows, np.zeros(len(rows), np.uint64)
        self._arguments = np.array(
            [[table.ctypes.data, self._indices.ctypes.data, rows.ctypes.data, 0, table.shape[1]]]
        )

    def sum_rows(self, indices: np.ndarray) -> None:
        """Set each row k of the table to the sum of those of the first `len(indices)` rows whose index is k."""
        self._indices[: len(indices)], self._arguments[0, 3] = indices, len(indices)
        if self._indices[: len(indices)].max() >= len(self.table):
            raise IndexError(f"an index is outside the table of {len(self.table)} rows")
        self.table.fill(0)
        _compile_scatter_kernel()(self._arguments)
