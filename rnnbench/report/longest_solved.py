"""The longest length that each configuration solves, and its cost in bytes and time."""

from collections.abc import Sequence
from typing import NamedTuple

from rnnbench.formatting import Table, drop_empty_columns, format_bytes, format_microseconds
from rnnbench.report.aggregates import Group, compute_median, compute_state_bytes, split_by_task
from rnnbench.report.naming import (
    IMPROVING,
    IMPROVING_NOTE,
    format_improving_seeds,
    format_length_unit,
    format_missing_seeds,
)
from rnnbench.store.result import FILE, Result, Score

LIMITS = {
    "model": "the model failed at the next tested length, which is at most 10% longer or the next valid one",
    "grid": "the model failed at the next tested length, and no search tested the lengths in between",
    "cap": "no longer length was tested",
    "memory": "a longer test did not fit in memory",
    "task": "the task has no longer length",
    "error": "the next length could not be tested",
}
COLUMN_NOTES = {
    "worst to best": "Worst to best: the range of the individual seeds' longest solved lengths.",
    "also solved": "Also solved: by more than half of the seeds, but above a length that failed or was not tested.",
}


class SolvedLength(NamedTuple):
    length: int
    """0 if no length is solved."""
    limit: str | None = None
    """A key of `LIMITS`."""

    @property
    def is_lower_bound(self) -> bool:
        return self.limit in ("cap", "memory", "task", "error")

    def __str__(self) -> str:
        if not self.length:
            return "not tested" if self.is_lower_bound else "none"
        return f"{'≥ ' if self.is_lower_bound else ''}{self.length:,}"


class LongestSolved(NamedTuple):
    majority: SolvedLength | None
    """The length that more than half of the seeds solve. None if the task has no goal, or no seed was tested."""
    solved_count: int
    """The number of seeds that solve at least that length."""
    seed_lengths: list[SolvedLength]
    """One per seed, in ascending order, with 0 for an unfinished seed. Empty if `majority` is None."""
    state_bytes: int | None
    train_seconds_per_token: float | None
    infer_seconds_per_token: float | None


def _find_seed_length(group: Group, result: Result, scores: Sequence[Score]) -> SolvedLength | None:
    """Return the longest solved length below the first failure in `scores`, which are those of the seed `result`."""
    scores = [score for score in scores if score.length != FILE]
    search = next((search for search in result.searches if search.changes == group.overrides), None)
    if not search and all(score.error or score.solved is None for score in scores):
        return None
    failure = next((score for score in scores if score.error or score.solved is False), None)
    solved_lengths = [search.longest_solved if search else 0, *(int(score.length) for score in scores if score.solved)]
    length = max((n for n in solved_lengths if not failure or n < int(failure.length)), default=0)
    if failure and not failure.error:
        is_bisected = search and search.limit == "model" and search.longest_solved <= length
        return SolvedLength(length, "model" if is_bisected else "grid" if length else None)
    if search and search.longest_solved == length and (not failure or search.limit == "memory"):
        return SolvedLength(length, search.limit)
    return SolvedLength(length, "error" if failure else "cap")


def find_longest_solved(group: Group) -> LongestSolved:
    seeds = group.list_tested_seeds()
    seed_lengths = [length for result, scores in seeds if (length := _find_seed_length(group, result, scores))]
    seed_lengths += [SolvedLength(0)] * group.missing_seeds.total() if seed_lengths else []
    seed_lengths.sort(key=lambda seed: (seed.length, seed.is_lower_bound))
    majority = seed_lengths[(len(seed_lengths) - 1) // 2] if seed_lengths else None
    if majority and majority.length:
        solved_count = sum(seed.length >= majority.length for seed in seed_lengths)
        cost_scores = [score for _, scores in seeds for score in scores if score.length == majority.length]
    else:
        solved_count, cost_scores = 0, group.summaries[0 if majority else -1].scores if group.summaries else []
    train_seconds = compute_median(result.train_seconds_per_token for result, _ in seeds)
    infer_seconds = compute_median(score.seconds_per_token for score in cost_scores)
    state_bytes = compute_state_bytes(cost_scores)
    return LongestSolved(majority, solved_count, seed_lengths, state_bytes, train_seconds, infer_seconds)


def _format_cells(group: Group, longest: LongestSolved) -> list[str]:
    limit = seeds = seed_range = solved_above = ""
    if majority := longest.majority:
        if majority.length:
            limit, seeds = majority.limit or "", f"{longest.solved_count} of {len(longest.seed_lengths)}"
        worst, best = longest.seed_lengths[0], longest.seed_lengths[-1]
        seed_range = f"{worst} to {best}" if worst.length < best.length else ""
        solved_lengths = (point.length for point in group.points if 2 * (point.solved_count or 0) > point.seed_count)
        lengths = [length for length in solved_lengths if length > majority.length]
        solved_above = ", ".join(map(str, lengths)) if len(lengths) <= 3 else f"{len(lengths)} lengths to {lengths[-1]}"
    if missing_seeds := format_missing_seeds(group.missing_seeds):
        seeds = f"{seeds} ({missing_seeds})" if seeds else missing_seeds
    times = map(format_microseconds, (longest.train_seconds_per_token, longest.infer_seconds_per_token))
    return [
        str(majority or ""),
        limit,
        seeds,
        seed_range,
        solved_above,
        format_bytes(longest.state_bytes),
        *times,
        format_improving_seeds(group),
    ]


def build_longest_solved_tables(groups: Sequence[Group]) -> list[Table]:
    """Return one table for all tasks, or no table if none of `groups` was tested."""
    if not any(group.list_tested_seeds() for group in groups):
        return []
    entries = [(group, find_longest_solved(group)) for task_groups in split_by_task(groups) for group in task_groups]
    rows = [[group.task_title, group.display_name, *_format_cells(group, longest)] for group, longest in entries]
    header = ["task", "model", "longest solved", "limit", "seeds", "worst to best", "also solved", "state"]
    header, rows = drop_empty_columns([*header, "train µs/token", "infer µs/token", IMPROVING], rows)
    notes = []
    if majorities := [longest.majority for _, longest in entries if longest.majority]:
        notes.append("Longest solved: by more than half of the seeds, with no failure at a shorter tested length.")
        limits = {majority.limit for majority in majorities if majority.length}
        notes += [f"Limit {name}: {text}." for name, text in LIMITS.items() if name in limits]
        notes += [note for column, note in COLUMN_NOTES.items() if column in header]
        units = {group.first.task: unit for group, _ in entries if (unit := format_length_unit(group))}
        notes += [f"Unit of length: {', '.join(task + unit for task, unit in units.items())}."] if units else []
        notes.append("State and inference are at the longest solved length, or else at the shortest tested.")
    if any(group.summaries and not longest.majority for group, longest in entries):
        notes.append("With no length to solve, state and inference are those of the last test.")
    notes += [IMPROVING_NOTE] if IMPROVING in header else []
    notes.append("Costs are medians over seeds.")
    return [Table("Longest length solved, and its cost", header, rows, notes, words=2)]
