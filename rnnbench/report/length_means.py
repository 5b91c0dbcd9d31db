"""`--mean-over`: each seed's mean score over a range of lengths, as in Delétang et al.'s Chomsky suite."""

import math
from collections import Counter
from collections.abc import Collection, Sequence
from statistics import fmean
from typing import NamedTuple

from rnnbench.errors import InputError
from rnnbench.formatting import Table, drop_empty_columns, format_score, format_value, pluralize
from rnnbench.report import statistics
from rnnbench.report.aggregates import Group, get_score_value, split_by_task
from rnnbench.report.naming import IMPROVING, format_improving_seeds, list_improving_notes
from rnnbench.report.tables import format_seed_count
from rnnbench.spec.lengths import read_lengths, write_lengths
from rnnbench.store.result import Length
from rnnbench.store.table import Row


class LengthMean(NamedTuple):
    group: Group
    lengths: list[int]
    seed_means: list[float]

    @property
    def statistics(self) -> statistics.Statistics:
        return statistics.compute_statistics(self.seed_means, self.group.first.metric)

    @property
    def best(self) -> float:
        return max(self.seed_means, key=self.group.first.metric.rank)


def format_length_range(lengths: Sequence[int]) -> str:
    return format_value(write_lengths(tuple(sorted(set(lengths))))) if lengths else ""


def _parse_length_range(text: str) -> frozenset[int]:
    try:
        return frozenset(read_lengths(text.strip("[]")))
    except ValueError as error:
        raise InputError(f"--mean-over {text}: {error}") from None


def _select_lengths(groups: Sequence[Group], requested: frozenset[int]) -> list[int]:
    """Return the `requested` lengths at which all `groups` were tested, ignoring a group that has none."""
    tested = [{point.length for point in group.points} & requested for group in groups]
    return sorted(set.intersection(*filter(None, tested))) if any(tested) else []


def compute_seed_means(group: Group, lengths: Collection[Length]) -> dict[int, float]:
    """Return the mean over `lengths` of each seed that was tested at all of them, by its index in `seed_scores`."""
    means, requested = {}, set(lengths)
    for index, scores in enumerate(group.seed_scores):
        values = [get_score_value(score, group.first.metric) for score in scores if score.length in requested]
        if values and len(values) == len(requested):
            means[index] = fmean(values)
    return means


def compute_length_means(groups: Sequence[Group], length_range: str) -> list[LengthMean]:
    """Return the means of `groups` over the lengths in `length_range` that the groups of their task share."""
    requested, means = _parse_length_range(length_range), []
    for task_groups in split_by_task(groups):
        lengths = _select_lengths(task_groups, requested)
        means += [LengthMean(g, lengths, list(compute_seed_means(g, lengths).values())) for g in task_groups]
    if not any(mean.seed_means for mean in means):
        tested = sorted({point.length for group in groups for point in group.points})
        raise InputError(
            f"--mean-over {length_range}: the configurations share no tested length in this range. "
            f"The tested lengths are: {', '.join(map(str, tested)) or 'none'}."
        )
    return means


def describe_lengths(lengths: Sequence[int]) -> str:
    """Return text such as `lengths 8, 16` or `460 lengths from 41 to 500`."""
    if len(lengths) > 6:
        return f"{pluralize(len(lengths), 'length')} from {lengths[0]} to {lengths[-1]}"
    return f"length{'' if len(lengths) == 1 else 's'} {', '.join(map(str, lengths))}"


def build_mean_columns(mean: LengthMean) -> Row:
    """Return the columns of `summary.csv` for `mean`."""
    if not mean.seed_means:
        return {}
    values = {"range_mean": mean.statistics.mean, "range_std": mean.statistics.std, "range_best": mean.best}
    return {name: value if value is not None and math.isfinite(value) else None for name, value in values.items()}


def build_mean_tables(means: Sequence[LengthMean]) -> list[Table]:
    """Return one table for each task of `means` that has a length in the range."""
    tables = []
    for task_groups in split_by_task(mean.group for mean in means if mean.lengths):
        task_means, rows = [mean for mean in means if mean.group.task == task_groups[0].task], []
        header = ["model", "seeds", *statistics.HEADER, "best seed", IMPROVING]
        for mean in task_means:
            group = mean.group
            missing_seeds = group.missing_seeds + Counter(
                {"not tested": len(group.finished_results) - len(mean.seed_means)}
            )
            cells = [*mean.statistics.format_cells(), format_score(mean.best)] if mean.seed_means else [""] * 5
            rows.append(
                [
                    group.display_name,
                    format_seed_count(len(mean.seed_means), missing_seeds),
                    *cells,
                    format_improving_seeds(group),
                ]
            )
        first = task_groups[0]
        title = f"{first.task_title}: mean {first.first.metric.name} over {describe_lengths(task_means[0].lengths)}"
        notes = [
            "A seed's score is its mean over the lengths in the range that all configurations share.",
            statistics.NOTE,
            *list_improving_notes(task_groups),
        ]
        tables.append(Table(title, *drop_empty_columns(header, rows), notes))
    return tables
