"""The TensorBoard runs that compare an experiment's configurations: means over seeds, HParams rows and figures."""

import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from hashlib import sha256
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any

from rnnbench.formatting import escape_unprintable, format_value
from rnnbench.report.aggregates import Group, get_score_value
from rnnbench.report.figure_files import PNG
from rnnbench.report.labels import Labels, apply_labels
from rnnbench.report.longest_solved import find_longest_solved
from rnnbench.spec.settings import LR, find_differing_keys, group_by_key, hash_json
from rnnbench.store.dashboard import DerivedRun, write_runs
from rnnbench.store.directories import list_trial_directories
from rnnbench.store.files import FIGURE_NAMES, METRICS
from rnnbench.store.result import FILE, Result

if TYPE_CHECKING:
    from rnnbench.store.events import EventFile

MAX_NAME_BYTES = 120
HParams = dict[str, str | float]
Scalars = dict[str, float]


def _build_run_names(labels: Sequence[str]) -> list[str]:
    """Return a distinct directory name for each of `labels`, which is valid on every platform."""
    names = [re.sub(r'[\x00-\x1f\x7f<>:"/\\|?*]|^[. ]|[. ]$|^$', "_", label) for label in labels]
    names = [name.encode(errors="replace")[:MAX_NAME_BYTES].decode(errors="ignore").rstrip(". ") for name in names]
    counts = Counter(map(str.casefold, names))
    return [name if counts[name.casefold()] == 1 else f"{name} #{index}" for index, name in enumerate(names, 1)]


def _get_settings(group: Group) -> dict[str, Any]:
    """Return the settings of `group`, with the learning rate that its search selected if there is only one."""
    return group.settings | ({LR: group.tunings[0].lr} if len(group.tunings) == 1 else {})


def _list_hparam_keys(all_settings: Sequence[dict[str, Any]]) -> list[str]:
    """Return the keys that vary in `all_settings`, except `model` and the options that only differ between models.

    Columns for each model's defaults would push the scores off the screen.
    """
    settings_by_model = group_by_key(all_settings, lambda settings: [settings["model"], settings.get("model.mixer")])
    model_keys = {"model.hidden"}.union(*map(find_differing_keys, settings_by_model))
    return [key for key in find_differing_keys(all_settings) if key.partition(".")[0] != "model" or key in model_keys]


def _build_hparams(groups: Sequence[Group]) -> list[HParams]:
    """Return the model of each of `groups`, and its values of the keys that vary.

    TensorBoard fails to sort a column of numbers and text, even if they come from different experiments. So lengths are
    always text, and any other key with a number has its other values in a second column.
    """
    all_settings = list(map(_get_settings, groups))
    rows: list[HParams] = [{"model": group.architecture} for group in groups]
    for key in _list_hparam_keys(all_settings):
        values = [(row, settings[key]) for row, settings in zip(rows, all_settings, strict=True) if key in settings]
        is_numeric = not key.endswith("lengths") and any(isinstance(value, int | float) for _, value in values)
        for row, value in values:
            if is_numeric and isinstance(value, int | float) and math.isfinite(value):
                row[key] = value
            else:
                row[f"{key} (text)" if is_numeric else key] = format_value(value)
    return rows


