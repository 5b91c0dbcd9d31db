"""Read stored results, and write `results.csv`, `summary.csv` and the report."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from rnnbench.formatting import Table, escape_markdown
from rnnbench.report import selection
from rnnbench.report.aggregates import Group
from rnnbench.report.costs import Cost, read_profile
from rnnbench.report.dashboard import write_dashboard
from rnnbench.report.differences import Difference, build_difference_rows, build_difference_tables, compute_differences
from rnnbench.report.figure_files import PNG, SCREEN_FORMATS, FigureFormat, parse_paper_format
from rnnbench.report.filtering import Where, filter_trials, parse_conditions
from rnnbench.report.html_page import write_report
from rnnbench.report.labels import list_label_warnings, relabel_table
from rnnbench.report.latex import count_characters, format_latex
from rnnbench.report.length_means import LengthMean, build_mean_tables, compute_length_means, format_length_range
from rnnbench.report.longest_solved import build_longest_solved_tables
from rnnbench.report.paper_table import build_paper_table
from rnnbench.report.pooling import NamingContext, pool_seeds
from rnnbench.report.probe_tables import name_probes
from rnnbench.report.summary_csv import build_summary_rows
from rnnbench.report.tables import build_score_tables
from rnnbench.report.task_matrix import build_task_matrix_tables
from rnnbench.report.tuning_tables import build_selected_rate_tables
from rnnbench.store.commands import (
    Command,
    CompareOptions,
    Location,
    format_shell_command,
    index_commands,
    read_commands,
    record_command,
)
from rnnbench.store.directories import align_settings, list_result_files, read_results, read_trials
from rnnbench.store.files import (
    ABOUT,
    COMMANDS,
    DIFFERENCES,
    REPORT,
    RESULT,
    RESULTS,
    SUMMARY,
    is_generated_file,
    lock_experiment,
    read_json_file,
    require_replaceable,
    require_writable,
    validate_output_directory,
    write_atomically,
)
from rnnbench.store.plots import read_plot_indexes
from rnnbench.store.probes import read_probes
from rnnbench.store.result import ReportMetadata, Result
from rnnbench.store.table import Row, build_score_rows, format_results_csv, to_csv


@dataclass(frozen=True)
class Outcome:
    """The results of a set of trials. A notebook displays their tables and main figure."""

    results: list[Result]
    report: Path | None = None
    best_over_keys: Sequence[str] = ()
    about: ReportMetadata = field(default_factory=ReportMetadata)
    notes: Sequence[str] = ()
    """Notes on the selection by `where` and `best_over`."""
    context: NamingContext | None = field(default=None, repr=False, compare=False)
    against: str | None = None
    mean_over: str | None = None

    @cached_property
    def groups(self) -> list[Group]:
        return pool_seeds(self.results, self.context)

    @cached_property
    def _means(self) -> list[LengthMean]:
        return [] if self.mean_over is None else compute_length_means(self.groups, self.mean_over)

    @cached_property
    def _differences(self) -> list[Difference]:
        if self.against is None:
            return []
        return compute_differences(self.groups, self.against, self.about.labels, self._means, self.mean_over)

    @property
    def differences(self) -> list[Row]:
        """One row per configuration and length, as in `differences.csv`. It is empty without `against`."""
        return build_difference_rows(self._differences, self.about.labels)

    @property
    def rows(self) -> list[Row]:
        """One row per trial and length, as in `results.csv`. `pandas.DataFrame` accepts them."""
        return build_score_rows(self.results)

    @property
    def summary(self) -> list[Row]:
        """One row per configuration and length, aggregated over seeds."""
        return build_summary_rows(self.groups, self.best_over_keys, self.about.labels, self._means)

    @property
    def failed(self) -> list[Result]:
        return [result for result in self.results if result.status == "failed"]

    def build_requested_tables(self) -> list[Table]:
        """Return the tables of `mean_over` and `against`, without the user's labels."""
        return [*build_mean_tables(self._means), *build_difference_tables(self._differences)]

    def _build_unlabelled_tables(self) -> list[Table]:
        groups = self.groups
        tables = [*build_score_tables(groups, self.best_over_keys), *build_selected_rate_tables(groups)]
        tables += [*build_task_matrix_tables(groups, self.about.published), *build_longest_solved_tables(groups)]
        return [*tables, *self.build_requested_tables()]

    def tables(self) -> list[Table]:
        return [relabel_table(table, self.about.labels) for table in self._build_unlabelled_tables()]

    def check_labels(self) -> list[str]:
        return list_label_warnings(self.about.labels, self._build_unlabelled_tables()) if self.about.labels else []

    def latex(self, width: Sequence[str] | str = "page", all_tables: bool = False) -> str:
        """Return one LaTeX table that fits the widest of `width`, or else `all_tables`. It needs only booktabs."""
        if all_tables or not any(group.summaries for group in self.groups):
            return format_latex(self.tables())
        inches = max(parse_paper_format(name).inches or 0 for name in ([width] if isinstance(width, str) else width))
        table = build_paper_table(
            self.groups, self._differences, self._means, self.about.labels, count_characters(inches)
        )
        return format_latex([table])

    def markdown(self) -> str:
        notes = (f"{escape_markdown(note)}\n" for note in self.notes)
        return "\n".join([*(table.markdown() for table in self.tables()), *notes])

    def _repr_markdown_(self) -> str:
        from rnnbench.report.drawing import render_main_figure  # matplotlib is slow to import

        return f"{self.markdown()}\n{render_main_figure(self.groups, self.about.labels)}"


