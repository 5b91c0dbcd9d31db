"""Expand a spec into its trials, and validate all of them before any starts."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from rnnbench.errors import InputError
from rnnbench.execution.devices import use_torch_settings
from rnnbench.formatting import Table, drop_empty_columns, format_budget_deviation, pluralize
from rnnbench.network import Network
from rnnbench.plugins.loading import Function
from rnnbench.runner import lr_search, notes
from rnnbench.runner.configs import ResolvedConfig, iter_runnable_configs, resolve_configs
from rnnbench.runner.continuation import ShorterTrials
from rnnbench.runner.stored_names import FieldUpdates, digest_variants, find_field_updates
from rnnbench.spec.architecture import NAME_KEYS, format_architecture, list_architecture_names
from rnnbench.spec.budget import measure_final_state, sample_longest_example
from rnnbench.spec.grid import Override
from rnnbench.spec.identity import build_settings, hash_weights
from rnnbench.spec.optimizer import list_keywords
from rnnbench.spec.revisions import build_code_settings, list_inactive_options
from rnnbench.spec.schema import MAX_TRIALS
from rnnbench.spec.settings import (
    EMBEDDING,
    INIT_FROM,
    LR,
    NEW_WEIGHTS,
    find_differing_keys,
    flatten_keys,
    format_settings,
    has_same_values,
    hash_json,
)
from rnnbench.spec.source import Source
from rnnbench.store.checkpoint import Checkpoint
from rnnbench.store.directories import index_trials, read_trials, require_trials
from rnnbench.store.files import ABOUT, RESULT, require_replaceable
from rnnbench.store.result import Parent, ReportMetadata, Result, TrialPlan, read_result
from rnnbench.training.optimizers import make_optimizer
from rnnbench.training.transfer import find_new_weights, load_parent_weights
from rnnbench.training.trial import Trial

MEMORY_NEUTRAL_KEYS = {
    "seeds",
    *(f"train.{key}" for key in ("lr", "steps", "tokens", "clip", "weight_decay", "warmup", "schedule")),
}
"""Keys that are often swept and change no tensor size, so that one memory estimate covers all their values."""
STATUS_LABELS = {
    "pending": "new",
    "running": "begun",
    "interrupted": "begun",
    "failed": "failed",
    "done": "to test again",
}


@dataclass(frozen=True)
class Plan:
    directory: Path
    trials: list[Trial]
    notes: list[str]
    about: ReportMetadata
    searches: list[lr_search.LearningRateSearch]
    field_updates: FieldUpdates

    def build_table(self) -> Table:
        """Return the table of `--dry-run`, with the status of each trial."""
        differing_keys = find_differing_keys([trial.planned.settings for trial in self.trials])
        keys = [key for key in differing_keys if key not in NAME_KEYS]
        rows = []
        for trial in self.trials:
            planned, stored = trial.planned, trial.read_stored_result()
            status = "done" if trial.read_final_result() else STATUS_LABELS[stored.status if stored else "pending"]
            label = " ".join(
                [
                    format_architecture(planned.spec["model"]),
                    "on",
                    planned.task,
                    *format_settings(planned.settings, keys),
                ]
            )
            measured = planned.budgeted_state_bytes
            state_bytes = "" if measured is None else format_budget_deviation(measured, planned.state_budget)
            rows.append([planned.trial, status, label, str(planned.seed), f"{planned.parameters:,}", state_bytes])
        title = f"{pluralize(len(rows), 'trial')} in {self.directory}, {sum(row[1] == 'done' for row in rows)} done"
        footer = "".join(f"{note}\n" for note in (*self.notes, *lr_search.describe_pending_searches(self.searches)))
        header = ["trial", "status", "configuration", "seed", "parameters", "state bytes"]
        return Table(title, *drop_empty_columns(header, rows), [footer] if footer else [], words=3)


class MissingVectors(NamedTuple):
    """A deleted `model.embedding` file. Only step 0 reads it, so trials with a checkpoint can still run."""

    width: int
    digest: str


def _find_missing_vectors(stored: Iterable[Result]) -> dict[Path, MissingVectors]:
    """Return the deleted word vector files of the `stored` trials, by path. The latest trial has precedence."""
    missing = {}
    for result in sorted(stored, key=lambda result: result.began):
        model = result.spec["model"]
        if (width := model.get("embedding_width")) and not Path(model["embedding"]).exists():
            missing[Path(model["embedding"])] = MissingVectors(width, result.settings[EMBEDDING])
    return missing


def build_plan(source: Source, overrides: Sequence[Override], directory: Path, local: bool = True) -> Plan:
    """Return the trials of `source` in `directory`. Unless `local`, skip the checks of devices and memory."""
    results = read_trials(directory.resolve())
    existing = index_trials(directory.resolve(), results)
    stored = {identity: results[path] for identity, path in existing.items() if path in results}
    missing_vectors = _find_missing_vectors(stored.values())
    configs = resolve_configs(source, overrides, {path: vectors.width for path, vectors in missing_vectors.items()})
    if (count := sum(len(config.setup.experiment.seeds) for config in configs)) > MAX_TRIALS:
        raise InputError(f"{source.origin}: {count:,} trials, and the limit is {MAX_TRIALS:,}.")
    shorter = ShorterTrials((existing[identity], result) for identity, result in stored.items())
    variant_digests = digest_variants(source)
    trials: dict[str, Trial] = {}
    searches = []
    skip_reasons: list[str] = []
    messages = [note for config in configs for note in notes.describe_dropped_options(config)]
    footprints: dict[str, float | None] = {}
    for config, network in iter_runnable_configs(configs, skip_reasons, local):
        config.validate_environment(local)
        _validate_optimizer(config, network)
        messages += notes.describe_ignored_options(config, network.task)
        unlinked = _build_trials(config, network, directory.resolve(), existing, missing_vectors, variant_digests)
        seeds = [shorter.link_trial(trial, config.setup, network) for trial in unlinked]
        messages += notes.describe_new_weights(config, network, seeds[0].planned)
        if not (config.setup.train.init_from or all(trial.has_checkpoint() or trial.shorter for trial in seeds)):
            with config.attribute_errors_to(EMBEDDING):
                messages += notes.describe_vector_coverage(network)
        training = not all(trial.read_trained_result() for trial in seeds)
        options = flatten_keys(seeds[0].planned.spec)
        sizes = {key: value for key, value in options.items() if key not in MEMORY_NEUTRAL_KEYS}
        cache_key = hash_json([training, sizes])
        if local and cache_key not in footprints and not all(trial.read_final_result() for trial in seeds):
            footprints[cache_key] = config.estimate_footprint(network, training)
        added = [replace(t, footprint=footprints.get(cache_key)) for t in seeds if t.planned.identity not in trials]
        trials |= {trial.planned.identity: trial for trial in added}
        if added and config.setup.tunes_lr:
            searches.append(lr_search.build_search(added, config.setup.experiment.seeds, stored.values()))
    about = ReportMetadata(**configs[0].setup.experiment.model_dump(include=set(ReportMetadata.model_fields)))
    if about != ReportMetadata():
        require_replaceable(directory / ABOUT)
    planned = [trial.planned for trial in trials.values()]
    unplanned = [result for identity, result in stored.items() if identity not in trials]
    messages = [*(f"Skipped: {reason}" for reason in skip_reasons), *dict.fromkeys(messages + shorter.notes)]
    messages += notes.describe_unplanned_trials(directory, unplanned, planned)
    updates = find_field_updates(results, planned, variant_digests)
    return Plan(directory, list(trials.values()), messages, about, searches, updates)


def _validate_optimizer(config: ResolvedConfig, network: Network) -> None:
    train = config.setup.train
    if not isinstance(train.optimizer, Function):
        try:
            make_optimizer(network, train)
        except InputError as error:
            key = "train.parameter_groups" if train.parameter_groups else "train.optimizer"
            raise config.build_error(key, f"in {config.setup.model.name}, {error}") from None
    elif config.setup.tunes_lr and "lr" not in list_keywords(train.optimizer):
        raise config.build_error(LR, f"{train.optimizer.name} needs an `lr` parameter for train.lr=tune. Add one.")


def _build_trials(
    config: ResolvedConfig,
    network: Network,
    directory: Path,
    existing: Mapping[str, Path],
    missing_vectors: Mapping[Path, MissingVectors],
    variant_digests: Mapping[str, str],
) -> Iterator[Trial]:
    """Yield a trial in `directory` for each seed of `config`. `existing` has the stored trials' paths by identity."""
    setup, options = config.setup, config.setup.network_options
    vectors = next((file.digest for path, file in missing_vectors.items() if path == options.vector_file), None)
    with config.attribute_errors_to("task"):
        full = build_settings(setup, vectors=vectors)
        non_default = build_settings(setup, exclude_defaults=True, vectors=vectors)
    code, tuning_seed = build_code_settings(setup, network.task), lr_search.choose_tuning_seed(setup.experiment.seeds)
    tuned = {LR: lr_search.format_lr_setting(tuning_seed)} if setup.tunes_lr else {}
    full, non_default = full | code | tuned, non_default | code | tuned
    effective = {key: full[key] for key in full.keys() - list_inactive_options(setup)}
    state_bytes = None
    if options.state_bytes:
        with use_torch_settings():
            state_bytes = measure_final_state(setup.build_network(), sample_longest_example(setup, network.task))
    for seed in setup.experiment.seeds:
        spec: dict[str, Any] = setup.dump_spec() | {"seeds": [seed]}
        initial_weights: dict[str, Any] = {}
        parent = None
        if setup.train.init_from:
            with config.attribute_errors_to(INIT_FROM):
                source = _find_parent_directory(setup.train.init_from, seed, setup.model.name)
                checkpoint = Checkpoint.load(source)
                load_parent_weights(network, checkpoint, source, new_names := find_new_weights(network, checkpoint))
            spec["train"]["init_from"] = str(source)
            initial_weights = {INIT_FROM: hash_weights(checkpoint.best_weights)}
            initial_weights |= {NEW_WEIGHTS: new_names} if new_names else {}
            parent = _read_parent(source, checkpoint)
        identity = hash_json([non_default | initial_weights, seed])
        result_path = existing.get(identity, directory) / RESULT
        if result_path.is_file() and not has_same_values(read_result(result_path).settings, effective):
            identity = hash_json([full | initial_weights, seed, "a default has changed"])
        name = f"{_format_name(config, spec, tuned)}-seed{seed}-{identity}"
        path = existing.get(identity, directory / name)
        planned = TrialPlan(
            trial=path.name,
            identity=identity,
            variant=config.point.variant,
            variant_digest=variant_digests.get(config.point.variant or ""),
            seed=seed,
            spec=spec,
            settings=full | initial_weights,
            defaults=[key for key in full if key not in non_default],
            parent=parent,
            budget=options.parameters,
            state_budget=options.state_bytes,
            budgeted_state_bytes=state_bytes,
            metric=network.task.metric,
            length_unit=network.task.length_unit,
            length_ranges=network.task.get_length_ranges(),
            parameters=network.count_parameters(),
        )
        yield Trial(path, planned, setup.collect_sources())


