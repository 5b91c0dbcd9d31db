"""The figure of score against measured state size."""

import math
from collections.abc import Sequence
from statistics import median
from typing import NamedTuple

from matplotlib.axes import Axes

from rnnbench.report import layout
from rnnbench.report.aggregates import Group, LengthSummary, get_heuristic_baseline
from rnnbench.report.axes import set_byte_ticks, set_score_axis, share_y_limits
from rnnbench.report.figures import MAX_LINES, MAX_PANELS, SEED_RANGE_STYLE, Line, build_all_panels, list_omissions
from rnnbench.report.naming import format_length_unit
from rnnbench.report.style import GREY, LineStyles
from rnnbench.spec.settings import group_by_key

MIN_STATE_RATIO = 2
"""A panel is drawn only if its largest state is at least this multiple of its smallest."""
MAX_CONFIGS = 4 * MAX_LINES
"""Per task and training length. They are divided among subplots, each of which highlights about `MAX_LINES`."""
LIGHT_GREY = "#cccccc"


class Marker(NamedTuple):
    name: str
    group: Group
    point: LengthSummary
    state_bytes: int


Series = list[Marker]
"""The configurations that differ only in size, sorted by state size."""


def _list_markers(lines: Sequence[Line]) -> list[Marker]:
    """Return `lines` at the longest trained length where all have a state size, or else at the shortest such length."""
    markers = [{p.length: Marker(*line, p, p.state_bytes) for p in line[1].points if p.state_bytes} for line in lines]
    markers = list(filter(None, markers))
    if not markers or not (shared_lengths := set.intersection(*map(set, markers))):
        return []
    exposures = {n: {by_length[n].point.exposure for by_length in markers} for n in shared_lengths}
    # A checkpoint that was selected before the curriculum reached a length is only `validated` there.
    trained_lengths = [n for n in shared_lengths if exposures[n] - {"validated"} == {"trained"}]
    length = max(trained_lengths, default=min(shared_lengths))
    selected = (by_length[length] for by_length in markers)
    return sorted(selected, key=lambda marker: marker.group.validation_rank, reverse=True)[:MAX_CONFIGS]


def _split_into_series(markers: Sequence[Marker]) -> list[Series]:
    markers = sorted(markers, key=lambda marker: marker.state_bytes)
    all_series = group_by_key(markers, lambda marker: [marker.group.name, marker.group.settings_without_sizes])
    return sorted(all_series, key=lambda series: median(marker.state_bytes for marker in series))


def _draw_series(axes: Axes, all_series: list[Series], highlighted: range, styles: LineStyles) -> layout.LegendEntries:
    """Draw `all_series`, in colour at the `highlighted` indexes. Return the coloured markers' legend entries."""
    entries: layout.LegendEntries = {}
    for index, series in enumerate(all_series):
        state_sizes, means = [marker.state_bytes for marker in series], [marker.point.mean for marker in series]
        if index not in highlighted:
            axes.plot(state_sizes, means, color=LIGHT_GREY, marker=".", linewidth=0.5, zorder=1.5)
            continue
        if len(series) > 1:
            axes.plot(state_sizes, means, color=GREY, linewidth=0.9)
        for name, _, point, state_bytes in series:
            style = styles(name, linestyle="")
            axes.vlines(state_bytes, min(point.values), max(point.values), color=style["color"], **SEED_RANGE_STYLE)
            entries[name] = axes.plot(state_bytes, point.mean, zorder=3, **style)[0]
    points = [marker.point for series in all_series for marker in series]
    axes.axhline(points[0].baseline, linestyle=":", color=GREY)
    if (heuristic := get_heuristic_baseline(score for point in points for score in point.scores)) is not None:
        axes.axhline(heuristic, linestyle="-.", color=GREY)
    axes.set(xscale="log", xlabel="measured state")
    set_byte_ticks(axes.xaxis)
    set_score_axis(axes, points[0].metric, [points[0].baseline, *(point.mean for point in points)])
    return entries


def plot_score_by_state(groups: Sequence[Group], styles: LineStyles) -> layout.Plot | None:
    views: list[tuple[str, list[Series], range]] = []
    drawn: list[Marker] = []
    expected = [group for group in groups if not group.summaries]
    for panel in build_all_panels(groups):
        expected += panel.groups
        markers = _list_markers(panel.lines)
        state_sizes = [marker.state_bytes for marker in markers]
        if not markers or max(state_sizes) < MIN_STATE_RATIO * min(state_sizes) or len(views) >= 2 * MAX_PANELS:
            continue
        drawn += markers
        title = f"{panel.title}, tested at {markers[0].point.length}{format_length_unit(markers[0].group)}"
        total = len(all_series := _split_into_series(markers))
        count = 1 if len(markers) <= MAX_LINES else min(total, 2 * math.ceil(len(markers) / MAX_LINES / 2))
        views += [(title, all_series, range(i * total // count, (i + 1) * total // count)) for i in range(count)]
    if not views:
        return None
    is_divided = any(len(highlighted) < len(all_series) for _, all_series, highlighted in views)
    entry_count = max(sum(len(all_series[index]) for index in highlighted) for _, all_series, highlighted in views)
    figure, subplots = layout.create_grid(len(views), extra_height=0.19 * entry_count if is_divided else 0)
    entries: layout.LegendEntries = {}
    for axes, (title, all_series, highlighted) in zip(subplots, views, strict=True):
        panel_entries = _draw_series(axes, all_series, highlighted, styles)
        layout.set_title(axes, title)
        if is_divided:
            layout.add_panel_legend(axes, list(panel_entries.items()))
        else:
            entries |= panel_entries
    for panel_subplots in group_by_key(zip(subplots, views, strict=True), lambda pair: id(pair[1][1])):
        share_y_limits([axes for axes, _ in panel_subplots])
    entries["input-blind baseline"] = layout.create_handle(linestyle=":")
    if any(marker.point.heuristic_baseline is not None for marker in drawn):
        entries["heuristic baseline"] = layout.create_handle(linestyle="-.")
    if any(len(marker.point.scores) > 1 for marker in drawn):
        entries["worst to best seed"] = layout.create_handle(**SEED_RANGE_STYLE)
    if is_divided:
        entries["in another panel"] = layout.create_handle(color=LIGHT_GREY, marker=".")
    layout.add_legend(figure, entries)
    caption = (
        "Each marker is one configuration: its mean over seeds, against the size of its recurrent state at the tested "
        "length. A line joins the configurations that differ only in size, such as hidden or slots."
    )
    omitted = list_omissions([marker.group for marker in drawn], expected, groups)
    return layout.finish_plot(figure, "state", "Score by state size", caption, omitted)
