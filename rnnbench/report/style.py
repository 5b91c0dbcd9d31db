"""The style shared by all figures: rcParams, colours, line styles and text."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import matplotlib.style
from matplotlib.font_manager import FontProperties
from matplotlib.textpath import text_to_path

from rnnbench.formatting import escape_unprintable
from rnnbench.report.aggregates import Group
from rnnbench.report.labels import Labels, apply_labels
from rnnbench.report.palette import COLOURS as COLOURS
from rnnbench.report.palette import choose_style_index, get_colour, get_marker

DASHES = ("-", "--", "-.")
GREY = "#666666"
SCREEN_MARKER_SIZE = 6

paper_width: ContextVar[float | None] = ContextVar("paper_width", default=None)
current_labels: ContextVar[Labels] = ContextVar("current_labels", default={})  # noqa: B039


@contextmanager
def use_style(width: float | None = None, labels: Labels | None = None) -> Iterator[None]:
    """Apply the rcParams and the user's `labels`. `width` is the figure width in inches, or None for screen output."""
    paths = [Path(__file__).with_name(f"{name}.mplstyle") for name in (["base", "paper"] if width else ["base"])]
    width_token, labels_token = paper_width.set(width), current_labels.set(labels or {})
    try:
        with matplotlib.style.context([*paths]), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing from font")
            yield
    finally:
        paper_width.reset(width_token)
        current_labels.reset(labels_token)


class LineStyles:
    """Gives each configuration name one colour, marker and dash pattern for all figures of `groups`."""

    def __init__(self, groups: Sequence[Group] = ()) -> None:
        self._indexes = {name: g.style_index for g in reversed(groups) for name in (g.trained_name, g.legend_name)}
        self._dashes: dict[int, str] = {}

    def __call__(self, name: str, **overrides: Any) -> dict[str, Any]:
        """Return the `Line2D` properties of `name`. A `markersize` in `overrides` is scaled down for a paper."""
        if name not in self._indexes:
            self._indexes[name] = choose_style_index(name, set(self._indexes.values()))
        index = self._indexes[name]
        # Only the dash pattern depends on the other lines: it separates those of one colour.
        rank = sum(other < index and get_colour(other) == get_colour(index) for other in set(self._indexes.values()))
        dashes = self._dashes.setdefault(index, DASHES[rank % len(DASHES)])
        if "markersize" in overrides:
            overrides["markersize"] *= matplotlib.rcParams["lines.markersize"] / SCREEN_MARKER_SIZE
        return {"color": get_colour(index), "marker": get_marker(index), "linestyle": dashes} | overrides


def measure_text_width(texts: Sequence[str], font_size: float | str) -> float:
    """Return the width of the widest of `texts`, in inches."""
    font = FontProperties(size=font_size)
    return max(text_to_path.get_text_width_height_descent(text, font, ismath=False)[0] for text in texts) / 72


def format_label(text: str, max_length: int = 60) -> str:
    """Return `text` with the user's labels applied, on one line, and elided if it exceeds `max_length` characters."""
    text = escape_unprintable(apply_labels(text, current_labels.get())).replace("\n", " ")
    return text if len(text) <= max_length else f"{text[: max_length // 2]}…{text[-max_length // 2 :]}"