def read_report_metadata(directories: Sequence[Path], labels: Mapping[str, str] | None = None) -> ReportMetadata:
    paths = (directory / ABOUT for directory in directories)
    records = [read_json_file(ReportMetadata, path) for path in paths if is_generated_file(path)]
    description = " ".join(dict.fromkeys(metadata.description for metadata in records))
    published = {task: row for metadata in records for task, row in metadata.published.items()}
    stored = {name: label for metadata in records for name, label in metadata.labels.items()}
    return ReportMetadata(description=description, published=published, labels=stored | dict(labels or {}))


def read_naming_context(directory: Path) -> NamingContext:
    return NamingContext(
        align_settings(list(read_trials(directory).values())), index_commands(read_commands(directory))
    )


def read_outcome(directory: Path) -> Outcome:
    """Return all results in `directory`, without writing any file."""
    results = read_results([directory]) if list_result_files(directory) else []
    context = NamingContext(results, index_commands(read_commands(directory)))
    return Outcome(results, about=read_report_metadata([directory]), context=context)


def _format_redraw_command(sources: Sequence[str], options: CompareOptions) -> str:
    """Return the `compare` command for the report's directory, to which `sources` are relative."""
    arguments = options.model_dump(exclude={"labels"}) | {
        "label": [f"{name}={label}" for name, label in options.labels.items()]
    }
    return format_shell_command("compare", sources, {"out": None if list(sources) == ["."] else "."} | arguments)


def _write_outputs(
    directory: Path,
    sources: Sequence[Path],
    outcome: Outcome,
    costs: list[Cost],
    redraw_command: str,
    formats: Sequence[FigureFormat] = (),
) -> Path:
    """Write the summaries, the report and TensorBoard's comparison runs to `directory`. Return the report's path."""
    groups, keys = outcome.groups, outcome.best_over_keys
    if groups:
        write_atomically(directory / SUMMARY, to_csv(outcome.summary))
    if differences := outcome.differences:
        write_atomically(directory / DIFFERENCES, to_csv(differences))
    elif is_generated_file(directory / DIFFERENCES):  # it would not describe the trials of this report
        (directory / DIFFERENCES).unlink()
    title = ", ".join(dict.fromkeys(source.resolve().name for source in sources))
    stored_plots = {trial: plots for source in sources for trial, plots in read_plot_indexes(source).items()}
    trial_plots = {
        result.trial: plots
        for result in outcome.results
        if (plots := stored_plots.get(result.trial)) and plots[0].step in (None, result.best_step)
    }
    probes = name_probes(groups, read_probes(sources, outcome.results))
    if len(outcome.results) > 1:  # TensorBoard cannot show SVG
        formats = [*formats, PNG]
    path = write_report(
        directory,
        title,
        groups,
        costs,
        probes,
        outcome.about,
        trial_plots,
        keys,
        outcome.notes,
        formats,
        outcome.build_requested_tables(),
        redraw_command,
        read_commands(directory),
    )
    write_dashboard(directory, sources, groups, outcome.about.labels)
    return path


