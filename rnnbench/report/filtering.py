"""`--where`: keep the trials whose settings have given values. Every command that selects trials uses this."""

import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from rnnbench.errors import InputError, suggest_name
from rnnbench.formatting import format_value
from rnnbench.report.aggregates import Group
from rnnbench.report.pooling import pool_seeds
from rnnbench.report.selection import Selection
from rnnbench.scalars import infer_scalar
from rnnbench.spec.settings import flatten_keys
from rnnbench.store.result import Result

Where = Mapping[str, Any] | Iterable[str]
"""A dict, such as `{"model": ["lstm", "gru"]}`, or command-line strings, such as `["model=lstm,gru"]`."""


class Condition(NamedTuple):
    key: str
    values: list[Any]
    """The alternatives, of which a trial must have one."""

    def __str__(self) -> str:
        return f"{self.key}={','.join(map(_format_alternative, self.values))}"


def _format_alternative(value: Any) -> str:
    """Return `value` as text that `parse_conditions` reads back."""
    if isinstance(value, list | tuple | range):
        return f"[{','.join(map(_format_alternative, value))}]"
    text = "null" if value is None else str(value)
    is_plain = re.fullmatch(r"[\w./+-]([\w./+=: -]*[\w./])?", text) and ": " not in text
    return text if is_plain else "'{}'".format(text.replace("'", "''"))


def _parse_condition(argument: str) -> Condition:
    key, _, text = argument.partition("=")
    try:
        values = yaml.load(f"[{text}]", yaml.BaseLoader)  # every scalar stays a string
    except (yaml.YAMLError, RecursionError):
        values = None
    if not key.strip() or not values or not isinstance(values, list):
        raise InputError(f"--where {argument}: write KEY=VALUE or KEY=A,B, as in --where model=lstm,gru.")
    return Condition(key.strip(), values[0] if len(values) == 1 and isinstance(values[0], list) else values)


def parse_conditions(where: Where) -> list[Condition]:
    if not isinstance(where, Mapping):
        return [_parse_condition(argument) for argument in ([where] if isinstance(where, str) else where)]
    return [
        Condition(key, list(value) if isinstance(value, list | tuple | range | set) else [value])
        for key, value in where.items()
    ]


def _normalize_value(value: Any) -> Any:
    """Return `value` in a form in which `1e-3` equals `0.001`, and `Next-Word` equals `next_word`."""
    if isinstance(value, list | tuple | range):
        return [_normalize_value(item) for item in value]
    scalar = infer_scalar("null" if value is None else str(value))
    return scalar.lower().replace("-", "_") if isinstance(scalar, str) else scalar


def _collect_trial_values(group: Group, result: Result) -> dict[str, list[Any]]:
    """Return the values that `result` matches, by key. The first of each is the one that tables show."""
    identifiers = {"seed": result.seed, "seeds": result.seed, "variant": result.variant, "trial": result.trial}
    budgets = {"model.parameters": result.budget, "model.state_bytes": result.state_budget}
    settings = {key: value for key, value in group.settings.items() if key not in group.changes}
    values: dict[str, list[Any]] = {}
    for source in (
        identifiers,
        budgets,
        {"identity": result.identity, "status": result.status},
        settings,
        result.settings,
        flatten_keys(result.spec),
    ):
        for key, value in source.items():
            values.setdefault(key, []).append(value)
    values["model"].insert(0, group.architecture)
    return values


def _matches_value(requested: Any, stored_values: Sequence[Any]) -> bool:
    """Return whether `requested` is one of `stored_values`, the class name of a plug-in, or the path of a file."""
    texts = [value for value in stored_values if isinstance(value, str)]
    aliases = [text.rpartition(":")[2] for text in texts] + [Path(t).name for t in texts if Path(t).is_absolute()]
    is_same_path = isinstance(requested, str | Path) and str(Path(requested).absolute()) in texts
    return is_same_path or _normalize_value(requested) in map(_normalize_value, [*stored_values, *aliases])


def _matches_condition(condition: Condition, trial_values: Mapping[str, list[Any]]) -> bool:
    """Return whether the trial has one of the values of `condition`, or all of them as a list-valued option."""
    stored_values = trial_values.get(condition.key, [])
    return any(_matches_value(value, stored_values) for value in [*condition.values, condition.values])


def _list_unmatched_notes(condition: Condition, trials: Sequence[Mapping[str, list[Any]]]) -> list[str]:
    """Return a note on the values of `condition` that none of `trials` has. Raise `InputError` if that is all."""
    key = condition.key
    if not (stored := [values[key] for values in trials if key in values]):
        known_keys = list(dict.fromkeys(known_key for values in trials for known_key in values))
        full_key = next((known_key for known_key in known_keys if known_key.endswith(f".{key}")), key)
        raise InputError(f"--where {condition}: no trial has the key {key}. {suggest_name(full_key, known_keys)}")
    choices = ", ".join(dict.fromkeys(format_value(values[0]) for values in stored))
    if not any(_matches_condition(condition, values) for values in trials):
        raise InputError(f"--where {condition} matches no trial. The values of {key} are: {choices}.")
    if any(_matches_value(condition.values, values) for values in stored):
        return []
    unmatched = [value for value in condition.values if not any(_matches_value(value, values) for values in stored)]
    return [f"No trial has {Condition(key, unmatched)}. The values of {key} are: {choices}."] if unmatched else []


def filter_trials(results: Sequence[Result], where: Where) -> Selection:
    """Return the `results` that satisfy every condition of `where`. Raise `InputError` if there are none."""
    if not (conditions := parse_conditions(where)):
        return Selection(list(results), [])
    trials = {id(r): _collect_trial_values(group, r) for group in pool_seeds(results) for r in group.results}
    notes = [note for condition in conditions for note in _list_unmatched_notes(condition, list(trials.values()))]
    selected = [r for r in results if all(_matches_condition(condition, trials[id(r)]) for condition in conditions)]
    description = " and ".join(map(str, conditions))
    if not selected:
        raise InputError(f"--where: no trial has {description}. For alternatives, write one list: KEY=A,B.")
    return Selection(selected, [f"Selected {len(selected)} of {len(results)} trials, with {description}.", *notes])
