"""The score tables: one configuration by length, or several compared."""

import textwrap
from collections import Counter
from collections.abc import Sequence
from itertools import zip_longest
from statistics import fmean

from rnnbench.formatting import (
    Table,
    drop_empty_columns,
    format_budget_deviation,
    format_score,
    format_value,
    pluralize,
)
from rnnbench.report import aggregates, statistics
from rnnbench.report.aggregates import SAMPLES, Group, LengthSummary, get_heuristic_baseline, get_score_value
from rnnbench.report.naming import (
    IMPROVING,
    format_improving_seeds,
    format_length_unit,
    format_missing_seeds,
    list_improving_notes,
)
from rnnbench.spec.settings import CODE, find_differing_keys, group_by_key
from rnnbench.store.result import FILE, Length

MAX_COLUMNS = 5
ERROR_COLUMN_WIDTH, MAX_ERROR_LINES = 50, 4
MISSING_SEEDS_NOTE = "Failed, unfinished and untested seeds are excluded from means, and count as unsolved."


def _format_solved_count(summary: LengthSummary) -> str:
    return "" if summary.solved_count is None else f"{summary.solved_count} of {summary.seed_count}"


def format_seed_count(scored_count: int, missing_seeds: Counter[str]) -> str:
    """Return `4`, or `3 of 4 (1 failed)` if some seeds have no score."""
    if not missing_seeds:
        return str(scored_count)
    return f"{scored_count} of {scored_count + missing_seeds.total()} ({format_missing_seeds(missing_seeds)})"


def _format_state_budget(group: Group, suffix: str = "") -> str:
    """Return the state size, or an empty string unless `model.state_bytes` set a budget."""
    state_bytes = group.first.budgeted_state_bytes
    return "" if state_bytes is None else format_budget_deviation(state_bytes, group.first.state_budget, suffix)


def _format_mean(summary: LengthSummary, name: str) -> str:
    values = (get_score_value(score, summary.metric, name) for score in summary.scores)
    return format_score(fmean(values)) if name in summary.scores[0].values else ""


def _describe_goal(summaries: Sequence[LengthSummary]) -> str:
    metric = summaries[0].metric
    scores = [score for summary in summaries for score in summary.scores if score.goal is not None]
    goals = sorted({score.goal for score in scores if score.goal is not None})
    margins = {f"{abs(score.goal / score.floor - 1):.0%}" if score.goal and score.floor else None for score in scores}
    if len(goals) > 1 and len(margins) == 1 and None not in margins:
        return f"Solved: {metric.name} within {margins.pop()} of the floor"
    texts = [f"{metric.name} of {goal:g} or {'more' if metric.higher_is_better else 'less'}" for goal in goals]
    return f"Solved: {texts[0]}" if len(texts) == 1 else f"Trials have different goals: {'; '.join(texts)}"


def _list_length_notes(groups: Sequence[Group]) -> list[str]:
    """Return the notes on missing seeds and on the unit of length, for a table of one task's `groups`."""
    has_missing_seeds = any(g.missing_seeds or any(summary.missing_seeds for summary in g.summaries) for g in groups)
    notes = [MISSING_SEEDS_NOTE] if has_missing_seeds else []
    return notes + ([f"Unit of length: {groups[0].first.length_unit}."] if format_length_unit(groups[0]) else [])


def _list_score_notes(groups: Sequence[Group]) -> list[str]:
    summaries = [summary for group in groups for summary in group.summaries]
    notes = ["Baseline: a predictor that ignores the input, fitted on other examples."]
    if any(summary.heuristic_baseline is not None for summary in summaries):
        notes.append("Heuristic baseline: the best known shortcut, which reads the input but skips the real task.")
    if any(summary.floor is not None for summary in summaries):
        notes.append("Floor: the best expected score of any model.")
    if any(score.goal is not None for summary in summaries for score in summary.scores):
        notes.append(f"{_describe_goal(summaries)}, and clearly better than the baseline.")
    if any(group.samples for group in groups):
        notes.append("Seeds that were tested with different eval.samples are reported separately.")
    return notes + list_improving_notes(groups) + _list_length_notes(groups)


