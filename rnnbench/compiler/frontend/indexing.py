"""Decompositions of indexing and sorting into gather, scatter, comparisons and reductions."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from rnnbench.compiler.errors import Unsupported

MAX_ITERATED_TOP_K = 8
"""Up to this k, top-k takes k maxima, which is cheaper than ranking every element."""


def make_positions(x: Tensor, dim: int) -> Tensor:
    """Return 0, 1, 2 and so on along `dim`, in a shape that broadcasts with `x`."""
    return torch.arange(x.shape[dim]).view(-1, *[1] * (x.dim() - 1 - dim % x.dim()))


def _expand_index(index: Tensor, x: Tensor, dim: int) -> Tensor:
    """Return `index`, a list of indices into `dim` of `x`, in the shape that gather and scatter take."""
    dim %= x.dim()
    return index.reshape(-1, *[1] * (x.dim() - 1 - dim)).expand(*x.shape[:dim], -1, *x.shape[dim + 1 :])


def _flatten_advanced_index(x: Tensor, indices: Sequence[Tensor | None]) -> tuple[list[int], Tensor, Tensor, int]:
    """Express `x[indices]` as a selection of rows.

    Return the permutation that moves the indexed axes first, `x` with those axes merged, the row indices, and the axis
    of the result at which PyTorch inserts the indices' axes.
    """
    index_by_axis = {dim: index for dim, index in enumerate(indices) if index is not None}
    if any(index.dtype == torch.bool for index in index_by_axis.values()):
        raise Unsupported("it indexes with a mask; use torch.where")
    order = [*index_by_axis, *(dim for dim in range(x.dim()) if dim not in index_by_axis)]
    rows: Any = 0
    for dim, index in index_by_axis.items():
        wrapped = torch.where(index < 0, index + x.shape[dim], index)
        in_range = (wrapped >= 0) & (wrapped < x.shape[dim]) & (rows >= 0)
        rows = torch.where(in_range, rows * x.shape[dim] + wrapped, -1)
    adjacent = max(index_by_axis) - min(index_by_axis) == len(index_by_axis) - 1
    return order, x.permute(order).flatten(0, len(index_by_axis) - 1), rows, min(index_by_axis) if adjacent else 0


def _index(x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    _, table, rows, result_axis = _flatten_advanced_index(x, indices)
    selected = table.index_select(0, rows.flatten()).view((*rows.shape, *table.shape[1:]))
    return selected.movedim(list(range(rows.dim())), list(range(result_axis, result_axis + rows.dim())))


def _index_put(
    x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool = False, *_: Any
) -> Tensor:
    order, table, rows, result_axis = _flatten_advanced_index(x, indices)
    values = values.expand((*table.shape[1 : 1 + result_axis], *rows.shape, *table.shape[1 + result_axis :]))
    values = values.movedim(list(range(result_axis, result_axis + rows.dim())), list(range(rows.dim())))
    scatter = torch.scatter_add if accumulate else torch.scatter
    table = scatter(table, 0, _expand_index(rows, table, 0), values.reshape(-1, *table.shape[1:]))
    return table.view(x.permute(order).shape).permute([order.index(dim) for dim in range(x.dim())])


def _scatter(x: Tensor, dim: int, index: Tensor, source: Any, reduce: str | None = None) -> Any:
    if reduce:
        raise Unsupported(f"it calls scatter with reduce='{reduce}'")
    return NotImplemented if isinstance(source, Tensor) else x.scatter(dim, index, x.new_full(index.shape, source))


def _embedding_backward(grad: Tensor, index: Tensor, count: int, padding: int, by_frequency: bool) -> Any:
    if by_frequency:
        return NotImplemented
    rows = torch.where((index == padding).unsqueeze(-1), 0, grad).reshape(-1, grad.shape[-1])
    return rows.new_zeros(count, rows.shape[1]).index_add(0, index.flatten(), rows)


def _find_first_true(mask: Tensor, dim: int, keepdim: bool) -> Tensor:
    return torch.where(mask, make_positions(mask, dim), mask.shape[dim]).amin(dim, keepdim)


def _find_extreme_index(reduction: Any, x: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    if dim is None:
        return _find_extreme_index(reduction, x.flatten(), 0).view([1] * x.dim() if keepdim else [])
    return _find_first_true((x == reduction(x, dim, True)) | (x != x), dim, keepdim)


def _reduce_with_index(reduction: Any, x: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    return (
        reduction(x) if dim is None else (reduction(x, dim, keepdim), _find_extreme_index(reduction, x, dim, keepdim))
    )


def _sort(x: Tensor, dim: int = -1, descending: bool = False, stable: Any = True) -> tuple[Tensor, Tensor]:
    """Sort stably, with NaN as the largest value. An element's rank is the count of elements that precede it."""
    x = x.movedim(dim, -1)
    element, other = x.unsqueeze(-1), x.unsqueeze(-2)
    small, large = (element, other) if descending else (other, element)
    less = (small < large) | ((large != large) & (small == small))
    tied = (element == other) | ((element != element) & (other != other))
    rank = (less | (tied & (make_positions(less, -1) < make_positions(less, -2)))).float().sum(-1).long()
    order = torch.zeros_like(rank).scatter(-1, rank, make_positions(x, -1).expand(x.shape))
    return x.gather(-1, order).movedim(-1, dim), order.movedim(-1, dim)


