"""Draw and save a report's figures. Only this module and those that it imports need matplotlib."""

from base64 import b64encode
from collections.abc import Sequence
from pathlib import Path

from rnnbench.report import figures, memory_figures
from rnnbench.report.aggregates import Group
from rnnbench.report.costs import Cost, collect_test_costs
from rnnbench.report.curriculum_figure import plot_admitted_lengths
from rnnbench.report.figure_files import SVG, FigureFormat
from rnnbench.report.labels import Labels
from rnnbench.report.layout import Plot
from rnnbench.report.position_figure import plot_accuracy_by_position
from rnnbench.report.probe_figure import plot_memory_curves
from rnnbench.report.state_figure import plot_score_by_state
from rnnbench.report.style import LineStyles, use_style
from rnnbench.report.tuning_figure import plot_learning_rate_search
from rnnbench.spec.settings import group_by_key
from rnnbench.store.files import FIGURE_NAMES, write_atomically
from rnnbench.store.probes import Probe


def create_plots(groups: Sequence[Group], costs: Sequence[Cost] = (), probes: Sequence[Probe] = ()) -> dict[str, Plot]:
    """Return the plots that apply to `groups`, the profiled `costs` and `probes`, by name, in the report's order."""
    lines = figures.list_lines(groups)
    styles = LineStyles(groups)
    plots = [
        figures.plot_file_scores(groups, styles),
        figures.plot_scores(groups, styles),
        figures.plot_success_rate(groups, styles),
        plot_accuracy_by_position(groups, styles),
        plot_memory_curves(probes, styles),
        figures.plot_learning_curves(groups, styles),
        plot_admitted_lengths(groups, styles),
        plot_learning_rate_search(groups, styles),
        plot_score_by_state(groups, styles),
        memory_figures.plot_capacity(groups, styles),
        memory_figures.plot_score_by_slots(groups),
        memory_figures.plot_costs(costs or collect_test_costs(lines), styles, groups, profiled=bool(costs)),
    ]
    return {plot.name: plot for plot in plots if plot}


def write_figures(
    directory: Path,
    groups: Sequence[Group],
    costs: Sequence[Cost],
    probes: Sequence[Probe],
    labels: Labels,
    formats: Sequence[FigureFormat],
) -> list[tuple[Plot, str]]:
    """Write each plot in all `formats`, and delete stale files. Return each plot with its base64-encoded SVG."""
    page_plots = []
    for equal_width_formats in group_by_key(formats, lambda file_format: file_format.inches):
        with use_style(equal_width_formats[0].inches, labels):
            for name, plot in create_plots(groups, costs, probes).items():
                for file_format in equal_width_formats:
                    data = plot.encode(file_format.extension)
                    write_atomically(file_format.build_path(directory, name), data)
                    if file_format == SVG:
                        page_plots.append((plot, b64encode(data).decode()))
    for name in set(FIGURE_NAMES) - {plot.name for plot, _ in page_plots}:
        for file_format in formats:
            file_format.build_path(directory, name).unlink(missing_ok=True)
    return page_plots


def render_main_figure(groups: Sequence[Group], labels: Labels) -> str:
    """Return the score plot as a Markdown image, or an empty string if `groups` have no scores."""
    with use_style(labels=labels):
        styles = LineStyles(groups)
        plot = figures.plot_scores(groups, styles) or figures.plot_file_scores(groups, styles)
        return plot.render_markdown() if plot else ""