def _find_parent_directory(directory: Path, seed: int, model: str) -> Path:
    paths = require_trials(directory)
    if len(paths) > 1:
        paths = [path for path, trial in read_trials(directory).items() if (trial.seed, trial.model) == (seed, model)]
    if len(paths) != 1:
        raise InputError(f"{directory} has {len(paths)} trials of {model} with seed {seed}. Name one trial directory.")
    return paths[0]


def _read_parent(directory: Path, checkpoint: Checkpoint) -> Parent:
    result = read_result(directory / RESULT)
    if result.best_step != checkpoint.best_step:  # after a kill, the checkpoint's curriculum is ahead of the result's
        result.admitted = None
    result.steps, result.train_seconds = checkpoint.step, checkpoint.seconds
    return result.as_parent()


def _format_name(config: ResolvedConfig, spec: Mapping[str, Any], tuned: Mapping[str, Any]) -> str:
    """Return the prefix of a trial's directory name, from its `spec` and `tuned` settings. It is safe in any shell."""
    values = flatten_keys(spec) | dict(tuned)
    swept_keys = [key for key in config.point.swept if key in values and key not in NAME_KEYS]
    part_names = [*list_architecture_names(spec["model"]), values["task"]]
    names = [config.point.variant, *(name.rpartition(":")[2] for name in part_names)]
    words = [*dict.fromkeys(filter(None, names)), *(f"{key.rpartition('.')[2]}_{values[key]}" for key in swept_keys)]
    return re.sub(r"[^A-Za-z0-9_.]+", "-", "-".join(words).replace("..", "to"))[:60].strip("-.")
