"""Infer the types of a spec's scalars, and convert option values to the form in which they are stored."""

import json
import math
from collections.abc import Collection, Iterable
from contextlib import suppress
from typing import Any

from rnnbench.origins import Text

NON_FINITE = {".inf": math.inf, "-.inf": -math.inf, ".nan": math.nan}
"""YAML's spellings. Stored specs use these strings too, because JSON has no non-finite numbers."""
BOOLEANS = {"true": True, "false": False}


def infer_scalar(text: str) -> bool | int | float | str:
    """Return the boolean or number that `text` denotes, or else the string. Quoted text is always a string."""
    explicit_type = text.explicit_type if isinstance(text, Text) else None
    if explicit_type is str:
        return str(text)
    word = text.lower()
    if word in BOOLEANS:
        return BOOLEANS[word]
    if word.removeprefix("+") in NON_FINITE:
        return NON_FINITE[word.removeprefix("+")]
    if explicit_type is not float:
        with suppress(ValueError):
            return int(text)
    with suppress(ValueError):
        if math.isfinite(number := float(text)) or word.lstrip("+-").isalpha():  # 3e563 overflows, and is no infinity
            return number
    return str(text)


def validate_mapping_keys(keys: Iterable[Any], key_types: Collection[Any] = (Any,)) -> None:
    """Raise ValueError for a mapping key that would not round-trip through a stored spec's JSON.

    `key_types` are the members of the keys' annotation.
    """
    for key in (key for key in keys if isinstance(key, Text)):
        if key.dotted_key:
            raise ValueError(
                f"the key '{key.dotted_key}' contains '.', which separates nested keys in a spec. "
                "Use a key without a dot, or write nested mappings, as in {a: {b: 1}}."
            )
        key_type = type(infer_scalar(key))
        if key_type is not str and (Any in key_types or object in key_types or {str, key_type} <= set(key_types)):
            raise ValueError(
                f"the key {key} has type {key_type.__name__}, but would be stored and passed on as a string. "
                f"Quote it, as '{key}', or annotate the option as dict[{key_type.__name__}, ...] in an Options class."
            )


def canonicalize_dump(json_value: Any, python_value: Any) -> Any:
    """Return `json_value` with sets sorted and non-finite floats as strings.

    The arguments are pydantic's dumps of one value in its two modes. Only `python_value` shows which lists were sets.
    """
    if isinstance(json_value, float) and not math.isfinite(json_value):
        return next(word for word, number in NON_FINITE.items() if repr(number) == repr(json_value))
    if isinstance(json_value, dict):
        aligned = isinstance(python_value, dict) and len(python_value) == len(json_value)
        python_items = python_value.values() if aligned else json_value.values()
        return dict(zip(json_value, map(canonicalize_dump, json_value.values(), python_items), strict=True))
    if isinstance(json_value, list):
        if isinstance(python_value, set | frozenset):
            nested_sets = all(isinstance(item, frozenset) for item in python_value)
            items = (canonicalize_dump(item, python_value if nested_sets else item) for item in json_value)
            return sorted(items, key=_get_sort_key)
        aligned = isinstance(python_value, list | tuple) and len(python_value) == len(json_value)
        return list(map(canonicalize_dump, json_value, python_value if aligned else json_value))
    return json_value


def _get_sort_key(item: Any) -> tuple[float, str]:
    return (item, "") if isinstance(item, int | float) else (math.inf, json.dumps(item, sort_keys=True))