def _find_first_failed_length(group: Group) -> float:
    """Return the shortest length by which at least half of the seeds of `group` have failed a test, or infinity."""
    lengths = sorted(
        min((int(score.length) for score in scores if score.solved is False and score.length != FILE), default=math.inf)
        for _, scores in group.list_tested_seeds()
    )
    lengths = [math.inf] * group.missing_seeds.total() + lengths  # they count as the worst, at no known length
    return lengths[(len(lengths) - 1) // 2] if lengths else math.inf


def _build_summary_scalars(group: Group) -> Scalars:
    """Return the values of the report's table of longest solved lengths. All seeds have them, so a mean keeps them."""
    longest = find_longest_solved(group)
    values = {
        "first_failed_length": _find_first_failed_length(group),
        "longest_solved": longest.majority.length if longest.majority else None,
        "parameters": group.first.parameters,
        "state_bytes": longest.state_bytes,
        "unfinished_seeds": group.missing_seeds.total() or None,
    }
    return {f"summary/{name}": value for name, value in values.items() if value is not None and math.isfinite(value)}


def _build_seed_scalars(group: Group) -> dict[int, Scalars]:
    """Return each seed's HParams metrics, by the id of its result."""
    metric, summary = group.first.metric, _build_summary_scalars(group)
    scalars = {id(result): dict(summary) for result in group.results}
    # A mean over only the finite scores would flatter the configuration.
    score_ids = {id(score) for point in group.summaries if math.isfinite(point.mean) for score in point.scores}
    for result in group.finished_results:
        if result.validation is not None:
            scalars[id(result)][f"summary/validation_{metric.name}"] = result.validation
        for score in (score for score in result.scores if id(score) in score_ids):
            suffix = FILE if score.length == FILE else f"length_{score.length}"
            scalars[id(result)][f"test/{metric.name}/{suffix}"] = get_score_value(score, metric)
    return scalars


def _build_length_tag(group: Group, name: str, labels: Labels) -> str:
    return f"by_length/{apply_labels(group.task_title, labels)}/{name}"


def _build_length_scalars(group: Group, labels: Labels) -> dict[int, Scalars]:
    """Return the mean test scores of `group` by length. Each task has its own charts."""
    scalars = {}
    for point in group.points:
        values = {
            name: fmean(get_score_value(score, point.metric, name) for score in point.scores)
            for name in point.scores[0].values
        }
        if point.solved_count is not None:
            values["solved_fraction"] = point.solved_count / point.seed_count
        if point.state_bytes is not None:
            values["state_bytes"] = point.state_bytes
        scalars[point.length] = {
            _build_length_tag(group, name, labels): value for name, value in values.items() if math.isfinite(value)
        }
    return scalars


def _build_baseline_scalars(groups: Sequence[Group], labels: Labels) -> dict[int, Scalars]:
    """Return the input-blind baselines by length, under the tags of the tasks' main metrics."""
    scalars: dict[int, Scalars] = {}
    for group in groups:
        tag = _build_length_tag(group, group.first.metric.name, labels)
        for point in group.points:
            scalars.setdefault(point.length, {}).setdefault(tag, point.baseline)
    return scalars


def _write_scalars(scalars_by_step: Mapping[int, Scalars], events: "EventFile") -> None:
    for step in sorted(scalars_by_step):
        events.add_scalars(scalars_by_step[step], step)


def _write_mean_run(
    by_length: dict[int, Scalars], seeds: list[tuple[Result, Path | None]], events: "EventFile"
) -> None:
    from rnnbench.report.mean_curves import compute_mean_curves  # NumPy is slow to import

    scalars = {length: dict(values) for length, values in by_length.items()}
    for tag, curve in compute_mean_curves(seeds).items() if seeds else ():
        for step, value in curve.items():
            scalars.setdefault(step, {})[f"mean_{tag}"] = value
    _write_scalars(scalars, events)


def _build_mean_run(group: Group, labels: Labels, log_paths: Mapping[str, Path]) -> DerivedRun:
    by_length = _build_length_scalars(group, labels)
    # A re-evaluation has the training curves of the configuration that it evaluates.
    seeds = [(result, log_paths.get(result.trial)) for result in group.finished_results if not group.changes]
    versions = [(result.identity, result.curve, path and path.stat().st_size) for result, path in seeds]
    return DerivedRun(hash_json([by_length, versions]), partial(_write_mean_run, by_length, seeds))


def _write_seed_run(hparams: HParams, group_name: str, scalars: Scalars, events: "EventFile") -> None:
    events.add_hparams(hparams, group_name)
    events.add_scalars(scalars, 0)


def _write_figures_run(images: Mapping[str, bytes], events: "EventFile") -> None:
    for index, (name, png) in enumerate(images.items(), 1):
        events.add_image(f"figures/{index}_{name}", png)  # TensorBoard sorts by tag


def write_dashboard(directory: Path, sources: Sequence[Path], groups: Sequence[Group], labels: Labels) -> None:
    """Update the derived runs of `directory` from its PNG figures, and from `groups`, whose trials are in `sources`."""
    trial_directories = (trial for source in reversed(sources) for trial in list_trial_directories(source))
    log_paths = {trial.resolve().name: trial / METRICS for trial in trial_directories if (trial / METRICS).is_file()}
    experiment_name, runs = directory.resolve().name, {}
    names = _build_run_names([apply_labels(group.label, labels) for group in groups])
    for group, name, hparams in zip(groups, names, _build_hparams(groups), strict=True):
        if group.seed_scores:
            runs[f"mean/{name}"] = _build_mean_run(group, labels, log_paths)
        # TensorBoard merges rows of one name, even from different experiments.
        group_name = f"{name} ({escape_unprintable(experiment_name)} {hash_json(group.settings)[:4]})"
        scalars = _build_seed_scalars(group)
        seed_names = _build_run_names([f"seed {result.seed}" for result in group.results])
        for result, seed_name in zip(group.results, seed_names, strict=True):
            contents = hparams, group_name, scalars[id(result)]
            runs[f"seeds/{name}/{seed_name}"] = DerivedRun(hash_json(contents), partial(_write_seed_run, *contents))
    if baselines := _build_baseline_scalars(groups, labels):
        runs["baseline"] = DerivedRun(hash_json(baselines), partial(_write_scalars, baselines))
    paths = {name: PNG.build_path(directory, name) for name in FIGURE_NAMES}
    if images := {name: path.read_bytes() for name, path in paths.items() if path.is_file()}:
        runs["report"] = DerivedRun(
            sha256(b"".join(images.values())).hexdigest()[:12], partial(_write_figures_run, images)
        )
    write_runs(directory, runs)
