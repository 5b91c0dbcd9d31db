"""The scorecard's figures: abilities side by side, and what is recalled against the state's bytes."""

import math
from itertools import groupby
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from rnnbench.report import layout
from rnnbench.report.axes import set_byte_ticks
from rnnbench.report.style import COLOURS, GREY, format_label, measure_text_width, paper_width
from rnnbench.scorecards.entries import Entry
from rnnbench.scorecards.mixers import FAMILIES, VARIANT_LABELS, get_family
from rnnbench.scorecards.spec import SIZED_TASK, get_cap, get_unit, list_tasks
from rnnbench.scorecards.tables import Scorecard

HIGHLIGHT = "#C00000"
FAMILY_MARKERS = "osD^vPXh"
SEED_BAND_HEIGHT, FAMILY_GAP = 0.22, 0.35
"""In rows."""
ZERO_POSITION = 0.5
"""The position of a length of 0 on a logarithmic axis."""


def create_plots(card: Scorecard) -> list[layout.Plot]:
    """Return the figures of `card`. Requires the `use_style` context."""
    return [plot_abilities(card), *filter(None, [plot_capacity(card)])]


def _get_label(model: str, max_length: int) -> str:
    return format_label(VARIANT_LABELS.get(model, model.rpartition(":")[2]), max_length)


def _draw_entry(axes: Axes, column: int, top: float, entry: Entry, font_size: float) -> None:
    """Draw the median of `entry` as a shaded cell, above a band that has each seed's shade."""

    def get_shade(length: int) -> float:
        return 0.04 + 0.86 * math.log(max(1, length)) / math.log(max(2, get_cap(entry.task)))

    colour_map, width = matplotlib.colormaps["Blues"], 0.94 / len(entry.seeds)
    axes.add_patch(Rectangle((column + 0.03, top), 0.94, 0.92, color=colour_map(get_shade(entry.longest_solved)), lw=0))
    for index, length in enumerate(sorted(entry.lengths)):
        corner = column + 0.03 + index * width, top + 0.92 - SEED_BAND_HEIGHT
        axes.add_patch(Rectangle(corner, width, SEED_BAND_HEIGHT, color=colour_map(get_shade(length)), lw=0))
    colour = "white" if get_shade(entry.longest_solved) > 0.6 else "black"
    axes.text(column + 0.5, top + 0.45, str(entry), ha="center", va="center", size=font_size, color=colour)


def plot_abilities(card: Scorecard) -> layout.Plot:
    models, tasks, width = card.group_by_model(), list_tasks(), paper_width.get()
    is_narrow = bool(width and width < 5)
    font_size, row_height = (6, 0.135) if is_narrow else (8.5, 0.21)
    labels = [_get_label(model, 20 if is_narrow else 30) for model in models]
    width = width or measure_text_width(labels, font_size) + 0.68 * len(tasks) + 1.5
    figure = Figure(figsize=(width, row_height * (len(models) + 3) + 0.6), layout="constrained")
    axes, tops, top = figure.add_subplot(frame_on=False), list[float](), 0.0
    for family, members in groupby(models, lambda model: "" if model == card.model else get_family(model)):
        family_top = top
        for model in members:
            for column, task in enumerate(tasks):
                if entry := models[model].get(task):
                    _draw_entry(axes, column, top, entry, font_size)
                else:
                    axes.text(column + 0.5, top + 0.45, "n/a", ha="center", va="center", size=font_size, color=GREY)
            tops, top = [*tops, top], top + 1
        if not is_narrow:
            axes.text(len(tasks) + 0.1, (family_top + top) / 2, family, va="center", size=font_size, color=GREY)
        top += FAMILY_GAP
    headings = [f"{task}\n({get_unit(task)})" for task in tasks]
    axes.xaxis.tick_top()
    axes.set_xticks([column + 0.5 for column in range(len(tasks))], headings, size=font_size, rotation=90 * is_narrow)
    axes.set_yticks([row_top + 0.46 for row_top in tops], labels, size=font_size)
    axes.set(xlim=(0, len(tasks)), ylim=(top - FAMILY_GAP, -0.1))
    axes.tick_params(length=0)
    axes.grid(False)
    if card.model:
        axes.add_patch(Rectangle((0, -0.04), len(tasks), 1, fill=False, color=HIGHLIGHT, lw=1.2, clip_on=False))
        axes.get_yticklabels()[0].set(color=HIGHLIGHT, weight="bold")
    shading = "Darker is nearer the cap." + ("" if card.suite.is_quick else " The band below a number shows its seeds.")
    layout.add_footnote(figure, f"{card.describe_protocol()} {shading}")
    return layout.Plot("scorecard", "Abilities", "Mixers are grouped by family. There is no overall rank.", figure)


