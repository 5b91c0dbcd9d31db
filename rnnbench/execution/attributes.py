"""The Python attributes of a cell. A trace treats all of them as constants, except the values of tensors."""

import copy
import pickle
import random
from collections import deque
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache, cached_property
from types import ModuleType
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn

from rnnbench.compiler.torch_internals import get_version

MODULE_BOOKKEEPING = vars(nn.Module()).keys() - {"training", "_parameters", "_buffers", "_modules"}
GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)
SCALARS = (int, float, str, complex, type(None), np.generic, torch.device)
COLLECTIONS = (list, tuple, set, deque)


@cache
def _list_ignored_attributes(cls: type) -> set[str]:
    """Return the attributes of PyTorch's bookkeeping, and the cached properties that `cls` inherits from rnnbench."""
    members = (item for base in cls.__mro__ if base.__module__.startswith("rnnbench.") for item in vars(base).items())
    return MODULE_BOOKKEEPING | {name for name, member in members if isinstance(member, cached_property)}


def _fingerprint_value(value: Any, objects: dict[int, Any], keys: list[Hashable], opens_objects: bool = True) -> None:
    """Add `value` and its contents to `objects` and `keys`. Of plain objects, only the outermost one is opened."""
    if isinstance(value, SCALARS):
        keys.append(value)
        return
    if id(value) in objects:
        keys.append(id(value))
        return
    objects[id(value)] = value
    children: Iterable[Any] = ()
    if isinstance(value, dict):
        keys.append(tuple(value))
        children = value.values()
    elif isinstance(value, COLLECTIONS):
        keys.append(len(value))
        children = value
    elif isinstance(value, nn.Module):
        keys.append(id(value))
        ignored = _list_ignored_attributes(cast(type, type(value)))
        children = [child for name, child in vars(value).items() if name not in ignored]
    elif isinstance(value, Tensor):
        keys.append((id(value), value.shape, value.dtype, value.requires_grad))
    elif isinstance(value, np.ndarray):
        keys.append((value.shape, value.tobytes()))
    else:
        keys.append(id(value))
        if opens_objects and hasattr(value, "__dict__") and not isinstance(value, type | ModuleType):
            children, opens_objects = [vars(value)], False
    for child in children:
        _fingerprint_value(child, objects, keys, opens_objects)


class AttributeFingerprint:
    """A snapshot of the attributes of `cell`. Cells with equal fingerprints can share a trace."""

    def __init__(self, cell: nn.Module) -> None:
        objects: dict[int, Any] = {}
        keys: list[Hashable] = []
        _fingerprint_value(cell, objects, keys)
        self.objects = list(objects.values())  # the references prevent reuse of the ids
        self._keys = tuple(keys)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, AttributeFingerprint) and self._keys == other._keys

    def __hash__(self) -> int:
        return hash(self._keys)


def snapshot_side_effects(cell: nn.Module) -> tuple[Any, ...]:
    """Return a value that changes when `cell` is mutated, or when a generator other than torch's global one is used."""
    fingerprint = AttributeFingerprint(cell)
    versions = [get_version(value) for value in fingerprint.objects if isinstance(value, Tensor)]
    generators = [value for value in fingerprint.objects if isinstance(value, GENERATORS)]
    return fingerprint, versions, pickle.dumps([random.getstate(), np.random.get_state(), *generators])


@contextmanager
def preserve_attributes(cell: nn.Module) -> Iterator[None]:
    """Context manager that restores the attributes of `cell`, and the contents of its containers and buffers."""
    objects = AttributeFingerprint(cell).objects
    containers: list[Any] = [vars(value) for value in objects if isinstance(value, nn.Module)]
    containers += [value for value in objects if isinstance(value, dict | list | set | deque | np.ndarray)]
    tensors = (value for value in objects if isinstance(value, Tensor) and value.layout == torch.strided)
    buffers = [tensor for tensor in tensors if not isinstance(tensor, nn.Parameter)]
    saved = [(value, copy.copy(value)) for value in containers] + [(value, value.detach().clone()) for value in buffers]
    try:
        yield
    finally:
        for container, contents in saved:
            _restore_contents(container, contents)


def _restore_contents(container: Any, contents: Any) -> None:
    if isinstance(container, Tensor):
        if not torch.equal(container, contents):  # an expanded tensor cannot be written
            container.data.copy_(contents)
    elif isinstance(container, np.ndarray):
        if not np.array_equal(container, contents):
            np.copyto(container, contents)
    elif isinstance(container, dict):
        for key in container.keys() - contents.keys():
            del container[key]
        container.update(contents)
    else:
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(contents)
