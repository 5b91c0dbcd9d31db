"""The JSON Schema of a spec, which editors use for completion and validation."""

import json
from typing import Annotated, Any, get_args

from pydantic import TypeAdapter
from pydantic.fields import FieldInfo

from rnnbench.api.catalog import get_default, get_description, get_summary
from rnnbench.network_options import NetworkOptions
from rnnbench.options import Options, get_union_members
from rnnbench.parts import MODELS, TASKS, Part, Registry
from rnnbench.plugins import registry
from rnnbench.spec.optimizer import ParameterGroup
from rnnbench.spec.schema import Eval, Experiment, Train

SCHEMA_FILE = "rnnbench.schema.json"
"""The schema file that the first line of the template spec refers to."""
Schema = dict[str, Any]

NUMBER = r"\d[\d_]*(\.\d*)?([eE][-+]?\d+)?"
NUMBERS = rf"{NUMBER}(\s*\.\.\s*{NUMBER})?"
SHARED_DEFINITIONS: Schema = {
    "spelled number": {"type": "string", "pattern": rf"^{NUMBER}$"},  # YAML 1.1 parses 1e-3 as a string
    "range": {"type": ["integer", "string"], "minimum": 0, "pattern": rf"^{NUMBERS}(\s*,\s*{NUMBERS})*$"},
    "plug-in": {"type": "string", "pattern": r"\w:\w+$"},
}


def _make_ref(*path: str) -> Schema:
    return {"$ref": "#/definitions/" + "/".join(path).replace(" ", "%20")}


def _make_object(properties: Schema, **keywords: Any) -> Schema:
    return {"type": ["object", "null"], "properties": properties, "additionalProperties": False} | keywords


def _build_field_schema(key: str, field: FieldInfo) -> Schema:
    types = get_union_members(field.annotation)
    if Part in types:
        variants = [_make_ref("model")]
    elif any(Part in get_union_members(inner) for outer in types for inner in get_args(outer)[:1]):
        variants = [{"type": ["array", "null"], "items": _make_ref("model")}]
    elif tuple[ParameterGroup, ...] in types:
        variants = [{"type": "array", "items": _make_object(_build_properties(ParameterGroup), required=["match"])}]
    elif tuple[int, ...] in types:
        variants = [_make_ref("range"), {"type": "array", "items": _make_ref("range")}]
        if field.default is None:
            variants.append({"type": "null"})
    else:
        constrained: Any = Annotated[field.annotation, *field.metadata, ...]
        type_schema = TypeAdapter(constrained).json_schema()
        variants = type_schema.get("anyOf", [type_schema])
        if int in types or float in types:
            variants.append(_make_ref("spelled number"))
    default = {} if field.is_required() else {"default": get_default(key, field)}
    return {"description": get_description(field), "anyOf": variants} | default


def _build_properties(options: type[Options], prefix: str = "") -> Schema:
    """Return the schema of each key of `options`. Nested options appear both nested and as dotted keys."""
    keys: Schema = {}
    for key, name in options.key_names().items():
        field = options.model_fields[name]
        if isinstance(field.default, Options):
            inner = type(field.default)
            keys[prefix + key] = _make_object(_build_properties(inner), description=get_description(field))
            keys |= _build_properties(inner, f"{prefix}{key}.")
        else:
            keys[prefix + key] = _build_field_schema(key, field)
    return keys


def _build_part_definitions(part_registry: Registry, common: Schema) -> Schema:
    """Return the definitions of a part's name, of each built-in's mapping, and of a part in either form."""
    noun, definitions, cases = part_registry.noun, {}, []
    classes = {name: registry.load_builtin(address) for name, address in part_registry.builtins.items()}
    names = [{"const": name, "description": get_summary(cls)} for name, cls in classes.items()]
    for name, cls in classes.items():
        fields, properties = cls.Options.model_fields, {"name": True} | common | _build_properties(cls.Options)
        parts = {f"^{key}\\.": True for key in fields if Part in get_union_members(fields[key].annotation)}
        definitions[f"{noun} {name}"] = _make_object(properties, patternProperties=parts)
        condition = {"properties": {"name": {"const": name}}, "required": ["name"]}
        cases.append({"if": condition, "then": _make_ref(f"{noun} {name}")})
    name_ref = _make_ref(f"{noun} name")
    union = {"if": {"type": "object"}, "then": {"properties": {"name": name_ref}, "allOf": cases}, "else": name_ref}
    return definitions | {f"{noun} name": {"anyOf": [*names, _make_ref("plug-in")]}, noun: union}


def schema() -> Schema:
    """Return the JSON Schema of a spec, generated from the option classes. Plug-in options are not validated."""
    network_options = {key: _make_ref("network_options", "properties", key) for key in NetworkOptions.key_names()}
    definitions = SHARED_DEFINITIONS | {"network_options": _make_object(_build_properties(NetworkOptions))}
    definitions |= _build_part_definitions(MODELS, network_options) | _build_part_definitions(TASKS, {})
    keys = _build_properties(Experiment) | {"model": _make_ref("model"), "task": _make_ref("task")}
    for section, options in (("train", Train), ("eval", Eval)):
        definitions[section] = _make_object(_build_properties(options))
        keys[section] = _make_ref(section)
        keys |= {f"{section}.{key}": _make_ref(section, "properties", key) for key in _build_properties(options)}
    for part_registry in (MODELS, TASKS):
        # The part that such a key belongs to depends on the sweep, so the key is completed but not validated.
        for name in part_registry.builtins:
            for key in definitions[f"{part_registry.noun} {name}"]["properties"]:
                keys.setdefault(f"{part_registry.noun}.{key}", {})
    part_options = {r"^(model|task)\.": True}
    definitions["overrides"] = _make_object(keys, patternProperties=part_options)
    references = {key: _make_ref("overrides", "properties", key) for key in keys}
    axes = {key: {"type": ["array", "object"], "items": references[key]} for key in keys if not key.startswith("eval")}
    sections = {
        "sweep": _make_object(axes, patternProperties=part_options, description="A list of values for each key."),
        "variants": _make_object({}, additionalProperties=_make_ref("overrides"), description="Named override sets."),
    }
    root = _make_object(references | sections, patternProperties=part_options, type="object", definitions=definitions)
    return {"$schema": "http://json-schema.org/draft-07/schema#", "title": "An rnnbench spec"} | root


def format_schema() -> str:
    return json.dumps(schema(), indent=1) + "\n"
