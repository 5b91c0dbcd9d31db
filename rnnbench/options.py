"""The base of every options class. A spec's scalars are text, and each field's annotation decides their type."""

import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import is_dataclass
from decimal import Decimal, InvalidOperation
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin, get_type_hints

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PlainValidator, WrapValidator, model_validator
from pydantic.fields import FieldInfo

from rnnbench.errors import suggest_name
from rnnbench.formatting import escape_unprintable
from rnnbench.origins import Text, locate_file
from rnnbench.scalars import infer_scalar, validate_mapping_keys

Count = Annotated[int, Field(ge=1, le=1000)]
"""A bounded count of components that Python iterates over, such as layers or heads."""
NUMBER_OR_NONE = re.compile(r"none|[-+\d_.,]*(\de[-+]?\d+)?", re.IGNORECASE)
"""Text that is not read as a file name if the option also accepts a number."""


class SlotCount:
    """Marks the option that `eval.slots` varies, which no weight may depend on: `Annotated[int, SlotCount()]`."""


class OptionError(ValueError):
    """A validation error in `key`, which is one level below the value that is being validated."""

    def __init__(self, key: str, message: str) -> None:
        super().__init__(message)
        self.key = key


class UnknownKeyError(OptionError):
    def __init__(self, key: str, known_keys: list[str]) -> None:
        super().__init__(key, f"unknown key. {suggest_name(key, known_keys)}")
        self.known_keys = known_keys


def parse_integer(value: Any) -> Any:
    """Return `value` as an integer if it denotes one, as `1e4` and `10_000` do, and otherwise unchanged."""
    try:
        number = Decimal(value)
    except (InvalidOperation, TypeError, ValueError):
        return value
    return int(number) if number.is_finite() and number.adjusted() < 19 and number == int(number) else value


def normalize_name(name: str) -> str:
    """Return `name` in lower case and with underscores: `Next-Word` becomes `next_word`."""
    return name.strip().lower().replace("-", "_")


def get_union_members(annotation: Any) -> list[Any]:
    """Return the members of the union `annotation`, or the type itself, without `Annotated` metadata."""
    if get_origin(annotation) is Annotated:
        return get_union_members(get_args(annotation)[0])
    if get_origin(annotation) in (Union, UnionType):
        return [member_type for member in get_args(annotation) for member_type in get_union_members(member)]
    return [annotation]


def get_literal_values(annotation: Any) -> list[Any]:
    literals = [member for member in get_union_members(annotation) if get_origin(member) is Literal]
    return [choice for literal in literals for choice in get_args(literal)]


def _require_printable(path: Path) -> Path:
    if escape_unprintable(str(path)) != str(path):
        raise ValueError(f"the path {escape_unprintable(str(path))} has an unprintable character. Rename that file.")
    return path


def _parses_own_input(annotation: Any) -> bool:
    """Return whether a member of `annotation` has a validator that receives the raw text."""
    arguments = get_args(annotation)
    if get_origin(annotation) is Annotated:
        validators = BeforeValidator | PlainValidator | WrapValidator
        return any(isinstance(metadata, validators) for metadata in arguments[1:]) or _parses_own_input(arguments[0])
    return get_origin(annotation) in (Union, UnionType) and any(map(_parses_own_input, arguments))


def _convert_scalar(text: Text, member_types: list[Any]) -> Any:
    """Return the value of `text` if its type is among `member_types`. Otherwise pydantic converts or rejects it."""
    scalar = infer_scalar(text)
    if Any in member_types or object in member_types:
        return scalar
    if isinstance(scalar, str):
        return text
    if int in member_types and not (float in member_types and isinstance(scalar, float) and "." in text):
        scalar = parse_integer(text) if isinstance(parse_integer(text), int) else scalar
    return scalar if type(scalar) in member_types or (type(scalar) is int and float in member_types) else text


