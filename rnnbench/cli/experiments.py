"""The commands that run, measure and compare experiments."""

import json
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

import rnnbench
from rnnbench.cli import complete
from rnnbench.cli.exits import FAILED
from rnnbench.cli.parameters import (
    Axes,
    Jobs,
    Options,
    OutputDirectory,
    Scheduler,
    Spec,
    TrainedDirectory,
    TrustCode,
    Where,
)

if TYPE_CHECKING:
    from rnnbench.report.compare import Outcome
    from rnnbench.runner.plan import Plan
    from rnnbench.runner.watch import Watcher

Overrides = Annotated[
    list[str] | None,
    Argument(metavar="KEY=VALUE", help="Overrides, as in train.lr=1e-3.", autocompletion=complete.list_override_keys),
]
DryRun = Annotated[bool, Option("--dry-run", help="Validate the spec, list its trials with their status, and exit.")]
Show = Annotated[bool, Option("--show", help="After training, plot the trials into pictures/ in the output directory.")]
Format = StrEnum("Format", ["table", "csv", "json", "markdown", "latex"])


def _print_outcome(outcome: "Outcome", plot_directory: Path | None = None) -> None:
    from rnnbench.cli.output import print_message, print_tables
    from rnnbench.store.files import RESULTS

    print_tables(outcome.tables())
    for note in outcome.check_labels():
        print_message(note)
    if outcome.report:
        print_message(f"\nReport: {outcome.report}\nScores: {outcome.report.with_name(RESULTS)}")
    if plot_directory:
        print_message(f"Pictures: {plot_directory}")
    _exit_if_failed(len(outcome.failed), len(outcome.results))


def _exit_if_failed(failed_count: int, trial_count: int) -> None:
    from rnnbench.cli.output import print_message

    if failed_count:
        print_message(f"{failed_count} of {trial_count} trials failed. Run the same command to retry them.", "red")
        raise typer.Exit(FAILED)


def _run_plan(
    plan: "Plan", jobs: int | None, scheduler: str | None, dry_run: bool, show: bool, trust_code: bool
) -> None:
    from rnnbench.api.experiments import run_plan
    from rnnbench.cli.output import print_tables
    from rnnbench.cli.progress import ConsoleWatcher

    if dry_run:
        print_tables([plan.build_table()])
        return
    with ConsoleWatcher() as watcher:
        outcome = run_plan(plan, jobs, scheduler, watcher)
    _show_outcome(outcome, plan.directory, show, watcher, trust_code)


def _show_outcome(outcome: "Outcome", directory: Path, show: bool, watcher: "Watcher", trust_code: bool) -> None:
    """Print `outcome`. If `show`, first plot its finished trials, which are in `directory`."""
    from rnnbench.store.files import PICTURES

    finished = {result.trial for result in outcome.results if result.status == "done"}
    plot_directory = directory / PICTURES if show and finished else None
    if plot_directory:
        rnnbench.show(directory, out=plot_directory, trials=finished, watcher=watcher, trust_code=trust_code)
    _print_outcome(outcome, plot_directory)


def run_spec(
    spec: Spec,
    overrides: Overrides = None,
    out: OutputDirectory = None,
    jobs: Jobs = None,
    scheduler: Scheduler = None,
    dry_run: DryRun = False,
    show: Show = False,
    trust_code: TrustCode = False,
) -> None:
    """Train and test every trial of a spec. A rerun skips finished trials and resumes the others.

    If SPEC is a results directory, repeat the commands that made it.
    """
    from rnnbench.api.experiments import plan_run
    from rnnbench.api.replay import find_results_directory, open_replay
    from rnnbench.cli.output import print_tables
    from rnnbench.cli.progress import ConsoleWatcher

    if directory := find_results_directory(spec):
        with ConsoleWatcher() as watcher:
            replay = open_replay(directory, overrides or (), out, scheduler, trust_code, watcher)
            if dry_run:
                print_tables(replay.iter_tables())
                return
            outcome = replay.run(jobs)
        _show_outcome(outcome, replay.output_directory, show, watcher, trust_code)
        return
    plan = plan_run(spec, overrides or (), out=out, local=not scheduler, trust_code=trust_code)
    _run_plan(plan, jobs, scheduler, dry_run, show, trust_code)


def run_sweep(
    spec: Spec,
    axes: Axes = None,
    lengths: Annotated[str | None, Option(metavar="A,B,C", help="Train on lengths 1..A, on 1..B and on 1..C.")] = None,
    out: OutputDirectory = None,
    jobs: Jobs = None,
    scheduler: Scheduler = None,
    dry_run: DryRun = False,
    show: Show = False,
    trust_code: TrustCode = False,
) -> None:
    """Run a spec with additional sweep axes. For example: rnnbench sweep copy model=lstm,ntm --lengths 4,8"""
    from rnnbench.api.experiments import plan_sweep

    plan = plan_sweep(spec, axes or (), lengths=lengths, out=out, local=not scheduler, trust_code=trust_code)
    _run_plan(plan, jobs, scheduler, dry_run, show, trust_code)


