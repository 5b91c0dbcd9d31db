"""The figures of memory capacity and of cost."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.transforms import ScaledTranslation

from rnnbench.formatting import format_short_score
from rnnbench.report import figures, layout
from rnnbench.report.aggregates import SAMPLES, Group, split_by_task
from rnnbench.report.axes import set_byte_ticks, set_length_axis, set_log_ticks
from rnnbench.report.costs import FLOPS, METHOD_FLAGS, Cost, fit_exponent, get_series, select_measures, split_by_method
from rnnbench.report.figures import MAX_LINES, MAX_PANELS, SEED_RANGE_STYLE
from rnnbench.report.layout import Plot
from rnnbench.report.longest_solved import SolvedLength, find_longest_solved
from rnnbench.report.naming import format_length_unit
from rnnbench.report.point_labels import PointLabel, label_points
from rnnbench.report.style import GREY, LineStyles, format_label
from rnnbench.spec.settings import find_differing_keys, format_settings, group_by_key

PER_TOKEN = "token_microseconds"
RECOMPUTED_STYLE: dict[str, Any] = {"markerfacecolor": "white"}
MAX_ANNOTATED_CELLS = 150


def _get_state_bytes(group: Group) -> int:
    """Return the state size at the longest solved length, or 0 if it is unmeasured or the task has no goal."""
    longest = find_longest_solved(group)
    return (longest.state_bytes or 0) if longest.majority and group.points else 0


def _get_solved_length(group: Group) -> SolvedLength:
    return find_longest_solved(group).majority or SolvedLength(0)


def _split_into_series(groups: Sequence[Group]) -> list[list[Group]]:
    """Return each line's groups by state size: the evaluations of one set of weights, or the sizes of one model."""
    reevaluated = {id(group.results): group.trained_label for group in groups if group.changes}
    groups = sorted(groups, key=_get_state_bytes)
    return group_by_key(
        groups, lambda group: reevaluated.get(id(group.results), [group.name, group.settings_without_sizes])
    )


def _list_point_labels(series: Sequence[Group], names: dict[int, str]) -> list[str]:
    """Return, for each group of `series`, the settings that vary along it, or its name if it is the only one."""
    keys = find_differing_keys([group.settings for group in series])
    return [" ".join(format_settings(group.settings, keys)) or names[id(group.results)] for group in series]


def _draw_capacity(axes: Axes, groups: Sequence[Group], names: dict[int, str], styles: LineStyles) -> list[PointLabel]:
    """Draw `groups`, and return their labels."""
    seed_lengths = {id(group): [seed.length for seed in find_longest_solved(group).seed_lengths] for group in groups}
    all_lengths = set().union(*seed_lengths.values())
    lengths = sorted(all_lengths - {0})
    unsolved_y = min(lengths, default=1) / 2
    positions = {id(g): (_get_state_bytes(g), _get_solved_length(g).length or unsolved_y) for g in groups}
    overlap_counts, labels = Counter(positions.values()), []
    for series in _split_into_series(groups):
        axes.plot(*zip(*(positions[id(group)] for group in series), strict=True), color=GREY, linewidth=0.8)
        for group, label in zip(series, _list_point_labels(series, names), strict=True):
            x, y = positions[id(group)]
            overlap_counts[x, y] -= 1
            style = styles(names[id(group.results)], linestyle="", markersize=8 + 6 * math.sqrt(overlap_counts[x, y]))
            axes.plot(x, y, **style)
            labels.append(PointLabel((x, y), label, style["color"]))
            if len(seed_ys := {length or unsolved_y for length in seed_lengths[id(group)]}) > 1:
                axes.vlines(x, min(seed_ys), max(seed_ys), color=style["color"], **SEED_RANGE_STYLE)
                axes.plot([x] * len(seed_ys), sorted(seed_ys), "_", color=style["color"], zorder=1.9)
            if _get_solved_length(group).is_lower_bound:
                above = axes.transData + ScaledTranslation(0, 0.1, axes.figure.dpi_scale_trans)
                axes.plot(x, y, "^", color=GREY, markersize=4, transform=above, clip_on=False, in_layout=False)
    axes.set(xscale="log", yscale="log", xlabel="measured state at that length")
    axes.set_ylabel(f"longest length solved{format_length_unit(groups[0])}")
    layout.set_title(axes, groups[0].task_title)
    ticks = [unsolved_y] * (0 in all_lengths) + lengths
    axes.set(xlim=_pad_log_range([x for x, _ in positions.values()]), ylim=_pad_log_range(ticks))
    set_byte_ticks(axes.xaxis)
    set_log_ticks(axes.yaxis, ticks)
    if 0 in all_lengths:  # `set_log_ticks` may have replaced the ticks by powers of two
        axes.set_yticks([unsolved_y, *(tick for tick in axes.get_yticks() if tick >= 2 * unsolved_y)])
    axes.yaxis.set_major_formatter(lambda value, _: "none" if value == unsolved_y else f"{value:,.0f}")
    return labels


