"""The one table that a paper needs: scores by length for one task, or by task for several."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from statistics import fmean

from rnnbench.formatting import Table, drop_empty_columns, format_score
from rnnbench.report.aggregates import Group, drop_reevaluations, split_by_task
from rnnbench.report.differences import Difference, describe_missing_seeds
from rnnbench.report.labels import Labels, apply_labels, relabel_table
from rnnbench.report.latex import measure_table
from rnnbench.report.length_means import LengthMean, compute_seed_means, describe_lengths
from rnnbench.report.longest_solved import find_longest_solved
from rnnbench.report.naming import format_length_unit, format_missing_seeds
from rnnbench.report.permutation import ALPHA
from rnnbench.report.statistics import compute_statistics
from rnnbench.report.tables import list_lengths
from rnnbench.report.task_matrix import select_unseen_lengths
from rnnbench.store.result import FILE, Length

SIGNIFICANT, IMPROVING = "*", "†"
MAX_LENGTH_COLUMNS = 12


def _format_fraction(value: float) -> str:
    """Return `value` with three decimals. A value below 1 is never rounded up to 1."""
    return f"{min(value, 0.999) if value < 1 else value:.3f}"


def _format_marks(group: Group) -> str:
    """Return a suffix such as `† (1 failed)`, or an empty string."""
    missing_seeds = format_missing_seeds(group.missing_seeds)
    return (f" {IMPROVING}" if group.improving_count else "") + (f" ({missing_seeds})" if missing_seeds else "")


def _format_cell(group: Group, values: Sequence[float], is_significant: bool) -> str:
    """Return the mean and deviation of `values`. An error metric near 0 needs more decimals than an accuracy."""
    if not values:
        return ""
    metric = group.first.metric
    statistics = compute_statistics(values, metric)
    is_fraction = metric.higher_is_better and 0 <= statistics.mean <= 1
    format_number = _format_fraction if is_fraction else format_score
    deviation = "" if statistics.std is None else f"±{format_number(statistics.std)}".replace("±0.", "±.")
    return (SIGNIFICANT if is_significant else "") + format_number(statistics.mean) + deviation


def _list_notes(groups: Sequence[Group], differences: Sequence[Difference], seed_counts: set[int]) -> list[str]:
    low, high = min(seed_counts, default=1), max(seed_counts, default=1)
    counts = str(high) if low == high else f"{low} to {high}"
    notes = ["One seed." if high == 1 else f"Mean ± standard deviation over {counts} seeds."]
    if any(group.missing_seeds for group in groups):
        notes.append("Failed and unfinished seeds are excluded.")
    if any(group.improving_count for group in groups):
        notes.append(f"{IMPROVING} The validation score of a seed was still rising when training ended.")
    if tested := [item for item in differences if not item.required_seeds]:
        names = {item.reference.display_name for item in tested}
        notes.append(
            f"{SIGNIFICANT} Differs from {names.pop() if len(names) == 1 else tested[0].reference.name} "
            f"(permutation test, family-wise error rate {ALPHA:.0%})."
        )
    return notes + describe_missing_seeds(differences)


def _select_evenly(lengths: Sequence[Length], count: int) -> list[Length]:
    """Return `count` of `lengths` at even intervals of their index, including the last."""
    return [lengths[-1 - round(index * (len(lengths) - 1) / max(count - 1, 1))] for index in reversed(range(count))]


def _iter_length_tables(
    groups: Sequence[Group], differences: Sequence[Difference], means: Sequence[LengthMean]
) -> Iterator[Table]:
    """Yield ever narrower tables of one task: the full one, then without the parameter count and with fewer lengths."""
    first, all_lengths = groups[0], list_lengths(groups)
    significant = {(id(item.group), item.length) for item in differences if item.is_significant}
    significant_means = {group_id for group_id, length in significant if length not in all_lengths}
    seed_means = {id(mean.group): mean.seed_means for mean in means}
    summaries = [summary for group in groups for summary in group.summaries]
    notes = _list_notes(groups, differences, {len(summary.scores) for summary in summaries})
    trained_ranges = {result.get_length_range("trained") for group in groups for result in group.finished_results}
    if any(group.points for group in groups) and len(trained_ranges) == 1:
        notes.insert(0, f"Training lengths: {' to '.join(map(str, dict.fromkeys(trained_ranges.pop())))}.")
    notes += [f"Mean: over {describe_lengths(means[0].lengths)}."] if means else []
    notes.append("Baseline: a predictor that ignores the input.")
    longest = {id(group): find_longest_solved(group).majority for group in groups}
    notes += ["Longest solved: by more than half of the seeds."] if any(longest.values()) else []
    unit = "" if all_lengths == [FILE] else f" by test length{format_length_unit(first)}"
    title = f"{first.task_title}: {first.first.metric.name}{unit}"

    def build_table(lengths: Sequence[Length], has_parameters: bool) -> Table:
        rows = []
        for group in groups:
            values = [summary.values if (summary := group.get_summary(length)) else [] for length in lengths]
            cells = [
                _format_cell(group, v, (id(group), n) in significant) for n, v in zip(lengths, values, strict=True)
            ]
            cells.append(_format_cell(group, seed_means.get(id(group), []), id(group) in significant_means))
            parameters = f"{group.first.parameters:,}" if has_parameters else ""
            rows.append([group.display_name + _format_marks(group), parameters, *cells, str(longest[id(group)] or "")])
        baselines = [[s.baseline for s in summaries if s.length_or_file == length] for length in lengths]
        rows.append(["baseline", "", *(_format_cell(first, [fmean(b)] if b else [], False) for b in baselines), "", ""])
        header = [
            "model",
            "parameters",
            *("test file" if n == FILE else f"{n:,}" for n in lengths),
            "mean",
            "longest solved",
        ]
        omissions = (
            [f"{len(lengths)} of the {len(all_lengths)} tested lengths are shown."]
            if len(lengths) < len(all_lengths)
            else []
        )
        return Table(title, *drop_empty_columns(header, rows), notes + omissions)

    yield build_table(_select_evenly(all_lengths, min(len(all_lengths), MAX_LENGTH_COLUMNS)), True)
    for count in range(min(len(all_lengths), MAX_LENGTH_COLUMNS), 0, -1):
        yield build_table(_select_evenly(all_lengths, count), False)


def _iter_task_tables(
    groups: Sequence[Group], differences: Sequence[Difference], means: Sequence[LengthMean]
) -> Iterator[Table]:
    """Yield the table of several tasks with a column for each configuration, and then its transpose."""
    seed_means = {id(mean.group): mean.seed_means for mean in means}
    differences = differences if means else []  # a difference at one length is not one of the mean
    significant = {id(item.group) for item in differences if item.is_significant}
    names, tasks = list(dict.fromkeys(group.display_name for group in groups)), split_by_task(groups)
    metric_names, rows = {group.first.metric.name for group in groups}, []
    for task_groups in tasks:
        if not means:
            lengths = select_unseen_lengths(task_groups)
            seed_means |= {id(group): list(compute_seed_means(group, lengths).values()) for group in task_groups}
        cells = {
            g.display_name: _format_cell(g, seed_means[id(g)], id(g) in significant) + _format_marks(g)
            for g in task_groups
        }
        metric = f" ({task_groups[0].first.metric.name})" if len(metric_names) > 1 else ""
        rows.append([task_groups[0].task_title + metric, *(cells.get(name, "") for name in names)])
    if means:
        mean_lengths = sorted({length for mean in means for length in mean.lengths})
        note = f"A seed's score is its mean over its task's tests at {describe_lengths(mean_lengths)}."
    else:
        note = "A seed's score is its mean over the unseen test lengths, or over all if none is unseen."
    notes = [note, *_list_notes(groups, differences, {len(values) for values in seed_means.values() if values})]
    title = f"{metric_names.pop() if len(metric_names) == 1 else 'score'} by task and model"
    yield Table(title, ["task", *names], rows, notes)
    header, *rows = map(list, zip(["model", *names], *rows, strict=True))
    yield Table(title, header, rows, notes)


def build_paper_table(
    groups: Sequence[Group],
    differences: Sequence[Difference],
    means: Sequence[LengthMean],
    labels: Labels,
    max_characters: int,
) -> Table:
    """Return the most complete table of `groups` that fits `max_characters`, or else the narrowest."""
    if len(split_by_task(groups)) > 1:
        groups = drop_reevaluations(groups)
    iter_tables = _iter_task_tables if len(split_by_task(groups)) > 1 else _iter_length_tables
    tables = [
        replace(relabel_table(table, labels), notes=[apply_labels(note, labels) for note in table.notes])
        for table in iter_tables(groups, differences, means)
    ]
    return next((table for table in tables if measure_table(table) <= max_characters), min(tables, key=measure_table))