def evaluate_trials(
    directory: TrainedDirectory,
    overrides: Axes = None,
    where: Where = None,
    lengths: Annotated[str | None, Option(metavar="A,B,C", help="Lengths to test at.")] = None,
    up_to: Annotated[int | None, Option(metavar="N", help="Search for the longest solved length, up to N.")] = None,
    out: Annotated[Path | None, Option(metavar="DIR", help="Write results.csv and a report to DIR.")] = None,
    jobs: Jobs = None,
    trust_code: TrustCode = False,
) -> None:
    """Evaluate trained weights. Use other lengths, or other memory sizes as in model.slots=16,64."""
    from rnnbench.cli.progress import ConsoleWatcher

    with ConsoleWatcher(is_training=False) as watcher:
        outcome = rnnbench.evaluate(
            directory,
            overrides or (),
            where=where or (),
            lengths=lengths,
            up_to=up_to,
            out=out,
            jobs=jobs,
            watcher=watcher,
            trust_code=trust_code,
        )
    _print_outcome(outcome)


def compare_trials(
    directories: Annotated[list[Path], Argument(metavar="DIR", help="Experiment or trial directories.")],
    out: Annotated[Path | None, Option(metavar="DIR", help="Output directory. Default: the only DIR.")] = None,
    where: Where = None,
    best_over: Annotated[list[str] | None, Option(metavar="KEY", help="Keep KEY's best value on validation.")] = None,
    against: Annotated[
        str | None, Option(metavar="NAME", help="Test the differences from this model, variant or label.")
    ] = None,
    mean_over: Annotated[
        str | None, Option(metavar="A..B", help="Also give the mean over the tested lengths in this range.")
    ] = None,
    output_format: Annotated[Format, Option("--format", metavar="|".join(Format), help="Table format.")] = Format.table,
    all_tables: Annotated[bool, Option("--all-tables", help="With --format latex, print every table.")] = False,
    width: Annotated[
        list[str] | None,
        Option(metavar="column|page|5.5in", help="Also write PDF figures, and fit LaTeX, to this width."),
    ] = None,
    label: Annotated[list[str] | None, Option(metavar="NAME=LABEL", help="Show LABEL in place of NAME.")] = None,
) -> None:
    """Compare trials' settings and scores. Also write report.html and its figures."""
    from rnnbench.cli.output import print_message, print_tables
    from rnnbench.report.compare import compare
    from rnnbench.report.figure_files import WIDTHS
    from rnnbench.report.labels import parse_labels
    from rnnbench.store.files import DIFFERENCES
    from rnnbench.store.table import to_csv

    outcome = compare(
        *directories,
        out=out,
        where=where or (),
        best_over=[key for keys in best_over or () for key in keys.split(",")],
        against=against,
        mean_over=mean_over,
        width=width or (list(WIDTHS) if output_format is Format.latex else []),
        labels=parse_labels(label or ()),
    )
    if output_format is Format.table:
        print_tables(outcome.tables())
    elif output_format is Format.json:
        print(json.dumps(outcome.summary, indent=1))
    elif output_format is Format.csv:
        print(to_csv(outcome.summary), end="")
    elif output_format is Format.latex:
        print(outcome.latex(width or "page", all_tables), end="")
    else:
        print(outcome.markdown(), end="")
    for note in [*outcome.notes, *outcome.check_labels()]:
        print_message(note)
    print_message(f"\nReport: {outcome.report}")
    if outcome.differences and outcome.report:
        print_message(f"Differences: {outcome.report.with_name(DIFFERENCES)}")


def run_scorecard(
    model: Annotated[
        str | None,
        Argument(metavar="MODEL", help="my_file.py:Name, or a built-in mixer.", autocompletion=complete.list_models),
    ] = None,
    options: Options = None,
    quick: Annotated[bool, Option("--quick", help="One seed, not three.")] = False,
    budget: Annotated[float, Option(metavar="FACTOR", help="Multiply the training budget, as in 4.")] = 1,
    out: Annotated[Path | None, Option(metavar="DIR", help="Default: results/scorecard-<name>.")] = None,
    jobs: Jobs = None,
    scheduler: Scheduler = None,
) -> None:
    """Measure how much a mixer remembers. Without MODEL, print their results."""
    from rnnbench.cli.output import print_message, print_tables
    from rnnbench.cli.progress import ConsoleWatcher
    from rnnbench.store.files import SCORECARD

    with ConsoleWatcher() as watcher:
        card = rnnbench.scorecard(
            model, options or (), quick=quick, budget=budget, out=out, jobs=jobs, scheduler=scheduler, watcher=watcher
        )
    if card.user_entries or model is None:
        print_tables(card.tables())
    if card.report:
        print_message(f"\nReport: {card.report}\nScores: {card.report.with_name(SCORECARD)}")
    _exit_if_failed(len(card.failed), len(card.results))


def profile_models(
    spec: Spec,
    overrides: Axes = None,
    lengths: Annotated[str | None, Option(metavar="A,B,C", help="Default: the spec's train.lengths.")] = None,
    out: OutputDirectory = None,
    trust_code: TrustCode = False,
) -> None:
    """Measure memory and time against length. Writes profile.csv, without training."""
    from rnnbench.cli.output import print_tables
    from rnnbench.cli.progress import ConsoleWatcher
    from rnnbench.report.costs import build_cost_table

    costs = rnnbench.profile(
        spec, overrides or (), lengths=lengths, out=out, watcher=ConsoleWatcher(), trust_code=trust_code
    )
    print_tables([build_cost_table(costs)])
