"""The rows of `summary.csv`."""

import math
from collections.abc import Sequence

from rnnbench.report.aggregates import Group, LengthSummary, compute_median
from rnnbench.report.labels import Labels, apply_labels
from rnnbench.report.length_means import LengthMean, build_mean_columns
from rnnbench.report.longest_solved import find_longest_solved
from rnnbench.report.tables import list_lengths
from rnnbench.spec.settings import LR, find_differing_keys
from rnnbench.store.table import Row


def _build_length_columns(summary: LengthSummary) -> Row:
    values = {"mean": summary.mean, "min": min(summary.values), "max": max(summary.values)}
    _, median, std, ci95_low, ci95_high = summary.statistics
    return (
        {name: value if math.isfinite(value) else None for name, value in values.items()}
        | {"baseline": summary.baseline, "heuristic_baseline": summary.heuristic_baseline}
        | {"floor": summary.floor, "state_bytes": summary.state_bytes}
        | {"solved": summary.solved_count, "seeds": summary.seed_count, "unfinished": summary.missing_seeds.total()}
        | {"std": std, "samples": summary.samples, "ci95_low": ci95_low, "ci95_high": ci95_high}
        | {"median": median if math.isfinite(median) else None}
        | {"infer_seconds_per_token": compute_median(score.seconds_per_token for score in summary.scores)}
    )


def _build_longest_solved_columns(group: Group) -> Row:
    majority, solved_count, seed_lengths, state_bytes, train_seconds, infer_seconds = find_longest_solved(group)
    return {
        "longest_solved": majority.length if majority else None,
        "longest_solved_min": seed_lengths[0].length if majority else None,
        "longest_solved_max": seed_lengths[-1].length if majority else None,
        "longest_solved_limit": majority.limit if majority else None,
        "longest_solved_state_bytes": state_bytes if solved_count else None,
        "longest_solved_infer_seconds_per_token": infer_seconds if solved_count else None,
        "train_seconds_per_token": train_seconds,
    }


def build_summary_rows(
    groups: Sequence[Group], extra_keys: Sequence[str], labels: Labels, means: Sequence[LengthMean] = ()
) -> list[Row]:
    """Return one row per group and length, with columns for `extra_keys` and for the settings that differ."""
    keys, rows = [*extra_keys, *find_differing_keys([group.settings for group in groups])], []
    budget_keys = [key for key in ("budget", "state_budget") if any(getattr(group.first, key) for group in groups)]
    is_tuned, has_errors = any(group.tunings for group in groups), any(group.test_errors for group in groups)
    mean_columns = {id(mean.group): build_mean_columns(mean) for mean in means}
    for group in groups:
        common: Row = {"label": apply_labels(group.label, labels), "model": group.first.model, "task": group.first.task}
        common |= {key: group.settings.get(key) for key in keys}
        if is_tuned:
            rates = [tuning.lr for tuning in group.tunings] or [group.settings[LR]]
            common |= {LR: rates[0] if len(rates) == 1 else rates, "tuned": bool(group.tunings)}
        common |= {"parameters": group.first.parameters, "metric": group.first.metric.name}
        common |= {key: getattr(group.first, key) for key in budget_keys}
        group_columns = _build_longest_solved_columns(group) | mean_columns.get(id(group), {})
        group_columns["still_improving"] = group.improving_count
        errors = {score.length: score.error for score in group.test_errors}
        for length in (lengths := list_lengths([group])):
            row = common | {"length": length}
            if summary := group.get_summary(length):
                row |= {"exposure": summary.exposure} | _build_length_columns(summary)
            else:
                seed_count = group.count_missing_seeds(length).total()
                row |= {"mean": None, "solved": 0, "seeds": seed_count, "unfinished": seed_count}
            rows.append(row | group_columns | ({"error": errors.get(length)} if has_errors else {}))
        if not lengths:
            counts = {"solved": 0, "seeds": len(group.results), "unfinished": group.missing_seeds.total()}
            rows.append(common | counts | group_columns)
    return rows
