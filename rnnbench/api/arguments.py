"""Parse the arguments that several commands share.

Overrides are a dict, such as `{"train.lr": 1e-3}`, or command-line strings, such as `["train.lr=1e-3"]`.
"""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from rnnbench.errors import InputError
from rnnbench.origins import Origin, Text
from rnnbench.parts import Part, Registry
from rnnbench.spec.assignments import build_assignments, is_axis, read_override, split_key
from rnnbench.spec.grid import Override
from rnnbench.spec.lengths import read_lengths
from rnnbench.spec.resolve import read_part
from rnnbench.spec.source import Source
from rnnbench.spec.text import build_tree, parse_yaml
from rnnbench.store.files import validate_output_directory

Overrides = Mapping[str, Any] | Iterable[str]
PartLike = str | type | Mapping[str, Any]
LengthsLike = int | str | Sequence[int]


def get_output_directory(source: Source, out: str | Path | None) -> Path:
    return validate_output_directory(out or Path("results", source.name))


def read_overrides(overrides: Overrides, as_axes: bool = False) -> list[Override]:
    if not isinstance(overrides, Mapping):
        return [read_override(text, as_axes) for text in ([overrides] if isinstance(overrides, str) else overrides)]
    parsed = []
    for key, value in overrides.items():
        origin = Origin(f"override '{key}'")
        path, tree = split_key(Text(key, origin)), build_tree(value, origin)
        parsed.append((path, tree if as_axes and tree and isinstance(tree, list) and is_axis(path) else [tree]))
    return parsed


def make_lengths_override(lengths: LengthsLike | None, key: str, as_ranges: bool = False) -> list[Override]:
    """Return `lengths` as an override of `key`: a list or, if `as_ranges`, a sweep axis of ranges from 1."""
    if lengths is None:
        return []
    origin = Origin("--lengths")
    try:
        parsed_lengths = read_lengths(parse_yaml(lengths, origin) if isinstance(lengths, str) else lengths)
    except ValueError as error:
        raise InputError(f"{origin}: {error}") from None
    values = [f"1..{length}" for length in parsed_lengths] if as_ranges else [parsed_lengths]
    return [(split_key(Text(key, origin)), build_tree(values, origin))]


def split_name_and_options(part: PartLike, options: Overrides) -> tuple[str, Overrides]:
    """Return the name and options of `part`: a name, a class, or a dict whose `name` key is a name or class."""
    if isinstance(part, Mapping):
        if "name" not in part or (options and not isinstance(options, Mapping)):
            raise InputError(
                f"expected a 'name' key and dict options, as in {{'name': MyCell, 'hidden': 32}}; got {part!r:.80}."
            )
        inline_options = {key: value for key, value in part.items() if key != "name"}
        part, options = part["name"], inline_options | (dict(options) if isinstance(options, Mapping) else {})
    return str(build_tree(part, Origin("the name"))), options


def read_named_part(part_registry: Registry, name: str, options: Overrides) -> Part:
    """Return the model or task `name` with `options`, whose keys may have a prefix: `bits=4` or `task.bits=4`."""
    origin = Origin(f"argument '{name}'")
    noun = Text(part_registry.noun, origin)
    assignments = build_assignments((noun,), parse_yaml(name, origin) if name.startswith("{") else Text(name, origin))
    for path, values in read_overrides(options):
        assignments += build_assignments(path if path[0] == noun else (noun, *path), values[0])
    return read_part(part_registry, assignments, origin)
