"""The figure of accuracy by position in the sequence."""

from collections.abc import Sequence
from statistics import fmean

from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from rnnbench.report.aggregates import Group, LengthSummary
from rnnbench.report.figures import SHADES, build_line_entries, build_seed_band_entries, draw_seed_band, select_panels
from rnnbench.report.layout import Plot, add_legend, create_grid, finish_plot, set_title
from rnnbench.report.style import LineStyles
from rnnbench.spec.settings import group_by_key


def _collect_accuracies(point: LengthSummary) -> dict[float, list[float]]:
    """Return the seeds' accuracies at `point`, keyed by the centre of each bin of positions."""
    all_spans = sorted(span for score in point.scores for span in score.by_position or ())
    bins = group_by_key(all_spans, lambda span: span[:2])
    return {(spans[0][0] + spans[0][1]) / 2: [span[2] for span in spans] for spans in bins}


def _select_points(group: Group) -> dict[int, LengthSummary]:
    """Return the points of `group` that have several bins of positions, keyed by length."""
    return {point.length: point for point in group.points if any(len(s.by_position or ()) > 1 for s in point.scores)}


def count_trained_positions(group: Group) -> int:
    """Return the longest training length of `group` in time steps. A unit of length may be several, as in `mqar`."""
    length, point = max(_select_points(group).items())
    last_position = max(span[1] for score in point.scores for span in score.by_position or ())
    return group.first.get_max_length("trained") * max(1, round(last_position / length))


def plot_accuracy_by_position(groups: Sequence[Group], styles: LineStyles) -> Plot | None:
    plotted, omitted = select_panels(groups, _select_points)
    if not plotted:
        return None
    figure, subplots = create_grid(len(plotted))
    entries = build_line_entries(plotted, styles) | build_seed_band_entries(plotted)
    for axes, panel in zip(subplots, plotted, strict=True):
        shared_lengths = set.intersection(*(set(_select_points(group)) for group in panel.groups))
        for index, (name, group) in enumerate(panel.lines):
            points = _select_points(group)
            accuracies = _collect_accuracies(points[max(shared_lengths or points)])
            stride = max(1, len(accuracies) // 8)
            style = styles(name, markevery=(index % stride, stride), markersize=5)
            draw_seed_band(axes, accuracies, style["color"], len(panel.lines))
            axes.plot(list(accuracies), list(map(fmean, accuracies.values())), **style)
        axes.set(xlabel="position in the sequence", ylabel="accuracy", ylim=(-0.03, 1.03), xlim=(0, None))
        axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
        shade_end = min(*map(count_trained_positions, panel.groups), axes.get_xlim()[1])
        axes.axvspan(0, shade_end, color=SHADES["trained"], linewidth=0, zorder=0)
        set_title(axes, f"{panel.title}, tested at {max(shared_lengths)}" if shared_lengths else panel.title)
    add_legend(figure, entries | {"trained lengths": Patch(color=SHADES["trained"])})
    caption = "The mean accuracy over seeds at each position of the longest test. Long sequences are binned."
    return finish_plot(figure, "position", "Accuracy by position", caption, omitted)
