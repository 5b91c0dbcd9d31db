"""The figure of memory curves, with the models of one task and length in one panel."""

from collections.abc import Sequence
from typing import Any

from matplotlib.ticker import MaxNLocator, ScalarFormatter

from rnnbench.report.figures import MAX_LINES, MAX_PANELS
from rnnbench.report.layout import Plot, add_legend, create_grid, create_handle, finish_plot, set_title
from rnnbench.report.probe_tables import METRIC_NAMES, group_comparable_probes
from rnnbench.report.style import GREY, LineStyles
from rnnbench.store.probes import Probe

MAX_LINEAR_LAGS = 64
"""With more lags the axis is logarithmic, since most curves fall within the first few."""
UNTRAINED_STYLE: dict[str, Any] = {"linestyle": ":", "marker": "", "linewidth": 1.3}
CHANCE_STYLE: dict[str, Any] = {"color": GREY, "linewidth": 4, "alpha": 0.3, "zorder": 1}


def _get_line_name(probe: Probe) -> str:
    return probe.name if probe.source == "state" else f"{probe.name} (output)"


def plot_memory_curves(probes: Sequence[Probe], styles: LineStyles) -> Plot | None:
    if not (panels := group_comparable_probes(probes)):
        return None
    omitted = [title for title, _ in panels[MAX_PANELS:]]
    figure, subplots = create_grid(min(len(panels), MAX_PANELS))
    entries = {}
    for axes, (title, panel_probes) in zip(subplots, panels, strict=False):
        first, lag_count = panel_probes[0], len(panel_probes[0].memory_curve)
        omitted += [f"{probe.name} on {title}" for probe in panel_probes[MAX_LINES:]]
        for index, probe in enumerate(panel_probes[:MAX_LINES]):
            style = styles(probe.name, markevery=(index / 50, 0.1) if lag_count > 24 else None, markersize=4)
            axes.plot(probe.memory_curve, **style)
            axes.plot(probe.untrained_curve, color=style["color"], **UNTRAINED_STYLE)
            entries[_get_line_name(probe)] = create_handle(**styles(probe.name))
        axes.plot(first.chance_curve, **CHANCE_STYLE)
        if lag_count > MAX_LINEAR_LAGS:
            axes.set_xscale("symlog", linthresh=1, linscale=0.3)
            axes.xaxis.set_major_formatter(ScalarFormatter())
        else:
            axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
        ylabel = f"held-out {METRIC_NAMES[first.memory_metric]} of a linear probe"
        axes.set(xlabel="lag (steps before the last input)", ylabel=ylabel, ylim=(-0.05, 1.03))
        set_title(axes, title)
    add_legend(
        figure, entries | {"untrained": create_handle(**UNTRAINED_STYLE), "chance": create_handle(**CHANCE_STYLE)}
    )
    caption = (
        "How well a linear probe of the state after the last input recovers each earlier one, for one seed. "
        "Each step is shuffled across the task's examples, so that no input can be inferred from the others."
    )
    return finish_plot(figure, "probe", "Memory curve", caption, omitted)
