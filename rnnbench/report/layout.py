"""Subplot grids, titles, legends and footnotes. Matplotlib's constrained layout positions all of them."""

import io
import math
import textwrap
from base64 import b64encode
from collections.abc import Sequence
from typing import Any, NamedTuple

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.transforms import ScaledTranslation

from rnnbench.report.labels import apply_labels
from rnnbench.report.style import GREY, current_labels, format_label, measure_text_width, paper_width
from rnnbench.store.files import FIGURE_METADATA

NO_DATE = {"svg": {"Date": None}, "pdf": {"CreationDate": None}}
"""The metadata that omits the timestamp, so that a redrawn figure has the same bytes."""
MAX_FOOTNOTE_ITEMS = 12
TITLE_CHARACTERS = 44
MIN_PAPER_PANEL_INCHES = 2.5
LegendEntries = dict[str, Any]
"""Handles, keyed by their text. A handle is an artist, or a tuple of artists that are overlaid."""


class Plot(NamedTuple):
    name: str
    title: str
    caption: str
    figure: Figure

    def apply_layout(self) -> None:
        """Run the layout engine and remove it. With one, `savefig` would draw twice for each format."""
        if engine := self.figure.get_layout_engine():
            engine.execute(self.figure)
            self.figure.set_layout_engine(None)

    def encode(self, extension: str) -> bytes:
        """Return the figure as an `svg`, `pdf` or `png` file."""
        self.apply_layout()
        metadata = FIGURE_METADATA | NO_DATE.get(extension, {})
        self.figure.savefig(buffer := io.BytesIO(), format=extension, metadata=metadata)
        return buffer.getvalue()

    def render_markdown(self) -> str:
        return f"![{self.title}](data:image/png;base64,{b64encode(self.encode('png')).decode()})\n"


def create_grid(panel_count: int, extra_width: float = 0, extra_height: float = 0) -> tuple[Figure, list[Axes]]:
    """Return a figure and its axes in up to two columns. Extra sizes are in inches per panel."""
    width = paper_width.get()
    column_count = 1 if width and width < 2 * MIN_PAPER_PANEL_INCHES else min(panel_count, 2)
    row_count = math.ceil(panel_count / column_count)
    panel_height = min(0.48 * width / column_count, 2.0) + 0.65 + 0.8 * extra_height if width else 3.6 + extra_height
    width = width or column_count * ((6 if column_count == 1 else 4.6) + extra_width)
    figure = Figure(figsize=(width, row_count * panel_height), layout="constrained")
    return figure, [figure.add_subplot(row_count, column_count, index + 1) for index in range(panel_count)]


def measure_axes_width(axes: Any) -> float:
    """Return the width of `axes` in inches. Before the layout has run, this is an estimate."""
    return float(axes.get_position().width * axes.figure.get_figwidth())


def set_title(axes: Axes, text: str) -> None:
    """Set the title of `axes` to `text` in at most two lines, with the line break at a comma if possible."""
    text = format_label(text, 70)
    first, _, second = text.rpartition(", ")
    break_at_comma = max(len(first), len(second)) <= TITLE_CHARACTERS < len(text)
    # An explicit `y` skips matplotlib's slow automatic placement.
    axes.set_title(f"{first},\n{second}" if break_at_comma else textwrap.fill(text, TITLE_CHARACTERS), y=1)


def create_handle(**properties: Any) -> Line2D:
    """Return a legend handle with these `Line2D` properties. The default colour is grey."""
    properties.setdefault("color", GREY)
    return Line2D([], [], **properties)


def _count_legend_columns(texts: Sequence[str], width: float) -> int:
    padding = 0.38 if paper_width.get() else 0.49  # the handle and the column spacing, in inches
    return max(1, int(width / (measure_text_width(texts, matplotlib.rcParams["legend.fontsize"]) + padding)))


def add_legend(figure: Figure, entries: LegendEntries) -> None:
    """Add a legend to the right of `figure`, or above it for a paper, and enlarge `figure` to fit it."""
    handles, texts = list(entries.values()), [format_label(text) for text in entries]
    width, height = figure.get_size_inches()
    if paper_width.get():
        column_count = _count_legend_columns(texts, width)
        figure.legend(handles, texts, loc="outside upper center", ncols=column_count, columnspacing=1)
        figure.set_figheight(height + 0.15 * math.ceil(len(texts) / column_count))
    else:
        box = figure.legend(handles, texts, loc="outside right upper").get_window_extent()
        figure.set_size_inches(width + box.width / figure.dpi, max(height, box.height / figure.dpi + 0.2))


def add_panel_legend(axes: Axes, entries: Sequence[tuple[str, Any]]) -> None:
    """Add a legend below `axes`. Reserve its height with the `extra_height` of `create_grid`."""
    handles, texts = [handle for _, handle in entries], [format_label(text, 44) for text, _ in entries]
    offset = ScaledTranslation(0, -0.32 if paper_width.get() else -0.45, axes.figure.dpi_scale_trans)
    anchor: dict[str, Any] = {"bbox_to_anchor": (0.5, 0), "bbox_transform": axes.transAxes + offset}
    column_count = _count_legend_columns(texts, measure_axes_width(axes))
    axes.legend(handles, texts, loc="upper center", ncols=column_count, columnspacing=1, **anchor)


def add_footnote(figure: Figure, text: str) -> None:
    lines = textwrap.wrap(text, int(14 * figure.get_figwidth()))
    figure.supxlabel("\n".join(lines), x=0.01, ha="left", size=7.5, color=GREY)
    figure.set_figheight(figure.get_figheight() + 0.14 * len(lines) + 0.1)


def finish_plot(figure: Figure, name: str, title: str, caption: str, omitted: Sequence[str]) -> Plot:
    """Return the plot, with `omitted` listed in its caption and in a footnote, since figure files have no caption."""
    if omitted:
        excess_count = len(omitted) - MAX_FOOTNOTE_ITEMS
        suffix = f"; and {excess_count} more, which the report names" if excess_count > 0 else ""
        add_footnote(figure, f"Not shown: {'; '.join(map(format_label, omitted[:MAX_FOOTNOTE_ITEMS]))}{suffix}.")
        caption += f" Not shown: {apply_labels('; '.join(omitted), current_labels.get())}."
    for axes in figure.axes:
        axes.xaxis.label.set_text(format_label(axes.get_xlabel()))
        axes.yaxis.label.set_text(textwrap.fill(format_label(axes.get_ylabel()), 28 if paper_width.get() else 38))
    return Plot(name, title, caption, figure)
