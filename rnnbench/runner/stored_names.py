"""Update the variant names and budgets of stored trials, which their identity excludes, to match the spec."""

import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from filelock import Timeout

from rnnbench.spec.settings import hash_json
from rnnbench.spec.source import Source
from rnnbench.store.files import LOCK, RESULT, write_atomically
from rnnbench.store.locks import hold_lock
from rnnbench.store.plots import remove_plots
from rnnbench.store.result import Result, TrialPlan

SPEC_FIELDS = ("variant", "variant_digest", "budget", "state_budget", "budgeted_state_bytes", "length_unit")
"""The fields of `Result` that can change while its identity stays the same."""
FieldUpdates = dict[Path, dict[str, Any]]
"""By trial directory, new values for fields of its `Result`."""


def digest_variants(source: Source) -> dict[str, str]:
    """Return a digest of each variant's overrides in the spec, by the variant's name."""
    return {str(name): hash_json(overrides or {}) for name, overrides in (source.tree.get("variants") or {}).items()}


def find_field_updates(
    stored: Mapping[Path, Result], planned: Iterable[TrialPlan], variant_digests: Mapping[str, str]
) -> FieldUpdates:
    """Return the field updates that make the `stored` trials consistent with the spec of `planned`.

    Every seed of a planned configuration gets its values. Other trials lose a variant name that the spec redefines.
    """
    planned_by_key = {key: result for result in planned for key in (result.identity, hash_json(result.settings))}
    updates = {}
    for directory, result in stored.items():
        values: dict[str, Any] = {}
        if match := planned_by_key.get(result.identity) or planned_by_key.get(hash_json(result.settings)):
            values = {field: getattr(match, field) for field in SPEC_FIELDS}
        elif result.variant_digest and variant_digests.get(result.variant or "") not in (None, result.variant_digest):
            values = {"variant": None, "variant_digest": None}
        if changes := {field: value for field, value in values.items() if getattr(result, field) != value}:
            updates[directory] = changes
    return updates


def apply_field_updates(updates: FieldUpdates) -> None:
    """Write `updates` to each `result.json`, and leave its other fields as they were stored."""
    for directory, changes in updates.items():
        # A trial that is locked is running, and its command will overwrite the file.
        with suppress(Timeout), hold_lock(directory / LOCK, timeout=0):
            if "variant" in changes:  # the plot titles contain the name
                remove_plots(directory)
            stored = json.loads((directory / RESULT).read_bytes())
            write_atomically(directory / RESULT, json.dumps(stored | changes, indent=1, ensure_ascii=False))