def list_lengths(groups: Sequence[Group]) -> list[Length]:
    """Return the lengths of `eval.lengths` followed by the test file, including those whose test failed."""
    lengths = {summary.length_or_file for group in groups for summary in group.summaries}
    lengths |= {score.length for group in groups for score in group.test_errors if not score.searched}
    return sorted(lengths, key=lambda length: (length == FILE, length))


def _has_mixed_sample_counts(groups: Sequence[Group]) -> bool:
    return len({point.samples for group in groups for point in group.points}) > 1


def _list_secondary_metrics(groups: Sequence[Group]) -> list[str]:
    names = dict.fromkeys(name for group in groups for summary in group.summaries for name in summary.scores[0].values)
    return [name for name in names if name not in (groups[0].first.metric.name, "loss")]


def _orient_table(title: str, header: list[str], rows: list[list[str]], notes: list[str], config_count: int) -> Table:
    """Return a table with one row per configuration. Transpose it if `config_count <= MAX_COLUMNS`."""
    if config_count <= MAX_COLUMNS:
        header, *rows = map(list, zip(header, *rows, strict=True))
    return Table(title, header, rows, notes)


def _build_secondary_metric_tables(groups: Sequence[Group], title: str) -> list[Table]:
    """Return a table of the task's secondary metrics, if any, on the test file or at the longest length."""
    names = _list_secondary_metrics(groups)
    if len(set(names) - {"accuracy", "exact"}) < 2:
        return []
    rows = []
    for group in groups:
        if group.summaries:
            last = group.summaries[-1]
            seeds = format_seed_count(len(last.scores), last.missing_seeds) if last.missing_seeds else ""
            rows.append([group.display_name, str(last.length_or_file), seeds, *(_format_mean(last, n) for n in names)])
        else:
            rows.append([group.display_name, "", format_seed_count(0, group.missing_seeds), *[""] * len(names)])
    header, rows = drop_empty_columns(["", "length", "seeds", *names], rows)
    return [_orient_table(f"{title}: further scores", header, rows, _list_length_notes(groups), len(groups))]


def _build_single_config_table(group: Group) -> Table:
    seed_count, metric_names = len(group.results), [*_list_secondary_metrics([group]), "loss"]
    header = ["length", "seen as", group.first.metric.name, "worst to best", "seeds", "samples", "baseline"]
    header += ["heuristic baseline", "floor", "solved", *metric_names]
    is_partly_tested = any(s.missing_seeds or len(s.scores) < len(group.seed_scores) for s in group.summaries)
    rows = []
    for length in list_lengths([group]):
        if summary := group.get_summary(length):
            ranked = sorted(summary.values, key=summary.metric.rank)
            cells = [
                format_score(summary.mean),
                f"{format_score(ranked[0])} to {format_score(ranked[-1])}" if seed_count > 1 else "",
                format_seed_count(len(summary.scores), summary.missing_seeds) if is_partly_tested else "",
                str(summary.samples) if _has_mixed_sample_counts([group]) else "",
                *map(format_score, (summary.baseline, summary.heuristic_baseline, summary.floor)),
                *(_format_solved_count(summary), *(_format_mean(summary, name) for name in metric_names)),
            ]
        else:
            cells = ["not tested", *[""] * (len(header) - 3)]
        rows.append([str(length), summary.exposure if summary else "", *cells])
    parameters = format_budget_deviation(group.first.parameters, group.first.budget, " parameters")
    title = f"{group.display_name} on {group.task_title}: {parameters}, "
    title += f"{state}, " if (state := _format_state_budget(group, " bytes of state")) else ""
    title += f"seed {group.first.seed}" if seed_count == 1 else f"mean of {pluralize(len(group.seed_scores), 'seed')}"
    title += f" ({format_missing_seeds(group.missing_seeds)})" if group.missing_seeds else ""
    if group.improving_count:
        title += f", {IMPROVING}" if seed_count == 1 else f", {format_improving_seeds(group)} {IMPROVING}"
    return Table(title, *drop_empty_columns(header, rows), _list_score_notes([group]), words=2)


