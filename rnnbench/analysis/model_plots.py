"""Plots of a model's outputs, states and gradients. All colour maps suit colour-blind readers."""

import math
from collections.abc import Mapping, Sequence
from itertools import cycle
from typing import Any

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from scipy.cluster import hierarchy
from scipy.ndimage import maximum_filter
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from rnnbench.analysis.recording import MatrixState, Recording
from rnnbench.data.spaces import Reals, Space, Symbols
from rnnbench.data.task import Task
from rnnbench.data.trees import Tree
from rnnbench.report.axes import set_log_ticks
from rnnbench.report.style import COLOURS, GREY, LineStyles, format_label, measure_text_width

MAX_LABELLED_ROWS = 40
MAX_LABEL_CHARACTERS = 100
"""The capacity of one row of tick labels, including a space after each."""
MAX_LABELLED_LEAVES = 64
MAX_HEADS = 8
PANEL_PIXELS = 200


def _stack_panels(title: str, heights: Sequence[float], width: float = 9) -> tuple[Figure, list[Axes]]:
    figure = Figure(figsize=(width, 0.5 + sum(heights) + 0.75 * len(heights)), layout="constrained")
    figure.suptitle(format_label(title, 100))
    return figure, list(figure.subplots(len(heights), squeeze=False, height_ratios=heights)[:, 0])


def _draw_heatmap(axes: Axes, data: np.ndarray, title: str, xlabel: str, ylabel: str, unit: str, **scale: Any) -> None:
    """Draw `data`, of shape (x, y). Weights in [0, 1] are dilated along y, so that sub-pixel rows stay visible."""
    finite = data[np.isfinite(data)]  # a state may overflow at a length that it was not trained on
    low, high = (float(finite.min()), float(finite.max())) if finite.size else (0, 0)
    if low >= 0 and high <= 1.001:
        scale = {"cmap": "cividis", "vmin": 0, "vmax": max(high, 1e-6)} | scale
        if (radius := data.shape[1] // PANEL_PIXELS) > 0:
            data = np.where(np.isnan(data), np.nan, maximum_filter(np.nan_to_num(data), size=(1, 2 * radius + 1)))
    else:
        scale = {"cmap": "PuOr", "vmin": -max(-low, high), "vmax": max(-low, high)} | scale
    image = axes.imshow(data.T, aspect="auto", origin="lower", interpolation="nearest", **scale)
    axes.figure.colorbar(image, ax=axes, label=unit, pad=0.01, aspect=8)
    axes.set(title=format_label(title), xlabel=xlabel, ylabel=ylabel)
    axes.grid(visible=False)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(integer=True, nbins="auto", min_n_ticks=1))


def _label_rows(axes: Axes, names: Sequence[str]) -> None:
    if len(names) <= MAX_LABELLED_ROWS:
        axes.set_yticks(range(len(names)), map(_format_symbol, names), fontsize=9 if len(names) < 12 else 6)


def _format_symbol(symbol: str) -> str:
    return format_label(symbol.replace("\n", "↵").replace(" ", "␣"), 20)


def _draw_values(axes: Axes, space: Space, values: Tensor, title: str, xlabel: str, all_values: Tensor) -> None:
    """Draw one example's `values`. For a large vocabulary, only the symbols in `all_values` get a row."""
    if isinstance(space, Reals) and space.size == 1:
        axes.plot(values.flatten(), "o", color=COLOURS[0], markersize=5 if len(values) < 100 else 1.5)
        low, high = map(float, all_values[all_values.isfinite()].aminmax())
        margin = 0.1 + 0.1 * (high - low)
        axes.set(title=title, xlabel=xlabel, ylabel="value", ylim=(low - margin, high + margin))
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    elif isinstance(space, Symbols):
        rows = torch.arange(space.size) if space.size <= MAX_LABELLED_ROWS else all_values.unique()
        _draw_heatmap(axes, (values[:, None] == rows).float().numpy(), title, xlabel, "symbol", "present")
        _label_rows(axes, space.spell(rows))
    else:
        encoded = values if isinstance(space, Reals) else space.encode(values[None])[0].clamp(min=0)
        _draw_heatmap(axes, encoded.float().numpy(), title, xlabel, "channel", "value")


