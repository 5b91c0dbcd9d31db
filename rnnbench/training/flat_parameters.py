"""One buffer for all gradients, and one for all weights, so that clipping and Adam are one call each."""

from collections.abc import Iterable
from functools import partial
from itertools import accumulate
from typing import Any, TypeGuard

import torch
from torch import Tensor

from rnnbench.compiler import torch_internals
from rnnbench.compiler.frontend.complex_numbers import as_real
from rnnbench.training.optimizers import EPS, FunctionalOptimizer

ALIGNMENT = 16
"""Each parameter starts at a multiple of this many floats, which is a cache line."""


class FlatParameters:
    """A flat gradient for the trainable `parameters`, in their order. `offsets` and the views are keyed by id."""

    def __init__(self, parameters: Iterable[Tensor]) -> None:
        self.parameters = [parameter for parameter in parameters if parameter.requires_grad]
        sizes = (-(-as_real(parameter).numel() // ALIGNMENT) * ALIGNMENT for parameter in self.parameters)
        *starts, size = accumulate(sizes, initial=0)
        self.offsets = dict(zip(map(id, self.parameters), starts, strict=True))
        self.gradient = torch.zeros(size)
        self.gradient_views = self.split_buffer(self.gradient)
        self.is_assigned = self.has_all_gradients = False
        """Whether the parameters' gradients are their views, and whether none of them is None."""
        self.is_owned = False
        """Whether only `FlatAdam` steps the parameters. Another optimizer may replace their `data` or `grad`."""
        self.zero_gradient = partial(self.gradient.numpy().fill, 0)
        self.values: list[Tensor] = []
        """Each parameter's data at the address that compiled code reads, once that is fixed."""

    def restore_addresses(self) -> None:
        """Move back any parameter whose `data` an optimizer has replaced."""
        if self.is_owned:
            return
        self.values = self.values or [parameter.data for parameter in self.parameters]
        for parameter, value in zip(self.parameters, self.values, strict=True):
            if parameter.data_ptr() != value.data_ptr():
                parameter.data = value.copy_(parameter.data)

    def split_buffer(self, buffer: Tensor) -> dict[int, Tensor]:
        """Return each parameter's view of the flat `buffer`."""
        return {
            id(parameter): buffer[offset:].view(parameter.dtype)[: parameter.numel()].view(parameter.shape)
            for parameter, offset in zip(self.parameters, self.offsets.values(), strict=True)
        }

    def add_gradients(self, gradients: Iterable[Tensor | None]) -> frozenset[int]:
        """Add `gradients`, one for each parameter, and return the ids of the parameters whose gradient is not None."""
        added = {key: gradient for key, gradient in zip(self.offsets, gradients, strict=True) if gradient is not None}
        for key, gradient in added.items():
            self.gradient_views[key].add_(gradient)
        return frozenset(added)

    def assign_gradients(self, reached: frozenset[int]) -> None:
        """Set `grad` to its view for the parameters whose ids are in `reached`, and to None for the others."""
        if self.is_owned and self.has_all_gradients and reached >= self.offsets.keys():
            return
        self.is_assigned = self.has_all_gradients = True
        for parameter, (key, view) in zip(self.parameters, self.gradient_views.items(), strict=True):
            if key not in reached:
                parameter.grad, self.has_all_gradients = None, False
            elif parameter.grad is not view:
                parameter.grad = view


class FlatAdam:
    """Steps a fused Adam or AdamW `optimizer` on flat buffers, of which its parameters and its state become views.

    `flat` must list the parameters in the optimizer's order. The optimizer's own `step` stays valid.
    """

    def __init__(self, optimizer: FunctionalOptimizer, flat: FlatParameters) -> None:
        self.optimizer, self.flat, flat.is_owned = optimizer, flat, True
        values, *moments = (torch.zeros_like(flat.gradient) for _ in range(3))
        self._steps = torch.zeros(len(flat.parameters))
        self._step_counts = self._steps.numpy()
        value_views, first_views, second_views = map(flat.split_buffer, (values, *moments))
        indices = {id(parameter): index for index, parameter in enumerate(optimizer.parameters)}
        for parameter, step in zip(flat.parameters, self._steps, strict=True):
            key = id(parameter)
            parameter.data = value_views[key].copy_(parameter.detach())
            optimizer.state[indices[key]] = {"step": step, "exp_avg": first_views[key], "exp_avg_sq": second_views[key]}
        self._groups: list[tuple[dict[str, Any], list[Any]]] = []
        for group in optimizer.param_groups:
            if members := [parameter for parameter in group["params"] if parameter.requires_grad]:
                span = slice(flat.offsets[id(members[0])], flat.offsets[id(members[-1])] + members[-1].numel())
                buffers = [[buffer[span]] for buffer in (values, flat.gradient, *moments)]
                self._groups.append((group, [*buffers, [], [self._steps[0]]]))

    @staticmethod
    def supports_optimizer(optimizer: object) -> TypeGuard[FunctionalOptimizer]:
        """Return whether `optimizer` is a fused Adam, none of whose parameters another tensor aliases."""
        is_adam = isinstance(optimizer, FunctionalOptimizer) and optimizer.fused
        return is_adam and not any(map(torch_internals.has_aliases, optimizer.parameters))  # type: ignore[attr-defined]

    def step(self) -> None:
        optimizer, counts = self.optimizer, self._step_counts
        if not self.flat.has_all_gradients or len(set(counts.data)) > 1:
            optimizer.step()
            return
        counts += 1
        kernel = torch_internals.fused_adamw_ if optimizer.name == "adamw" else torch_internals.fused_adam_
        for group, tensors in self._groups:
            kernel(
                *tensors,
                lr=group["lr"],
                beta1=optimizer.train.momentum,
                beta2=optimizer.train.smoothing,
                weight_decay=group["weight_decay"],
                eps=EPS,
                amsgrad=False,
                maximize=False,
            )
