"""Every private PyTorch API that rnnbench uses. `tests/compiler/test_torch_internals.py` names one that changes."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch._decomp import decomposition_table as decomposition_table
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._python_dispatch import is_in_torch_dispatch_mode as is_being_traced

__all__ = ["decomposition_table", "is_being_traced", "pytree"]

foreach_copy_, foreach_mul_, foreach_norm = torch._foreach_copy_, torch._foreach_mul_, torch._foreach_norm
fused_adam_, fused_adamw_ = torch._fused_adam_, torch._fused_adamw_
EXTENSION_PATH = torch._C.__file__
"""The shared library that links PyTorch's OpenMP runtime."""


class DispatchMode(TorchDispatchMode):
    """A dispatch mode that runs each operation unchanged, unless a subclass overrides `__torch_dispatch__`."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # skipping Dynamo imports it, which takes a second

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return op(*args, **kwargs or {})


def is_mutating(op: Any) -> bool:
    """Return whether the ATen operation `op` writes to an argument."""
    return bool(op._schema.is_mutable)


def get_version(tensor: Tensor) -> int:
    """Return the count of in-place changes to `tensor`."""
    return tensor._version


def has_aliases(tensor: Tensor) -> bool:
    """Return whether another tensor shares the storage of `tensor`."""
    storage = tensor.untyped_storage()
    return bool(torch._C._storage_Use_Count(storage._cdata) > 2)  # `tensor` and `storage` are two


def has_gradient_hook(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks)


def iter_forward_hooks(module: nn.Module) -> Iterator[Callable[..., Any]]:
    """Yield the forward hooks and pre-hooks of `module` itself, without those of its children."""
    yield from module._forward_pre_hooks.values()
    yield from module._forward_hooks.values()


def has_hooks(module: nn.Module) -> bool:
    """Return whether a call of `module` runs a forward or backward hook, its own or a global one."""
    has_own = module._forward_pre_hooks or module._forward_hooks or module._backward_pre_hooks or module._backward_hooks
    return bool(has_own or nn.modules.module._has_any_global_hook())


def is_transform_active() -> bool:
    """Return whether a `torch.func` transform or forward-mode differentiation is in progress."""
    return torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0


def is_dynamo_loaded() -> bool:
    """Return whether `torch.compile` can be in use. It imports nothing."""
    return "torch._dynamo" in sys.modules


@contextmanager
def suspend_saved_tensor_hooks() -> Iterator[None]:
    """Context manager that removes the hooks of an enclosing `torch.utils.checkpoint` or `saved_tensors_hooks`."""
    autograd, suspended = torch._C._autograd, []
    while hooks := autograd._top_saved_tensors_default_hooks(True):
        autograd._pop_saved_tensors_default_hooks()
        suspended.append(hooks)
    try:
        yield
    finally:
        for hooks in reversed(suspended):
            autograd._push_saved_tensors_default_hooks(*hooks)
