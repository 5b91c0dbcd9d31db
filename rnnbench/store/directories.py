"""Find the trials in experiment directories, read and merge their results, and store re-evaluations."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from rnnbench.errors import InputError
from rnnbench.spec.settings import DIGITS, INIT_FROM, group_by_key, has_same_values
from rnnbench.store.files import RESULT, lock_experiment, write_atomically
from rnnbench.store.result import Result, get_length_key, read_result

EVALUATIONS = "evaluations"
"""The subdirectory in which `eval --out` stores its scores."""
SAME_DIRECTORY = "."
"""The `source_directory` of an evaluation that is stored beside its trial."""
HASHED_NAME = re.compile(rf".*-([0-9a-f]{{{DIGITS}}})")


def _is_result_file(path: Path, trial_name: str) -> bool:
    """Return whether rnnbench wrote `path`, by `trial_name` if the file is corrupt, or by its keys if renamed."""
    return path.is_file() and (bool(HASHED_NAME.fullmatch(trial_name)) or b'"identity":' in path.read_bytes())


def list_trial_directories(directory: Path) -> list[Path]:
    """Return the trial directories in `directory`, or `directory` itself if it is one."""
    if (directory / RESULT).is_file():
        return [directory]
    return [path.parent for path in sorted(directory.glob(f"*/{RESULT}")) if _is_result_file(path, path.parent.name)]


def read_trials(directory: Path) -> dict[Path, Result]:
    """Return the stored result of each trial in `directory`, by trial directory."""
    return {trial: read_result(trial / RESULT) for trial in list_trial_directories(directory)}


def index_trials(directory: Path, stored: Mapping[Path, Result]) -> dict[str, Path]:
    """Return the trial directories by identity, read from the `stored` result or else from the directory name.

    Of several copies of a trial it takes a finished one, and then one that has its original name.
    """
    unsaved = [path for path in sorted(directory.glob("*-*")) if path.is_dir() and path not in stored]
    index = {match[1]: path for path in unsaved if (match := HASHED_NAME.fullmatch(path.name))}
    ranked = sorted(stored, key=lambda path: (stored[path].status == "done", path.name.endswith(stored[path].identity)))
    return index | {stored[path].identity: path for path in ranked}


def list_evaluation_files(directory: Path) -> list[Path]:
    return [path for path in sorted(directory.glob(f"{EVALUATIONS}/*.json")) if _is_result_file(path, path.stem)]


def _is_orphan(evaluation: Result, trials: Mapping[str, Result]) -> bool:
    """Return whether the trial of `evaluation` is missing from `trials`, its directory's trials by identity."""
    if evaluation.identity in trials:
        return False
    if evaluation.source_directory is None:  # releases up to 0.3.0 did not store it, but other seeds show it
        return any(trial.settings == evaluation.settings for trial in trials.values())
    return evaluation.source_directory == SAME_DIRECTORY


def list_result_files(directory: Path) -> list[Path]:
    """Return the result files of the trials in `directory`, then of the evaluations whose trials were not deleted."""
    if evaluations := list_evaluation_files(directory):
        trials = {result.identity: result for result in read_trials(directory).values()}
        evaluations = [path for path in evaluations if not _is_orphan(read_result(path), trials)]
    return [trial / RESULT for trial in list_trial_directories(directory)] + evaluations


def require_trials(directory: Path, paths: list[Path] | None = None) -> list[Path]:
    """Return `paths`, by default the trial directories in `directory`. Raise `InputError` if there are none."""
    if paths := list_trial_directories(directory) if paths is None else paths:
        return paths
    if not directory.is_dir():
        raise InputError(f"{directory}: no such directory. Give a trial or experiment directory, such as results/copy.")
    nested_experiments = sorted({str(path.parent.parent) for path in directory.glob(f"*/*/{RESULT}")})
    hint = f" Did you mean {' or '.join(nested_experiments[:5])}?" if nested_experiments else ""
    raise InputError(f"{directory} contains no trials.{hint}")


def _record_test_files(result: Result, digests: dict[str, str]) -> None:
    """Add the digests of the test files of `result` to `digests`. Raise `InputError` on a conflicting digest."""
    changed_values = [value for score in result.scores for value in score.changes.values()]
    for path, digest in result.file_digests.items():
        if path in changed_values and digests.setdefault(path, digest) != digest:
            raise InputError(
                f"these results have scores on two versions of {path}, which cannot be compared under one name. "
                "Run the earlier eval command again, or omit its output directory."
            )


