"""The figure of `train.curriculum: adaptive`: the admitted length against the fraction of the budget."""

from collections.abc import Sequence

from matplotlib.ticker import PercentFormatter

from rnnbench.report.aggregates import Group, deduplicate_configs
from rnnbench.report.axes import set_log_ticks
from rnnbench.report.figures import MAX_CURVES, build_line_entries, select_panels
from rnnbench.report.layout import Plot, add_legend, create_grid, finish_plot, set_title
from rnnbench.report.style import LineStyles
from rnnbench.spec.lengths import get_length_bounds


def plot_admitted_lengths(groups: Sequence[Group], styles: LineStyles) -> Plot | None:
    plotted, omitted = select_panels(deduplicate_configs(groups), lambda group: group.first.has_adaptive_curriculum)
    if not plotted:
        return None
    figure, subplots = create_grid(len(plotted))
    for axes, panel in zip(subplots, plotted, strict=True):
        shortest, longest = get_length_bounds(panel.first.spec["train"]["lengths"])
        for name, group in panel.lines:
            for result in group.results[:MAX_CURVES]:
                fractions = [0.0, *(fraction for _, fraction, _ in result.admissions), result.spent_budget]
                lengths = [shortest, *(length for _, _, length in result.admissions)]
                style = styles(name, markevery=[-1], markersize=5, linewidth=1.2, alpha=0.8, drawstyle="steps-post")
                axes.plot(fractions, [*lengths, lengths[-1]], **style)
        axes.set(xlabel="budget spent", xlim=(0, 1.03), yscale="log", ylim=(shortest / 1.2, longest * 1.2))
        axes.set_ylabel(f"admitted {panel.first.length_unit}")
        axes.xaxis.set_major_formatter(PercentFormatter(1))
        set_log_ticks(axes.yaxis)
        set_title(axes, panel.title)
    add_legend(figure, build_line_entries(plotted, styles))
    caption = f"One line per seed, up to {MAX_CURVES}: the longest length that it trained on. A marker ends training."
    return finish_plot(figure, "curriculum", "Admitted length", caption, omitted)
