"""Parse YAML into a tree of dicts, lists and text, in which every key and scalar records its source location.

Scalars stay text because YAML 1.1 would read `1e-3` as a string, `1:20` as the number 80 and `010` as the number 8.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from enum import Enum
from itertools import count
from pathlib import Path
from types import NoneType
from typing import Any

import yaml

from rnnbench.errors import InputError
from rnnbench.origins import Address, Origin, Text
from rnnbench.plugins.capture import capture_address
from rnnbench.scalars import NON_FINITE, infer_scalar

MAX_BYTES = 1_000_000
MAX_NODES = 100_000  # counted with aliases expanded
MAX_DEPTH = 20
SCALAR_TAGS: dict[str, type] = {"!!str": str, "!!int": int, "!!float": float, "!!bool": bool, "!!null": NoneType}
COLLECTION_TAGS = {"!!map": yaml.MappingNode, "!!seq": yaml.SequenceNode, "!!python/tuple": yaml.SequenceNode}


class _SpecLoader(yaml.SafeLoader):
    """Keeps each node's explicit tag, which PyYAML otherwise merges with the tag that it resolves."""

    def compose_node(self, parent: Any, index: Any) -> Any:
        tag = getattr(self.peek_event(), "tag", None)  # type: ignore[no-untyped-call]
        node = super().compose_node(parent, index)
        if tag:
            vars(node)["explicit_tag"] = tag.replace("tag:yaml.org,2002:", "!!")
        return node


class _SpecDumper(yaml.SafeDumper):
    def represent_text(self, text: str) -> yaml.ScalarNode:
        """Quote the strings that `parse_yaml` would read as numbers, such as `1e-3`, which YAML 1.1 leaves unquoted."""
        if text in NON_FINITE:
            return self.represent_float(NON_FINITE[text])
        style = None if isinstance(infer_scalar(text), str) else "'"
        return self.represent_scalar("tag:yaml.org,2002:str", text, style)

    def represent_tree_text(self, text: Text) -> yaml.ScalarNode:
        """Keep a string a string, and leave any other scalar as it was written."""
        if text.explicit_type is str:
            return self.represent_scalar(
                "tag:yaml.org,2002:str", str(text), None if infer_scalar(str(text)) == text else "'"
            )
        implicit_tag = self.resolve(yaml.ScalarNode, text, (True, False))
        return self.represent_scalar(
            "tag:yaml.org,2002:float" if text.explicit_type is float else implicit_tag, str(text)
        )

    def ignore_aliases(self, data: Any) -> bool:
        return True


_SpecDumper.add_representer(str, _SpecDumper.represent_text)
_SpecDumper.add_multi_representer(Text, _SpecDumper.represent_tree_text)


def dump_spec(spec: Mapping[str, Any]) -> str:
    """Return YAML that `parse_yaml` reads back with the same values and types."""
    return yaml.dump(spec, Dumper=_SpecDumper, sort_keys=False, allow_unicode=True)


def dump_values(values: list[Any]) -> str:
    """Return the trees in `values` as a YAML list on one line."""
    return yaml.dump(
        values, Dumper=_SpecDumper, sort_keys=False, allow_unicode=True, default_flow_style=True, width=math.inf
    ).strip()


def read_file(path: Path, origin: Origin | None = None) -> Any:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path}: cannot read the spec: {error.strerror}.") from None
    if len(data) > MAX_BYTES:
        raise InputError(f"{path}: the file exceeds the maximum size of a spec, {MAX_BYTES:,} bytes.")
    return parse_yaml(data, origin or Origin(str(path), path.parent.resolve(), line=1))


def parse_yaml(source: str | bytes, origin: Origin) -> Any:
    """Return the tree of the YAML document `source`. Line numbers are recorded only if `origin` has one."""
    try:
        node = yaml.compose(source, _SpecLoader)
    except yaml.MarkedYAMLError as error:
        raise InputError(_format_syntax_error(error, origin)) from None
    except yaml.reader.ReaderError as error:
        raise InputError(f"{origin.source}: invalid UTF-8 or control character at offset {error.position}.") from None
    except (ValueError, OverflowError):  # from PyYAML's call to chr
        raise InputError(f"{origin.source}: a backslash escape is not a valid code point. Use single quotes.") from None
    except RecursionError:
        raise InputError(f"{origin.source}: the nesting depth exceeds the maximum, {MAX_DEPTH}.") from None
    return None if node is None else _convert_node(node, origin, count(), 0)