def plot_predictions(task: Task, recording: Recording, title: str) -> Figure:
    batch, space = recording.batch, task.targets
    decoded, scored = space.decode(recording.prediction.outputs), task.scored(batch)[0]
    errors = space.measure(decoded, batch.targets)
    inputs = batch.inputs[0, : task.input_lengths(batch)[0]]
    targets, outputs = batch.targets[0][scored], decoded[0][scored]
    heights = [0.9 + 0.05 * min(value_space.size, MAX_LABELLED_ROWS) for value_space in (task.inputs, space, space)]
    if not len(targets):
        figure, (first,) = _stack_panels(title, heights[:1])
        _draw_values(first, task.inputs, inputs, "Input (no step is scored)", "step", inputs)
        return figure
    figure, (first, second, third, last_axes) = _stack_panels(title, [*heights, 0.6])
    _draw_values(first, task.inputs, inputs, "Input", "step", inputs)
    for axes, name, values in ((second, "Target", targets), (third, "Output", outputs)):
        _draw_values(axes, space, values, name, "answer", torch.cat([targets, outputs]))
    error_values = (errors["mae"] if "mae" in errors else 1 - errors["accuracy"])[0][scored].numpy()
    error_title = "Errors" if error_values.any() else "No errors in this example"
    if not np.isfinite(error_values).all():
        error_title = "Errors, at full height where the output is NaN or infinite"
    max_error = float(error_values[np.isfinite(error_values)].max(initial=1))
    bars = np.nan_to_num(error_values, nan=max_error, posinf=max_error)
    last_axes.stairs(bars, np.arange(len(bars) + 1) - 0.5, fill=True, color=COLOURS[4], edgecolor=COLOURS[4], lw=1)
    ylabel = "size" if "mae" in errors else "wrong" if isinstance(space, Symbols) else "error rate"
    last_axes.set(title=error_title, xlabel="answer", xlim=(-0.5, len(bars) - 0.5), ylabel=ylabel, ylim=(0, max_error))
    last_axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    return figure


def plot_traces(traces: Mapping[str, np.ndarray], input_length: int, symbols: Sequence[str], title: str) -> Figure:
    """Return a heat map over time of each trace. A name may end in its row labels: `, by slot` or `, by push/pop`.

    The first `input_length` steps are the input. Its `symbols` label those steps if they fit.
    """
    step_count = max(len(values) for values in traces.values())
    show_symbols = bool(symbols) and step_count * (1 + max(map(len, symbols))) <= MAX_LABEL_CHARACTERS
    label_rows = show_symbols and input_length <= MAX_LABELLED_ROWS
    by_symbol = [name for name in traces if label_rows and name.endswith("step attended to")]
    heights = [
        0.7 if values.shape[1] < 8 else max(2.0, 0.14 * input_length) if name in by_symbol else 2.0
        for name, values in traces.items()
    ]
    figure, subplots = _stack_panels(title, heights)
    for axes, (full_name, values) in zip(subplots, traces.items(), strict=True):
        name, _, rows = full_name.partition(", by ")
        _draw_heatmap(axes, values, name, "step", "" if "/" in rows else rows or "unit", "weight" if rows else "value")
        if "/" in rows:
            _label_rows(axes, rows.split("/"))
            axes.set_ylabel("action")
        if ":" in name and not name.startswith("layer"):  # a submodule's time steps may differ from the input's
            continue
        if input_length < len(values):
            axes.axvline(input_length - 0.5, color="black", gapcolor="white", linestyle="--", linewidth=1.2)
            axes.set_xlabel("step (the input ends at the dashed line)")
        if show_symbols:
            axes.secondary_xaxis("top").set_xticks(range(input_length), map(_format_symbol, symbols), fontsize=9)
        if full_name in by_symbol:
            axes.set_yticks(range(input_length), map(_format_symbol, symbols), fontsize=9)
    return figure


def plot_curves(traces: Mapping[str, np.ndarray], title: str) -> Figure:
    figure, (axes,) = _stack_panels(title, [2.5])
    for (name, values), colour, dashes in zip(traces.items(), cycle(COLOURS), cycle(("-", "--", ":"))):
        axes.plot(values, dashes, color=colour, drawstyle="steps-mid", label=format_label(name))
    is_integer = all((values == values.round()).all() for values in traces.values())
    axes.set(xlabel="step", ylabel="count" if is_integer else "value")
    axes.legend()
    return figure


