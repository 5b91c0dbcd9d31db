"""A configuration's results, aggregated over its seeds."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from statistics import fmean, median
from typing import Any

from rnnbench.data.metrics import Metric
from rnnbench.report.statistics import Statistics, compute_statistics
from rnnbench.spec.architecture import format_architecture
from rnnbench.spec.settings import CODE, format_settings, group_by_key
from rnnbench.store.result import FILE, Length, Result, Score, get_length_key
from rnnbench.store.tuning import Tuning

SAMPLES = "eval.samples"
SIZE_OPTIONS = ("hidden", "slots", "width", "key", "state")
"""The model options that scale a memory without changing its architecture."""
EXPOSURES = ("trained", "validated", "unknown", "shorter", "unseen", "held out")
"""Ordered from the most exposure in training to the least."""


def get_score_value(score: Score, metric: Metric, name: str | None = None) -> float:
    """Return the value `name`, by default `metric`'s. If it is not finite, return the infinity that ranks last."""
    name = name or metric.name
    if (value := score.values.get(name)) is not None:
        return value
    return -math.inf if name == metric.name and metric.higher_is_better else math.inf


def compute_median(values: Iterable[float | None]) -> float | None:
    """Return the median of the `values` that are not None, or None if there are none."""
    known_values = [value for value in values if value is not None]
    return median(known_values) if known_values else None


def compute_state_bytes(scores: Iterable[Score]) -> int | None:
    """Return the median state size of `scores`. Seeds differ if the size depends on the data or the weights."""
    state_bytes = compute_median(score.state_bytes for score in scores)
    return None if state_bytes is None else round(state_bytes)


def get_heuristic_baseline(scores: Iterable[Score]) -> float | None:
    baselines = [score.heuristic_baseline for score in scores if score.heuristic_baseline is not None]
    return fmean(baselines) if baselines else None


@dataclass(frozen=True)
class LengthSummary:
    """The scores of a configuration's seeds at one length, or on the test file."""

    metric: Metric
    scores: list[Score]
    missing_seeds: Counter[str]
    """The number of seeds without a score, by cause: `failed`, `unfinished` or `not tested`."""
    exposure: str

    @property
    def length_or_file(self) -> Length:
        return self.scores[0].length

    @property
    def length(self) -> int:
        return int(self.length_or_file)

    @property
    def seed_count(self) -> int:
        return len(self.scores) + self.missing_seeds.total()

    @property
    def solved_count(self) -> int | None:
        solved_flags = [score.solved for score in self.scores if score.solved is not None]
        return sum(solved_flags) if solved_flags else None

    @property
    def values(self) -> list[float]:
        return [get_score_value(score, self.metric) for score in self.scores]

    @property
    def mean(self) -> float:
        return fmean(self.values)

    @cached_property
    def statistics(self) -> Statistics:
        return compute_statistics(self.values, self.metric)

    @property
    def samples(self) -> int:
        return self.scores[0].samples

    @property
    def baseline(self) -> float:
        return fmean(score.baseline for score in self.scores)

    @property
    def heuristic_baseline(self) -> float | None:
        return get_heuristic_baseline(self.scores)

    @property
    def floor(self) -> float | None:
        return self.scores[0].floor

    @property
    def state_bytes(self) -> int | None:
        return compute_state_bytes(self.scores)


