"""The tables of `train.lr: tune`: each configuration's selected learning rate, and every candidate's score."""

import math
from collections.abc import Sequence

from rnnbench.formatting import Table, format_score, format_value
from rnnbench.report.aggregates import Group, deduplicate_configs, split_by_task
from rnnbench.spec.lengths import read_lengths
from rnnbench.spec.settings import LR, group_by_key
from rnnbench.store.tuning import STOP_REASONS, Tuning

STANDARD_ERRORS = 3
"""The best of a search's many validation scores may exceed the baseline by this many through sampling noise alone."""


def _is_within_noise(group: Group, tuning: Tuning) -> bool:
    """Return whether the accuracy that selected `tuning.lr` may be within `STANDARD_ERRORS` of the baseline."""
    selected = next(candidate for candidate in tuning.rungs if candidate.lr == tuning.lr)
    score, baseline = selected.score, selected.baseline
    if tuning.ending == "chance" or group.first.metric.perfect != 1 or score is None or baseline is None:
        return False
    validate = group.first.spec["train"]["validate"]
    example_count = int(validate["samples"]) * len(read_lengths(validate["lengths"]))
    # A paired test, at one answer per example and with the largest disagreement that the two accuracies allow.
    disagreement = max(0, min(score + baseline, 2 - score - baseline))
    return score - baseline <= STANDARD_ERRORS * math.sqrt(disagreement / example_count)


def _list_searches(groups: Sequence[Group]) -> list[tuple[Group, Tuning]]:
    configs = (group for task_groups in split_by_task(deduplicate_configs(groups)) for group in task_groups)
    return [(group, tuning) for group in configs for tuning in group.tunings]


def build_selected_rate_tables(groups: Sequence[Group]) -> list[Table]:
    """Return one table of the selected learning rates, or no table if none of `groups` was tuned."""
    if not (searches := _list_searches(groups)):
        return []
    rows = []
    for group, tuning in searches:
        rate_range = f"{tuning.rungs[0].lr:g} to {tuning.rungs[-1].lr:g}"
        ending = tuning.ending + (" (luck?)" if _is_within_noise(group, tuning) else "")
        rows.append([group.trained_name, group.task_title, format_value(tuning.lr), rate_range, ending])
    seeds = " or ".join(map(str, sorted({tuning.seed for _, tuning in searches})))
    endings = {tuning.ending for _, tuning in searches}
    notes = [f"Selected by validation score, and then by validation loss, on seed {seeds}, which no result uses."]
    notes += [f"{ending.capitalize()}: {text}." for ending, text in STOP_REASONS.items() if ending in endings]
    if any(_is_within_noise(*search) for search in searches):
        notes.append(
            f"Luck: the validation score may be within {STANDARD_ERRORS} standard errors of the baseline, so the "
            "selection may be sampling noise. Increase train.validate.samples."
        )
    return [Table("Tuned learning rates", ["model", "task", LR, "tried", "ended"], rows, notes, words=2)]


def _format_candidate(tuning: Tuning, lr: float) -> str:
    candidate = next((candidate for candidate in tuning.rungs if candidate.lr == lr), None)
    if candidate is None or candidate.score is None:
        return "diverged" if candidate else ""
    return f"{'▸ ' if lr == tuning.lr else ''}{format_score(candidate.score)}\n({format_score(candidate.loss)})"


def build_candidate_tables(groups: Sequence[Group]) -> list[Table]:
    """Return one table per tuned task in `groups`, with the validation score at each learning rate."""
    tables = []
    for searches in group_by_key(_list_searches(groups), lambda search: search[0].task_title):
        rates = sorted({candidate.lr for _, tuning in searches for candidate in tuning.rungs})
        rows = [[group.trained_name, *(_format_candidate(tuning, lr) for lr in rates)] for group, tuning in searches]
        title = f"{searches[0][0].task_title}: validation {searches[0][0].first.metric.name} at each learning rate"
        note = "The validation loss is in parentheses. ▸ marks the selected rate. These runs are not test results."
        tables.append(Table(title, ["model", *map(format_value, rates)], rows, [note]))
    return tables
