"""The task × model table, with the published scores that a spec lists."""

from collections.abc import Mapping, Sequence
from statistics import fmean

from rnnbench.formatting import Table, format_score
from rnnbench.report.aggregates import Group, drop_reevaluations, get_heuristic_baseline, get_score_value, split_by_task
from rnnbench.report.naming import IMPROVING, format_missing_seeds, list_improving_notes
from rnnbench.report.tables import MISSING_SEEDS_NOTE
from rnnbench.store.result import Length

PublishedScores = Mapping[str, Mapping[str, float]]
"""Keyed by task and then by configuration, mixer or model."""


def select_unseen_lengths(groups: Sequence[Group]) -> set[Length]:
    """Return the lengths at which every seed of `groups` was tested, restricted to unseen lengths if any exist."""
    tested = [{score.length for score in scores} for group in groups for scores in group.seed_scores]
    shared = set.intersection(*tested) if tested else set()
    return {n for n in shared if all(g.get_exposure(n) == "unseen" for g in groups if g.summaries)} or shared


def _find_published_score(published: PublishedScores, group: Group) -> float | None:
    """Return the score under the most specific name of `group` in `published`. Settings match in any order."""
    for row in (published.get(group.task_title, {}), published.get(group.first.task, {})):
        for name in (group.trained_name, group.name, group.architecture, group.first.model):
            for key, score in row.items():
                if sorted(key.split()) == sorted(name.split()):
                    return score
    return None


def _format_cell(group: Group, lengths: set[Length], published: PublishedScores) -> str:
    metric, means, solved_count, goal = group.first.metric, [], 0, None
    for scores in group.seed_scores if lengths else []:
        scores = [score for score in scores if score.length in lengths]
        means.append(fmean(get_score_value(score, metric) for score in scores))
        goals = [score.goal for score in scores if score.goal is not None]
        goal, baseline = fmean(goals) if goals else None, fmean(score.baseline for score in scores)
        floors = [score.floor for score in scores if score.floor is not None]
        floor = fmean(floors) if floors else None
        solved_count += goal is not None and metric.is_solved(means[-1], goal, baseline, floor)
    lines = [f"mean {format_score(fmean(means))}", f"best {format_score(max(means, key=metric.rank))}"] if means else []
    if group.summaries and not means:
        lines.append("no shared length")
    elif goal is not None or not means:
        lines.append(f"{solved_count} of {len(means) + group.missing_seeds.total()}")
    if group.missing_seeds:
        lines.append(format_missing_seeds(group.missing_seeds))
    if group.improving_count:
        lines.append(f"{group.improving_count} {IMPROVING}")
    if untested_lengths := [score.length for score in group.test_errors if not score.searched]:
        lines.append(f"not tested at {untested_lengths[0]}")
    if (published_score := _find_published_score(published, group)) is not None:
        lines.append(f"paper {published_score:.3f}")
    return "\n".join(lines)


def _format_row_heading(groups: Sequence[Group], lengths: set[Length]) -> str:
    summaries = [summary for group in groups for summary in group.summaries if summary.length_or_file in lengths]
    lines = [groups[0].task_title, f"({groups[0].first.metric.name})"]
    lines += [f"baseline {format_score(fmean(summary.baseline for summary in summaries))}"] if summaries else []
    if (heuristic := get_heuristic_baseline(score for summary in summaries for score in summary.scores)) is not None:
        lines.append(f"heuristic baseline {format_score(heuristic)}")
    return "\n".join(lines)


def build_task_matrix_tables(groups: Sequence[Group], published: PublishedScores) -> list[Table]:
    """Return one table, or no table if `groups` have only one task."""
    groups = drop_reevaluations(groups)
    if len(tasks := split_by_task(groups)) < 2:
        return []
    names, rows = list(dict.fromkeys(group.display_name for task_groups in tasks for group in task_groups)), []
    for task_groups in tasks:
        lengths = select_unseen_lengths(task_groups)
        cells = {group.display_name: _format_cell(group, lengths, published) for group in task_groups}
        rows.append([_format_row_heading(task_groups, lengths), *(cells.get(name, "") for name in names)])
    notes = [
        "A seed's score is its mean over the unseen lengths at which the whole row was tested, or over all such "
        "lengths if none is unseen. Each cell has the mean over seeds, the best seed, and the seeds whose score "
        "counts as solved."
    ]
    notes += [MISSING_SEEDS_NOTE] if any(group.missing_seeds for group in groups) else []
    return [Table("Every task, by model", ["task", *names], rows, notes + list_improving_notes(groups))]