def _draw_sizes(axes: Axes, sizes: list[Entry], **style: Any) -> object:
    """Draw the medians of `sizes` as a line, and the range of their seeds as bars. Return the line."""
    sizes = sorted(sizes, key=lambda entry: entry.median.state_bytes or 0)
    state_sizes = [entry.median.state_bytes or 0 for entry in sizes]
    low, middle, high = (
        [max(ZERO_POSITION, length) for length in lengths]
        for lengths in zip(*((min(e.lengths), e.longest_solved, max(e.lengths)) for e in sizes), strict=True)
    )
    axes.vlines(state_sizes, low, high, color=style["color"], alpha=0.35, linewidth=1.5)
    return axes.plot(state_sizes, middle, **style)[0]


def plot_capacity(card: Scorecard) -> layout.Plot | None:
    series = {model: [e for e in card.list_sizes(model) if e.median.state_bytes] for model in card.group_by_model()}
    if not any(series.values()):
        return None
    figure, (axes,) = layout.create_grid(1, extra_height=0.3)
    entries: layout.LegendEntries = {}
    if card.model and (sizes := series.pop(card.model)):
        style = {"color": HIGHLIGHT, "marker": "*", "markersize": 2.2 * matplotlib.rcParams["lines.markersize"]}
        entries[_get_label(card.model, 24)] = _draw_sizes(axes, sizes, linewidth=2, zorder=4, **style)
    for index, (family, (model, *_)) in enumerate(FAMILIES.items()):
        if sizes := series.pop(model, []):
            colour, marker = [*COLOURS, "#8C564B"][index], FAMILY_MARKERS[index]
            label = model if paper_width.get() else f"{model} ({family})"
            entries[label] = _draw_sizes(axes, sizes, color=colour, marker=marker, zorder=3)
    if others := [sizes[-1] for sizes in series.values() if sizes]:
        points = [(entry.median.state_bytes, max(ZERO_POSITION, entry.longest_solved)) for entry in others]
        (entries["other mixers"],) = axes.plot(*zip(*points, strict=True), ".", color="#aaaaaa")
    cap = get_cap(SIZED_TASK)
    entries["cap"] = axes.axhline(cap, color=GREY, linestyle=":")
    axes.set(xscale="log", yscale="log", xlabel="state at the longest solved length", ylabel="key-value pairs recalled")
    ticks = [2**power for power in range(cap.bit_length())]
    axes.set_yticks([ZERO_POSITION, *ticks], ["0", *map(str, ticks)])
    axes.minorticks_off()
    set_byte_ticks(axes.xaxis)
    layout.add_legend(figure, entries)
    caption = (
        "One mixer of each family at a quarter, a half and all of the suite's width. Markers are medians, and bars "
        "span the seeds. The state includes the convolution's inputs."
    )
    omitted = (
        [f"{card.model}, which has no measured state"]
        if card.model and _get_label(card.model, 24) not in entries
        else []
    )
    return layout.finish_plot(figure, "capacity", "Recall against the size of the state", caption, omitted)
