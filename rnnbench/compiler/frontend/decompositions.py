"""Operations written in terms of simpler ones, by name.

Each rule has the name and signature of its ATen operation. One that returns NotImplemented keeps the operation.
PyTorch's own rules decompose any other operation. They import SymPy, so the common operations are listed here.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from rnnbench.compiler.frontend.indexing import INDEXING, make_positions

aten = torch.ops.aten


def _scale_tensor(x: Any, factor: Any) -> Any:
    return x if factor == 1 else x * factor


def _add_scaled(x: Any, y: Any, factor: Any = 1) -> Any:
    return x - y if factor == -1 else x + _scale_tensor(y, factor)


def _addmm(start: Tensor, left: Tensor, right: Tensor, beta: float = 1, alpha: float = 1) -> Any:
    product = (aten.mv, aten.mm, aten.bmm)[right.dim() - 1](left, right)
    return _scale_tensor(product, alpha) if beta == 0 else _add_scaled(_scale_tensor(start, beta), product, alpha)


def _make_full(
    value: float, template: Tensor, shape: Sequence[int] | None = None, dtype: Any = None, **_: Any
) -> Tensor:
    return torch.full(template.shape if shape is None else shape, value, dtype=dtype or template.dtype)


def _transpose(x: Tensor, first: int, second: int) -> Tensor:
    order = list(range(x.dim()))
    order[first], order[second] = order[second], order[first]
    return x.permute(order)


def _slice(x: Tensor, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1) -> Any:
    """Clamp `start` and `end` to the axis, so that they generalize with its size."""
    indices = range(x.shape[dim])[start:end:step]
    normalized = (dim % x.dim(), indices.start, max(indices.start, indices.stop))
    return NotImplemented if normalized == (dim, start, end) else aten.slice(x, *normalized, step)


def _split(x: Tensor, sizes: int | Sequence[int], dim: int = 0) -> list[Tensor]:
    if isinstance(sizes, int):
        sizes = [min(sizes, x.shape[dim] - start) for start in range(0, x.shape[dim], sizes)]
    return [x.narrow(dim, start, size) for start, size in zip(accumulate(sizes, initial=0), sizes, strict=False)]


def _cat(parts: Sequence[Tensor], dim: int = 0) -> Any:
    nonempty = [part for part in parts if part.numel()]
    if len(nonempty) == 1:
        return nonempty[0]
    return torch.cat(nonempty, dim) if 0 < len(nonempty) < len(parts) else NotImplemented


def _slice_scatter(x: Tensor, part: Tensor, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Tensor:
    """Return `x` with `part` in place of the slice `start:end:step` of `dim`."""
    indices = range(x.shape[dim])[start:end:step]
    if step != 1:
        return x.scatter(dim, (indices.start + step * make_positions(part, dim)).expand(part.shape), part)
    before, _, after = _split(x, [indices.start, len(indices), x.shape[dim] - indices.start - len(indices)], dim)
    return torch.cat([before, part, after], dim)


def _select_scatter(x: Tensor, part: Tensor, dim: int, index: int) -> Tensor:
    index %= x.shape[dim]
    return _slice_scatter(x, part.unsqueeze(dim), dim, index, index + 1)


def _pad(x: Tensor, pads: Sequence[int], value: float = 0) -> Tensor:
    for dim, before, after in zip(reversed(range(x.dim())), pads[::2], pads[1::2], strict=False):
        x = x.narrow(dim, max(0, -before), x.shape[dim] + min(0, before) + min(0, after))
        ends = [x.new_full((*x.shape[:dim], max(0, size), *x.shape[dim + 1 :]), value) for size in (before, after)]
        x = torch.cat([ends[0], x, ends[1]], dim)
    return x


def _roll(x: Tensor, shifts: Sequence[int], dims: Sequence[int] = ()) -> Tensor:
    if not dims:
        return x.flatten().roll(shifts, [0]).view(x.shape)
    for shift, dim in zip(shifts, dims, strict=True):
        offset = shift % x.shape[dim]
        x = torch.cat(_split(x, [x.shape[dim] - offset, offset], dim)[::-1], dim)
    return x


def _mean(x: Tensor, dim: list[int] | None = None, keepdim: bool = False, dtype: Any = None) -> Tensor:
    total = x.sum(dim, keepdim, dtype=dtype)
    return total / (x.numel() // total.numel())


def _var(x: Tensor, dim: list[int] | None = None, correction: Any = None, keepdim: bool = False) -> Tensor:
    squares = (x - _mean(x, dim, True)).square().sum(dim, keepdim)
    return squares / (x.numel() // squares.numel() - (1 if correction is None else correction))


def _softmax(x: Tensor, dim: int, *_: Any) -> Tensor:
    powers = (x - x.amax(dim, True)).exp()
    return powers * powers.sum(dim, True).reciprocal()


def _log_softmax(x: Tensor, dim: int, *_: Any) -> Tensor:
    shifted = x - x.amax(dim, True)
    return shifted - shifted.exp().sum(dim, True).log()


def _pow(x: Any, exponent: Any) -> Any:
    if isinstance(exponent, Tensor):
        return NotImplemented
    x = x.to(torch.result_type(x, exponent))
    if exponent in (0, 1, 2, 3, 4):
        return math.prod([x] * int(exponent - 1), start=x) if exponent else torch.ones_like(x)
    if exponent in (0.5, -0.5, -1, -2):
        return {0.5: torch.sqrt, -0.5: torch.rsqrt, -1: torch.reciprocal, -2: lambda x: 1 / (x * x)}[exponent](x)
    return NotImplemented


def _div(x: Any, y: Any, rounding_mode: str | None = None) -> Any:
    if rounding_mode is None:
        return NotImplemented
    if rounding_mode == "floor":
        return torch.floor_divide(x, y)
    if torch.result_type(x, y).is_floating_point:
        return (x / y).trunc()
    return torch.where((x < 0) ^ (y < 0), -torch.floor_divide(-x, y), torch.floor_divide(x, y))


def _clamp(x: Tensor, min: Any = None, max: Any = None) -> Tensor:
    for bound, select in ((min, torch.maximum), (max, torch.minimum)):
        if bound is not None:
            x = select(x, bound if isinstance(bound, Tensor) else torch.full((), bound))
    return x


def _softplus(x: Tensor, beta: float = 1, threshold: float = 20) -> Tensor:
    scaled = _scale_tensor(x, beta)
    return torch.where(scaled > threshold, x, _scale_tensor(scaled.exp().log1p(), 1 / beta))


def _softplus_backward(grad: Tensor, x: Tensor, beta: float, threshold: float) -> Tensor:
    scaled = _scale_tensor(x, beta)
    return torch.where(scaled > threshold, grad, grad * scaled.sigmoid())


def _nll_loss_forward(log_probs: Tensor, target: Tensor, weight: Any, reduction: int, ignore_index: int) -> Any:
    """Only the unweighted, unreduced form. An ignored target is out of range, which sends the batch to PyTorch."""
    if weight is not None or reduction or ignore_index >= 0:
        return NotImplemented
    return -log_probs.gather(-1, target.unsqueeze(-1)).squeeze(-1), torch.zeros(())


def _nll_loss_backward(grad: Tensor, log_probs: Tensor, target: Tensor, weight: Any, reduction: int, *_: Any) -> Any:
    if weight is not None or reduction:
        return NotImplemented
    return torch.where(make_positions(log_probs, -1) == target.unsqueeze(-1), -grad.unsqueeze(-1), 0)


def _binary_cross_entropy_with_logits(
    x: Tensor, target: Tensor, weight: Any = None, pos_weight: Any = None, reduction: int = 1
) -> Any:
    if weight is not None or pos_weight is not None or reduction:
        return NotImplemented
    return (1 - target) * x - aten.log_sigmoid_forward(x)[0]


def _gelu(x: Tensor, approximate: str = "none") -> Any:
    return x * _compute_normal_cdf(x) if approximate == "none" else NotImplemented


def _gelu_backward(grad: Tensor, x: Tensor, approximate: str = "none") -> Any:
    if approximate != "none":
        return NotImplemented
    return grad * (_compute_normal_cdf(x) + x * (x * x * -0.5).exp() * (2 * math.pi) ** -0.5)


def _compute_normal_cdf(x: Tensor) -> Any:
    return 0.5 + 0.5 * (x * 0.5**0.5).erf()


def _weight_norm_backward(grad: Tensor, v: Tensor, g: Tensor, norms: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """Return the gradients of `v` and `g` for the weight `v * g / norms`."""
    grad_g = (grad * (v / norms)).sum([axis for axis in range(v.dim()) if axis != dim], True)
    return grad * (g / norms) - grad_g * (v * g / norms**2), grad_g


DECOMPOSITIONS: dict[str, Callable[..., Any]] = {
    # Constructors
    **dict.fromkeys(["zeros", "empty"], lambda shape, dtype=None, **_: torch.full(shape, 0.0, dtype=dtype)),
    "ones": lambda shape, dtype=None, **_: torch.full(shape, 1.0, dtype=dtype),
    "scalar_tensor": lambda value, dtype=None, **_: torch.full((), value, dtype=dtype or torch.float32),
    **dict.fromkeys(["zeros_like", "empty_like", "new_zeros", "new_empty", "zero"], partial(_make_full, 0)),
    **dict.fromkeys(["ones_like", "new_ones"], partial(_make_full, 1)),
    "new_empty_strided": lambda x, shape, strides, **options: _make_full(0, x, shape, **options),
    "full_like": lambda x, value, **options: _make_full(value, x, **options),
    "new_full": lambda x, shape, value, **options: _make_full(value, x, shape, **options),
    "fill": lambda x, value: value.to(x.dtype).expand(x.shape) if isinstance(value, Tensor) else _make_full(value, x),
    "copy": lambda x, source, *_: source.to(x.dtype).expand(x.shape),
    "eye": lambda n, m=None, dtype=None, **_: (torch.arange(n)[:, None] == torch.arange(m or n)).to(
        dtype or torch.float32
    ),
    # Data movement
    "t": lambda x: _transpose(x, 0, -1),
    "transpose": _transpose,
    "slice": _slice,
    "select": lambda x, dim, index: x.narrow(dim, index, 1).squeeze(dim),
    **dict.fromkeys(["split", "split_with_sizes", "unsafe_split", "unsafe_split_with_sizes"], _split),
    "unbind": lambda x, dim=0: [x.select(dim, index) for index in range(x.shape[dim])],
    "cat": _cat,
    "stack": lambda parts, dim=0: torch.cat([part.unsqueeze(dim) for part in parts], dim),
    "slice_scatter": _slice_scatter,
    "select_scatter": _select_scatter,
    "slice_backward": lambda grad, shape, *location: _slice_scatter(grad.new_zeros(shape), grad, *location),
    "select_backward": lambda grad, shape, *location: _select_scatter(grad.new_zeros(shape), grad, *location),
    "constant_pad_nd": _pad,
    "roll": _roll,
    **INDEXING,
    # Products and sums
    "mm": lambda left, right: torch.bmm(left[None], right[None])[0],
    "mv": lambda matrix, vector: matrix.mm(vector[:, None])[:, 0],
    "dot": lambda left, right: (left * right).sum(),
    **dict.fromkeys(["addmm", "baddbmm", "addmv"], _addmm),
    "mean": _mean,
    "var": _var,
    "var_mean": lambda x, dim=None, correction=None, keepdim=False: (
        _var(x, dim, correction, keepdim),
        _mean(x, dim, keepdim),
    ),
    "any": lambda x, dim=None, keepdim=False: (x != 0).sum(dim, keepdim) > 0,
    "all": lambda x, dim=None, keepdim=False: (x == 0).sum(dim, keepdim) == 0,
    "_softmax": _softmax,
    "_log_softmax": _log_softmax,
    "_softmax_backward_data": lambda grad, y, dim, _: y * (grad - (grad * y).sum(dim, True)),
    "_log_softmax_backward_data": lambda grad, y, dim, _: grad - y.exp() * grad.sum(dim, True),
    "_weight_norm_interface_backward": _weight_norm_backward,
    # Losses
    "nll_loss_forward": _nll_loss_forward,
    "nll_loss_backward": _nll_loss_backward,
    "binary_cross_entropy_with_logits": _binary_cross_entropy_with_logits,
    # Pointwise
    "add": lambda x, y, alpha=1: NotImplemented if alpha == 1 else _add_scaled(x, y, alpha),
    "sub": lambda x, y, alpha=1: NotImplemented if alpha == 1 else _add_scaled(x, y, -alpha),
    "rsub": lambda x, y, alpha=1: -_scale_tensor(x, alpha) + y,
    "div": _div,
    "addcmul": lambda x, y, z, value=1: _add_scaled(x, y * z, value),
    "addcdiv": lambda x, y, z, value=1: _add_scaled(x, y / z, value),
    "lerp": lambda start, end, weight: start + weight * (end - start),
    "pow": _pow,
    "clamp": _clamp,
    "clamp_min": _clamp,
    "clamp_max": lambda x, maximum: _clamp(x, None, maximum),
    "relu": lambda x: _clamp(x, 0),
    "masked_fill": lambda x, mask, value: torch.where(mask, value, x).to(x.dtype),
    "isnan": lambda x: x != x,
    "_neg_view": torch.neg,
    "softplus": _softplus,
    "gelu": _gelu,
    "gelu_backward": _gelu_backward,
    "silu": lambda x: x * x.sigmoid(),
    "log_sigmoid_forward": lambda x: (_clamp(x, None, 0) - (-x.abs()).exp().log1p(), x),
    "sigmoid_backward": lambda grad, y: grad * (1 - y) * y,
    "tanh_backward": lambda grad, y: grad * (1 - y * y),
    "softplus_backward": _softplus_backward,
    "silu_backward": lambda grad, x: grad * x.sigmoid() * (1 + x * (1 - x.sigmoid())),
    "log_sigmoid_backward": lambda grad, x, _: grad * (-x).sigmoid(),
    "threshold_backward": lambda grad, x, threshold: torch.where(x <= threshold, 0, grad),
}