def _build_settings_table(groups: Sequence[Group], title: str, extra_keys: Sequence[str]) -> Table:
    """Return a table of `extra_keys`, the settings that differ between `groups`, and their training cost."""
    keys = list(dict.fromkeys([*extra_keys, *find_differing_keys([group.settings for group in groups])]))
    is_named_by_model = all(group.trained_name == group.first.model for group in groups)
    keys = [key for key in keys if key != SAMPLES and not (key == "model" and is_named_by_model)]
    rows, has_state = [], any(map(_format_state_budget, groups))
    for group in groups:
        finished = group.finished_results
        statuses = Counter(r.status if r.status in ("done", "failed") else "unfinished" for r in group.results)
        row = [group.trained_name, *(format_value(group.settings.get(key, "")) for key in keys)]
        row.append(format_budget_deviation(group.first.parameters, group.first.budget))
        row += [_format_state_budget(group)] if has_state else []
        row.append(f"{fmean(result.total_steps for result in finished):,.0f}" if finished else "")
        row.append(f"{fmean(result.total_seconds for result in finished):,.1f}" if finished else "")
        rows.append([*row, ", ".join(f"{count} {status}" for status, count in sorted(statuses.items()))])
    header = ["", *keys, "parameters", *(["state bytes"] if has_state else []), "mean updates", "mean seconds", "seeds"]
    notes = ["Code: a plug-in's versions, in the order that they first ran."] if CODE in keys else []
    title += ": what differs" if len(groups) > 1 or extra_keys else ": training"
    return _orient_table(title, header, rows, notes, len(groups))


def _format_score_cell(group: Group, length: Length, has_several_seeds: bool) -> str:
    missing_seeds = format_missing_seeds(group.count_missing_seeds(length))
    if not (summary := group.get_summary(length)):
        return missing_seeds if has_several_seeds else missing_seeds.removeprefix("1 ")
    parts = [format_score(summary.mean)]
    if summary.statistics.std is not None:
        parts.append(f"±{format_score(summary.statistics.std)}".replace("±0.", "±."))
    if has_several_seeds:
        solved_count = summary.solved_count
        parts.append(f"n={len(summary.scores)}" if solved_count is None else f"{solved_count}/{summary.seed_count}")
    return " ".join([*parts, f"({missing_seeds})"] if missing_seeds else parts)


def _build_comparison_table(groups: Sequence[Group], title: str) -> Table:
    lengths, has_several_seeds = list_lengths(groups), any(len(group.results) > 1 for group in groups)
    columns = [[summary for group in groups if (summary := group.get_summary(length))] for length in lengths]
    rows = [[g.display_name, *(_format_score_cell(g, n, has_several_seeds) for n in lengths)] for g in groups]
    reference_rows = {
        "baseline": [fmean(summary.baseline for summary in column) if column else None for column in columns],
        "heuristic baseline": [get_heuristic_baseline(x for s in column for x in s.scores) for column in columns],
        "floor": [column[0].floor if column else None for column in columns],
    }
    rows += [[name, *map(format_score, values)] for name, values in reference_rows.items() if set(values) != {None}]
    if _has_mixed_sample_counts(groups):
        rows.append(["samples", *(" or ".join(dict.fromkeys(str(s.samples) for s in column)) for column in columns)])
    exposure_sets = [{summary.exposure for summary in column} or {""} for column in columns]
    rows.append(["seen as", *(exposures.pop() if len(exposures) == 1 else "mixed" for exposures in exposure_sets)])
    notes = _list_score_notes(groups)
    if has_several_seeds:
        notes.insert(0, "Each cell: the mean ± the sample standard deviation over seeds, and the seeds that solved it.")
    if "mixed" in rows[-1]:
        notes.append("Mixed: only some configurations were trained or validated at that length.")
    title += f": {groups[0].first.metric.name} at each length"
    header = ["length", *map(str, lengths)]
    if any(group.improving_count for group in groups):
        header.append(IMPROVING)
        rows = [[*row, cell] for row, cell in zip_longest(rows, map(format_improving_seeds, groups), fillvalue="")]
    return _orient_table(title, header, rows, notes, len(groups))