def _pad_log_range(values: Sequence[float]) -> tuple[float, float]:
    """Return the limits of a log axis for `values`, with a margin for markers and their labels."""
    margin = max(1.2, (max(values) / min(values)) ** 0.12)
    return min(values) / margin, max(values) * margin


def plot_capacity(groups: Sequence[Group], styles: LineStyles) -> Plot | None:
    measured_lines = (line for line in figures.list_lines(groups) if _get_state_bytes(line[1]))
    tasks = group_by_key(measured_lines, lambda line: line[1].task)
    # A re-evaluation shares `results`, and so its style, with the configuration that it evaluates.
    names = {id(g.results): name for lines in tasks[:MAX_PANELS] for name, g in figures.select_best_lines(lines)}
    measured = [g for g in groups if id(g.results) in names and _get_state_bytes(g) and SAMPLES not in g.changes]
    if len(measured) < 2 or not any(_get_solved_length(group).length for group in measured):
        return None
    groups_by_task = split_by_task(measured)[:MAX_PANELS]
    figure, subplots = layout.create_grid(len(groups_by_task))
    labels = [_draw_capacity(*pair, names, styles) for pair in zip(subplots, groups_by_task, strict=True)]
    drawn = [group for task_groups in groups_by_task for group in task_groups]
    drawn_names = (names[id(group.results)] for group in drawn)
    entries: layout.LegendEntries = {name: layout.create_handle(**styles(name)) for name in drawn_names}
    if any(_get_solved_length(group).is_lower_bound for group in measured):
        entries["at least this long"] = layout.create_handle(marker="^", linestyle="")
    if any(axes.collections for axes in subplots):
        entries["worst to best seed"] = layout.create_handle(**SEED_RANGE_STYLE)
    layout.add_legend(figure, entries)
    caption = (
        "Each marker is one configuration: the longest length that most of its seeds solve, against the size of its "
        "recurrent state at that length. A line joins one model's configurations, and a dash marks a single seed. "
        "Covered markers are enlarged."
    )
    omitted = figures.list_omissions(drawn, groups, groups)
    plot = layout.finish_plot(figure, "capacity", "Longest solved length by state size", caption, omitted)
    plot.apply_layout()
    for axes, panel_labels in zip(subplots, labels, strict=True):
        label_points(axes, panel_labels)
    return plot


