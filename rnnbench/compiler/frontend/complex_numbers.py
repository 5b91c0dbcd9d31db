"""Complex numbers as pairs of real ones. Each rule takes and returns `Pair`s."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rnnbench.compiler.errors import Unsupported
from rnnbench.compiler.frontend.graph import find_instances, get_op_name, map_instances


class Pair:
    def __init__(self, real: Any, imag: Any) -> None:
        self.real, self.imag = real, imag


def as_real(tensor: Tensor) -> Tensor:
    """Return a complex `tensor` as reals with a last axis of 2, and any other unchanged."""
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def _broadcast_part(part: Any, template: Tensor) -> Tensor:
    return part.expand(template.shape) if isinstance(part, Tensor) else torch.full(template.shape, float(part))


def _to_pair(value: Any) -> Pair:
    if isinstance(value, Tensor):
        return Pair(value, torch.zeros_like(value))
    return Pair(value.real, value.imag)


def _multiply(left: Any, right: Any, multiply: Callable[[Any, Any], Any] = lambda a, b: a * b) -> Pair:
    if not isinstance(right, Pair):
        return Pair(multiply(left.real, right), multiply(left.imag, right))
    if not isinstance(left, Pair):
        return Pair(multiply(left, right.real), multiply(left, right.imag))
    real = multiply(left.real, right.real) - multiply(left.imag, right.imag)
    return Pair(real, multiply(left.real, right.imag) + multiply(left.imag, right.real))


def _add(left: Any, right: Any, alpha: Any = 1) -> Pair:
    left, right = _to_pair(left), _to_pair(right) if alpha == 1 else _multiply(_to_pair(right), alpha)
    return Pair(left.real + right.real, left.imag + right.imag)


def _modulus(z: Pair) -> Any:
    return torch.hypot(z.real, z.imag) if isinstance(z.real, Tensor) else math.hypot(z.real, z.imag)


def _conjugate(z: Pair) -> Pair:
    return Pair(z.real, -z.imag)


def _reciprocal(z: Any) -> Any:
    if not isinstance(z, Pair):
        return 1 / z
    scale = 1 / _modulus(z)  # applied twice, since its square may overflow
    return _multiply(_multiply(_conjugate(z), scale), scale)


def _polar(modulus: Tensor, angle: Tensor) -> Pair:
    return Pair(modulus * angle.cos(), modulus * angle.sin())


def _sign(z: Pair) -> Pair:
    modulus = _modulus(z)
    return _multiply(z, torch.where(modulus == 0, 0, 1 / modulus))


def _where(condition: Tensor, if_true: Any, if_false: Any) -> Pair:
    if_true, if_false = _to_pair(if_true), _to_pair(if_false)
    return Pair(
        torch.where(condition, if_true.real, if_false.real), torch.where(condition, if_true.imag, if_false.imag)
    )


def _equal(left: Any, right: Any) -> Any:
    left, right = _to_pair(left), _to_pair(right)
    return (left.real == right.real) & (left.imag == right.imag)


RULES: dict[str, Callable[..., Any]] = {
    "view_as_complex": lambda x: Pair(x[..., 0], x[..., 1]),
    "view_as_real": lambda z: torch.stack([z.real, z.imag], -1),
    "complex": Pair,
    "polar": _polar,
    "_conj": _conjugate,
    "conj_physical": _conjugate,
    "add": _add,
    "sub": lambda a, b, alpha=1: _add(a, b, -alpha),
    "rsub": lambda a, b, alpha=1: _add(b, a, -alpha),
    "mul": _multiply,
    "div": lambda a, b: _multiply(_to_pair(a), _reciprocal(b)),
    "reciprocal": _reciprocal,
    "mm": lambda a, b: _multiply(a, b, torch.mm),
    "bmm": lambda a, b: _multiply(a, b, torch.bmm),
    "addmm": lambda bias, a, b: _add(_multiply(a, b, torch.mm), bias),
    "exp": lambda z: _polar(z.real.exp(), z.imag),
    "log": lambda z: Pair(_modulus(z).log(), torch.atan2(z.imag, z.real)),
    "abs": _modulus,
    "angle": lambda z: torch.atan2(z.imag, z.real),
    "sgn": _sign,
    "where": _where,
    "eq": _equal,
}
LINEAR_OPS = {
    *("view", "_unsafe_view", "unsqueeze", "squeeze", "permute", "transpose", "t", "expand", "slice", "select", "flip"),
    *("cat", "stack", "roll", "split", "split_with_sizes", "unbind", "slice_backward", "select_backward", "gather"),
    *("index_select", "clone", "detach", "alias", "neg", "sum", "mean", "cumsum", "zeros", "new_zeros", "zeros_like"),
}
"""Linear operations with real coefficients."""


def is_complex_call(name: str, args: Any, kwargs: dict[str, Any]) -> bool:
    """Return whether the operation `name` takes or returns a complex number."""
    values = find_instances(Tensor | complex | torch.dtype, (args, kwargs))
    has_complex = any(isinstance(value, complex) or getattr(value, "dtype", value).is_complex for value in values)
    return has_complex or name in ("view_as_complex", "complex", "polar")


class ComplexSplitter:
    """Maps each complex tensor of a trace to its real and imaginary parts."""

    def __init__(self) -> None:
        self._parts: dict[int, tuple[Pair, Tensor]] = {}

    def _split_value(self, value: Any) -> Any:
        if isinstance(value, complex):
            return _to_pair(value)
        if not value.is_complex():
            return value
        if id(value) not in self._parts:
            raise Unsupported("it uses a complex tensor whose source was not traced")
        return self._parts[id(value)][0]

    def apply_op(self, op: Any, args: Any, kwargs: dict[str, Any], result: Any) -> Any:
        """Apply `op` to (real, imaginary) pairs. Return the traced tensor that represents its eager `result`."""
        name, args = get_op_name(op), map_instances(Tensor | complex, self._split_value, args)
        if name in ("_to_copy", "copy"):
            source = _to_pair(args[-1] if name == "_to_copy" else args[1])
            computed = Pair(source.real.float(), source.imag.float()) if result.is_complex() else source.real
        elif name in LINEAR_OPS:
            kwargs = map_instances(torch.dtype, torch.dtype.to_real, kwargs)
            real = op(*map_instances(Pair, lambda z: z.real, args), **kwargs)
            imag = op(*map_instances(Pair, lambda z: z.imag, args), **kwargs)
            computed = Pair(real, imag) if isinstance(real, Tensor) else list(map(Pair, real, imag))
        elif name in RULES:
            computed = RULES[name](*args, **kwargs)
        else:
            raise Unsupported(f"the compiler has no operation '{name}' for complex numbers")
        if isinstance(computed, Tensor):
            return computed
        for pair, tensor in zip(find_instances(Pair, computed), find_instances(Tensor, result), strict=True):
            self._parts[id(tensor)] = (
                Pair(_broadcast_part(pair.real, tensor), _broadcast_part(pair.imag, tensor)),
                tensor,
            )
        return result
