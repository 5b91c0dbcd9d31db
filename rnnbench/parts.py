"""A part is a model, cell or task in a spec: a class with its validated options."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Annotated, Any

from pydantic import PlainSerializer, PlainValidator, SerializationInfo
from torch import nn

from rnnbench.cell import Cell
from rnnbench.data.task import Task
from rnnbench.errors import InputError, suggest_name
from rnnbench.model import Component, Model
from rnnbench.options import OptionError, Options, SlotCount, get_union_members, normalize_name
from rnnbench.plugins import registry
from rnnbench.plugins.layers import PlainModel, is_step_module, wrap_layer
from rnnbench.plugins.loading import is_address, load_object
from rnnbench.scalars import canonicalize_dump


@dataclass(frozen=True)
class Part:
    name: str
    kind: Any
    options: Options
    sources: Mapping[str, bytes] = field(default_factory=dict)
    """A plug-in's files, by their paths relative to its own."""
    arguments: Mapping[str, Any] = field(default_factory=dict, compare=False, repr=False)
    """The options as the spec gave them, before validation added defaults."""

    def build(self, *arguments: Any, hidden: int | None = None) -> Any:
        """Return an instance of the class. It takes the outer model's `hidden` unless the spec sets its own."""
        options = (self.changed(hidden=hidden) if hidden and self.inherits_hidden() else self).options
        if issubclass(self.kind, PlainModel):
            return self.kind(*arguments, options, nested=hidden is not None)
        return self.kind(*arguments, options)

    def inherits_hidden(self) -> bool:
        return "hidden" in self.kind.Options.model_fields and not self.has_own("hidden")

    def has_own(self, option: str) -> bool:
        return option in self.options.model_fields_set

    def slot_option(self) -> str | None:
        """Return the name of the option marked as `SlotCount`, or a plug-in's option `slots`, or None."""
        fields = type(self.options).model_fields
        for name, option in fields.items():
            if any(isinstance(metadata, SlotCount) for metadata in option.metadata):
                return name
        return "slots" if self.sources and "slots" in fields else None

    def changed(self, **options: Any) -> "Part":
        """Return a copy with `options` set. A plug-in's defaults that depend on `hidden` are computed again."""
        arguments = {**self.arguments, **options}
        if self.sources and "hidden" in options:
            return replace(self, options=self.kind.Options.model_validate(arguments), arguments=arguments)
        return replace(self, options=self.options.model_copy(update=options), arguments=arguments)

    def find_keys_derived_from_hidden(self) -> set[str]:
        """Return the keys of a plug-in's defaults that a default factory or a validator computes from `hidden`."""
        hidden = getattr(self.options, "hidden", None)
        if not self.sources or not isinstance(hidden, int):
            return set()

        def find_changed_keys(probe_hidden: int) -> set[str]:
            with suppress(Exception):  # the plug-in's validators reject this size
                probe = self.changed(hidden=probe_hidden).write()
                return {key for key in dumped if probe[key] != dumped[key]}
            return set()

        dumped = self.write()
        changed_keys = set().union(*map(find_changed_keys, (1, hidden // 8, hidden // 2, 2 * hidden, 64 * hidden)))
        return changed_keys - find_changed_keys(hidden) - self.arguments.keys()

    def write(self, mode: str = "json", exclude_defaults: bool = False) -> dict[str, Any]:
        """Return the part serialized as a spec section. `mode` and `exclude_defaults` are those of `model_dump`."""
        options = self.options.model_dump(by_alias=True, exclude_defaults=exclude_defaults)
        if mode == "json":
            json_options = self.options.model_dump(mode=mode, by_alias=True, exclude_defaults=exclude_defaults)
            options = canonicalize_dump(json_options, options)
        return {"name": self.name} | options | (self._find_retyped_defaults() if exclude_defaults else {})

    def _find_retyped_defaults(self) -> dict[str, Any]:
        """Return the union-typed options that equal their defaults but have another type, as 1.0 does for 1."""
        retyped: dict[str, Any] = {}
        for key, name in self.options.key_names().items() if self.sources else ():
            value, option = getattr(self.options, name), type(self.options).model_fields[name]
            types = {type(value), type(option.default)}
            if len(types) > 1 and types <= {bool, int, float} & set(get_union_members(option.annotation)):
                retyped |= {key: value} if value == option.default else {}
        return retyped

    def places(self, key: str) -> Iterator[tuple[str, "Part"]]:
        """Yield the dotted key path and the part, for this part at `key` and for every nested part."""
        yield key, self
        for alias, part in self.inner():
            yield from part.places(f"{key}.{alias}")

    def inner(self) -> Iterator[tuple[str, "Part"]]:
        """Yield the key and the part of each direct child. List items have an index, as in `mixers.0`."""
        for alias, name in self.options.key_names().items():
            if isinstance(value := getattr(self.options, name), Part):
                yield alias, value
            elif isinstance(value, tuple | list):
                yield from ((f"{alias}.{index}", item) for index, item in enumerate(value) if isinstance(item, Part))

    def walk(self) -> Iterator["Part"]:
        return (part for _, part in self.places(""))


@dataclass(frozen=True)
class Registry:
    """The classes that one key of a spec accepts, by name."""

    noun: str
    builtins: Mapping[str, str]
    bases: tuple[type, ...]

    def find(self, name: str, keys: Collection[str] = ()) -> tuple[str, Any, Mapping[str, bytes]]:
        """Return the normalized `name`, the class and its source files. `keys` are the option keys in the spec."""
        sources: Mapping[str, bytes] = {}
        if is_address(name):
            name, cls, sources = load_object(name)
            if not isinstance(cls, type):
                raise ValueError(f"a {self.noun} is a class, not a {type(cls).__name__}. Name a class instead.")
            if Cell in self.bases and issubclass(cls, nn.Module) and not issubclass(cls, Component):
                is_step = is_step_module(cls, keys, needs_cell=Model not in self.bases)
                cls = wrap_layer(cls, keys, is_step) if is_step or Model in self.bases else cls
        elif (name := normalize_name(name)) in self.builtins:
            cls = registry.load_builtin(self.builtins[name])
        else:
            hint = "To try several, use 'sweep'." if "," in name else suggest_name(name, self.builtins)
            raise ValueError(f"unknown {self.noun} '{name}'. {hint} Name a class of your own as my_file.py:Name.")
        if not issubclass(cls, self.bases):
            bases = " or ".join(f"rnnbench.{base.__name__}" for base in self.bases)
            suffix = ", or any nn.Module" if Model in self.bases else ""
            suffix = ", or an nn.Module with forward(x, state)" if self.bases == (Cell,) else suffix
            raise ValueError(f"{name} is not a {self.noun}: this takes a subclass of {bases}{suffix}.")
        if not issubclass(cls.Options, Options):
            raise ValueError(f"{name}.Options must be a subclass of rnnbench.Options.")
        return name, cls, sources

    def read_part(self, value: Any) -> Part:
        """Return the validated part for `value`, which is a name such as `ntm`, or `{name: ntm, hidden: 32}`."""
        if isinstance(value, Part):
            return value
        options = dict(value) if isinstance(value, dict) else {"name": value}
        name = options.pop("name", None)
        if not isinstance(name, str):
            example = next(iter(self.builtins))
            hint = " To try several, list them under 'sweep'." if isinstance(name, list) else ""
            raise ValueError(f"needs one {self.noun}'s name, as in '{example}' or '{{name: {example}}}'.{hint}")
        try:
            name, cls, sources = self.find(name, options)
        except ValueError as error:
            raise OptionError("name", str(error)) from None
        return Part(name, cls, cls.Options.model_validate(dict(options)), sources, options)


MODELS = Registry("model", registry.MODELS, (Model, Cell))
CELLS = Registry("cell", registry.MODELS, (Cell,))
TASKS = Registry("task", registry.TASKS, (Task,))


def find_registry(name: str) -> Registry:
    """Return `TASKS` if `name` is a task, and `MODELS` if it is a model."""
    try:
        cls = Registry("model or task", registry.MODELS | registry.TASKS, MODELS.bases + TASKS.bases).find(name)[1]
    except ValueError as error:
        raise InputError(str(error)) from None
    return TASKS if issubclass(cls, Task) else MODELS


def _dump_inner_part(part: Part, info: SerializationInfo) -> dict[str, Any]:
    dumped = part.write(info.mode, info.exclude_defaults)
    dumped.pop("hidden", None)
    if part.has_own("hidden"):
        dumped["hidden"] = dict(part.options)["hidden"]
        return dumped
    derived_keys = part.find_keys_derived_from_hidden()  # their values are known only when the outer model is built
    return {key: value for key, value in dumped.items() if key not in derived_keys}


CellPart = Annotated[Part, PlainValidator(CELLS.read_part), PlainSerializer(_dump_inner_part)]
"""The type of an option that names a cell, such as a controller."""
ModelPart = Annotated[Part, PlainValidator(MODELS.read_part), PlainSerializer(_dump_inner_part)]
"""The type of an option that names any model, such as an encoder."""