def _draw_slots_heatmap(axes: Axes, reevaluations: Sequence[Group], groups: Sequence[Group]) -> None:
    """Draw the `reevaluations` of one set of weights, with a row from `groups` for the slot count of its training."""
    first = reevaluations[0]
    key, metric = str(first.changed_slots_key), first.first.metric
    other_changes = {name: value for name, value in first.changes.items() if name != key}
    trained = [group for group in groups if group.results is first.results and group.changes == other_changes]
    rows = {g.settings[key]: g for g in [*trained, *reevaluations] if isinstance(g.settings.get(key), int)}
    lengths = sorted({point.length for group in reevaluations for point in group.points})
    means = [{point.length: point.mean for point in rows[slot_count].points} for slot_count in sorted(rows)]
    cells = np.ma.masked_invalid([[row.get(length, np.nan) for length in lengths] for row in means])
    limits = [*cells.compressed(), *(point.baseline for point in first.points), metric.perfect or cells.max()]
    low, high = min(limits), max(limits)
    image = axes.pcolormesh(cells, cmap="viridis" if metric.higher_is_better else "viridis_r", vmin=low, vmax=high)
    for row, column in np.argwhere(~np.ma.getmaskarray(cells)) if cells.size <= MAX_ANNOTATED_CELLS else ():
        value = float(cells[row, column])
        colour = "black" if (2 * value > low + high) == metric.higher_is_better else "white"
        text = "1" if value == 1 else format_short_score(value).removeprefix("0")
        axes.text(column + 0.5, row + 0.5, text, ha="center", va="center", color=colour, fontsize=8, in_layout=False)
    for axis, ticks in ((axes.xaxis, lengths), (axes.yaxis, sorted(rows))):
        stride = math.ceil(len(ticks) / 14)
        axis.set_ticks(np.arange(len(ticks))[::stride] + 0.5, list(map(str, ticks[::stride])))
    axes.set(xlabel=first.first.length_unit, ylabel="memory slots" if key == "model.slots" else key)
    details = format_settings(other_changes, [name for name in other_changes if name != SAMPLES])
    details += [f"{first.samples} samples"] if first.samples else []
    layout.set_title(axes, ", ".join([f"{first.trained_name} on {first.task_title}", *details]))
    axes.grid(visible=False)
    axes.figure.colorbar(image, cax=axes.inset_axes((1.03, 0, 0.04, 1)), label=format_label(metric.name))


def plot_score_by_slots(groups: Sequence[Group]) -> Plot | None:
    reevaluations = (group for group in groups if group.changed_slots_key and group.points)
    heatmaps = group_by_key(reevaluations, lambda g: [g.first.settings, g.changes | {str(g.changed_slots_key): None}])
    omitted = list(dict.fromkeys(rows[0].trained_label for rows in heatmaps[MAX_PANELS:]))
    if not (heatmaps := heatmaps[:MAX_PANELS]):
        return None
    omitted += figures.list_missing_seeds(rows[0] for rows in heatmaps)
    figure, subplots = layout.create_grid(len(heatmaps), extra_width=0.8)
    for axes, rows in zip(subplots, heatmaps, strict=True):
        _draw_slots_heatmap(axes, rows, groups)
    caption = "The mean over seeds of the same weights, tested with other slot counts and not retrained."
    return layout.finish_plot(figure, "slots", "Score by slot count, without retraining", caption, omitted)


def _assign_cost_styles(costs: Sequence[Cost], groups: Sequence[Group], styles: LineStyles) -> dict[str, Any]:
    """Return each label's line style, consistent with the other figures. Duplicates get distinct dash patterns."""
    lines, cost_styles, use_counts = figures.list_lines(groups), {}, Counter[str]()
    for cost in costs:
        network = (cost.model, cost.task, cost.parameters)
        names = [name for name, g in lines if (g.first.model, g.first.task, g.first.parameters) == network]
        name = ([name for name in names if f"{cost.label} on ".startswith(f"{name} on ")] or names or [cost.label])[0]
        dashes = {"linestyle": (0, (use_counts[name], 1.5))} if use_counts[name] else {}
        cost_styles[cost.label] = styles(name, **dashes)
        use_counts[name] += 1
    return cost_styles


