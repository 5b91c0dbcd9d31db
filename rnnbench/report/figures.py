"""The figures of scores: on the test file, against length, as a success rate, and during training."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from matplotlib.axes import Axes
from matplotlib.patches import Patch
from matplotlib.ticker import PercentFormatter

from rnnbench.formatting import pluralize
from rnnbench.report.aggregates import Group, deduplicate_configs, drop_reevaluations, split_by_task
from rnnbench.report.axes import format_metric, set_length_axis, set_score_axis, share_y_limits
from rnnbench.report.labels import apply_labels
from rnnbench.report.layout import LegendEntries, Plot, add_legend, create_grid, create_handle, finish_plot, set_title
from rnnbench.report.style import GREY, LineStyles, current_labels, format_label, measure_text_width
from rnnbench.spec.settings import group_by_key
from rnnbench.store.result import Result

MAX_PANELS = 6
MAX_LINES = 14
"""Each colour twice: solid and dashed."""
MAX_CURVES = 10
FILLS = {"trained": "full", "validated": "left", "unseen": "none", "shorter": "none", "unknown": "bottom"}
SHADES = {"trained": "#d9d9d9", "validated": "#f0f0f0"}
SEED_RANGE_STYLE: dict[str, Any] = {"alpha": 0.3, "linewidth": 3}
Line = tuple[str, Group]
"""A configuration and its name in the legend."""


class Panel(NamedTuple):
    """The configurations with the same task and `train.lengths`."""

    title: str
    lines: list[Line]

    @property
    def groups(self) -> list[Group]:
        return [group for _, group in self.lines]

    @property
    def first(self) -> Result:
        return self.lines[0][1].first


def list_lines(groups: Sequence[Group]) -> list[Line]:
    """Return (name, group) for the scored `groups`, without re-evaluations. Names are stable across figures."""
    return [
        # The panel's title gives `train.lengths`, so the legend omits it unless the user labelled the full name.
        (group.trained_name if group.trained_name in current_labels.get() else group.legend_name, group)
        for task_groups in split_by_task(drop_reevaluations([group for group in groups if group.summaries]))
        for panel_groups in group_by_key(task_groups, lambda group: group.settings["train.lengths"])
        for group in panel_groups
    ]


def select_best_lines(lines: Sequence[Line]) -> list[Line]:
    """Return the `MAX_LINES` of `lines` that are best on validation, in their original order."""
    ranked = sorted(range(len(lines)), key=lambda index: lines[index][1].validation_rank, reverse=True)
    return [lines[index] for index in sorted(ranked[:MAX_LINES])]


def build_all_panels(groups: Sequence[Group]) -> list[Panel]:
    all_panels = []
    for task_lines in group_by_key(list_lines(groups), lambda line: line[1].task):
        line_sets = group_by_key(task_lines, lambda line: line[1].settings["train.lengths"])
        for lines in sorted(line_sets, key=lambda lines: lines[0][1].first.get_length_range("trained")):
            title, lengths = lines[0][1].task_title, lines[0][1].settings["train.lengths"]
            lengths = f"{lengths[0]} to {lengths[-1]}" if isinstance(lengths, list) else lengths
            if file_lengths := lines[0][1].first.length_ranges.get("trained"):
                lengths = "{}..{}".format(*file_lengths)
            # A task that is scored only on files may ignore `train.lengths`.
            if len(line_sets) > 1 or any(group.points for _, group in lines):
                title += f", trained on length{'' if isinstance(lengths, int) else 's'} {lengths}"
            all_panels.append(Panel(title, lines))
    return all_panels


def build_panels(groups: Sequence[Group]) -> list[Panel]:
    """Return the first `MAX_PANELS` panels of `groups`, each with at most `MAX_LINES` lines."""
    return [Panel(title, select_best_lines(lines)) for title, lines in build_all_panels(groups)[:MAX_PANELS]]


def list_missing_seeds(groups: Iterable[Group]) -> list[str]:
    """Return, for a figure's footnote, the seeds of the drawn `groups` that have no score."""
    counts = ((group, cause, count) for group in groups for cause, count in sorted(group.missing_seeds.items()))
    return [f"{pluralize(count, f'{cause} seed')} of {group.label}" for group, cause, count in counts]


def list_omissions(drawn: Sequence[Group], expected: Iterable[Group], groups: Sequence[Group]) -> list[str]:
    """Return the `expected` groups that are not `drawn`, and the missing seeds. `groups` has all report groups."""
    omitted_ids, tasks, omissions = set(map(id, expected)) - set(map(id, drawn)), split_by_task(groups), []
    for task_groups in tasks:
        labels = [group.label for group in task_groups if id(group) in omitted_ids]
        is_entire_task = len(tasks) > 1 and len(labels) == len(task_groups) > 1
        omissions += [f"all on {task_groups[0].task_title}"] if is_entire_task else labels
    return omissions + list_missing_seeds(drawn)