def _build_statistics_tables(groups: Sequence[Group], title: str) -> list[Table]:
    """Return tables of seed statistics: for one group at each length, or for several at the longest common length."""
    if all(len(group.seed_scores) < 2 for group in groups):
        return []
    scored_groups = [group for group in groups if group.summaries]
    title, summaries = f"{title}: {groups[0].first.metric.name} over seeds", scored_groups[0].summaries
    names = [str(summary.length_or_file) for summary in summaries]
    if len(groups) > 1:
        shared = [n for n in list_lengths(groups) if all(group.get_summary(n) for group in scored_groups)]
        summaries = [(g.get_summary(shared[-1]) if shared else None) or g.summaries[-1] for g in scored_groups]
        names = [g.display_name + ("" if shared else f" at {g.summaries[-1].length_or_file}") for g in scored_groups]
        if shared:
            title += ", on the test file" if shared[-1] == FILE else f", at length {shared[-1]}"
    rows = []
    for name, summary in zip(names, summaries, strict=True):
        seeds = format_seed_count(len(summary.scores), summary.missing_seeds)
        rows.append([name, seeds, *summary.statistics.format_cells(), _format_solved_count(summary)])
    header = ["model" if len(groups) > 1 else "length", "seeds", *statistics.HEADER, "solved"]
    padding = [""] * (len(header) - 2)
    rows += [[g.display_name, format_seed_count(0, g.missing_seeds), *padding] for g in groups if not g.summaries]
    return [Table(title, *drop_empty_columns(header, rows), [statistics.NOTE, *_list_length_notes(groups)])]


def _build_error_tables(groups: Sequence[Group], title: str) -> list[Table]:
    """Return one table of the lengths at which `groups` could not be tested, or no table."""
    rows = []
    for group in groups:
        for scores in group_by_key(group.test_errors, lambda score: [score.length, score.error]):
            error = textwrap.fill(str(scores[0].error), ERROR_COLUMN_WIDTH, max_lines=MAX_ERROR_LINES)
            rows.append([group.display_name, str(scores[0].length), f"{len(scores)} of {len(group.results)}", error])
    header, notes = ["model", "length", "seeds", "error"], ["Each trial's result.json has the full error."]
    return [Table(f"{title}: lengths that could not be tested", header, rows, notes)] if rows else []


def build_score_tables(groups: Sequence[Group], extra_keys: Sequence[str] = ()) -> list[Table]:
    """Return each task's tables. The settings in `extra_keys` are shown even if they are equal in all `groups`."""
    tables = []
    for task_groups in aggregates.split_by_task(groups):
        title, configs = task_groups[0].task_title, aggregates.deduplicate_configs(task_groups)
        has_scores = any(group.summaries for group in task_groups)
        if len(configs) > 1 or extra_keys or not has_scores:
            tables.append(_build_settings_table(configs, title, extra_keys))
        if len(task_groups) == 1 and has_scores and not extra_keys:
            tables.append(_build_single_config_table(task_groups[0]))
        elif has_scores:
            tables += [_build_comparison_table(task_groups, title), *_build_secondary_metric_tables(task_groups, title)]
        tables += [*_build_error_tables(task_groups, title), *_build_statistics_tables(task_groups, title)]
    return tables