def refresh_report(directory: Path, metadata: ReportMetadata | None = None, report: bool = True) -> Path | None:
    """Rebuild the CSV files and report of `directory`, and return the report's path. Store `metadata` if given."""
    with lock_experiment(directory):
        if metadata and metadata != ReportMetadata():
            require_replaceable(directory / ABOUT)
            write_atomically(directory / ABOUT, metadata.model_dump_json(indent=1))
        elif metadata and is_generated_file(directory / ABOUT):
            (directory / ABOUT).unlink()
        if (outcome := read_outcome(directory)).results:
            write_atomically(directory / RESULTS, format_results_csv(outcome.results))
        else:
            for name in (RESULTS, SUMMARY):
                (directory / name).unlink(missing_ok=True)
        if not report:
            return None
        redraw_command = _format_redraw_command(["."], CompareOptions())
        return _write_outputs(directory, [directory], outcome, read_profile(directory), redraw_command)


def compare(
    *directories: str | Path,
    out: str | Path | None = None,
    where: Where = (),
    best_over: Sequence[str] | str = (),
    against: str | None = None,
    mean_over: str | Sequence[int] | None = None,
    width: Sequence[str] | str = (),
    labels: Mapping[str, str] | None = None,
) -> Outcome:
    """Return the comparison of the trials in `directories` that match `where`, and write its report to `out`.

    `out` defaults to the input directory for one experiment, and to `results/compare` otherwise. Each `width`
    (`column`, `page` or a size such as `5.5in`) adds the figures at that size. `labels` extend those of the specs.
    `against` names the model, variant or label from which differences are tested. `mean_over` is a range of lengths,
    such as `41..500`, over which each seed's scores are averaged.
    """
    options = CompareOptions(
        where=list(map(str, parse_conditions(where))),
        best_over=[best_over] if isinstance(best_over, str) else list(best_over),
        against=against,
        mean_over=mean_over if mean_over is None or isinstance(mean_over, str) else format_length_range(mean_over),
        width=[width] if isinstance(width, str) else list(width),
        labels=dict(labels or {}),
    )
    formats = [*SCREEN_FORMATS, *map(parse_paper_format, options.width)]
    sources = [Path(directory) for directory in directories]
    results = read_results([source for source in sources if list_result_files(source) or not read_profile(source)])
    matching, filter_notes = filter_trials(results, options.where)
    selected, best_notes = selection.select_best_trials(matching, options.best_over)
    costs = [cost for source in sources for cost in read_profile(source)]
    if options.where:
        networks = {(result.model, result.task, result.parameters) for result in selected}
        costs = [cost for cost in costs if (cost.model, cost.task, cost.parameters) in networks]
    is_single_experiment = len(sources) == 1 and not (sources[0] / RESULT).exists()
    default_target = sources[0] if is_single_experiment else "results/compare"
    target = require_writable(validate_output_directory(out or default_target))
    require_replaceable(target / COMMANDS, *([target / DIFFERENCES] if against else []))
    notes, has_trials = filter_notes + best_notes, bool(list_result_files(target))
    if has_trials and len(selected) < len(results):
        notes.append(f"{RESULTS} lists all trials in its directory. Use --out to list only the selected ones.")
    # `best_over` leaves one configuration of several, so its names omit the key, which may differ between tasks.
    command_indexes = index_commands(read_commands(sources[0]) if is_single_experiment else [])
    context = None if options.best_over else NamingContext(results, command_indexes)
    about = read_report_metadata(sources, labels)
    outcome = Outcome(selected, target / REPORT, options.best_over, about, notes, context, against, options.mean_over)
    outcome.build_requested_tables()  # raises for an invalid `against` or `mean_over`, before any file is written
    with lock_experiment(target):
        csv_results = selected
        if has_trials:  # an experiment's results.csv always lists all of its trials
            csv_results = results if is_single_experiment and target == sources[0] else read_results([target])
        write_atomically(target / RESULTS, format_results_csv(csv_results))
        locations = [Location.from_path(source, target) for source in sources]
        line = _format_redraw_command([location.relative for location in locations], options)
        record_command(target, Command(name="compare", line=line, directories=locations, options=options))
        _write_outputs(target, sources, outcome, costs, line, formats)
    return outcome
