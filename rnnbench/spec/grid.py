"""Expand a spec and its overrides into the points of its grid, each a list of assignments."""

import math
from collections.abc import Sequence
from itertools import chain, product
from typing import Any, NamedTuple

from rnnbench.errors import InputError
from rnnbench.options import normalize_name
from rnnbench.origins import Origin, Text
from rnnbench.spec.assignments import (
    VERBATIM_SECTIONS,
    Assignment,
    build_assignments,
    flatten_tree,
    nest_keys,
    split_key,
)
from rnnbench.spec.schema import MAX_TRIALS

Override = tuple[tuple[Text, ...], list[Any]]
"""A path, with one value or, for an axis, several."""


class AxisValue(NamedTuple):
    assignments: list[Assignment]
    variant: str | None = None


class GridPoint(NamedTuple):
    assignments: list[Assignment]
    variant: str | None
    swept: list[str]
    """The keys that are axes."""


def expand_grid(spec: Any, origin: Origin, overrides: Sequence[Override]) -> list[GridPoint]:
    if not isinstance(spec, dict):
        problem = "the spec is empty" if spec is None else "a spec is a mapping of keys to values"
        raise InputError(f"{origin}: {problem}. The smallest has two lines, 'model: ntm' and 'task: copy'.")
    sections = {str(key): _require_mapping(key, value) for key, value in spec.items() if key in ("sweep", "variants")}
    rest = nest_keys({key: value for key, value in spec.items() if key not in sections}, VERBATIM_SECTIONS)
    base = [item._replace(is_default=True) if not item.replaces_part else item for item in flatten_tree(rest)]

    overrides_by_key = {".".join(path): (path, values) for path, values in overrides}
    for path, _ in overrides:
        if (last := overrides_by_key[".".join(path)][0]) is not path and last[-1].origin.source == "--lengths":
            raise Assignment(path, None).make_error("conflicts with --lengths. Specify only one of the two.")
    swept = {key: axis for key, axis in _read_sweep(sections.get("sweep", {})).items() if key not in overrides_by_key}
    axes = [
        *(_build_axis(*axis) for axis in swept.values()),
        _read_variants(sections.get("variants", {}), overrides_by_key),
        *(_build_axis(*axis) for axis in overrides_by_key.values()),
    ]
    if (size := math.prod(map(len, axes))) > MAX_TRIALS:
        raise InputError(f"{origin}: the sweep has {size:,} points, and the limit is {MAX_TRIALS:,} trials.")
    keys = [key for key, (_, values) in (swept | overrides_by_key).items() if len(values) > 1]
    return [
        GridPoint(
            base + [assignment for axis_value in axis_values for assignment in axis_value.assignments],
            next((axis_value.variant for axis_value in axis_values if axis_value.variant), None),
            keys,
        )
        for axis_values in product(*axes)
    ]


def _require_mapping(key: Text, value: Any) -> dict[Text, Any]:
    if value is None or isinstance(value, dict):
        return value or {}
    example = "train.lr: [1e-3, 1e-2]" if key == "sweep" else "small: {model.hidden: 16}"
    raise InputError(f"{key.origin}: {key}: needs a mapping, with lines such as '{example}'.")


def _build_axis(path: tuple[Text, ...], values: list[Any]) -> list[AxisValue]:
    return [AxisValue(build_assignments(path, value)) for value in values]


def _read_sweep(section: dict[Text, Any], path: tuple[Text, ...] = ()) -> dict[str, Override]:
    axes: dict[str, Override] = {}
    for key, value in section.items():
        axis = Assignment((*path, *split_key(key)), value)
        if axis.path[0] == "eval":
            raise axis.make_error("an 'eval' key cannot be a sweep axis. Move the key out of 'sweep'.")
        if not isinstance(value, list | dict) or not value:
            raise axis.make_error(f"an axis needs a list of values, as in [a, b]; got {value!r:.80}.")
        values: Any = [value] if axis.key == "seeds" else value
        new_axes = _read_sweep(value, axis.path) if isinstance(value, dict) else {axis.key: (axis.path, values)}
        if repeated := sorted(new_axes.keys() & axes.keys()):
            raise axis.make_error(
                f"repeated key, first given at {axes[repeated[0]][0][-1].origin}. Keep one of the two."
            )
        axes |= new_axes
    return axes


def _read_variants(section: dict[Text, Any], overrides: dict[str, Override]) -> list[AxisValue]:
    """Return the variants in `section` as a sweep axis, excluding those whose model or task is overridden."""
    axis_values = []
    for label, variant in section.items():
        if variant is not None and not isinstance(variant, dict):
            raise InputError(f"{label.origin}: variants.{label}: needs a mapping of overrides, as in {{model: lstm}}.")
        nest_keys(variant or {})  # raises an error for a repeated key
        groups = (build_assignments(split_key(key), value) for key, value in (variant or {}).items())
        assignments = list(chain.from_iterable(groups))
        replaced = [item for item in assignments if item.replaces_part and item.key in overrides]
        if all([_get_part_name(item.value)] == [*map(_get_part_name, overrides[item.key][1])] for item in replaced):
            axis_values.append(AxisValue(assignments, str(label)))
    return axis_values or [AxisValue([])]


def _get_part_name(part: Any) -> str:
    return normalize_name(str(part.get("name") if isinstance(part, dict) else part))
