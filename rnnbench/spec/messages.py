"""Convert validation errors into messages with the file, the line, the key and the likely fix."""

from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import ValidationError

from rnnbench.errors import InputError, suggest_name
from rnnbench.options import OptionError, UnknownKeyError, normalize_name
from rnnbench.origins import Origin, Text
from rnnbench.spec.assignments import PARTS

SYNONYMS = {
    "learning_rate": "lr",
    "batch_size": "batch",
    "hidden_size": "hidden",
    "hidden_dim": "hidden",
    "units": "hidden",
    "num_layers": "layers",
    "n_layers": "layers",
    "epochs": "steps",
    "iterations": "steps",
    "max_steps": "steps",
    "seq_len": "lengths",
    "length": "lengths",
    "seed": "seeds",
    "type": "name",
    "memory_size": "slots",
    "grad_clip": "clip",
    "early_stopping": "early_stop",
}


class SpecError(InputError):
    def __init__(self, origin: Origin, path: Sequence[str], message: str, unknown_key: Text | None = None) -> None:
        super().__init__(f"{origin}: {'.'.join(path)}: {message}")
        self.line, self.unknown_key = origin.line or 0, unknown_key


def locate_key(tree: Any, path: Sequence[str], fallback: Origin) -> tuple[Origin, list[Text], Any]:
    """Traverse the longest prefix of `path` in `tree`. Return the last origin, the keys traversed, and the value."""
    origin, keys = fallback, []
    for name in path:
        if not isinstance(tree, dict) or name not in tree:
            break
        keys.append(next(key for key in tree if key == name))
        origin, tree = getattr(keys[-1], "origin", origin), tree[name]
    return origin, keys, tree


def make_spec_error(tree: Any, path: Sequence[str], message: str, fallback: Origin) -> SpecError:
    return SpecError(locate_key(tree, path, fallback)[0], path, message)


def convert_validation_error(
    error: ValueError, tree: Any, section: Sequence[str], fallback: Origin, section_keys: Mapping[str, Sequence[str]]
) -> SpecError:
    """Return a SpecError for `error` in `section` of `tree`. `section_keys` identifies misplaced keys."""
    problems = error.errors() if isinstance(error, ValidationError) else []
    cause = problems[0].get("ctx", {}).get("error") if problems else error
    path = [*section, *map(str, problems[0]["loc"] if problems else ())]
    if isinstance(cause, OptionError):
        path.append(cause.key)
    origin, keys, value = locate_key(tree, path, fallback)
    if isinstance(value, Text) and not isinstance(cause, UnknownKeyError):
        origin = value.origin  # an axis's value may be several lines below its key
    if isinstance(cause, UnknownKeyError):
        parent_key = ".".join(path[:-1])
        hint = format_unknown_key(cause.key, [*cause.known_keys, *section_keys.get(parent_key, ())], section_keys)
        if parent_key in PARTS and "misplaced" in hint:
            part = locate_key(tree, [parent_key, "name"], fallback)[2]
            hint = f"{part} has no such option ('rnnbench list {part}' shows its own), or this is a {hint}"
        return SpecError(origin, path, hint, keys[-1] if keys else None)
    if problems and problems[0]["type"] == "missing":
        return SpecError(origin, path, "this option has no default. Give it a value.")
    if cause is not None:
        return SpecError(origin, keys or path, "has no value. Give it one." if value is None else str(cause))
    # A union reports once for each of its members.
    messages = [problem["msg"] for problem in problems if problem["loc"][:1] == problems[0]["loc"][:1]]
    messages = messages[:1] if len(keys) == len(path) else messages
    return SpecError(origin, keys or path, _format_wrong_value(messages, value))


def format_unknown_key(key: str, known_keys: Sequence[str], section_keys: Mapping[str, Sequence[str]]) -> str:
    intended_key = SYNONYMS.get(normalize_name(key), normalize_name(key))
    if normalize_name(key) == "seed":
        return "unknown key. For one seed write 'seeds: [42]' at the top level; 'seeds: 3' is a count."
    if intended_key in known_keys:
        return f"unknown key. Did you mean '{intended_key}'?"
    if sections := [section for section, keys in section_keys.items() if intended_key in keys]:
        locations = [f"'{name}.{intended_key}'" if name else f"'{intended_key}' at the top level" for name in sections]
        return f"misplaced key. Did you mean {' or '.join(locations)}?"
    if ":" in key:
        return "unknown key. Put a space after the colon."
    return f"unknown key. {suggest_name(key, dict.fromkeys(known_keys))}"


def _format_wrong_value(messages: list[str], value: Any) -> str:
    expected = " or ".join(message.removeprefix("Input should be ").split(", unable")[0] for message in messages)
    expected = "a mapping of keys to values" if "dictionary" in expected else expected
    if value is None:
        return f"has no value. It should be {expected}."
    if isinstance(value, list):
        return f"should be {expected}, not a list. To try several values, put the key under 'sweep'."
    if isinstance(value, dict):
        return f"should be {expected}, not a mapping. Check the indentation."
    hint = " A number has no commas; to try several values, use 'sweep'." if "," in str(value) else ""
    return f"should be {expected}, not '{str(value)[:80]}'.{hint}"
