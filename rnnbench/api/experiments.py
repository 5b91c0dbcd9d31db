"""Plan and run the trials of a spec, and `evaluate` them again."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from rnnbench.api.arguments import LengthsLike, Overrides, get_output_directory, make_lengths_override, read_overrides
from rnnbench.api.notebook import get_default_watcher
from rnnbench.api.recording import Recording, build_recording, format_command_line
from rnnbench.api.trial_selection import select_trials
from rnnbench.errors import Interrupted
from rnnbench.report.compare import Outcome, read_naming_context, read_report_metadata, refresh_report
from rnnbench.report.filtering import Where, parse_conditions
from rnnbench.runner.execute import execute_jobs
from rnnbench.runner.lr_search import run_searches
from rnnbench.runner.plan import Plan, build_plan
from rnnbench.runner.preflight import check_plugins
from rnnbench.runner.retests import plan_retests
from rnnbench.runner.stored_names import apply_field_updates
from rnnbench.runner.watch import SILENT, Watcher
from rnnbench.spec.grid import Override
from rnnbench.spec.settings import group_by_key
from rnnbench.spec.source import Source, SpecLike, open_spec
from rnnbench.store.commands import Command, Location
from rnnbench.store.directories import align_settings, list_result_files, merge_results, save_evaluations
from rnnbench.store.files import (
    ABOUT,
    COMMANDS,
    LOCK,
    RESULT,
    require_replaceable,
    require_writable,
    validate_output_directory,
)
from rnnbench.store.result import Result, read_result
from rnnbench.training.input_files import require_digest


@dataclass(frozen=True)
class RecordedPlan(Plan):
    """A plan whose command `run_plan` records in its directory."""

    recording: Recording


def plan_source(source: Source, overrides: Sequence[Override], directory: Path, local: bool, line: str) -> RecordedPlan:
    """Return the trials of `source` in `directory`, to be recorded as the shell command `line`."""
    plan = build_plan(source, overrides, directory, local)
    require_replaceable(directory / COMMANDS)
    command = Command(name="run", line=line, trials=[trial.planned.identity for trial in plan.trials])
    return RecordedPlan(**vars(plan), recording=build_recording(command, source.tree, overrides, directory))


def plan_run(
    spec: SpecLike,
    overrides: Overrides = (),
    *,
    out: str | Path | None = None,
    local: bool = True,
    trust_code: bool = False,
) -> Plan:
    """Return the validated trials of `spec` with `overrides`, without writing any file."""
    source, changes = open_spec(spec, trust_code), read_overrides(overrides)
    line = format_command_line("run", spec, changes, out=out)
    return plan_source(source, changes, get_output_directory(source, out), local, line)


def plan_sweep(
    spec: SpecLike,
    axes: Overrides = (),
    *,
    lengths: LengthsLike | None = None,
    out: str | Path | None = None,
    local: bool = True,
    trust_code: bool = False,
) -> Plan:
    source = open_spec(spec, trust_code)
    overrides = read_overrides(axes, as_axes=True) + make_lengths_override(lengths, "train.lengths", as_ranges=True)
    line = format_command_line("sweep", spec, overrides, out=out)
    return plan_source(source, overrides, get_output_directory(source, out), local, line)


def run_plan(
    plan: Plan, jobs: int | None = 0, scheduler: str | None = None, watcher: Watcher = SILENT, report: bool = True
) -> Outcome:
    """Run the unfinished planned trials, rebuild the tables and, if `report`, the report. Return all results."""
    for note in plan.notes:
        watcher.show_note(note)
    finished = [trial.read_final_result() for trial in plan.trials]
    pending = [trial for trial, result in zip(plan.trials, finished, strict=True) if result is None]
    if len(pending) < len(finished):
        watcher.show_note(f"Already done: {len(finished) - len(pending)} of {len(finished)} trials.")
    check_plugins(pending, jobs, scheduler)
    require_writable(plan.directory).mkdir(parents=True, exist_ok=True)
    (plan.directory / LOCK).touch()  # marks the directory as output, which a task that reads its parent skips
    if isinstance(plan, RecordedPlan):
        plan.recording.save(plan.directory)
    apply_field_updates(plan.field_updates)
    searches = [search for search in plan.searches if not all(trial.read_final_result() for trial in search.trials)]
    tuned = run_searches(searches, jobs, scheduler, watcher)
    pending = [trial for trial in pending if trial.planned.identity not in tuned.failed]
    pending = [tuned.ready.get(trial.planned.identity, trial) for trial in pending]
    new_results, interrupted = ([], True) if tuned.interrupted else execute_jobs(pending, jobs, scheduler, watcher)
    report_path = refresh_report(plan.directory, plan.about, report=report and not interrupted)
    if interrupted:
        raise Interrupted(f"Progress is saved in {plan.directory}. Run the same command again to resume.")
    by_identity = tuned.failed | {result.identity: result for result in new_results}
    results = [
        (result or by_identity[trial.planned.identity]).model_copy(update=plan.field_updates.get(trial.directory))
        for trial, result in zip(plan.trials, finished, strict=True)
    ]
    return Outcome(align_settings(results), report_path, about=plan.about, context=read_naming_context(plan.directory))


def sweep(
    spec: SpecLike,
    axes: Overrides = (),
    *,
    lengths: LengthsLike | None = None,
    out: str | Path | None = None,
    jobs: int = 0,
    scheduler: str | None = None,
    trust_code: bool = False,
) -> Outcome:
    """Like `run`, with each list in `axes` as a sweep axis. `lengths=[8, 16]` trains on 1..8 and on 1..16."""
    planned = plan_sweep(spec, axes, lengths=lengths, out=out, local=not scheduler, trust_code=trust_code)
    return run_plan(planned, jobs, scheduler, get_default_watcher())


def evaluate(
    directory: str | Path,
    overrides: Overrides = (),
    *,
    where: Where = (),
    lengths: LengthsLike | None = None,
    up_to: int | None = None,
    out: str | Path | None = None,
    jobs: int | None = 0,
    watcher: Watcher | None = None,
    trust_code: bool = False,
) -> Outcome:
    """Test the trials in `directory` that match `where` again, and return the scores.

    A list in `overrides` tests each of its values.
    """
    directory, watcher = Path(directory), watcher or get_default_watcher()
    output_directory = require_writable(validate_output_directory(out)) if out else None
    changes = read_overrides(overrides, as_axes=True) + make_lengths_override(lengths, "eval.lengths")
    changes += read_overrides({} if up_to is None else {"eval.up_to": up_to})
    about = read_report_metadata([directory.resolve().parent if (directory / RESULT).exists() else directory])
    if output_directory:
        require_replaceable(*(output_directory / name for name in ([COMMANDS, ABOUT] if about.labels else [COMMANDS])))
    conditions = list(map(str, parse_conditions(where)))
    selected = select_trials(directory, conditions, watcher)
    trials = {result.trial for result in selected}
    retests = plan_retests(directory, changes, watcher, checks_memory=True, trust_code=trust_code, trials=trials)
    tested, interrupted = execute_jobs(retests, jobs, None, watcher)
    if interrupted:
        raise Interrupted("Nothing was changed.")
    for path, digest in dict.fromkeys(item for result in tested for item in result.file_digests.items()):
        require_digest(Path(path), digest)
    results: list[Result] = []
    for group in group_by_key(tested, lambda result: result.identity):
        failed = [result for result in group if result.status != "done"]
        combined = group[0].model_copy()
        combined.scores = [score for result in group for score in result.scores]
        combined.searches = [search for result in group for search in result.searches]
        combined.file_digests = {path: digest for result in group for path, digest in result.file_digests.items()}
        results.append(failed[0] if failed else merge_results(combined, group[0]))
    if output_directory is None:
        return Outcome(align_settings(results), about=about, context=read_naming_context(directory))
    save_evaluations([result for result in results if result.status == "done"], directory, output_directory)
    line = format_command_line("eval", directory, changes, where=conditions, out=out)
    locations, trial_identities = [Location.from_path(directory, output_directory)], [r.identity for r in selected]
    command = Command(name="eval", line=line, where=conditions, directories=locations, trials=sorted(trial_identities))
    build_recording(command, None, changes, output_directory).save(output_directory)
    output_metadata = read_report_metadata([output_directory])
    # Labels in the output directory may belong to trials from elsewhere. Without such trials, only the source's apply.
    identities = {result.identity for result in results}
    has_other_trials = any(read_result(path).identity not in identities for path in list_result_files(output_directory))
    labels = (output_metadata.labels if has_other_trials else {}) | about.labels
    report = refresh_report(output_directory, output_metadata.model_copy(update={"labels": labels}))
    return Outcome(align_settings(results), report, about=about, context=read_naming_context(directory))
