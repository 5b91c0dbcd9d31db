"""The figure of `train.lr: tune`: validation score and loss against the learning rate."""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from matplotlib.axes import Axes

from rnnbench.report.aggregates import Group, deduplicate_configs
from rnnbench.report.axes import set_log_ticks, set_score_axis, use_log_scale_if_wide
from rnnbench.report.figures import build_line_entries, select_panels
from rnnbench.report.layout import Plot, add_legend, create_grid, create_handle, finish_plot, set_title
from rnnbench.report.style import GREY, LineStyles
from rnnbench.store.tuning import Tuning

SELECTED_STYLE: dict[str, Any] = {"marker": "o", "markersize": 13, "fillstyle": "none", "linestyle": "none"}
DIVERGED_STYLE: dict[str, Any] = {"marker": "x", "linestyle": "none", "clip_on": False, "in_layout": False}


def _draw_searches(axes: Axes, searches: Sequence[tuple[str, Tuning]], styles: LineStyles, attribute: str) -> None:
    for name, tuning in searches:
        values = {c.lr: math.nan if c.score is None else getattr(c, attribute) for c in tuning.rungs}
        axes.plot(list(values), list(values.values()), **styles(name, markersize=5))
        axes.plot([tuning.lr], [values[tuning.lr]], **styles(name, **SELECTED_STYLE))
        diverged = [candidate.lr for candidate in tuning.rungs if candidate.score is None]
        axes.plot(diverged, [0] * len(diverged), transform=axes.get_xaxis_transform(), **styles(name, **DIVERGED_STYLE))
    rates = sorted({candidate.lr for _, tuning in searches for candidate in tuning.rungs})
    axes.set(xscale="log", xlabel="learning rate", xlim=(rates[0] / 1.4, rates[-1] * 1.4), ymargin=0.1)
    set_log_ticks(axes.xaxis, rates if len(rates) <= 6 else rates[::2])


def plot_learning_rate_search(groups: Sequence[Group], styles: LineStyles) -> Plot | None:
    plotted, omitted = select_panels(deduplicate_configs(groups), lambda group: group.tunings)
    if not plotted:
        return None
    figure, subplots = create_grid(2 * len(plotted))
    entries = build_line_entries(plotted, styles) | {"selected": create_handle(**SELECTED_STYLE)}
    for panel, score_axes, loss_axes in zip(plotted, subplots[::2], subplots[1::2], strict=True):
        searches = [(name, tuning) for name, group in panel.lines for tuning in group.tunings]
        candidates = [candidate for _, tuning in searches for candidate in tuning.rungs]
        for axes, attribute in ((score_axes, "score"), (loss_axes, "loss")):
            _draw_searches(axes, searches, styles, attribute)
            set_title(axes, panel.title)
        if baselines := [candidate.baseline for candidate in candidates if candidate.baseline is not None]:
            entries["input-blind baseline"] = score_axes.axhline(fmean(baselines), linestyle=":", color=GREY)
        scores = [candidate.score for candidate in candidates if candidate.score is not None]
        set_score_axis(score_axes, panel.first.metric, scores, prefix="validation ")
        loss_axes.set_ylabel("validation loss")
        use_log_scale_if_wide(loss_axes, [candidate.loss for candidate in candidates if candidate.loss is not None])
        if len(scores) < len(candidates):
            entries["diverged"] = create_handle(**DIVERGED_STYLE)
    add_legend(figure, entries)
    caption = (
        "Each point is one run's best checkpoint on the validation set, with a seed that no result uses. "
        "The score selects the rate. The loss breaks ties, and selects it if all scores are at chance."
    )
    return finish_plot(figure, "tuning", "Learning-rate search", caption, omitted)