def _add_line(origin: Origin, mark: Any) -> Origin:
    return replace(origin, line=mark.line + 1) if origin.line and mark else origin


def _format_syntax_error(error: yaml.MarkedYAMLError, origin: Origin) -> str:
    problem = ", ".join(filter(None, [error.context, error.problem]))
    if "'\\t'" in problem:
        hint = "Use spaces, not tabs."
    elif "'`'" in problem:
        hint = "Remove the ``` lines of the Markdown code fence."
    elif "single document" in problem:
        hint = "Keep one spec in a file, and remove the extra '---'."
    else:
        hint = "Check the indentation, the brackets, and the plain space after each colon, here and on the line above."
    unclosed = error.context_mark and ("flow" in problem or "scanning" in problem)
    mark = error.context_mark if unclosed else error.problem_mark
    return f"{_add_line(origin, mark)}: not valid YAML: {problem}. {hint}"


def _read_tag(node: yaml.Node, origin: Origin) -> type | None:
    """Return the type specified by a scalar's tag or quoting. Raise InputError for an unsupported tag."""
    tag = getattr(node, "explicit_tag", None)
    if tag is None or isinstance(node, COLLECTION_TAGS.get(tag, ())):
        return str if getattr(node, "style", None) else None
    if not isinstance(node, yaml.ScalarNode) or tag not in SCALAR_TAGS:
        raise InputError(
            f"{origin}: the YAML tag {tag} is not supported. Replace it with the value itself, "
            "or quote the value if it is a string that starts with '!'."
        )
    scalar_type = SCALAR_TAGS[tag]
    value = infer_scalar(Text(node.value, origin, scalar_type))
    if type(None if node.value.lower() in ("", "~", "null") and tag != "!!str" else value) is not scalar_type:
        raise InputError(f"{origin}: '{node.value}' is not a valid {tag}. Correct the value, or remove the tag.")
    return scalar_type


def _convert_node(node: yaml.Node, source: Origin, node_counter: Iterator[int], depth: int) -> Any:
    origin = _add_line(source, node.start_mark)
    if depth > MAX_DEPTH or next(node_counter) > MAX_NODES:
        raise InputError(f"{origin}: the spec exceeds nesting depth {MAX_DEPTH} or {MAX_NODES:,} expanded values.")
    explicit_type = _read_tag(node, origin)
    if isinstance(node, yaml.ScalarNode):
        return None if node.tag.endswith(":null") else Text(node.value, origin, explicit_type)
    if isinstance(node, yaml.SequenceNode):
        return [_convert_node(item, source, node_counter, depth + 1) for item in node.value]
    mapping: dict[Text, Any] = {}
    for key_node, value_node in node.value:
        if not isinstance(key_node, yaml.ScalarNode):
            raise InputError(f"{origin}: a key must be a scalar, not a list or a mapping.")
        key_origin = _add_line(source, key_node.start_mark)
        key = Text(key_node.value, key_origin, _read_tag(key_node, key_origin))
        if key in mapping:
            raise make_repeated_key_error(key, mapping)
        mapping[key] = _convert_node(value_node, source, node_counter, depth + 1)
    merged = mapping.pop(Text("<<", origin), [])
    for other in merged if isinstance(merged, list) else [merged]:
        if not isinstance(other, dict):
            raise InputError(f"{origin}: the merge key '<<' expects the alias of a mapping, got {other!r:.80}.")
        mapping |= {key: value for key, value in other.items() if key not in mapping}
    return mapping


def make_repeated_key_error(key: Text, mapping: Mapping[Text, Any]) -> InputError:
    first = next(other for other in mapping if other == key)
    return InputError(f"{key.origin}: {key}: repeated key, first given at {first.origin}. Keep one of the two.")


def _convert_key(key: Any, origin: Origin) -> Text:
    return Text(str(key), origin, getattr(key, "explicit_type", str if isinstance(key, str) else None))


def build_tree(value: Any, origin: Origin) -> Any:
    """Return the tree that `value` would give if it were written in a spec file at `origin`."""
    if value is None or isinstance(value, Text):
        return value
    if isinstance(value, Mapping):
        return {_convert_key(key, origin): build_tree(item, origin) for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [build_tree(item, origin) for item in value]
    if isinstance(value, set | frozenset):
        return build_tree(sorted(value, key=repr), origin)
    if isinstance(value, Enum):
        return build_tree(value.value, origin)
    if callable(value):
        return Address(capture_address(value), origin)
    is_string = isinstance(value, str | Path) and value not in NON_FINITE
    return Text(str(value), origin, str if is_string else None)
