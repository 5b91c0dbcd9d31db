"""Plan the jobs that test stored trials again, with overrides."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from rnnbench.errors import InputError
from rnnbench.execution.devices import use_torch_settings
from rnnbench.origins import Origin, Trust
from rnnbench.runner.configs import ResolvedConfig
from rnnbench.runner.watch import Watcher
from rnnbench.spec.assignments import PARTS, Assignment
from rnnbench.spec.grid import Override, expand_grid
from rnnbench.spec.identity import build_settings, hash_path
from rnnbench.spec.migrations import hash_with_hidden_files
from rnnbench.spec.resolve import Resolver, read_setup
from rnnbench.spec.revisions import restore_stored_spec
from rnnbench.spec.settings import EMBEDDING, REVISION, flatten_keys
from rnnbench.spec.text import build_tree
from rnnbench.store.checkpoint import RETRAIN_ADVICE, Checkpoint
from rnnbench.store.directories import list_trial_directories, require_trials
from rnnbench.store.files import CHECKPOINT, RESULT, SPEC
from rnnbench.store.result import Result, read_result
from rnnbench.training.input_files import list_input_files
from rnnbench.training.testing import check_vocabulary
from rnnbench.training.trial import Retest
from rnnbench.training.weights import load_weights

CODE_MISMATCH = "was trained with other built-in code, or another version of a package, than is installed"


def _validate_data_files(config: ResolvedConfig, stored: Result, changes: Mapping[str, Any]) -> None:
    """Raise `InputError` if a data file of `stored` is missing or modified, unless its key is in `changes`."""
    files = list_input_files(config.setup)
    files = {key: path for key, path in files.items() if key in stored.settings and key.startswith(("model.", "task."))}
    if EMBEDDING in changes and (EMBEDDING in files or stored.spec["model"].get("embedding_width")):
        raise config.build_error(EMBEDDING, "word vectors only initialise training, and eval uses the trained ones.")
    vectors = stored.settings[EMBEDDING] if files.pop(EMBEDDING, None) else None  # the checkpoint contains them
    if missing := [path for key, path in files.items() if key not in changes and not path.exists()]:
        raise InputError(
            f"{stored.trial} needs {missing[0]}, which is missing. Symlink it at that path, or run the spec again; "
            "nothing is retrained unless the code has changed."
        )
    with config.attribute_errors_to("task"):
        current = build_settings(config.setup, vectors=vectors)
    for key, path in files.items():
        if key not in changes and current[key] != stored.settings[key] != hash_with_hidden_files(path):
            raise InputError(f"{path} has changed since {stored.trial} was trained. Restore it, or run the spec again.")


def _restore_spec(stored: Result, origin: Origin) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the complete spec that repeats the test of `stored`, and the settings of code that has changed since."""
    spec = stored.spec | {"train": stored.spec["train"] | {"device": "auto"}}  # it may come from another machine
    with use_torch_settings():
        spec, changed_code = restore_stored_spec(read_setup(spec, origin), spec, stored.settings)
        return spec | read_setup(spec, origin).dump_spec(), changed_code


def _find_changed_options(config: ResolvedConfig, trained: Mapping[str, Any], trial_name: str) -> dict[str, Any]:
    """Return the model and task options of `config` that differ from the flattened spec `trained`."""
    requested = flatten_keys(config.setup.dump_spec())
    for section in PARTS:
        if requested[section] != trained[section]:
            raise config.build_error(
                f"{section}.name",
                f"{trial_name} was trained with {trained[section]}, and eval cannot change a trial's {section}. "
                f"To test its weights with {requested[section]}, use run with train.init_from=DIRECTORY train.steps=0.",
            )
    options = {key: value for key, value in requested.items() if key.startswith(("model.", "task."))}
    return {key: value for key, value in options.items() if key not in trained or trained[key] != value}


def plan_retests(
    directory: Path,
    overrides: Sequence[Override],
    watcher: Watcher,
    checks_memory: bool = False,
    trust_code: bool = False,
    trials: Collection[str] | None = None,
) -> list[Retest]:
    """Return the retest jobs for `directory`. Notify `watcher` of trials that are skipped or whose code changed.

    `trials` restricts them by directory name.
    """
    for key_path, _ in overrides:
        key = ".".join(key_path)
        if not key.startswith(("model.", "task.", "eval.")) and key not in ("train.device", "train.threads"):
            raise Assignment(key_path, None).make_error(
                "eval does not train. It takes options under model, task and eval."
            )
    jobs, notes = [], []
    resolver = Resolver(Origin(str(directory)))
    for trial in require_trials(directory, list_trial_directories(directory.resolve())):
        stored = read_result(trial / RESULT)
        if trials is not None and stored.trial not in trials:
            continue
        if not (trial / CHECKPOINT).exists() or (checkpoint := Checkpoint.load(trial)).best_score is None:
            advice = RETRAIN_ADVICE if stored.status == "done" else "Run its spec to train it."
            notes.append(f"{trial.name} has no validated weights in {CHECKPOINT}. {advice}")
            continue
        origin, seen_changes = Origin(str(trial / SPEC), trial, trust=Trust.from_flag(trust_code)), []
        spec, caveats = _restore_spec(stored, origin)
        if any(key.startswith("task.") and key.endswith(REVISION) for key in caveats):
            notes.append(
                f"{trial.name} was trained on another revision of {stored.task}, whose examples this release cannot "
                "generate. Its stored scores remain valid. To test it again, use the release that trained it."
            )
            continue
        if caveats:
            notes.append(f"{trial.name} {CODE_MISMATCH} ({', '.join(caveats)}), so its scores may differ.")
        if stored.status != "done":
            notes.append(f"{trial.name} did not finish ({stored.status}): these are its best weights so far.")
        if not checkpoint.finished:
            caveats["train.steps"] = checkpoint.step
        for point in expand_grid(build_tree(spec, origin), origin, overrides):
            with use_torch_settings():
                config = ResolvedConfig(resolver.resolve(point.assignments), point, origin)
                config.validate_environment()
            changes = _find_changed_options(config, flatten_keys(spec), stored.trial)
            _validate_data_files(config, stored, changes)
            # Another test file must not change the training split, which determines the vocabulary.
            task = config.setup.task
            task = task.changed(**task.kind.retest_options(spec["task"], task.options))
            config = replace(config, setup=replace(config.setup, task=task))
            with use_torch_settings():
                network = load_weights(config.build_network(), checkpoint.best_weights, trial.name)
            check_vocabulary(network, checkpoint, trial.name)
            if changes not in seen_changes:
                seen_changes.append(changes)
                files = [path for key, path in list_input_files(config.setup).items() if key != EMBEDDING]
                planned = stored.model_copy(update={"trial": trial.name, "spec": spec | config.setup.dump_spec()})
                planned.scores, planned.searches, planned.infer_ms, planned.error = [], [], {}, None
                planned.file_digests = {str(path): hash_path(path) for path in files}
                min_bytes = config.estimate_footprint(network, training=False) if checks_memory else None
                jobs.append(Retest(trial, planned, changes=caveats | changes, footprint=min_bytes))
    if not jobs:
        raise InputError("\n".join(notes))
    resolver.reject_unused_options()
    for note in notes:
        watcher.show_note(note)
    return jobs