def read_results(directories: Iterable[Path]) -> list[Result]:
    """Return one result for each trial in `directories`. The scores of duplicates are merged."""
    results: dict[str, list[Result]] = {}
    test_file_digests: dict[str, str] = {}
    for directory in directories:
        for result in map(read_result, require_trials(directory, list_result_files(directory))):
            _record_test_files(result, test_file_digests)
            # Two directories may use one identity for different trials, if a default was changed between their runs.
            same_identity = results.setdefault(result.identity, [])
            for index, other in enumerate(same_identity):
                if has_same_values(other.settings, result.settings):
                    same_identity[index] = merge_results(other, result)
                    break
            else:
                same_identity.append(result)
    return align_settings([result for same_identity in results.values() for result in same_identity])


def merge_results(first: Result, second: Result) -> Result:
    """Return one result with the scores of `first` and `second`. At equal lengths prefer more samples, then `first`."""
    if first.status != "done":
        return second if second.steps >= first.steps and not all(score.changes for score in second.scores) else first
    if second.status == "done" and second.steps > first.steps:
        first, second = second, first
    if second.steps == first.steps and (second.best_step, second.validation) != (first.best_step, first.validation):
        return first  # the trial was trained twice, as on two devices, and `second` tested other weights
    ranked = sorted(second.scores + first.scores, key=lambda s: (not s.error, not s.searched, s.samples))
    all_searches = sorted(second.searches + first.searches, key=lambda search: search.up_to)
    searches = {json.dumps(search.changes, sort_keys=True): search for search in all_searches}
    scores = {(score.length, json.dumps(score.changes, sort_keys=True)): score for score in ranked}
    result = first.model_copy()
    result.scores = sorted(scores.values(), key=lambda score: (len(score.changes), get_length_key(score)))
    result.searches = list(searches.values())
    result.infer_ms, result.file_digests = second.infer_ms | first.infer_ms, second.file_digests | first.file_digests
    return result


def save_evaluations(results: Sequence[Result], source: Path, output_directory: Path) -> None:
    """Merge `results`, from the experiment or trial directory `source`, into those in `output_directory`."""
    source = source.resolve()
    is_experiment = not (source / RESULT).is_file()
    experiment = source if is_experiment else source.parent
    source_directory = SAME_DIRECTORY if experiment == output_directory.resolve() else str(experiment)
    source_identities = {result.identity for result in read_trials(source).values()}
    file_digests = {path: digest for result in results for path, digest in result.file_digests.items()}
    with lock_experiment(output_directory):
        stored: dict[str, tuple[Path, Result]] = {}
        for path in list_evaluation_files(output_directory):
            previous = read_result(path)
            current = previous.drop_stale_scores(file_digests)
            is_deleted = previous.source_directory == source_directory and previous.identity not in source_identities
            if (is_experiment and is_deleted) or not current.scores:
                path.unlink()
                continue
            stored[current.identity] = path, current
            if current.scores != previous.scores:
                write_atomically(path, current.model_dump_json())
        for result in results:
            path = output_directory / EVALUATIONS / f"{result.short_name}-{result.identity}.json"
            if result.identity in stored:
                path, previous = stored[result.identity]
                result = merge_results(result, previous)
            write_atomically(path, result.model_copy(update={"source_directory": source_directory}).model_dump_json())


def align_settings(results: Sequence[Result]) -> list[Result]:
    """Return copies of `results` in which a configuration's seeds have equal settings, across releases and parents."""
    copies = [result.model_copy() for result in results]
    for group in group_by_key(copies, lambda result: result.settings):
        # Several seeds that start from one trial's weights already have equal settings.
        if len(group) == 1 and (single := group[0]).parent and single.has_parent_seed():
            single.settings = single.settings | {INIT_FROM: single.parent.setup}
    for model_results in group_by_key(copies, lambda result: [result.model, result.task]):
        groups = group_by_key(model_results, lambda result: result.settings)
        groups.sort(key=lambda group: -len(group[0].settings))
        newest = [group[0] for group in groups if len(group[0].settings) > len(groups[-1][0].settings)]
        for group in groups:
            settings = next((newer for newer in newest if _only_adds_defaults(newer, group[0])), group[0]).settings
            for result in group:
                result.settings = settings
    return copies


def _only_adds_defaults(newer: Result, older: Result) -> bool:
    added = newer.settings.keys() - older.settings.keys()
    return older.settings.items() <= newer.settings.items() and added <= set(newer.defaults)
