"""A trial's settings are its options under dotted keys. Configurations are labeled by the settings that differ."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from hashlib import sha256
from typing import Any, TypeVar

from rnnbench.formatting import format_value

Item = TypeVar("Item")
CODE = "code"
"""The key of the digest of a trial's plug-in files."""
INIT_FROM = "train.init_from"
NEW_WEIGHTS = "train.init_from.new_weights"
"""The input and read-out weights that are not loaded from a parent with another task."""
EMBEDDING = "model.embedding"
LR = "train.lr"
TUNE = "tune"
"""The learning rate in a tuned trial's settings. Its spec has the rate that was chosen."""
REVISION = "revision"
"""The suffix of a key that holds the revision of built-in code. Revision 1 has no key."""
EDITED = "edited"
"""The suffix of a key that holds the digest of a user's edits to built-in code."""
DIGITS = 12


def hash_json(value: Any) -> str:
    return sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:DIGITS]


def has_same_values(stored: Mapping[str, Any], requested: Mapping[str, Any]) -> bool:
    """Return whether `stored` and `requested` are equal in their shared keys. Later releases add keys."""
    return all(stored[key] == requested[key] for key in stored.keys() & requested.keys())


def flatten_keys(mapping: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return `mapping` with dotted keys under `prefix`. A part's `name` is stored under the part's own key."""
    items: dict[str, Any] = {}
    for key, value in mapping.items():
        path = prefix if key == "name" and prefix else f"{prefix}.{key}".lstrip(".")
        if isinstance(value, list | tuple) and value and all(isinstance(v, Mapping) and "name" in v for v in value):
            items[path] = [part["name"] for part in value]
            value = {str(index): part for index, part in enumerate(value)}
        items |= flatten_keys(value, path) if isinstance(value, Mapping) else {path: value}
    return items


def group_by_key(items: Iterable[Item], key: Callable[[Item], Any]) -> list[list[Item]]:
    """Return `items` grouped by the JSON value of `key`, in order of first appearance."""
    groups: dict[str, list[Item]] = {}
    for item in items:
        groups.setdefault(json.dumps(key(item), sort_keys=True), []).append(item)
    return list(groups.values())


def find_differing_keys(settings: Sequence[Mapping[str, Any]]) -> list[str]:
    """Return the keys whose values differ among the `settings` that have them.

    A missing key counts as a value for `train.init_from`, and for a revision or edit of the same part or option.
    """
    values: dict[str, set[str]] = {}
    for trial in settings:
        for key, value in ({INIT_FROM: None} | dict(trial)).items():
            values.setdefault(key, set()).add(json.dumps(value))
    keys = [key for key, distinct in values.items() if len(distinct) > 1 and not key.endswith((REVISION, EDITED))]
    keys += [key for key in values if key.endswith((REVISION, EDITED)) and _has_different_code(key, settings)]
    return sorted(keys, key=lambda key: (key not in ("model", "task"), key == CODE, key.partition(".")[0]))


def _has_different_code(key: str, settings: Sequence[Mapping[str, Any]]) -> bool:
    owner = key.rpartition(".")[0]
    groups = group_by_key(settings, lambda trial: trial.get(owner))
    return any(len(group_by_key(group, lambda trial: trial.get(key))) > 1 for group in groups)


def format_settings(settings: Mapping[str, Any], keys: Sequence[str]) -> list[str]:
    """Return `key=value` text for `keys`. A key keeps its section prefix only if its suffix is ambiguous."""
    suffixes = [key.partition(".")[2] or key for key in keys]
    names = {key: suffix if suffixes.count(suffix) == 1 else key for key, suffix in zip(keys, suffixes, strict=True)}
    return [
        ("" if key in ("model", "task") else f"{names[key]}=") + format_value(settings[key])
        for key in keys
        if key in settings
    ]


def _find_distinguishing_keys(settings: Sequence[Mapping[str, Any]]) -> list[str]:
    """Return the differing keys of `settings`, excluding each that is redundant given the preceding keys."""
    keys: list[str] = []
    group_count = 1
    for key in find_differing_keys(settings):
        if (new_count := len(group_by_key(settings, lambda trial: [trial.get(k) for k in (*keys, key)]))) > group_count:  # noqa: B023
            keys, group_count = [*keys, key], new_count
    return keys


def build_labels(names: Sequence[str], settings: Sequence[Mapping[str, Any]]) -> list[str]:
    """Return each of `names`, followed by the `settings` that distinguish it from others of that name."""
    full_names = list(names)
    for indices in group_by_key(range(len(names)), names.__getitem__):
        keys = _find_distinguishing_keys([settings[index] for index in indices])
        for index in indices:
            full_names[index] = " ".join(dict.fromkeys([names[index], *format_settings(settings[index], keys)]))
    return full_names
