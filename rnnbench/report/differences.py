"""`--against`: each configuration's difference from a reference, with simultaneous permutation intervals."""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from rnnbench.errors import InputError, suggest_name
from rnnbench.formatting import Table, drop_empty_columns, format_score, pluralize
from rnnbench.report.aggregates import Group, get_score_value, split_by_task
from rnnbench.report.labels import Labels, apply_labels
from rnnbench.report.length_means import LengthMean
from rnnbench.report.naming import IMPROVING, list_improving_notes
from rnnbench.report.permutation import ALPHA, compute_margins, count_required_seeds
from rnnbench.report.statistics import get_metric_range
from rnnbench.spec.settings import find_differing_keys, group_by_key
from rnnbench.store.result import Length
from rnnbench.store.table import Row

COLUMNS = ["model", "task", "length", "difference", "low", "high", "significant"]
SeedScores = dict[int, float]
"""Scores by the index of their seed in `Group.seed_scores`."""


class Difference(NamedTuple):
    group: Group
    reference: Group
    length: Length | str
    """A tested length, the test file, or the range of a mean over lengths."""
    seed_counts: tuple[int, int]
    value: float
    low: float
    high: float
    required_seeds: int | None
    """If there are too few seeds for any difference to be significant, the number that each configuration needs."""

    @property
    def is_significant(self) -> bool:
        return self.low > 0 or self.high < 0


class _Sample(NamedTuple):
    length: Length | str
    scores: SeedScores
    reference_scores: SeedScores


def _list_names(group: Group, labels: Labels) -> list[set[str]]:
    """Return the names of `group` as a variant, a model, a mixer and a label, each with the user's `labels` too."""
    full_names = [group.label, group.display_name, *([] if group.changes else [group.trained_name, group.legend_name])]
    return [
        {alias for name in filter(None, names) for alias in (name, name.rpartition(":")[2], apply_labels(name, labels))}
        for names in ([group.first.variant], [group.first.model], [group.architecture], full_names)
    ]


def _find_references(groups: Sequence[Group], name: str, labels: Labels) -> list[Group]:
    """Return the groups that `name` refers to, under the first kind of name that leaves others to compare."""
    names = [_list_names(group, labels) for group in groups]
    for kind_names in zip(*names, strict=True):
        references = [group for group, aliases in zip(groups, kind_names, strict=True) if name in aliases]
        if any(
            0
            < sum(group.task == other.task for other in references)
            < sum(group.task == other.task for other in groups)
            for group in references
        ):
            return references
    choices = [apply_labels(group.display_name, labels) for group in groups]
    if any(name in aliases for group_names in names for aliases in group_names):
        raise InputError(
            f"--against {name}: no other configuration on the same task has scores to compare with it. "
            f"The configurations are: {'; '.join(dict.fromkeys(choices))}."
        )
    raise InputError(f"--against {name}: no scored configuration has this name. {suggest_name(name, choices)}")


def _match_reference(group: Group, references: Sequence[Group], name: str) -> Group:
    """Return the one of `references` whose protocol, and then whose model options, differ least from `group`'s."""

    def count_differences(reference: Group) -> tuple[bool, int, int]:
        keys = find_differing_keys([group.settings, reference.settings])
        model_key_count = sum(key.startswith("model.") for key in keys)
        return (
            reference.changes not in ({}, group.changes),
            len(keys) - model_key_count,
            model_key_count + (reference.changes != group.changes),
        )

    min_counts = min(map(count_differences, references))
    nearest, *tied = (reference for reference in references if count_differences(reference) == min_counts)
    if tied:
        raise InputError(
            f"--against {name}: {group.display_name} is equally near to "
            f"{'; '.join(reference.display_name for reference in [nearest, *tied])}. "
            "Give one of these names, or select with --where or --best-over."
        )
    return nearest


def _collect_scores(group: Group) -> dict[Length | str, SeedScores]:
    scores: dict[Length | str, SeedScores] = {summary.length_or_file: {} for summary in group.summaries}
    for index, seed_scores in enumerate(group.seed_scores):
        for score in seed_scores:
            scores.setdefault(score.length, {})[index] = get_score_value(score, group.first.metric)
    return scores


def _test_family(group: Group, reference: Group, samples: Sequence[_Sample], alpha: float) -> list[Difference]:
    """Return the differences of `samples`, which have the same seeds, with a joint error rate of `alpha`."""
    first = [list(sample.scores.values()) for sample in samples]
    second = [list(sample.reference_scores.values()) for sample in samples]
    seed_counts, margins = (len(first[0]), len(second[0])), compute_margins(first, second, alpha)
    differences = []
    for index, sample in enumerate(samples):
        value = fmean(first[index]) - fmean(second[index])
        low, high = get_metric_range(group.first.metric, first[index] + second[index])
        margin = margins[index] if margins else math.inf
        bounds = (value - margin, value + margin) if math.isfinite(value) else (-math.inf, math.inf)
        interval = max(bounds[0], low - high), min(bounds[1], high - low)
        required_seeds = None if margins else count_required_seeds(alpha)
        differences.append(Difference(group, reference, sample.length, seed_counts, value, *interval, required_seeds))
    return differences