def plot_memory_contents(matrices: Mapping[str, np.ndarray], title: str) -> Figure:
    figure, subplots = _stack_panels(title, [2.0] * len(matrices))
    for axes, (name, values) in zip(subplots, matrices.items(), strict=True):
        name, _, rows = name.partition(", by ")
        _draw_heatmap(axes, values, name, rows or "row", "channel", "value")
    return figure


def plot_matrix_heads(state: MatrixState, title: str) -> Figure:
    """Return a figure with one row per head of `state`: matrix snapshots, and each key's update norm per step."""
    changes = pad_sequence(state.changes, batch_first=True, padding_value=np.nan).numpy()
    count, columns = min(changes.shape[2], MAX_HEADS), len(state.snapshots)
    figure = Figure(figsize=(12, 1.1 + 1.6 * count), layout="constrained")
    suffix = f" (the first {count} of {changes.shape[2]} heads)" if count < changes.shape[2] else ""
    figure.suptitle(format_label(title + suffix, 130))
    grid = figure.subplots(count, columns + 1, squeeze=False, width_ratios=[1] * columns + [3])
    for head, (*subplots, last_axes) in enumerate(grid):
        limit = max(float(np.abs(matrix[head]).max()) for matrix in state.snapshots.values()) or 1.0
        for axes, (step, matrix) in zip(subplots, state.snapshots.items(), strict=True):
            image = axes.imshow(
                matrix[head], "PuOr", aspect="auto", origin="lower", interpolation="nearest", vmin=-limit, vmax=limit
            )
            axes.set(title="" if head else f"after step {step}", xlabel="value", ylabel="key", xticks=[], yticks=[])
        subplots[0].set_ylabel(f"head {head}\nkey")
        figure.colorbar(image, ax=subplots, label="entry", pad=0.01, aspect=8)
        name = "" if head else "change at each step"
        _draw_heatmap(last_axes, changes[..., head], name, "step", "key", "norm", cmap="cividis", vmin=0)
    return figure


def plot_trees(named_trees: Mapping[str, tuple[Tree, Sequence[str]]], words: Sequence[str], title: str) -> Figure:
    """Return one panel per tree over `words`. Each tree has one label per node, or no labels."""
    labelled = len(words) <= MAX_LABELLED_LEAVES
    node_labels = [[*map(_format_symbol, values)] if labelled else [] for _, values in named_trees.values()]
    label_width = measure_text_width(["", *(value for values in node_labels for value in values)], 8)
    heights = [
        max(2.6, 0.24 * tree.heights[-1]) if values else 2.2
        for (tree, _), values in zip(named_trees.values(), node_labels, strict=True)
    ]
    width = max(9, 0.7 + (len(words) + 1) * (label_width + 0.12) * labelled)
    figure, subplots = _stack_panels(title, heights, width)
    for axes, (name, (tree, _)), values in zip(subplots, named_trees.items(), node_labels, strict=True):
        xs = [float(leaf) for leaf in range(len(words))]
        for left, right in tree.children:
            xs.append((xs[left] + xs[right]) / 2)
        # Edges are rectilinear, because straight lines to the parent would cross.
        edges = [
            [(xs[a], tree.heights[a]), (xs[a], top), (xs[b], top), (xs[b], tree.heights[b])]
            for (a, b), top in zip(tree.children, tree.heights[len(words) :], strict=True)
        ]
        axes.add_collection(LineCollection(edges, color=COLOURS[0], linewidth=1.2 if len(words) < 100 else 0.4))
        box = {"boxstyle": "round,pad=0.25", "facecolor": "white", "edgecolor": COLOURS[0]}
        for x, y, value in zip(xs, tree.heights, values, strict=False):
            if value:
                axes.text(x, y, value, ha="center", va="center", fontsize=8, bbox=box)
        axes.set(title=f"{name}, with each node's value" if values else name, xlabel="input", ylabel="height")
        axes.set(xlim=(-1, len(words)), ylim=(-0.5 if any(values[: len(words)]) else 0, tree.heights[-1] + 0.5))
        axes.yaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.grid(axis="x", visible=False)
        if labelled:
            names = [_format_symbol(word) for word in words]
            is_horizontal = (len(words) + 1) * (measure_text_width(names, 8) + 0.05) < figure.get_figwidth() - 0.7
            axes.set_xticks(range(len(words)), names, rotation=0 if is_horizontal else 90, fontsize=8)
    return figure


