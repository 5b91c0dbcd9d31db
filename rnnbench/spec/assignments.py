"""A spec, a variant and an override are all lists of assignments, each a key path and a value."""

from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple

from rnnbench.errors import InputError
from rnnbench.origins import Origin, Text
from rnnbench.spec.text import MAX_DEPTH, make_repeated_key_error, parse_yaml

PARTS = ("model", "task")
VERBATIM_SECTIONS = ("labels", "published")
"""Their keys are display names, such as `my_cell.py:MyCell`, in which a dot is not a separator."""


class Assignment(NamedTuple):
    path: tuple[Text, ...]
    value: Any
    is_default: bool = False
    """Whether an existing value takes precedence."""

    @property
    def key(self) -> str:
        return ".".join(self.path)

    @property
    def replaces_part(self) -> bool:
        return self.key in PARTS

    def make_error(self, message: str) -> InputError:
        return InputError(f"{self.path[-1].origin}: {self.key}: {message}")


def split_key(key: Text) -> tuple[Text, ...]:
    if key.count(".") > MAX_DEPTH:
        raise InputError(f"{key.origin}: the key has {key.count('.')} dots; the maximum is {MAX_DEPTH}.")
    return tuple(Text(name.strip(), key.origin, key.explicit_type) for name in key.split("."))


def nest_keys(mapping: dict[Text, Any], verbatim: Collection[str] = ()) -> dict[Text, Any]:
    """Return `mapping` with dotted keys nested, except under `verbatim`, so that `train.lr` merges into `train`."""
    nested: dict[Text, Any] = {}
    for key, value in mapping.items():
        if key.endswith(".py") and isinstance(value, str):
            raise InputError(f"{key.origin}: write {key}:{value} with no space after the colon.")
        first, *rest = split_key(key)
        value = nest_keys(value) if isinstance(value, dict) and first not in verbatim else value
        for name in reversed(rest):
            value = {name: value}
        _merge_value(nested, first, value)
        if rest:
            next(name for name in nested if name == first).dotted_key = str(key)
    return nested


def _merge_value(mapping: dict[Text, Any], key: Text, value: Any) -> None:
    if key not in mapping:
        mapping[key] = value
    elif isinstance(value, dict) or isinstance(mapping[key], dict):
        mapping[key] = _copy_as_mapping(mapping[key])
        for inner_key, item in _copy_as_mapping(value).items():
            _merge_value(mapping[key], inner_key, item)
    else:
        raise make_repeated_key_error(key, mapping)


def _copy_as_mapping(value: Any) -> dict[Text, Any]:
    """Return a copy of `value` as a mapping. `lstm` is short for `{name: lstm}`."""
    if value is None or isinstance(value, dict):
        return dict(value or {})
    return {Text("name", value.origin if isinstance(value, Text) else Origin("the spec")): value}


def flatten_tree(mapping: dict[Text, Any], path: tuple[Text, ...] = ()) -> Iterator[Assignment]:
    """Yield an assignment under `path` for each leaf of `mapping`. A nested mapping with a `name` key is a leaf."""
    for key, value in mapping.items():
        if value and isinstance(value, dict) and "name" not in value:
            yield from flatten_tree(value, (*path, key))
        elif path or key not in ("train", "eval") or value not in (None, {}):  # skip an empty section
            yield Assignment((*path, key), value)


def build_assignments(path: tuple[Text, ...], value: Any) -> list[Assignment]:
    value = nest_keys(value) if isinstance(value, dict) and path[0] not in VERBATIM_SECTIONS else value
    return list(flatten_tree({path[-1]: value}, path[:-1]))


def apply_assignments(assignments: Iterable[Assignment]) -> dict[Text, Any]:
    """Return the tree of `assignments`. Model and task names are applied first, so options apply to the final ones."""
    tree: dict[Text, Any] = {}
    for path, value, is_default in sorted(assignments, key=lambda assignment: not assignment.replaces_part):
        node = tree
        for key in path[:-1]:
            node[key] = _copy_as_mapping(node.get(key))
            node = node[key]
        if not (is_default and path[-1] in node):
            node.pop(path[-1], None)  # replace the key too, because errors report its origin
            node[path[-1]] = value
    return tree


def is_axis(path: tuple[Text, ...]) -> bool:
    """Return whether a sweep reads a list at `path` as several values rather than one."""
    return path[0] not in ("eval", "seeds", "description")


def read_override(argument: str, as_axis: bool = False) -> tuple[tuple[Text, ...], list[Any]]:
    """Return the key path and values of `key=value`. If `as_axis`, commas outside brackets separate values."""
    origin = Origin(f"argument '{argument}'")
    key, equals, text = argument.partition("=")
    if not equals or not key.strip() or not text.strip():
        raise InputError(f"{origin}: an override is key=value, with no spaces, as in train.lr=1e-3.")
    path = split_key(Text(key, origin))
    if as_axis and is_axis(path):
        values = parse_yaml(f"[{text}]", origin)
        if not isinstance(values, list) or not values:
            raise InputError(f"{origin}: an axis is key=a,b,c, as in train.lr=1e-3,1e-2.")
        return path, values
    return path, [parse_yaml(text, origin)]