def _select_cost_lines(costs: Sequence[Cost]) -> tuple[list[list[Cost]], list[str]]:
    """Return up to `MAX_LINES` lines and the omissions. Tasks after the first are included entirely or omitted."""
    tasks = group_by_key(group_by_key(costs, lambda cost: cost.label), lambda line: line[0].task) or [[]]
    lines, omitted = tasks[0][:MAX_LINES], [line[0].label for line in tasks[0][MAX_LINES:]]
    for task_lines in tasks[1:]:
        if len(lines) + len(task_lines) <= MAX_LINES:
            lines += task_lines
        else:
            omitted.append(f"all on {task_lines[0][0].task}")
    return lines, omitted


def plot_costs(costs: Sequence[Cost], styles: LineStyles, groups: Sequence[Group], profiled: bool) -> Plot | None:
    lines, omitted = _select_cost_lines(costs)
    titles = select_measures(costs)
    if not profiled and all(get_series(line, PER_TOKEN) for line in lines):  # 0.2.0 stored only times per sequence
        titles[PER_TOKEN] = titles.pop("infer_ms")
    if not (measures := [measure for measure in titles if any(get_series(line, measure) for line in lines)]):
        return None
    length_unit = " or ".join(dict.fromkeys(line[0].length_unit for line in lines))
    cost_styles = _assign_cost_styles([line[0] for line in lines], groups, styles)
    figure, subplots = layout.create_grid(len(measures), extra_height=0.15 + 0.2 * math.ceil(len(lines) / 3))
    for axes, measure in zip(subplots, measures, strict=True):
        exponents = []
        for line in lines:
            if not (segments := split_by_method(line, measure)):
                omitted.append(f"the {titles[measure]} of {line[0].label}")
            for segment in segments:
                recomputed = segment[0].recomputed and "recomputed" in METHOD_FLAGS.get(measure, ())
                style = cost_styles[line[0].label] | (RECOMPUTED_STYLE if recomputed else {})
                (handle,) = axes.plot(*zip(*get_series(segment, measure), strict=True), **style)
                exponent = fit_exponent(segment, measure) if profiled or measure == "state_bytes" else None
                exponents += [] if exponent is None else [(f"k = {exponent:z.1f}", handle)]
        set_length_axis(axes, [cost.length for line in lines for cost in line], length_unit)
        denominator = "sequence" if measure in ("state_bytes", "serial_steps") or not profiled else "batch"
        unit = measure.rpartition("_")[2].replace("ms", "milliseconds")
        ylabel = f"{unit} per {'token' if measure == PER_TOKEN else denominator}"
        axes.set(yscale="log", ylabel=titles[FLOPS] if measure == FLOPS else ylabel)
        layout.set_title(axes, "Forward pass" if measure == FLOPS else titles[measure].capitalize())
        axes.set_ylim(axes.get_ylim()[0] / 1.2, axes.get_ylim()[1] * 1.5)
        (set_byte_ticks if unit == "bytes" else set_log_ticks)(axes.yaxis)
        if exponents:
            layout.add_panel_legend(axes, exponents)
    entries: layout.LegendEntries = {label: layout.create_handle(**style) for label, style in cost_styles.items()}
    if any(cost.recomputed for line in lines for cost in line):
        entries["with recomputation"] = layout.create_handle(marker="o", linestyle="", **RECOMPUTED_STYLE)
    layout.add_legend(figure, entries)
    caption = "Measured cost grows as length to the power k: 0 is constant, 1 linear. "
    if profiled:
        caption += "The training peak is the peak memory of one update, excluding the weights and the optimiser. "
        caption += "The k of FLOPs excludes their constant term. " if FLOPS in measures else ""
        caption += "A line breaks where the execution method changes, and has no k where fixed overhead dominates."
    else:
        caption += "The times come from the tests, whose batch size and execution method vary with the length, "
        caption += "so they have no k. 'rnnbench profile' fits it, and adds the cost of training."
    return layout.finish_plot(figure, "cost", "Memory and time by length", caption, omitted)
