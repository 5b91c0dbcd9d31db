"""Trigonometric and hyperbolic functions for targets without libm, accurate to a few units in the last place."""

import math
from typing import Any

import torch

from rnnbench.compiler.lowering.elementary import evaluate_polynomial, exp, maximum, minimum
from rnnbench.compiler.lowering.vectors import Vector, require_condition, where

MAX_ANGLE = 2.0**26
"""The range reduction is exact below this. A larger finite angle sets the out-of-range flag."""
HALF_PI_HIGH = round(math.pi / 2 * 2**25) / 2**25
"""The leading bits of π/2, whose product with a quadrant count is exact in double precision."""
HALF_PI_LOW = (math.pi / 2 - HALF_PI_HIGH) + math.cos(math.pi / 2)
"""The cosine is the error of `math.pi / 2`."""


def _compute_sine_and_cosine(x: Vector) -> tuple[Vector, Vector]:
    """Write x = n π/2 + r with |r| ≤ π/4, and rotate the Taylor series at r by n quadrants."""
    require_condition(~((abs(x) >= MAX_ANGLE) & (abs(x) < math.inf)))
    angle = x.to(torch.float64)
    n = (angle * (2 / math.pi)).call_intrinsic("roundeven")
    r = (angle - n * HALF_PI_HIGH - n * HALF_PI_LOW).to(x.dtype)
    sine = r * evaluate_polynomial(r * r, [(-1) ** k / math.factorial(2 * k + 1) for k in range(5)])
    cosine = evaluate_polynomial(r * r, [(-1) ** k / math.factorial(2 * k) for k in range(6)])
    quadrant = where(abs(x) < MAX_ANGLE, n, 0).cast("fptosi", torch.int32)
    is_odd, is_opposite = (quadrant & 1).differs(0), (quadrant & 2).differs(0)
    sine, cosine = where(is_odd, cosine, sine), where(is_odd, -sine, cosine)
    return where(is_opposite, -sine, sine), where(is_opposite, -cosine, cosine)


def sin(x: Vector) -> Vector:
    return _compute_sine_and_cosine(x)[0]


def cos(x: Vector) -> Vector:
    return _compute_sine_and_cosine(x)[1]


def tan(x: Vector) -> Any:
    sine, cosine = _compute_sine_and_cosine(x)
    return sine / cosine


def atan2(y: Vector, x: Vector) -> Vector:
    """Reduce to a ratio in [0, 1] by symmetry, and then to |t| ≤ tan(π/8) by atan r = π/4 + atan((r - 1) / (r + 1))."""
    larger, smaller = maximum(abs(x), abs(y)), minimum(abs(x), abs(y))
    ratio = where(larger.equals(0), 0, where(larger.equals(smaller), 1, smaller / larger))
    is_shifted = ratio > math.tan(math.pi / 8)
    t = where(is_shifted, (ratio - 1) / (ratio + 1), ratio)
    angle = t * evaluate_polynomial(t * t, [(-1) ** k / (2 * k + 1) for k in range(9)])
    angle = where(is_shifted, angle + math.pi / 4, angle)
    angle = where(abs(y) > abs(x), math.pi / 2 - angle, angle)
    has_sign_bit = x.cast("bitcast", torch.int32) < 0
    return where(has_sign_bit, math.pi - angle, angle).call_intrinsic("copysign", y)


def atan(x: Vector) -> Vector:
    return atan2(x, x.to_vector(1))


def asin(x: Vector) -> Vector:
    return atan2(x, ((1 - x) * (1 + x)).call_intrinsic("sqrt"))


def acos(x: Vector) -> Vector:
    return atan2(((1 - x) * (1 + x)).call_intrinsic("sqrt"), x)


def _compute_half_exp(x: Vector) -> Any:
    """Return e^|x| / 2, which is finite for some x whose e^|x| overflows."""
    root = exp(abs(x) * 0.5)
    return root * 0.5 * root


def sinh(x: Vector) -> Vector:
    series = x * evaluate_polynomial(x * x, [1 / math.factorial(2 * k + 1) for k in range(6)])
    half = _compute_half_exp(x)
    return where(abs(x) < 1, series, (half - 0.25 / half).call_intrinsic("copysign", x))


def cosh(x: Vector) -> Any:
    half = _compute_half_exp(x)
    return half + 0.25 / half
