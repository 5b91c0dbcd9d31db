"""Axis scales, ticks and labels."""

import math
from collections.abc import Sequence
from itertools import pairwise

import matplotlib
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.ticker import EngFormatter, FixedLocator, LogLocator, MaxNLocator, NullLocator

from rnnbench.data.metrics import Metric
from rnnbench.formatting import escape_unprintable
from rnnbench.report.layout import measure_axes_width
from rnnbench.report.style import measure_text_width, paper_width


def _format_tick(value: float) -> str:
    return f"{value:,.0f}" if value >= 1000 else f"{value:g}"


def _drop_overlapping_ticks(axis: Axis, ticks: Sequence[float], ratio: float) -> list[float]:
    """Return the first and last `ticks`, and the others whose labels do not overlap. `ratio` is maximum / minimum."""
    if axis is not axis.axes.xaxis or len(ticks) < 3:
        return list(ticks)
    widths = {tick: measure_text_width([_format_tick(tick)], matplotlib.rcParams["xtick.labelsize"]) for tick in ticks}
    inches_per_log = 0.9 * measure_axes_width(axis.axes) / math.log(ratio)  # 0.9 excludes the margins

    def has_clearance(left: float, right: float) -> bool:
        return inches_per_log * math.log(right / left) >= (widths[left] + widths[right]) / 2 + 0.06

    selected = [ticks[0]]
    for tick in ticks[1:-1]:
        if has_clearance(selected[-1], tick) and has_clearance(tick, ticks[-1]):
            selected.append(tick)
    return [*selected, ticks[-1]]


def set_log_ticks(axis: Axis, values: Sequence[float] = ()) -> None:
    """Label the log `axis` in decimal notation: at `values` if they are well separated, or else at round numbers."""
    low, high = axis.get_view_interval()
    if ticks := sorted(set(values)):
        gaps, ratio = [math.log(b / a) for a, b in pairwise(ticks)], ticks[-1] / ticks[0]
        if min(gaps, default=1) < sum(gaps) / 16:
            powers = [2.0**n for n in range(math.ceil(math.log2(ticks[0])), math.floor(math.log2(ticks[-1])) + 1)]
            ticks = powers[:: math.ceil(len(powers) / 10)] if sum(gaps) > 1.5 else [ticks[0], ticks[-1]]
        axis.set_major_locator(FixedLocator(_drop_overlapping_ticks(axis, ticks, ratio)))
    elif high < 5 * low:  # such a range may contain only one of 1, 2 and 5
        axis.set_major_locator(MaxNLocator(4))
    else:
        axis.set_major_locator(LogLocator(subs=(1,) if high > 100 * low else (1, 2, 5)))
    axis.set_minor_locator(NullLocator())
    axis.set_major_formatter(lambda value, _: _format_tick(value))


def set_byte_ticks(axis: Axis) -> None:
    set_log_ticks(axis)
    axis.set_major_formatter(EngFormatter(unit="B"))


def set_length_axis(axes: Axes, lengths: Sequence[int], unit: str) -> None:
    axes.set(xscale="log", xlabel=unit)
    set_log_ticks(axes.xaxis, lengths)


def format_metric(metric: Metric) -> str:
    return f"{escape_unprintable(metric.name)} ({'higher' if metric.higher_is_better else 'lower'} is better)"


def use_log_scale_if_wide(axes: Axes, values: Sequence[float]) -> None:
    finite_values = [value for value in values if math.isfinite(value)]
    if finite_values and 0 < 20 * min(finite_values) < max(finite_values):
        axes.set_yscale("log")
        set_log_ticks(axes.yaxis)


def set_score_axis(axes: Axes, metric: Metric, values: Sequence[float], prefix: str = "") -> None:
    axes.set_ylabel(prefix + (escape_unprintable(metric.name) if paper_width.get() else format_metric(metric)))
    if not metric.higher_is_better:
        use_log_scale_if_wide(axes, values)
    elif metric.perfect:  # otherwise scores that are all near chance would span the axis
        axes.update_datalim([(1, metric.perfect)], updatex=False)
        axes.autoscale_view(scalex=False)


def share_y_limits(subplots: Sequence[Axes]) -> None:
    limits = [limit for axes in subplots for limit in axes.get_ylim()]
    if len({axes.get_yscale() for axes in subplots}) == 1:
        for axes in subplots:
            axes.set_ylim(min(limits), max(limits))