def _topk(x: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> tuple[Tensor, Tensor]:
    if k > MAX_ITERATED_TOP_K or not largest or not x.is_floating_point():
        values, order = _sort(x, dim, largest)
        return values.narrow(dim, 0, k), order.narrow(dim, 0, k)
    is_available, selected = torch.ones_like(x, dtype=torch.bool), []
    for _ in range(k):
        remaining = torch.where(is_available, x, -math.inf)
        selected.append(
            _find_first_true(
                is_available & ((remaining == remaining.amax(dim, True)) | (remaining != remaining)), dim, True
            )
        )
        is_available = is_available & (make_positions(x, dim) != selected[-1])
    order = torch.cat(selected, dim)
    return x.gather(dim, order), order


def _compute_strided_offsets(shape: Sequence[int], strides: Sequence[int], offset: int | None = None) -> Tensor:
    """Return the offset of each element of a strided view in its contiguous base."""
    offsets = torch.full((), offset or 0)
    for size, stride in zip(shape, strides, strict=True):
        offsets = offsets.unsqueeze(-1) + stride * torch.arange(size)
    return offsets.flatten()


def _diagonal_scatter(x: Tensor, part: Tensor, *location: int) -> Tensor:
    offsets = torch.arange(x.numel()).view(x.shape).diagonal(*location)
    return x.flatten().scatter(0, offsets.flatten(), part.flatten()).view(x.shape)


INDEXING: dict[str, Callable[..., Any]] = {
    "as_strided": lambda x, shape, *location: (
        x.flatten().gather(0, _compute_strided_offsets(shape, *location)).view(shape)
    ),
    "as_strided_scatter": lambda x, part, *location: (
        x.flatten().scatter(0, _compute_strided_offsets(*location), part.flatten()).view(x.shape)
    ),
    "diagonal_scatter": _diagonal_scatter,
    "index_select": lambda x, dim, index: x.gather(dim, _expand_index(index, x, dim)),
    "index_add": lambda x, dim, index, rows, alpha=1: x.scatter_add(
        dim, _expand_index(index, x, dim), rows if alpha == 1 else alpha * rows
    ),
    **dict.fromkeys(["index", "_unsafe_index"], _index),
    **dict.fromkeys(["index_put", "_index_put_impl", "_unsafe_index_put"], _index_put),
    "scatter": _scatter,
    "embedding": lambda table, index, *_: table.index_select(0, index.flatten()).view(*index.shape, -1),
    "embedding_dense_backward": _embedding_backward,
    "argmax": partial(_find_extreme_index, torch.amax),
    "argmin": partial(_find_extreme_index, torch.amin),
    "max": partial(_reduce_with_index, torch.amax),
    "min": partial(_reduce_with_index, torch.amin),
    "sort": _sort,
    "topk": _topk,
}
