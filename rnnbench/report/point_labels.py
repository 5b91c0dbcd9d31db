"""Label the points of a scatter plot directly, without overlaps."""

from collections.abc import Sequence
from typing import NamedTuple

import matplotlib
from matplotlib.axes import Axes
from matplotlib.transforms import Bbox

from rnnbench.report.style import format_label, measure_text_width

DIRECTIONS = ((1, -1), (-1, 1), (1, 0), (-1, 0), (0, 1), (0, -1), (1, 1), (-1, -1))
"""From a point to its label, in order of preference. The first two avoid a rising line."""
MAX_LABEL_LENGTH = 28


class PointLabel(NamedTuple):
    position: tuple[float, float]
    """In data coordinates."""
    text: str
    colour: str


def label_points(axes: Axes, labels: Sequence[PointLabel]) -> None:
    """Draw each of `labels` beside its point, or omit it if it fits in no direction.

    Call it after the axis limits and the figure's layout are final.
    """
    font_size, marker_size = 0.75 * matplotlib.rcParams["font.size"], matplotlib.rcParams["lines.markersize"]
    to_points = 72 / axes.figure.dpi
    frame = Bbox(axes.bbox.get_points() * to_points)
    centers = [axes.transData.transform(label.position) * to_points for label in labels]
    occupied = [Bbox([center, center]).padded(0.6 * marker_size) for center in centers]
    for (position, text, colour), (x, y) in zip(labels, centers, strict=True):
        text = format_label(text, MAX_LABEL_LENGTH)
        width = 72 * measure_text_width([text], font_size)
        for dx, dy in DIRECTIONS:
            gap = marker_size * (0.7 if dx and dy else 1.4)
            offset = dx * (gap + width / 2), dy * (gap + font_size / 2)
            box = Bbox.from_bounds(x + offset[0] - width / 2, y + offset[1] - font_size / 2, width, font_size)
            if frame.contains(*box.p0) and frame.contains(*box.p1) and not box.count_overlaps(occupied):
                occupied.append(box)
                annotation = axes.annotate(text, position, offset, textcoords="offset points", in_layout=False)
                annotation.set(ha="center", va="center", size=font_size, color=colour)
                break
