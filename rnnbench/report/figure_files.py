"""The file formats and widths in which a report's figures are saved."""

import re
from pathlib import Path
from typing import NamedTuple

from rnnbench.errors import InputError
from rnnbench.store.files import FIGURE_NAMES, FIGURES

WIDTHS = {"column": 3.25, "page": 6.75}
"""In inches, as in a two-column paper in ICML's style."""
MIN_INCHES, MAX_INCHES = 2.5, 20


class FigureFormat(NamedTuple):
    extension: str
    width: str = ""
    """A key of `WIDTHS` or a size such as `5.5in`. Empty for screen output."""

    @property
    def inches(self) -> float | None:
        if (match := re.fullmatch(r"(\d+(?:\.\d+)?)in", self.width)) and MIN_INCHES <= float(match[1]) <= MAX_INCHES:
            return float(match[1])
        return WIDTHS.get(self.width)

    def build_path(self, directory: Path, name: str) -> Path:
        return directory / FIGURES / f"{name}{'-' if self.width else ''}{self.width}.{self.extension}"


SVG, PNG = FigureFormat("svg"), FigureFormat("png")
SCREEN_FORMATS = (SVG, FigureFormat("pdf"), PNG)


def parse_paper_format(width: str) -> FigureFormat:
    if not (paper_format := FigureFormat("pdf", width)).inches:
        raise InputError(f"--width {width}: use column, page, or {MIN_INCHES}in to {MAX_INCHES}in, as in 5.5in.")
    return paper_format


def find_existing_formats(directory: Path) -> set[FigureFormat]:
    """Return the file formats of the figures in `directory`. A report redraws each format, so that none is stale."""
    formats = set()
    for path in directory.glob(f"{FIGURES}/*.*"):
        name, _, width = path.stem.partition("-")
        file_format = FigureFormat(path.suffix[1:], width)
        if name in FIGURE_NAMES and (file_format in SCREEN_FORMATS or (path.suffix == ".pdf" and file_format.inches)):
            formats.add(file_format)
    return formats
