"""Select the stored trials that a command opens."""

from collections.abc import Collection
from pathlib import Path

from rnnbench.errors import InputError
from rnnbench.report.aggregates import Group
from rnnbench.report.compare import read_naming_context
from rnnbench.report.filtering import Where, filter_trials
from rnnbench.report.pooling import pool_seeds
from rnnbench.runner.retests import plan_retests
from rnnbench.runner.watch import SILENT, Watcher
from rnnbench.store.directories import align_settings, require_trials
from rnnbench.store.files import RESULT
from rnnbench.store.result import Result, read_result
from rnnbench.training.trial import Retest

MAX_CONFIGS = 12


def select_trials(directory: Path, where: Where, watcher: Watcher = SILENT) -> list[Result]:
    """Return the results of the trials in `directory` that match `where`. `watcher` receives the notes on them."""
    results = align_settings([read_result(path / RESULT) for path in require_trials(directory)])
    selected, notes = filter_trials(results, where)
    for note in notes:
        watcher.show_note(note)
    return selected


def list_configs(
    directory: Path, where: Where = (), watcher: Watcher = SILENT, trials: Collection[str] | None = None
) -> list[tuple[Group, Path]]:
    """Return each configuration that matches `where`, with the path of its first finished seed (not its best seed).

    `trials` restricts the choice by directory name.
    """
    paths = {path.resolve().name: path for path in require_trials(directory)}
    results = [r for r in select_trials(directory, where, watcher) if trials is None or r.trial in trials]
    groups = [group for group in pool_seeds(results, read_naming_context(directory)) if not group.changes]
    return [(group, paths[min(group.results, key=lambda result: result.status != "done").trial]) for group in groups]


def find_only_trial(directory: str | Path, where: Where, watcher: Watcher) -> Path:
    """Return the trial of the one configuration that matches `where`. Raise `InputError` if there are several."""
    (group, path), *others = list_configs(Path(directory), where, watcher)
    if others:
        names = "\n".join(f"  {path}  ({group.label})" for group, path in [(group, path), *others][:MAX_CONFIGS])
        raise InputError(
            f"{directory} has {len(others) + 1} configurations. "
            f"Specify one trial directory, or select with --where KEY=VALUE:\n{names}"
        )
    if len(group.results) > 1:
        watcher.show_note(f"Of {len(group.results)} seeds, this is {path.name}.")
    return path


def open_only_trial(directory: str | Path, where: Where, watcher: Watcher, trust_code: bool) -> Retest:
    return plan_retests(find_only_trial(directory, where, watcher), [], watcher, trust_code=trust_code)[0]
