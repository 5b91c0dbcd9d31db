"""`--best-over`: of the configurations that differ only in some keys, select the best on validation."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from rnnbench.errors import InputError, suggest_name
from rnnbench.report.aggregates import Group, deduplicate_configs
from rnnbench.report.pooling import pool_seeds
from rnnbench.spec.settings import group_by_key
from rnnbench.store.result import Result


class Selection(NamedTuple):
    results: list[Result]
    notes: list[str]


def _check_keys(results: Sequence[Result], keys: Sequence[str]) -> None:
    known_keys = list(dict.fromkeys(key for result in results for key in result.settings))
    for key in keys:
        if key not in known_keys:
            full_key = next((known_key for known_key in known_keys if known_key.endswith(f".{key}")), key)
            raise InputError(f"--best-over {key}: no trial has this key. {suggest_name(full_key, known_keys)}")
        if key.partition(".")[0] == "task" or key.startswith("train.validate"):
            raise InputError(f"--best-over {key}: validation scores are not comparable across this key. Omit it.")


def _find_best_groups(candidates: Sequence[Group]) -> list[Group]:
    """Return the `candidates` with the best validation score. The loss breaks ties if all of them stored one."""
    best_rank = max(group.validation_rank for group in candidates)
    tied = [group for group in candidates if group.validation_rank == best_rank]
    losses = [group.validation_loss for group in tied if group.validation_loss is not None]
    return tied if len(losses) < len(tied) else [group for group in tied if group.validation_loss == min(losses)]


def select_best_trials(results: Sequence[Result], keys: Sequence[str]) -> Selection:
    """Return all seeds of the configurations in `results` that are best over `keys`, with notes on the selection."""
    if not keys:
        return Selection(list(results), [])
    _check_keys(results, keys)

    def get_other_settings(group: Group) -> dict[str, Any]:
        return {k: v for k, v in group.first.settings.items() if not any(f"{k}.".startswith(f"{key}.") for key in keys)}

    candidate_sets = group_by_key(deduplicate_configs(pool_seeds(results)), get_other_settings)
    best_sets = [_find_best_groups(candidates) for candidates in candidate_sets]
    singletons = [candidates[0].trained_label for candidates in candidate_sets if len(candidates) == 1]
    key_names, notes = " and ".join(keys), []
    if len(singletons) < len(candidate_sets):
        notes.append(f"Selected over {key_names} by validation score, and then by validation loss.")
    if singletons:
        notes.append(f"No selection for {', '.join(singletons)}: no other configuration differs only in {key_names}.")
    for tied in best_sets:
        if len(tied) > 1:
            names = ", ".join(group.trained_label for group in tied)
            notes.append(f"Tied on validation, so the first is selected: {names}.")
    return Selection([result for tied in best_sets for result in tied[0].results], notes)
