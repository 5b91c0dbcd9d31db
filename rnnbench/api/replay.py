"""`run`: train a spec, or repeat the commands that a results directory records."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from rnnbench.api.arguments import Overrides, read_overrides
from rnnbench.api.diagnostics import profile
from rnnbench.api.experiments import RecordedPlan, evaluate, plan_run, plan_source, run_plan
from rnnbench.api.notebook import get_default_watcher
from rnnbench.api.recording import CommandReader, MissingFileError, format_command_line
from rnnbench.api.trial_selection import select_trials
from rnnbench.errors import InputError
from rnnbench.formatting import Table, pluralize
from rnnbench.report.compare import Outcome, compare, read_outcome, refresh_report
from rnnbench.runner.watch import Watcher
from rnnbench.spec.grid import Override
from rnnbench.spec.source import Source, SpecLike, find_bundled_spec
from rnnbench.store.commands import Command, find_directory, index_commands, read_commands
from rnnbench.store.directories import read_trials
from rnnbench.store.files import COMMANDS, RESULT, validate_output_directory


def find_results_directory(spec: SpecLike) -> Path | None:
    """Return `spec` if it is a directory other than a trial's. A bundled experiment's name takes precedence."""
    if not isinstance(spec, str | Path) or find_bundled_spec(str(spec)):
        return None
    return Path(spec) if Path(spec).is_dir() and not Path(spec, RESULT).exists() else None


@dataclass(frozen=True)
class Replay:
    directory: Path
    output_directory: Path
    commands: Sequence[Command]
    overrides: Sequence[Override]
    """The user's, which apply to each recorded `run`."""
    scheduler: str | None
    trust_code: bool
    watcher: Watcher

    def _open_reader(self, command: Command) -> CommandReader:
        replaced_keys = [".".join(path) for path, _ in self.overrides] if command.name == "run" else []
        return CommandReader(command, self.directory, self.output_directory, self.trust_code, replaced_keys)

    def _build_plan(self, command: Command) -> RecordedPlan | None:
        """Return the plan of the recorded `run`, or None if a data file is lost and no trial needs it."""
        reader = self._open_reader(command)
        try:
            source, overrides = Source(reader.read_spec(), reader.origin, self.directory.name), reader.read_overrides()
        except MissingFileError as error:
            finished = {r.identity for r in read_trials(self.output_directory).values() if r.status == "done"}
            if self.overrides or not finished.issuperset(command.trials):
                raise
            self.watcher.show_note(f"Skipped, since its trials are done and {error}")
            return None
        line = (
            format_command_line("run", self.directory, self.overrides, out=self.output_directory)
            if self.overrides
            else command.line
        )
        plan = plan_source(source, [*overrides, *self.overrides], self.output_directory, not self.scheduler, line)
        identities = {trial.planned.identity for trial in plan.trials}
        if not self.overrides and (changed := identities.difference(command.trials)):
            self.watcher.show_note(
                f"{len(changed)} of its {len(identities)} trials are not the recorded ones: "
                "rnnbench, a package or the weights of train.init_from have changed."
            )
        return plan

    def _evaluate_trials(self, command: Command, source: Path, jobs: int | None) -> None:
        """Repeat the recorded `eval` on its trials in `source`, but not on those that later commands added."""
        has_new_trials = any(r.identity not in command.trials for r in select_trials(source, command.where))
        evaluate(
            source,
            self._open_reader(command).read_axes(),
            where={"identity": command.trials} if has_new_trials else command.where,
            out=self.output_directory,
            jobs=jobs,
            watcher=self.watcher,
            trust_code=self.trust_code,
        )

    def iter_tables(self) -> Iterator[Table]:
        """Yield the tables of `--dry-run`: the commands, and then the trials of each `run`."""
        yield Table(f"The commands of {self.directory}", ["command"], [[command.line] for command in self.commands])
        plans = (self._build_plan(command) for command in self.commands if command.name == "run")
        yield from (plan.build_table() for plan in plans if plan)

    def run(self, jobs: int | None) -> Outcome:
        """Repeat the commands. Return the outcome of a final `compare`, or else all results of the output directory."""
        output_directory, has_failures = self.output_directory, False
        for command in self.commands:
            self.watcher.show_note(f"$ {command.line}")
            reader = self._open_reader(command)
            sources = [find_directory(location, self.directory, output_directory) for location in command.directories]
            if command.name == "run":
                if plan := self._build_plan(command):
                    has_failures |= bool(run_plan(plan, jobs, self.scheduler, self.watcher, report=False).failed)
            elif command.name == "eval":
                for source in sources:
                    self._evaluate_trials(command, source, jobs)
            elif command.name == "profile":
                spec = reader.read_spec()
                profile(
                    spec if isinstance(spec, dict) else {},
                    reader.read_axes(),
                    lengths=command.lengths,
                    out=output_directory,
                    watcher=self.watcher,
                )
            elif not has_failures:  # a selection could hide them
                return compare(*sources, out=output_directory, **dict(command.options))
        return replace(read_outcome(output_directory), report=refresh_report(output_directory))


def open_replay(
    directory: Path,
    overrides: Overrides,
    out: str | Path | None,
    scheduler: str | None,
    trust_code: bool,
    watcher: Watcher,
) -> Replay:
    if not (commands := read_commands(directory)):
        raise InputError(
            f"{directory} is a directory without recorded commands ({COMMANDS}). "
            "Pass a spec file, such as the spec.yaml in a trial directory."
        )
    output_directory = validate_output_directory(out or directory)
    recorded = index_commands(commands)
    if unrecorded := [result.trial for result in read_trials(directory).values() if result.identity not in recorded]:
        watcher.show_note(
            f"No recorded command made {pluralize(len(unrecorded), 'trial')}, such as {unrecorded[0]}. "
            "To repeat one, run its spec.yaml."
        )
    return Replay(directory, output_directory, commands, read_overrides(overrides), scheduler, trust_code, watcher)


def run(
    spec: SpecLike,
    overrides: Overrides = (),
    *,
    out: str | Path | None = None,
    jobs: int = 0,
    scheduler: str | None = None,
    trust_code: bool = False,
) -> Outcome:
    """Train and test every trial of `spec` (a path, a bundled experiment's name or a dict), and return the results.

    Trials run in this process, or in `jobs` worker processes, or on the Dask cluster at `scheduler`. If `spec` is a
    results directory, repeat the commands that it records.
    """
    if directory := find_results_directory(spec):
        return open_replay(directory, overrides, out, scheduler, trust_code, get_default_watcher()).run(jobs)
    planned = plan_run(spec, overrides, out=out, local=not scheduler, trust_code=trust_code)
    return run_plan(planned, jobs, scheduler, get_default_watcher())