def compute_differences(
    groups: Sequence[Group],
    name: str,
    labels: Labels,
    means: Sequence[LengthMean] = (),
    length_range: str | None = None,
) -> list[Difference]:
    """Return the differences of `groups` from those that `name` refers to, on the same task.

    The lengths of one pair of configurations are tested jointly, and `ALPHA` is divided equally among the pairs.
    With a `length_range`, only the `means` over it are tested.
    """
    scored_groups = [group for group in groups if group.summaries]
    if length_range:
        scores: dict[int, dict[Length | str, SeedScores]] = {
            id(mean.group): {length_range: dict(enumerate(mean.seed_means))} if mean.seed_means else {}
            for mean in means
        }
    else:
        scores = {id(group): _collect_scores(group) for group in scored_groups}
    reference_ids, families = set(map(id, _find_references(scored_groups, name, labels))), []
    for task_groups in split_by_task(scored_groups):
        references = [group for group in task_groups if id(group) in reference_ids]
        for group in (group for group in task_groups if references and id(group) not in reference_ids):
            reference = _match_reference(group, references, name)
            first, second = scores[id(group)], scores[id(reference)]
            samples = [_Sample(length, first[length], second[length]) for length in first if length in second]
            seed_sets = group_by_key(samples, lambda sample: [list(sample.scores), list(sample.reference_scores)])
            families += [(group, reference, family) for family in seed_sets]
    if not families:
        raise InputError(f"--against {name}: no other configuration was tested at any of its lengths. Use eval --out.")
    return [difference for family in families for difference in _test_family(*family, ALPHA / len(families))]


def build_difference_rows(differences: Sequence[Difference], labels: Labels) -> list[Row]:
    """Return the rows of `differences.csv`."""
    keys = find_differing_keys([side.settings for item in differences for side in (item.group, item.reference)])
    has_variants, rows = any(item.group.first.variant for item in differences), []
    for item in differences:
        group = item.group
        values = [group.first.model, group.first.task, item.length, item.value, item.low, item.high]
        row: Row = dict(zip(COLUMNS, [*values, item.is_significant], strict=True))
        row |= {"label": apply_labels(group.label, labels), "against": apply_labels(item.reference.label, labels)}
        row |= {"metric": group.first.metric.name, "seeds": item.seed_counts[0], "against_seeds": item.seed_counts[1]}
        row |= {"seeds_needed": item.required_seeds}
        row |= {"variant": group.first.variant} if has_variants else {}
        rows.append(row | {key: group.settings.get(key) for key in keys if key not in row})
    return rows


def describe_missing_seeds(differences: Sequence[Difference]) -> list[str]:
    """Return a note if some of `differences` have too few seeds to be significant."""
    if not (untested := [item for item in differences if item.required_seeds]):
        return []
    pair_count = len({(id(item.group), id(item.reference)) for item in differences})
    return [
        f"Too few seeds: with {pluralize(pair_count, 'pair')} of configurations, each needs at least "
        f"{untested[0].required_seeds} seeds before any difference can be significant, and the fewest have "
        f"{min(min(item.seed_counts) for item in untested)}."
    ]


def describe_method() -> str:
    return (
        f"Intervals are from a permutation test over seeds, and hold jointly at {1 - ALPHA:.0%} over all lengths "
        "and configurations."
    )


def _format_signed(value: float) -> str:
    return ("+" if value > 0 else "-" if value < 0 else "") + format_score(abs(value))


def build_difference_tables(differences: Sequence[Difference]) -> list[Table]:
    """Return one table for each task of `differences`."""
    tables = []
    for items in group_by_key(differences, lambda item: item.group.task):
        reference_names, rows = {item.reference.display_name for item in items}, []
        for item in items:
            names = [item.group.display_name, item.reference.display_name if len(reference_names) > 1 else ""]
            interval = "" if item.required_seeds else f"{_format_signed(item.low)} to {_format_signed(item.high)}"
            verdict = "too few seeds" if item.required_seeds else "yes" if item.is_significant else "no"
            seeds = " and ".join(map(str, item.seed_counts))
            improving_counts = item.group.improving_count, item.reference.improving_count
            improving = " and ".join(map(str, improving_counts)) if any(improving_counts) else ""
            rows.append([*names, str(item.length), _format_signed(item.value), interval, seeds, verdict, improving])
        header = [
            "model",
            "against",
            "length",
            "difference",
            f"{1 - ALPHA:.0%} interval",
            "seeds",
            "significant",
            IMPROVING,
        ]
        first = items[0]
        notes = [describe_method(), "A difference that is not significant may still be real."]
        notes += describe_missing_seeds(differences) if any(item.required_seeds for item in items) else []
        sides = [side for item in items for side in (item.group, item.reference)]
        notes += ["Failed and unfinished seeds are excluded."] if any(side.missing_seeds for side in sides) else []
        notes += list_improving_notes(sides)
        reference_name = first.reference.display_name if len(reference_names) == 1 else first.reference.name
        title = f"{first.group.task_title}: difference in {first.group.first.metric.name} from {reference_name}"
        tables.append(Table(title, *drop_empty_columns(header, rows), notes, words=1 + (len(reference_names) > 1)))
    return tables
