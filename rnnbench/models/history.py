"""An append-only sequence of vectors, stored as one tensor that grows without being copied.

`torch.cat` would give the same values, but the backward pass would then keep a fresh copy of the history for every
step. Here all the histories of a sequence are views of one buffer, so each may be extended only once.
"""

from typing import Any

import torch
from torch import Tensor

from rnnbench.compiler.torch_internals import is_being_traced


def begin(first: Tensor, room: int) -> Tensor:
    """Return a (batch, 1, width) history of the (batch, width) row `first`, with capacity for `room` more rows."""
    return append(first.new_empty(room + 1, *first.shape).transpose(0, 1)[:, :0], first)


def append(history: Tensor, row: Tensor) -> Tensor:
    """Return the (batch, time, width) `history` extended by the (batch, width) `row`."""
    if is_being_traced():  # the compiled loop appends in place
        return torch.cat([history, row.unsqueeze(1)], dim=1)
    extended: Tensor = _Append.apply(history, row)  # type: ignore[no-untyped-call]
    return extended


class _Append(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, history: Tensor, row: Tensor) -> Tensor:
        batch, time, width = history.shape
        strides = (width, batch * width, 1)
        end = (history.storage_offset() + (time + 1) * batch * width) * history.element_size()
        if history.stride() != strides or end > history.untyped_storage().nbytes():
            history = history.new_empty(2 * time + 1, batch, width).transpose(0, 1)[:, :time].copy_(history)
        # `set_` shares the bytes but not the version counter, so earlier steps' saved views stay valid.
        extended = history.new_empty(0).set_(
            history.untyped_storage(), history.storage_offset(), (batch, time + 1, width), strides
        )
        extended[:, time] = row
        return extended

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        return gradient[:, :-1], gradient[:, -1].clone()  # a view of the last row would keep the whole gradient alive
