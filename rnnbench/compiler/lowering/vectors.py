"""One scalar of the traced step, as a vector with a lane for each example. Its operators emit IR."""

import struct
from typing import Any

import numpy as np
import torch

from rnnbench.compiler.frontend.sizes import Polynomial
from rnnbench.compiler.lowering.ir import IRBuilder

ELEMENT_TYPES = {
    torch.float32: "float",
    torch.float64: "double",
    torch.int32: "i32",
    torch.int64: "i64",
    torch.bool: "i1",
}
OUT_OF_RANGE_FLAG = "out_of_range"
"""The flag that a kernel sets where PyTorch would raise an error, or where only PyTorch computes the right result."""


def get_vector_type(code: IRBuilder, dtype: torch.dtype) -> str:
    return f"<{code.lanes} x {ELEMENT_TYPES[dtype]}>"


def emit_splat(code: IRBuilder, scalar: str, dtype: torch.dtype) -> "Vector":
    """Return a vector with `scalar` in every lane."""
    ir_type = get_vector_type(code, dtype)
    first = code.emit_pure(f"insertelement {ir_type} poison, {ELEMENT_TYPES[dtype]} {scalar}, i64 0")
    register = code.emit_pure(
        f"shufflevector {ir_type} {first}, {ir_type} poison, <{code.lanes} x i32> zeroinitializer"
    )
    return Vector(code, register, dtype)


def make_constant(code: IRBuilder, value: Any, dtype: torch.dtype) -> "Vector":
    if isinstance(value, Polynomial):
        return emit_splat(code, code.emit_size(value), torch.int64).to(dtype)
    if dtype.is_floating_point:
        with np.errstate(over="ignore"):
            rounded = float(np.float32(value)) if dtype == torch.float32 else float(value)
        text = f"0x{struct.pack('>d', rounded).hex()}"
    else:
        text = str(int(bool(value) if dtype == torch.bool else value))
    return Vector(code, f"splat ({ELEMENT_TYPES[dtype]} {text})", dtype)


def _make_operator(
    float_name: str, integer_name: str, boolean_name: str, dtype: torch.dtype | None = None, swapped: bool = False
) -> Any:
    """Return a binary operator, given its instruction's names for floats, integers and booleans."""

    def apply(self: "Vector", other: Any) -> "Vector":
        name = (
            float_name if self.dtype.is_floating_point else boolean_name if self.dtype == torch.bool else integer_name
        )
        left, right = (self.to_vector(other), self) if swapped else (self, self.to_vector(other))
        return self.emit_derived(f"{name} {self.ir_type} {left.name}, {right.name}", dtype)

    return apply


class Vector:
    def __init__(self, code: IRBuilder, name: str, dtype: torch.dtype) -> None:
        self.code, self.name, self.dtype, self.ir_type = code, name, dtype, get_vector_type(code, dtype)

    def to_vector(self, value: Any) -> "Vector":
        return value if isinstance(value, Vector) else make_constant(self.code, value, self.dtype)

    def emit_derived(self, text: str, dtype: torch.dtype | None = None) -> "Vector":
        return Vector(self.code, self.code.emit_pure(text), dtype or self.dtype)

    # `contract` lets LLVM fuse a product and a sum into an FMA, and nothing else: NaN and infinity keep their meaning.
    __add__ = __radd__ = _make_operator("fadd contract", "add", "or")
    __mul__ = __rmul__ = _make_operator("fmul contract", "mul", "and")
    __sub__ = _make_operator("fsub contract", "sub", "xor")
    __rsub__ = _make_operator("fsub contract", "sub", "xor", swapped=True)
    __truediv__ = _make_operator("fdiv", "", "")
    __rtruediv__ = _make_operator("fdiv", "", "", swapped=True)
    __and__ = _make_operator("", "and", "and")
    __or__ = _make_operator("", "or", "or")
    __xor__ = _make_operator("", "xor", "xor")
    __lshift__ = _make_operator("", "shl", "")
    __rshift__ = _make_operator("", "ashr", "")
    __lt__ = _make_operator("fcmp olt", "icmp slt", "icmp ult", torch.bool)
    __le__ = _make_operator("fcmp ole", "icmp sle", "icmp ule", torch.bool)
    __gt__ = _make_operator("fcmp ogt", "icmp sgt", "icmp ugt", torch.bool)
    __ge__ = _make_operator("fcmp oge", "icmp sge", "icmp uge", torch.bool)
    equals = _make_operator("fcmp oeq", "icmp eq", "icmp eq", torch.bool)
    differs = _make_operator("fcmp une", "icmp ne", "icmp ne", torch.bool)

    def __neg__(self) -> Any:
        return self.emit_derived(f"fneg {self.ir_type} {self.name}") if self.dtype.is_floating_point else 0 - self

    def __invert__(self) -> Any:
        return self ^ -1

    def __abs__(self) -> Any:
        return self.call_intrinsic("fabs") if self.dtype.is_floating_point else where(self < 0, -self, self)

    def call_intrinsic(self, name: str, *others: Any) -> "Vector":
        arguments = [(self.ir_type, self.to_vector(operand).name) for operand in (self, *others)]
        return self.emit_derived(
            self.code.format_call(self.ir_type, f"{name}.v{self.code.lanes}f{8 * self.dtype.itemsize}", *arguments)
        )

    def cast(self, instruction: str, dtype: torch.dtype) -> "Vector":
        return self.emit_derived(
            f"{instruction} {self.ir_type} {self.name} to {get_vector_type(self.code, dtype)}", dtype
        )

    def to(self, dtype: torch.dtype) -> "Vector":
        if dtype == self.dtype:
            return self
        if dtype == torch.bool:
            nonzero: Vector = self.differs(0)
            return nonzero
        if self.dtype == torch.bool:
            return where(self, make_constant(self.code, 1, dtype), 0)
        if not self.dtype.is_floating_point:
            return self.cast("sitofp", dtype)
        if dtype.is_floating_point:
            return self.cast("fpext" if dtype.itemsize > self.dtype.itemsize else "fptrunc", dtype)
        require_condition(abs(self) < 2.0**63)
        integers = self.cast("fptosi", dtype)
        return integers.emit_derived(f"freeze {integers.ir_type} {integers.name}")


def where(condition: Vector, if_true: Any, if_false: Any) -> Vector:
    template: Vector = if_true if isinstance(if_true, Vector) else if_false
    arms = ", ".join(f"{template.ir_type} {template.to_vector(operand).name}" for operand in (if_true, if_false))
    return template.emit_derived(f"select {condition.ir_type} {condition.name}, {arms}")


def require_condition(condition: Vector) -> None:
    condition.code.set_flag(OUT_OF_RANGE_FLAG, (~condition).name)