@dataclass
class Group:
    """The seeds of one configuration, as trained or as re-evaluated with the settings in `changes`."""

    results: list[Result]
    changes: dict[str, Any]
    name: str = ""
    """The variant's name, or `architecture` if variants do not distinguish the task's configurations."""
    legend_name: str = ""
    """`name`, with the settings that distinguish it among its task's configurations with equal `train.lengths`."""
    trained_name: str = ""
    """`legend_name`, with `train.lengths` if needed. It is unique within the task."""
    trained_label: str = ""
    """`trained_name`, with the task if needed. It is unique within the report."""
    style_index: int = 0
    """The index of its colour and marker."""
    command_index: int = 0
    """The position of the first recorded command that planned one of its seeds, or 0 if there is none."""
    overridden_keys: Sequence[str] = ()
    """The settings that the overrides of that command assigned."""
    task_title: str = ""
    version: str | None = None
    """The plug-in's version, such as `v2`, if its code was edited between trials."""
    seed_scores: list[list[Score]] = field(default_factory=list)
    """Each finished seed's scores, sorted by length, without `test_errors`."""
    samples: int | None = None
    """The number of test examples per length, if it differs between the configuration's seeds."""

    @property
    def first(self) -> Result:
        return self.results[0]

    @cached_property
    def finished_results(self) -> list[Result]:
        return [result for result in self.results if result.status == "done"]

    @property
    def architecture(self) -> str:
        """The names of the model's mixers, or the model's name if it has none."""
        return format_architecture(self.first.spec["model"])

    @property
    def _changes_suffix(self) -> str:
        return f", tested with {' '.join(format_settings(self.changes, list(self.changes)))}" if self.changes else ""

    @property
    def label(self) -> str:
        return self.trained_label + self._changes_suffix

    @property
    def display_name(self) -> str:
        """The configuration's label in a table that shows the task separately."""
        # `trained_name` is unique only within the task that it was trained on.
        name = self.trained_label if self.task.keys() & self.changes.keys() else self.trained_name
        return name + self._changes_suffix + (" (not retrained)" if self.overrides else "")

    @cached_property
    def settings(self) -> dict[str, Any]:
        stored = {key: value for key, value in self.first.settings.items() if key != CODE}
        derived = {CODE: self.version, SAMPLES: self.samples}
        return stored | {key: value for key, value in derived.items() if value} | self.changes

    @property
    def settings_without_sizes(self) -> dict[str, Any]:
        size_keys = {key for key in self.settings if key.startswith("model.") and key.split(".")[-1] in SIZE_OPTIONS}
        return {key: value for key, value in self.settings.items() if key not in size_keys}

    @property
    def overrides(self) -> dict[str, Any]:
        """The `changes` that the user requested."""
        return {key: value for key, value in self.changes.items() if key != SAMPLES}

    @property
    def changed_slots_key(self) -> str | None:
        """The key of the slot count that `changes` overrides, such as `model.mixer.slots`."""
        keys = (key for key, value in self.changes.items() if key.endswith(".slots") and isinstance(value, int))
        return next((key for key in keys if key.startswith("model.")), None)

    @cached_property
    def task(self) -> dict[str, Any]:
        return {key: value for key, value in self.settings.items() if key.partition(".")[0] == "task"}

    @cached_property
    def tunings(self) -> list[Tuning]:
        """The learning-rate searches, one per selected rate. Seeds from different machines may differ in rate."""
        return list({result.tuning.lr: result.tuning for result in self.results if result.tuning}.values())

    @cached_property
    def missing_seeds(self) -> Counter[str]:
        """The counts of `failed` and `unfinished` seeds. Of groups split by `samples`, only the first counts them."""
        statuses = [] if SAMPLES in self.changes else [result.status for result in self.results]
        return Counter("failed" if status == "failed" else "unfinished" for status in statuses if status != "done")

    @cached_property
    def improving_count(self) -> int:
        """The number of finished seeds whose training ended while their validation score was rising."""
        return sum(bool(result.still_improving) for result in self.finished_results)

    @cached_property
    def test_errors(self) -> list[Score]:
        """The finished seeds' entries for the lengths that could not be tested, sorted by length."""
        scores = (score for result in self.finished_results for score in result.scores)
        return sorted((score for score in scores if score.error and score.changes == self.changes), key=get_length_key)

    def count_missing_seeds(self, length: Length) -> Counter[str]:
        return self.missing_seeds + Counter("not tested" for score in self.test_errors if score.length == length)

    def get_exposure(self, length: Length) -> str:
        """Return the highest exposure of any seed to `length`. Under a curriculum, seeds train on different lengths."""
        return min(
            (result.get_exposure(length) for result in self.finished_results or self.results), key=EXPOSURES.index
        )

    @cached_property
    def summaries(self) -> list[LengthSummary]:
        """One `LengthSummary` per length, in ascending order, followed by one for the test file."""
        all_scores = sorted((score for scores in self.seed_scores for score in scores), key=get_length_key)
        summaries = []
        for scores in group_by_key(all_scores, lambda score: score.length):
            length = scores[0].length
            exposure = scores[0].get_overlap_exposure() or self.get_exposure(length)
            summaries.append(LengthSummary(self.first.metric, scores, self.count_missing_seeds(length), exposure))
        return summaries

    @cached_property
    def points(self) -> list[LengthSummary]:
        """The data points of a plot against length: `summaries` without the test file's."""
        return [summary for summary in self.summaries if summary.length_or_file != FILE]

    def get_summary(self, length: Length) -> LengthSummary | None:
        return next((summary for summary in self.summaries if summary.length_or_file == length), None)

    def list_tested_seeds(self) -> list[tuple[Result, list[Score]]]:
        """Return each finished seed with its sorted scores, including its length search's and its `test_errors`."""
        pooled_ids, seeds = {id(score) for scores in [*self.seed_scores, self.test_errors] for score in scores}, []
        for result in self.finished_results:
            scores = [score for score in result.scores if score.changes == self.overrides]
            selected = sorted(
                (score for score in scores if score.searched or id(score) in pooled_ids), key=get_length_key
            )
            if selected and (len(selected) == len(scores) or not all(score.searched for score in selected)):
                seeds.append((result, selected))
        return seeds

    @property
    def validation_rank(self) -> tuple[float, float]:
        """A sort key (higher is better): the fraction of finished seeds, then their mean validation score."""
        scores = [result.validation for result in self.finished_results if result.validation is not None]
        return len(scores) / len(self.results), self.first.metric.rank(fmean(scores)) if scores else 0.0

    @property
    def validation_loss(self) -> float | None:
        """The mean validation loss of the finished seeds, or None if any of them lacks one."""
        losses = [result.validation_loss for result in self.finished_results if result.validation_loss is not None]
        return fmean(losses) if losses and len(losses) == len(self.finished_results) else None


def split_by_task(groups: Iterable[Group]) -> list[list[Group]]:
    return group_by_key(groups, lambda group: group.task)


def deduplicate_configs(groups: Sequence[Group]) -> list[Group]:
    """Return the first group in `groups` for each trained configuration."""
    return [config_groups[0] for config_groups in group_by_key(groups, lambda group: group.first.settings)]


def drop_reevaluations(groups: Sequence[Group]) -> list[Group]:
    """Return the `groups` that have no `changes`, or all `groups` if each has changes."""
    return [group for group in groups if not group.changes] or list(groups)
