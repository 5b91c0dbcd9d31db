"""Products with a large weight, which is packed once per pass so that the loop reads it sequentially."""

import torch
from torch import Tensor
from torch.nn import functional as F

from rnnbench.compiler.cpu.jit import count_accumulators
from rnnbench.compiler.frontend.sizes import Shape, estimate_elements, is_static
from rnnbench.compiler.lowering.loops import sum_products
from rnnbench.compiler.lowering.values import (
    Buffer,
    Function,
    Index,
    Value,
    materialize_value,
    read_buffer,
    reshape_value,
    slice_value,
)

FULL_LANES = 16
"""With fewer lanes than this, the vectors of a packed product hold this many outputs of one example instead."""
MIN_PACKED_ELEMENTS, MIN_PACKED_ELEMENTS_FEW_LANES = 2**17, 2**13
"""The weight size from which packing pays: about half the L2 cache, or less with fewer than `FULL_LANES` lanes."""


def choose_panel_width(lanes: int, left_shape: Shape, weight_shape: Shape) -> int | None:
    """Return the column count of each panel of the packed weight, or None if packing does not pay."""
    element_count, column_count = estimate_elements(weight_shape), estimate_elements(weight_shape[2:])
    if not is_static(left_shape) or column_count < FULL_LANES:
        return None
    if lanes >= FULL_LANES:
        return count_accumulators(lanes) if element_count >= MIN_PACKED_ELEMENTS else None
    vector_count = min(max(1, count_accumulators(FULL_LANES) // lanes), column_count // FULL_LANES)
    return FULL_LANES * vector_count if element_count >= MIN_PACKED_ELEMENTS_FEW_LANES else None


def pack_weight(weight: Tensor, width: int) -> Tensor:
    """(heads, k, n) -> (heads, panels, k, width)"""
    if padding := -weight.shape[2] % width:
        weight = F.pad(weight, (0, padding))
    return torch.unflatten(weight, 2, (-1, width)).transpose(1, 2)


def multiply_packed(code: Function, left: Value, weight: Buffer, shape: Shape) -> Value:
    """Return the product, of `shape`, of `left` with the packed `weight`."""
    (heads, panels, inner, width), rows = weight.shape, shape[1]
    source = materialize_value(code, left)
    if code.lanes >= FULL_LANES:
        factors = read_buffer(source, (heads, rows, 1, inner, 1)), read_buffer(weight, (heads, 1, panels, inner, width))
        total = sum_products(code, *factors, (heads, rows, panels, inner, width), 3)
    else:
        total = read_buffer(_multiply_across_outputs(code, source, weight, (heads, rows, panels, width)))
    padded = reshape_value(code, total, (heads, rows, panels * width))
    return (
        padded if padded.shape == shape else read_buffer(materialize_value(code, slice_value(padded, shape, 2, 0, 1)))
    )


def _multiply_across_outputs(code: Function, left: Buffer, weight: Buffer, shape: Shape) -> Buffer:
    result, lanes, ir_type = Buffer(shape, torch.float32), code.lanes, f"<{FULL_LANES} x float>"
    inner, columns = weight.shape[2], range(0, estimate_elements(shape[3:]), FULL_LANES)

    def broadcast_lane(address: str, lane: int) -> str:
        scalar = code.emit_pure(f"load float, ptr {code.emit_address(address, 'float', lane)}")
        first = code.emit_pure(f"insertelement {ir_type} poison, float {scalar}, i64 0")
        return code.emit_pure(
            f"shufflevector {ir_type} {first}, {ir_type} poison, <{FULL_LANES} x i32> zeroinitializer"
        )

    def emit_panel(index: Index) -> None:
        head, row, panel = index
        with code.open_loop(inner, ir_type, ["zeroinitializer"] * (len(columns) * lanes)) as loop:
            address = left.emit_address(code, (head * shape[1] + row) * inner + loop.index)
            offsets = [weight.compute_offset([head, panel, loop.index, column]) for column in columns]
            weights = [
                code.emit_pure(f"load {ir_type}, ptr {weight.emit_address(code, offset)}, align 4")
                for offset in offsets
            ]
            terms = [
                f"fmul contract {ir_type} {register}, {broadcast_lane(address, lane)}"
                for register in weights
                for lane in range(lanes)
            ]
            loop.carried = [
                code.emit_pure(f"fadd contract {ir_type} {total}, {code.emit_pure(term)}")
                for total, term in zip(loop.carried, terms, strict=True)
            ]
        for vector_index, column in enumerate(columns):
            sums, size = loop.carried[vector_index * lanes : (vector_index + 1) * lanes], FULL_LANES
            while len(sums) > 1:  # interleave them, until each output's lanes are adjacent
                order = ", ".join(f"i32 {position // 2 + position % 2 * size}" for position in range(2 * size))
                template = f"shufflevector <{size} x float> {{}}, <{size} x float> {{}}, <{2 * size} x i32> <{order}>"
                sums = [
                    code.emit_pure(template.format(*pair)) for pair in zip(sums, sums[len(sums) // 2 :], strict=False)
                ]
                size *= 2
            target = result.emit_address(code, result.compute_offset([head, row, panel, column]))
            code.emit_statement(f"store <{size} x float> {sums[0]}, ptr {target}, align 4")

    code.emit_nest(shape[:3], emit_panel)
    return result
