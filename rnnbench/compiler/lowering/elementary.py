"""Elementary functions of vectors, accurate to a few units in the last place, with PyTorch's values in edge cases.

libm has only scalar functions, which take many times as long.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch

from rnnbench.compiler.errors import Unsupported
from rnnbench.compiler.lowering.vectors import Vector, require_condition, where

LN2_HIGH = 0.693359375
"""The leading bits of ln 2, whose product with an exponent is exact."""
ROUNDER = 1.5 * 2**23
"""Adding this to a small float leaves the nearest integer in its lowest bits."""
SQRT_HALF_BITS = 0x3F3504F3
SMALLEST_NORMAL = 2.0**-126


def evaluate_polynomial(x: Vector, coefficients: Sequence[float]) -> Any:
    """Return the polynomial at `x`, by Horner's rule. `coefficients` start with the constant term."""
    total = x.to_vector(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient
    return total


def maximum(a: Vector, b: Vector) -> Vector:
    return where((a > b) | a.differs(a), a, b)


def minimum(a: Vector, b: Vector) -> Vector:
    return where((a < b) | a.differs(a), a, b)


def exp(x: Vector) -> Any:
    """e^x = 2^n e^r, with |r| < 0.35. Results below 2e-38 are 0."""
    x = where(x < -87.3, -87.3, x)
    x = where(x > 89, 89, x)
    rounded = x * (1 / math.log(2)) + ROUNDER
    n = rounded - ROUNDER
    r = x - n * LN2_HIGH - n * (math.log(2) - LN2_HIGH)
    # Half of 2^n, and twice the series: 2^128 overflows, though its product with e^r may not.
    half_power = ((rounded.cast("bitcast", torch.int32) + 126) << 23).cast("bitcast", torch.float32)
    return evaluate_polynomial(r, [2 / math.factorial(k) for k in range(8)]) * half_power


def expm1(x: Vector) -> Vector:
    return where(abs(x) < 0.35, x * evaluate_polynomial(x, [1 / math.factorial(k) for k in range(1, 8)]), exp(x) - 1)


def log(x: Vector) -> Vector:
    """ln x = n ln 2 + 2 atanh((m - 1) / (m + 1)), for x = 2^n m with m between √½ and √2."""
    is_subnormal = x < SMALLEST_NORMAL
    bits = where(is_subnormal, x * 2.0**23, x).cast("bitcast", torch.int32)
    n = (bits - SQRT_HALF_BITS) >> 23
    m = (bits - (n << 23)).cast("bitcast", torch.float32)
    z = (m - 1) / (m + 1)
    exponent = where(is_subnormal, n - 23, n).to(torch.float32)
    result = z * evaluate_polynomial(z * z, [2 / k for k in (1, 3, 5, 7, 9)]) + exponent * math.log(2)
    result = where(x < math.inf, result, x)
    return where(x > 0, result, where(x.equals(0), x.to_vector(-math.inf), math.nan))


def log1p(x: Vector) -> Vector:
    """Return ln(1 + x). The ratio corrects the rounding error of 1 + x."""
    rounded = 1 + x
    return where(rounded.equals(1) | x.equals(math.inf), x, log(rounded) * (x / (rounded - 1)))


def sigmoid(x: Vector) -> Any:
    return 1 / (1 + exp(-x))


def tanh(x: Vector) -> Vector:
    series = x * evaluate_polynomial(x * x, [1, -1 / 3, 2 / 15, -17 / 315, 62 / 2835])
    return where(abs(x) < 0.3, series, 1 - 2 / (exp(x + x) + 1))


def erf(x: Vector) -> Vector:
    """Return erf(x): the Taylor series near 0, and elsewhere formula 7.1.26 of Abramowitz and Stegun."""
    terms = [(-1) ** k * 2 / (math.sqrt(math.pi) * math.factorial(k) * (2 * k + 1)) for k in range(6)]
    t = 1 / (1 + 0.3275911 * abs(x))
    tail = (
        t * evaluate_polynomial(t, [0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429]) * exp(-(x * x))
    )
    return where(abs(x) < 0.5, x * evaluate_polynomial(x * x, terms), (1 - tail).call_intrinsic("copysign", x))


def hypot(x: Vector, y: Vector) -> Vector:
    """Return √(x² + y²), without squaring the larger operand, which could overflow or underflow."""
    larger, smaller = maximum(abs(x), abs(y)), minimum(abs(x), abs(y))
    ratio = where(larger.equals(0), 0, smaller / larger)
    is_infinite = abs(x).equals(math.inf) | abs(y).equals(math.inf)
    return where(is_infinite, math.inf, larger * (1 + ratio * ratio).call_intrinsic("sqrt"))


def power(x: Vector, y: Vector) -> Vector:
    if not x.dtype.is_floating_point:
        raise Unsupported("it raises an integer to a tensor's power, or to one above 4")
    is_integer = y.call_intrinsic("floor").equals(y)
    is_odd = is_integer & (y * 0.5).call_intrinsic("floor").differs(y * 0.5)
    magnitude = where(y.equals(0) | abs(x).equals(1), 1, exp(y * log(abs(x))))
    is_real = is_integer | (x >= 0) | x.equals(-math.inf) | x.equals(1)
    return where(is_real, where(is_odd, magnitude.call_intrinsic("copysign", x), magnitude), math.nan)


def floor_divide(a: Vector, b: Vector) -> Any:
    """Integers are divided as doubles, which is exact below 2^52: no CPU divides vectors of integers."""
    if a.dtype.is_floating_point:
        return where(b.equals(0), a / b, ((a - remainder(a, b)) / b).call_intrinsic("roundeven"))
    numerator = a.to(torch.float64)
    require_condition(abs(numerator) < 2.0**52)
    return (numerator / b.to(torch.float64)).call_intrinsic("floor").to(a.dtype)


def remainder(a: Vector, b: Vector) -> Any:
    """Return the remainder of `a` / `b`, with the sign of `b`."""
    if not a.dtype.is_floating_point:
        return a - floor_divide(a, b) * b
    truncated = a.emit_derived(f"frem {a.ir_type} {a.name}, {b.name}") if a.code.has_libm else _fmod(a, b)
    return where(truncated.differs(0) & ((truncated < 0) ^ (b < 0)), truncated + b, truncated)


def _fmod(a: Vector, b: Vector) -> Vector:
    """Return the remainder with the sign of `a`. It is exact in double precision for quotients below 2^28."""
    numerator, denominator = a.to(torch.float64), b.to(torch.float64)
    quotient = (numerator / denominator).call_intrinsic("trunc")
    require_condition(~((abs(quotient) >= 2.0**28) & (abs(quotient) < math.inf)))
    return where(abs(a) < abs(b), a, (numerator - quotient * denominator).to(a.dtype).call_intrinsic("copysign", a))


def sign(x: Vector) -> Any:
    return (x > 0).to(x.dtype) - (x < 0).to(x.dtype)
