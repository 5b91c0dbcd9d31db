"""Number formats, and tables of plain text that the terminal, Markdown, LaTeX and HTML each render."""

import json
import math
import re
import textwrap
from dataclasses import dataclass, field, replace
from typing import Any


@dataclass(frozen=True)
class Table:
    title: str
    header: list[str]
    rows: list[list[str]]
    notes: list[str] = field(default_factory=list)
    words: int = 1
    """The number of leading text columns, which are left-aligned. It is a stored key."""

    def measure_columns(self) -> list[int]:
        """Return each column's width in characters, including its trailing gap."""
        columns = zip(self.header, *self.rows, strict=True)
        return [2 + max(len(line) for cell in column for line in cell.split("\n")) for column in columns]

    def paginate_columns(self, width: int) -> list[list[int]]:
        """Return the column indexes of each page of `width` characters. Each page repeats the text columns."""
        widths, pages = self.measure_columns(), [list(range(self.words))]
        for column in range(self.words, len(widths)):
            if len(pages[-1]) > self.words and sum(widths[index] for index in [*pages[-1], column]) > width + 1:
                pages.append(list(range(self.words)))
            pages[-1].append(column)
        return pages

    def wrap_header(self, min_width: int = 1) -> "Table":
        """Return a copy with each heading wrapped to the width of its column's cells, or to `min_width`."""
        widths = replace(self, header=[""] * len(self.header)).measure_columns()
        header = [
            textwrap.fill(text, max(width, min_width), break_long_words=False, break_on_hyphens=False)
            for text, width in zip(self.header, widths, strict=True)
        ]
        return replace(self, header=header)

    def markdown(self) -> str:
        rule = ["---" if column < self.words else "---:" for column in range(len(self.header))]
        rows = [[*map(escape_markdown, self.header)], rule, *([*map(escape_markdown, row)] for row in self.rows)]
        table = "\n".join(f"| {' | '.join(row)} |" for row in rows)
        return "\n\n".join([f"**{escape_markdown(self.title)}**", table, *map(escape_markdown, self.notes)]) + "\n"


def drop_empty_columns(header: list[str], rows: list[list[str]]) -> tuple[list[str], list[list[str]]]:
    columns = [column for column in range(len(header)) if any(row[column] for row in rows)]
    return [header[column] for column in columns], [[row[column] for column in columns] for row in rows]


def escape_markdown(text: str) -> str:
    """Return one line of Markdown that renders `text` literally."""
    return re.sub(r"([\\`*\[\]<>|$&~]|(?<![^\W_])_|_(?![^\W_]))", r"\\\1", escape_unprintable(text.replace("\n", " ")))


def escape_unprintable(text: str) -> str:
    """Return `text` with escapes for control characters, which a terminal would execute, and for lone surrogates."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", lambda match: repr(match[0])[1:-1], text)


def format_score(value: float | None) -> str:
    """Return `value` as text. A value below 1 is never rounded up to 1, the perfect score."""
    if value is None:
        return ""
    if not math.isfinite(value) or abs(value) >= 1e5 or 0 < abs(value) < 5e-5:
        return f"{value:.1e}"
    return f"{min(value, 0.9999):.4f}" if value < 1 else f"{value:.4f}" if value < 2 else f"{value:.2f}"


def format_short_score(value: float) -> str:
    """Return `value` with two decimals. A value below 1 is never rounded up to 1."""
    return f"{min(value, 0.99) if value < 1 else value:.2f}"


def pluralize(count: int, noun: str) -> str:
    """Return text such as `1 trial` or `2 trials`."""
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def format_budget_deviation(count: int, budget: int | None, suffix: str = "") -> str:
    """Return `count` and `suffix`, with the relative deviation from `budget` if there is one."""
    deviation = f" ({count / budget - 1:+.1%} from {budget:,})" if budget and count != budget else ""
    return f"{count:,}{suffix}{deviation}"


def format_bytes(count: float | None) -> str:
    if count is None:
        return ""
    power = min(5, int(math.log10(max(count, 1))) // 3)
    return f"{count / 1000**power:.{0 if not power else 1}f} {('B', 'kB', 'MB', 'GB', 'TB', 'PB')[power]}"


def format_microseconds(seconds: float | None) -> str:
    """Return `seconds` in microseconds, with at least three significant digits and no unit."""
    if not seconds:
        return ""
    return f"{1e6 * seconds:,.{max(0, -4 - math.floor(math.log10(seconds)))}f}"


def format_value(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:g}"
    return value if isinstance(value, str) else json.dumps(value).replace('"', "")


def format_values(values: list[Any]) -> str:
    """Return `values` separated by spaces, with the bits of each vector concatenated."""

    def format_token(value: Any) -> str:
        if isinstance(value, list):
            return ("" if all(isinstance(element, int) for element in value) else ",").join(map(format_token, value))
        return f"{value:.3f}" if isinstance(value, float) else escape_unprintable(str(value))

    return " ".join(map(format_token, values))
