"""Copy between PyTorch's layout, with the examples outermost, and the loop's layout, with the examples innermost."""

from functools import cache

from rnnbench.compiler.cpu import jit
from rnnbench.compiler.cpu.function import CpuFunction
from rnnbench.compiler.frontend.sizes import Size, make_variable


def _transpose_tile(code: CpuFunction, rows: list[str], ir_type: str) -> list[str]:
    """Return the square tile `rows` transposed, by interleaving its two halves log2(lanes) times."""
    lanes, half = code.lanes, code.lanes // 2
    masks = [", ".join(f"i32 {start + lane // 2 + lane % 2 * lanes}" for lane in range(lanes)) for start in (0, half)]
    for _ in range(half.bit_length()):
        rows = [
            code.emit_pure(f"shufflevector {ir_type} {first}, {ir_type} {second}, <{lanes} x i32> <{mask}>")
            for first, second in zip(rows[:half], rows[half:], strict=True)
            for mask in masks
        ]
    return rows


@cache
def compile_transposer(lanes: int, itemsize: int, to_lanes: bool) -> jit.Kernel:
    """Return the kernel that copies one block of examples to the loop's layout if `to_lanes`, and otherwise back.

    Its columns are: the element count of an example, the first example's address, the stride between examples, and
    the block's address.
    """
    code, element = CpuFunction(lanes), f"i{8 * itemsize}"
    count, examples = make_variable(code.load_argument("count", "i64")), code.load_argument("examples", "ptr")
    stride, block = make_variable(code.load_argument("stride", "i64")), code.load_argument("block", "ptr")

    def emit_addresses(example_offsets: list[Size], block_offsets: list[Size]) -> list[list[str]]:
        """Return the source addresses and the target addresses."""
        pair = [
            [code.emit_address(base, element, offset) for offset in offsets]
            for base, offsets in ((examples, example_offsets), (block, block_offsets))
        ]
        return pair if to_lanes else pair[::-1]

    tile_count, ir_type = code.emit_quotient(count, lanes), f"<{lanes} x {element}>"
    with code.open_loop(tile_count) as tile:
        start = tile.index * lanes
        sources, targets = emit_addresses(
            [start + lane * stride for lane in range(lanes)], [(start + lane) * lanes for lane in range(lanes)]
        )
        rows = [code.emit_pure(f"load {ir_type}, ptr {source}, align 1") for source in sources]
        for row, target in zip(_transpose_tile(code, rows, ir_type), targets, strict=True):
            code.emit_statement(f"store {ir_type} {row}, ptr {target}, align 1")
    with code.open_loop(count - tile_count * lanes) as remainder, code.open_loop(lanes) as lane:
        index = tile_count * lanes + remainder.index
        (source,), (target,) = emit_addresses([index + lane.index * stride], [index * lanes + lane.index])
        code.emit_statement(f"store {element} {code.emit_pure(f'load {element}, ptr {source}')}, ptr {target}")
    return jit.compile_module(code.format_module())