def select_panels(groups: Sequence[Group], predicate: Callable[[Group], object]) -> tuple[list[Panel], list[str]]:
    """Return the panels with only the lines that satisfy `predicate`, and the omissions for the footnote."""
    selected = [Panel(title, [line for line in lines if predicate(line[1])]) for title, lines in build_panels(groups)]
    # Re-evaluations with another slot count have their own figure.
    expected = (group for group in groups if (predicate(group) or not group.summaries) and not group.changed_slots_key)
    drawn = [group for panel in selected for group in panel.groups]
    return [panel for panel in selected if panel.lines], list_omissions(drawn, expected, groups)


def build_line_entries(plotted: Sequence[Panel], styles: LineStyles) -> LegendEntries:
    return {name: create_handle(**styles(name)) for panel in plotted for name, _ in panel.lines}


def draw_seed_band(axes: Axes, seed_values: dict[float, list[float]], colour: str, line_count: int) -> None:
    """Fill the range of `seed_values`, which are keyed by x. The opacity falls as `line_count` grows."""
    low, high = ([bound(values) for values in seed_values.values()] for bound in (min, max))
    axes.fill_between(list(seed_values), low, high, color=colour, alpha=min(0.2, 0.9 / line_count), linewidth=0)


def build_seed_band_entries(plotted: Sequence[Panel]) -> LegendEntries:
    """Return the seed band's legend entry, if any. A line distinguishes it from the trained-length shading."""
    has_band = any(len(group.seed_scores) > 1 for panel in plotted for group in panel.groups)
    return {"worst to best seed": (Patch(color=GREY, alpha=0.3, linewidth=0), create_handle())} if has_band else {}


def _shade_exposures(axes: Axes, panel: Panel) -> list[str]:
    """Shade the lengths that all of `panel` was trained on, and validated on. Return the shaded exposures."""
    shaded: list[str] = []
    start, end = limits = axes.get_xlim()
    if (shortest := panel.first.get_length_range("trained")[0]) > 1:
        start = max(start, shortest)
    for exposure, colour in SHADES.items():
        longest = min(group.first.get_max_length(exposure) for group in panel.groups)
        if longest >= start and (longest > start or not shaded):
            axes.axvspan(start, min(longest, end), color=colour, linewidth=3 if longest == start else 0, zorder=0)
            shaded.append(exposure)
            start = longest
    axes.set_xlim(limits)
    return shaded


def _build_exposure_entries(groups: Sequence[Group], shaded: Sequence[str]) -> LegendEntries:
    fills = {FILLS[point.exposure] for group in groups for point in group.points}
    entries: LegendEntries = {}
    for exposure in ("trained", "validated", "unseen", "unknown"):
        if FILLS[exposure] in fills or exposure in shaded:
            shade = Patch(color=SHADES[exposure] if exposure in shaded else "none")
            marker = create_handle(marker="o", fillstyle=FILLS[exposure], linestyle="")
            entries["not known if seen" if exposure == "unknown" else f"{exposure} lengths"] = shade, marker
    return entries


def plot_file_scores(groups: Sequence[Group], styles: LineStyles) -> Plot | None:
    plotted, omitted = select_panels(groups, lambda group: len(group.summaries) > len(group.points))
    if not plotted:
        return None
    names = [format_label(name, 30) for panel in plotted for name, _ in panel.lines]
    figure, subplots = create_grid(len(plotted), extra_width=measure_text_width(names, 10) - 0.6)
    entries: LegendEntries = {}
    for axes, panel in zip(subplots, plotted, strict=True):
        for row, (name, group) in enumerate(panel.lines):
            values = group.summaries[-1].values
            axes.plot(values, [row] * len(values), **styles(name, linestyle="", markersize=8))
        summary = panel.groups[0].summaries[-1]
        entries["input-blind baseline"] = axes.axvline(summary.baseline, linestyle=":", color=GREY)
        if ngram_score := summary.scores[0].values.get(f"ngram_{summary.metric.name}"):
            entries["smoothed n-gram"] = axes.axvline(ngram_score, linestyle="--", color=GREY)
        axes.set_yticks(range(len(panel.lines)), [format_label(name, 30) for name, _ in panel.lines])
        axes.set(xlabel=format_metric(summary.metric), ylim=(len(panel.lines) - 0.5, -0.5))
        set_title(axes, panel.title)
    add_legend(figure, entries)
    return finish_plot(figure, "file", "Score on the test file", "Each marker is one seed.", omitted)


