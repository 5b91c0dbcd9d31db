"""Traversal of states: tensors in nested tuples, lists, dicts and dataclasses."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor

from rnnbench.compiler.torch_internals import pytree

KeyPath = tuple[Any, ...]
"""The field names, keys and indices that lead to a substate."""


def get_children(state: Any) -> dict[Any, Any] | None:
    """Return the direct children of `state` by field name, key or index, or None for a leaf."""
    if isinstance(state, Tensor):
        return None
    if isinstance(state, tuple | list):
        return dict(zip(getattr(state, "_fields", range(len(state))), state, strict=True))
    if isinstance(state, dict):
        return dict(state)
    if dataclasses.is_dataclass(state):
        fields = {field.name: getattr(state, field.name) for field in dataclasses.fields(state)}
        return fields | getattr(state, "__dict__", {})
    parts, structure = pytree.tree_flatten(state)  # a deque, or a class that is registered with PyTorch
    return None if structure.is_leaf() else dict(enumerate(parts))


def _rebuild_node(state: Any, parts: dict[Any, Any]) -> Any:
    if isinstance(state, tuple | list):
        return type(state)(*parts.values()) if hasattr(state, "_fields") else type(state)(parts.values())
    if not isinstance(state, dict) and not dataclasses.is_dataclass(state):
        return pytree.tree_unflatten(parts.values(), pytree.tree_structure(state))
    rebuilt: Any = copy.copy(state)
    if isinstance(state, dict):
        rebuilt.update(parts)
    else:
        for name, part in parts.items():
            object.__setattr__(rebuilt, name, part)  # it may be frozen
    return rebuilt


def iter_substates(state: Any, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    """Yield (path, substate) for `state` and all its descendants, in pre-order."""
    yield path, state
    for key, part in (get_children(state) or {}).items():
        yield from iter_substates(part, (*path, key))


def list_leaves(state: Any) -> list[Any]:
    parts = state if isinstance(state, tuple) else None if (named := get_children(state)) is None else named.values()
    if parts is None:
        return [state]
    return [leaf for part in parts for leaf in ([part] if isinstance(part, Tensor) else list_leaves(part))]


def tensors_in(state: Any) -> list[Tensor]:
    return [leaf for leaf in list_leaves(state) if isinstance(leaf, Tensor)]


def find_opaque_objects(state: Any) -> list[Any]:
    """Return the leaves of `state` that are not tensors or scalars, and so cannot be measured or carried."""
    return [leaf for leaf in list_leaves(state) if not isinstance(leaf, Tensor | int | float | str | None)]


def map_tensors(function: Callable[[Tensor], Tensor], state: Any) -> Any:
    if isinstance(state, Tensor):
        return function(state)
    if isinstance(state, tuple):  # fast path for the common case
        mapped = [map_tensors(function, part) for part in state]
        return type(state)(*mapped) if hasattr(state, "_fields") else type(state)(mapped)
    if (parts := get_children(state)) is None:
        return state
    return _rebuild_node(state, {key: map_tensors(function, part) for key, part in parts.items()})


def refill(state: Any, tensors: Iterator[Tensor]) -> Any:
    """Unflatten: return the structure of `state` with its tensors replaced, in order, by `tensors`."""
    return map_tensors(lambda _: next(tensors), state)


def strip_values(state: Any) -> Any:
    """Return the structure of `state` with empty tensors."""
    return map_tensors(lambda tensor: tensor.new_empty(0), state)


def reorder_keys(state: Any, template: Any) -> Any:
    """Return `state` with its dict keys in the order of `template`, so that both flatten in the same order."""
    if (parts := get_children(state)) is None or len(templates := get_children(template) or {}) != len(parts):
        return state
    if isinstance(state, dict) and parts.keys() == templates.keys():
        parts, state = {key: parts[key] for key in templates}, copy.copy(state)
        state.clear()
    return _rebuild_node(state, dict(zip(parts, map(reorder_keys, parts.values(), templates.values()), strict=True)))


def get_substate(state: Any, path: KeyPath) -> Any:
    for key in path:
        state = (get_children(state) or {})[key]
    return state


def replace_substate(state: Any, path: KeyPath, part: Any) -> Any:
    if not path:
        return part
    parts = get_children(state) or {}
    return _rebuild_node(state, parts | {path[0]: replace_substate(parts[path[0]], path[1:], part)})


def _describe_structure(state: Any) -> list[Any]:
    return [(path, type(part), getattr(part, "shape", None)) for path, part in iter_substates(state)]


def locate_substates(outer: Any, inner: Mapping[str, Any]) -> dict[str, KeyPath]:
    """Return the path in `outer` of each state of `inner`, whose keys are the cells' dotted attribute names.

    A substate is matched by name first, and otherwise by types and shapes, with ties resolved in order. Ambiguous cells
    are omitted.
    """
    parts = dict(iter_substates(outer))
    by_name = {".".join(map(str, path)): path for path in parts}
    state_paths = {name: by_name[name] for name in inner if name in by_name}
    layouts = {
        name: _describe_structure(state)
        for name, state in inner.items()
        if name not in state_paths and list_leaves(state)
    }
    matched_paths = list(state_paths.values())
    unmatched_paths = [path for path in parts if not any(path[: len(other)] == other for other in matched_paths)]
    for name, layout in layouts.items():
        cells = [other for other in layouts if layouts[other] == layout]
        paths = [path for path in unmatched_paths if _describe_structure(parts[path]) == layout]
        if len(paths) == len(cells):
            state_paths[name] = paths[cells.index(name)]
    return state_paths