def _get_item_annotations(container_type: Any, value: Collection[Any]) -> list[Any] | None:
    """Return the annotation of each item of the dict or list `value`, or None if `container_type` does not take it."""
    cls, arguments = get_origin(container_type) or container_type, get_args(container_type)
    if cls is Any or cls is object:
        cls = type(value)
    if not isinstance(cls, type) or issubclass(cls, Options | str):
        return None
    if isinstance(value, list):
        if cls is tuple and arguments and ... not in arguments:
            return list(arguments) if len(arguments) == len(value) else None
        is_sequence = issubclass(cls, Collection) and not issubclass(cls, Mapping)
        return [arguments[0] if arguments else Any] * len(value) if is_sequence else None
    if issubclass(cls, BaseModel):
        fields = {field.alias or name: field.rebuild_annotation() for name, field in cls.model_fields.items()}
        return [fields.get(key) for key in value]
    if is_dataclass(cls) or hasattr(cls, "__required_keys__"):  # the second is a TypedDict
        with suppress(NameError):
            return list(map(get_type_hints(cls, include_extras=True).get, value))
        return None
    if not issubclass(cls, Mapping):
        return None
    validate_mapping_keys(value, get_union_members(arguments[0] if arguments else Any))
    return [arguments[-1] if arguments else Any] * len(value)


def _convert_scalars(value: Any, annotation: Any) -> Any:
    """Convert the text in `value`, at any depth, to the booleans and numbers that `annotation` allows there."""
    if not isinstance(value, Text | dict | list) or _parses_own_input(annotation):
        return value
    member_types = get_union_members(annotation)
    if isinstance(value, Text):
        return _convert_scalar(value, member_types)
    for member_type in member_types:
        if (annotations := _get_item_annotations(member_type, value)) is not None:
            if isinstance(value, list):
                return list(map(_convert_scalars, value, annotations))
            return dict(zip(map(str, value), map(_convert_scalars, value.values(), annotations), strict=True))
    return value


def _convert_option(value: Any, field: FieldInfo) -> Any:
    if isinstance(value, dict) and isinstance(field.default, str):
        return value if "name" in value else {"name": field.default} | value  # options for the default part
    if not isinstance(value, str):
        return _convert_scalars(value, field.rebuild_annotation())
    member_types = get_union_members(field.annotation)
    for choice in get_literal_values(field.annotation):
        if normalize_name(str(choice)) == normalize_name(value):
            return choice
    if Path in member_types and not (int in member_types and NUMBER_OR_NONE.fullmatch(value.strip())):
        return _require_printable(locate_file(value))
    if NoneType in member_types and str not in member_types and normalize_name(value) == "none":
        return None
    value = _convert_scalars(value, field.rebuild_annotation())
    return parse_integer(value) if isinstance(value, str) and int in member_types and str not in member_types else value


class Options(BaseModel):
    """Frozen options, declared beside the component that they configure. A field's docstring documents it."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        ser_json_inf_nan="constants",
        validate_default=True,
        use_attribute_docstrings=True,
        protected_namespaces=(),
    )

    @classmethod
    def key_names(cls) -> dict[str, str]:
        """Return each field's name, by its key in a spec."""
        return {field.alias or name: name for name, field in cls.model_fields.items()}

    @classmethod
    def dotted_fields(cls, prefix: str = "") -> dict[str, FieldInfo]:
        """Return the leaf fields by dotted key, such as `validate.every`, with `prefix` before each key."""
        fields: dict[str, FieldInfo] = {}
        for key, name in cls.key_names().items():
            field = cls.model_fields[name]
            is_nested = isinstance(field.default, Options)
            fields |= field.default.dotted_fields(f"{prefix}{key}.") if is_nested else {prefix + key: field}
        return fields

    @model_validator(mode="before")
    @classmethod
    def _convert_options(cls, raw_options: Any) -> Any:
        if not isinstance(raw_options, dict):
            return raw_options
        names = cls.key_names()
        for key in raw_options:
            if key not in names:
                raise UnknownKeyError(key, list(names))
        values = {}
        for key, value in raw_options.items():
            try:
                values[key] = _convert_option(value, cls.model_fields[names[key]])
            except ValueError as error:
                raise OptionError(key, str(error)) from None
        return values