def plot_scores(groups: Sequence[Group], styles: LineStyles) -> Plot | None:
    plotted, omitted = select_panels(groups, lambda group: group.points)
    if not plotted:
        return None
    figure, subplots = create_grid(len(plotted))
    entries, shaded = build_line_entries(plotted, styles), []
    for axes, panel in zip(subplots, plotted, strict=True):
        for name, group in panel.lines:
            draw_seed_band(axes, {p.length: p.values for p in group.points}, styles(name)["color"], len(panel.lines))
            axes.plot([p.length for p in group.points], [p.mean for p in group.points], **styles(name, marker=""))
            for points in group_by_key(group.points, lambda point: point.exposure):
                style = styles(name, linestyle="", fillstyle=FILLS[points[0].exposure], markersize=6.5)
                axes.plot([point.length for point in points], [point.mean for point in points], **style)
        references = dict(sorted({point.length: point for group in panel.groups for point in group.points}.items()))
        for text, dashes, attribute in (
            ("input-blind baseline", ":", "baseline"),
            ("heuristic baseline", "-.", "heuristic_baseline"),
            ("best possible", "--", "floor"),
        ):
            if pairs := [(n, y) for n, point in references.items() if (y := getattr(point, attribute)) is not None]:
                marker = "_" if len(pairs) == 1 else ""
                entries[text] = axes.plot(*zip(*pairs, strict=True), dashes, color=GREY, marker=marker)[0]
        set_length_axis(axes, list(references), panel.first.length_unit)
        means = [point.mean for group in panel.groups for point in group.points]
        set_score_axis(axes, panel.first.metric, means + [point.baseline for point in references.values()])
        set_title(axes, panel.title)
        shaded += _shade_exposures(axes, panel)
    for task_subplots in group_by_key(zip(subplots, plotted, strict=True), lambda pair: pair[1].groups[0].task):
        share_y_limits([axes for axes, _ in task_subplots])
    drawn = [group for panel in plotted for group in panel.groups]
    add_legend(figure, entries | build_seed_band_entries(plotted) | _build_exposure_entries(drawn, shaded))
    omitted += [f"{g.label} at length {g.test_errors[0].length}, where its test failed" for g in drawn if g.test_errors]
    caption = (
        "Each line is the mean over seeds, and its band spans the worst seed to the best. Markers are full within the "
        "training lengths, half-full within the validation lengths, and hollow outside both."
    )
    if improving := [apply_labels(group.label, current_labels.get()) for group in drawn if group.improving_count]:
        caption += f" Still improving when training ended: {'; '.join(improving)}."
    return finish_plot(figure, "score", "Score by length", caption, omitted)


def plot_success_rate(groups: Sequence[Group], styles: LineStyles) -> Plot | None:
    plotted, omitted = select_panels(groups, lambda group: any(p.solved_count is not None for p in group.points))
    points = [point for panel in plotted for group in panel.groups for point in group.points]
    if not any(point.solved_count for point in points) or all(point.seed_count == 1 for point in points):
        return None
    figure, subplots = create_grid(len(plotted))
    for axes, panel in zip(subplots, plotted, strict=True):
        lengths = sorted({point.length for group in panel.groups for point in group.points})
        width = 0.8 / len(panel.lines)
        for index, (name, group) in enumerate(panel.lines):
            centres = [lengths.index(point.length) - 0.4 + (index + 0.5) * width for point in group.points]
            fractions = [(point.solved_count or 0) / point.seed_count for point in group.points]
            axes.vlines(centres, 0, fractions, color=styles(name)["color"], linewidth=2)
            axes.plot(centres, fractions, **styles(name, linestyle=""))
        stride = math.ceil(len(lengths) / 12)
        axes.set_xticks(range(0, len(lengths), stride), map(str, lengths[::stride]))
        axes.set(xlabel=panel.first.length_unit, ylabel="seeds that solve it", ylim=(-0.05, 1.05))
        set_title(axes, panel.title)
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.grid(axis="x", visible=False)
    add_legend(figure, build_line_entries(plotted, styles))
    caption = "Each seed has its own initial weights and training examples. Failed seeds count as unsolved."
    return finish_plot(figure, "solved", "Success rate over seeds", caption, omitted)


def plot_learning_curves(groups: Sequence[Group], styles: LineStyles) -> Plot | None:
    plotted, omitted = select_panels(deduplicate_configs(groups), lambda group: True)
    if not plotted:
        return None
    figure, subplots = create_grid(2 * len(plotted))
    for index, axes in enumerate(subplots):
        panel, column, scores = plotted[index // 2], index % 2, []
        for name, group in panel.lines:
            for result in [result for result in group.results if result.curve][:MAX_CURVES]:
                offset = (result.earlier_steps, result.total_seconds - result.train_seconds)[column]
                scores += (values := [point[2] for point in result.curve])
                style = styles(name, markevery=[-1], markersize=5, linewidth=1.2, alpha=0.8)
                axes.plot([offset + point[column] for point in result.curve], values, **style)
        axes.set(xlabel=("updates", "seconds")[column], xlim=(0, None))
        set_title(axes, panel.title)
        set_score_axis(axes, panel.first.metric, scores, prefix="validation ")
    add_legend(figure, build_line_entries(plotted, styles))
    caption = f"One line per seed, up to {MAX_CURVES}: its validation score, with a marker where training ended."
    return finish_plot(figure, "learning", "Learning curves", caption, omitted)
