"""`describe`, which lists the models, tasks and bundled experiments from their classes and files."""

import inspect
import re
from typing import Any

from pydantic.fields import FieldInfo

from rnnbench.errors import InputError, suggest_name
from rnnbench.formatting import Table, format_value
from rnnbench.network_options import NetworkOptions
from rnnbench.options import Options, get_literal_values, normalize_name
from rnnbench.parts import find_registry
from rnnbench.plugins import registry
from rnnbench.plugins.loading import is_address
from rnnbench.spec.lengths import write_lengths
from rnnbench.spec.schema import Eval, Experiment, Train
from rnnbench.spec.source import find_bundled_spec
from rnnbench.spec.text import read_file

SECTIONS: dict[str, type[Options]] = {"spec": Experiment, "model": NetworkOptions, "train": Train, "eval": Eval}


def get_default(key: str, field: FieldInfo) -> Any:
    """Return the default of `field` in spec notation."""
    default = field.get_default(call_default_factory=True)
    if isinstance(default, tuple) and key != "seeds" and set(map(type, default)) == {int}:
        return write_lengths(default)
    return default if isinstance(default, str | int | float | list | tuple | dict | None) else str(default)


def get_description(field: FieldInfo) -> str:
    return " ".join((field.description or "").split())


def list_option_rows(options: type[Options]) -> list[list[str]]:
    rows = []
    for key, field in options.dotted_fields().items():
        allowed = get_literal_values(field.annotation)
        one_of = f"One of {', '.join(map(str, allowed))}. " if len(allowed) > 1 else ""
        default = "(required)" if field.is_required() else format_value(get_default(key, field))
        rows.append([key, default, one_of + get_description(field)])
    return rows


def _build_options_table(title: str, options: type[Options], notes: list[str]) -> Table:
    return Table(title, ["option", "default", "meaning"], list_option_rows(options), notes, words=3)


def get_summary(cls: Any) -> str:
    return " ".join(inspect.cleandoc(cls.__doc__ or "").partition("\n\n")[0].split())


def _build_part_table(noun: str, name: str, cls: Any) -> Table:
    notes = [inspect.cleandoc(cls.__doc__ or "")]
    if cls.recipe:
        defaults = ", ".join(f"{key}={format_value(value)}" for key, value in cls.recipe.items())
        notes.append(f"Training defaults: {defaults}")
    return _build_options_table(f"The {noun} {name}", cls.Options, notes)


def _build_overview() -> list[Table]:
    tables = []
    for title, addresses in (("Models", registry.MODELS), ("Tasks", registry.TASKS)):
        rows = [[name, get_summary(registry.load_builtin(address))] for name, address in addresses.items()]
        tables.append(Table(title, ["name", "description"], rows, words=2))
    descriptions = {name: str(read_file(path)["description"]) for name, path in registry.list_experiments().items()}
    rows = [[name, re.split(r"(?<=[.?])(?<!et al\.) ", text)[0]] for name, text in descriptions.items()]
    note = f"'rnnbench list NAME' lists the options of any of these, or of {', '.join(SECTIONS)}."
    return [*tables, Table("Experiments", ["name", "description"], rows, [note], words=2)]


def describe(name: str | None = None) -> list[Table]:
    """Return tables of all models, tasks and bundled experiments or, given `name`, of its options."""
    if name is None:
        return _build_overview()
    tables = []
    if is_address(name) or normalize_name(name) in registry.MODELS | registry.TASKS:
        part_registry = find_registry(name)
        tables.append(_build_part_table(part_registry.noun, *part_registry.find(name)[:2]))
    if normalize_name(name) in SECTIONS:
        scope = {"spec": "at the top of a spec", "model": "of every model"}.get(normalize_name(name), f"under {name}")
        tables.append(_build_options_table(f"Keys {scope}", SECTIONS[normalize_name(name)], []))
    if path := find_bundled_spec(name):
        tables.append(Table(f"The experiment {path.stem}", [], [], [path.read_text("utf-8").rstrip()]))
    if not tables:
        known_names = dict.fromkeys([*registry.MODELS, *registry.TASKS, *registry.list_experiments(), *SECTIONS])
        raise InputError(f"there is no model, task or experiment '{name}'. {suggest_name(name, known_names)}")
    return tables