def _format_power_of_ten(value: float, _: Any) -> str:
    """Return text such as 10⁻⁸ if `value` is a power of ten, and decimal notation otherwise."""
    exponent = round(math.log10(value)) if 0 < value < math.inf else 0  # ticks beyond the axis may overflow
    if exponent == 0 or not math.isclose(value, float(f"1e{exponent}")):
        return f"{value:g}"
    return "10" + str(exponent).translate(str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹"))


def _draw_gradient_norms(axes: Axes, norms_by_name: Mapping[str, np.ndarray], styles: Sequence[dict[str, Any]]) -> None:
    masked_curves = {name: np.where((y > 0) & np.isfinite(y), y, np.nan) for name, y in norms_by_name.items()}
    for (name, norms), style in zip(masked_curves.items(), styles, strict=False):
        axes.plot(norms, label=format_label(name), markersize=3, **style)
    axes.set(xlabel="steps back from the last answer", ylabel="norm of its loss's gradient\nat that step's input")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, nbins="auto", steps=[1, 2, 5, 10], min_n_ticks=1))
    if not all(np.isnan(norms).all() for norms in masked_curves.values()):
        axes.set_yscale("log")
        set_log_ticks(axes.yaxis)
        axes.yaxis.set_major_formatter(_format_power_of_ten)


def plot_gradient_norms(norms_by_name: Mapping[str, np.ndarray], title: str) -> Figure:
    """Return a plot of one configuration's gradient norms, at initialisation and after training."""
    figure, (axes,) = _stack_panels(title, [3.0], width=8)
    styles = [{"color": COLOURS[1], "linestyle": "--", "marker": "."}, {"color": COLOURS[0], "marker": "."}]
    _draw_gradient_norms(axes, norms_by_name, styles)
    axes.legend()
    return figure


def plot_overlaid_gradient_norms(panels: Mapping[str, Mapping[str, np.ndarray]], title: str) -> Figure:
    """Return `panels` with one line per configuration. Their ranges differ widely, so they do not share a y axis."""
    names = list(dict.fromkeys(name for norms_by_name in panels.values() for name in norms_by_name))
    styles, columns = LineStyles(), 3 if max(map(len, names)) < 34 else 2
    figure = Figure(figsize=(9, 4.2 + 0.2 * math.ceil(len(names) / columns)), layout="constrained")
    figure.suptitle(format_label(title, 100))
    for index, (stage, norms_by_name) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(1, len(panels), index)
        _draw_gradient_norms(axes, norms_by_name, [styles(name) for name in norms_by_name])
        axes.set_title(stage.capitalize())
    lines = {line.get_label(): line for axes in figure.axes for line in axes.lines}
    figure.legend(handles=list(lines.values()), loc="outside lower center", ncols=columns)
    return figure


def plot_token_losses(losses: np.ndarray, symbols: Sequence[str], boundaries: np.ndarray, title: str) -> Figure:
    figure, (axes,) = _stack_panels(title, [2.5], width=10)
    axes.plot(losses, ".-", color=GREY, linewidth=1, label="inside")
    axes.plot(boundaries.nonzero()[0], losses[boundaries], "o", color=COLOURS[4], label="start of a word or sentence")
    rotation = 90 if max(map(len, symbols)) > 1 else 0
    axes.set_xticks(range(len(symbols)), map(_format_symbol, symbols), rotation=rotation, fontsize=8)
    axes.set(xlabel="the symbol to predict", ylabel="loss, in nats", ylim=(-0.1, 1.3 * losses.max() + 0.1))
    axes.grid(axis="x", visible=False)
    axes.legend(ncols=2, loc="upper right")
    return figure


def cluster_vectors(vectors: np.ndarray) -> np.ndarray:
    return np.asarray(hierarchy.linkage(vectors, "ward"))


def plot_dendrogram(words: Sequence[str], vectors: np.ndarray, title: str) -> Figure:
    figure, (axes,) = _stack_panels(title, [0.17 * len(words)], width=7)
    linkage, names = cluster_vectors(vectors), [_format_symbol(word) for word in words]
    hierarchy.dendrogram(
        linkage, orientation="right", labels=names, ax=axes, link_color_func=lambda _: COLOURS[0], leaf_font_size=9
    )
    axes.set(xlabel="distance between mean states (Ward's linkage)", ylabel="symbol")
    axes.grid(axis="y", visible=False)
    return figure
