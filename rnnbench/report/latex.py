"""Tables as LaTeX floats for a two-column paper. They need only the booktabs package."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace

from rnnbench.formatting import Table, escape_unprintable

COLUMN_CHARACTERS = 54
PAGE_CHARACTERS = 104
PAGE_LINES = 44
"""The capacity of a two-column article at `\\small`."""
CHARACTERS_PER_INCH = 16
MIN_HEADING_WIDTH = 12
ESCAPES = {
    **{character: f"\\{character}" for character in "#$%&_{}"},
    **{character: f"{{{character}}}" for character in "[]*`"},  # or they would attach to the preceding token
    "\\": r"\textbackslash{}",
    "^": r"\textasciicircum{}",
    "~": r"\textasciitilde{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
    "±": r"$\pm$",
    "×": r"$\times$",
    "−": "$-$",
    "≥": r"$\geq$",
    "≤": r"$\leq$",
    "→": r"$\to$",
    "∞": r"$\infty$",
    "µ": r"$\mu$",
    "†": r"\dag{}",
}
GREEK = "αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΥΦΨΩ"


def _escape_character(character: str) -> str:
    if character in GREEK:
        name = unicodedata.name(character).split()[-1].replace("LAMDA", "LAMBDA")
        return f"$\\{name.capitalize() if character.isupper() else name.lower()}$"
    return ESCAPES.get(character, character)


def escape_latex(text: str) -> str:
    """Return LaTeX that renders `text` literally, on one line."""
    return re.sub("-(?=-)", "-{}", "".join(map(_escape_character, escape_unprintable(text.replace("\n", " ")))))


def _format_row(cells: Sequence[str], alignment: str, vertical_alignment: str = "t") -> str:
    latex_cells = []
    for cell, column_alignment in zip(cells, alignment, strict=True):
        lines = r"\\".join(map(escape_latex, cell.split("\n")))
        nested_table = rf"\begin{{tabular}}[{vertical_alignment}]{{@{{}}{column_alignment}@{{}}}}{lines}\end{{tabular}}"
        latex_cells.append(nested_table if "\n" in cell else lines)
    return " & ".join(latex_cells) + r" \\"


def _format_float(table: Table, columns: Sequence[int], rows: Sequence[Sequence[str]], caption: str, label: str) -> str:
    widths = table.measure_columns()
    environment = "table" if sum(widths[column] for column in columns) <= COLUMN_CHARACTERS else "table*"
    alignment = "".join("l" if column < table.words else "r" for column in columns)
    header = _format_row([table.header[column] for column in columns], alignment, vertical_alignment="b")
    body = [_format_row([row[column] for column in columns], alignment) for row in rows]
    row_separator = "\n\\addlinespace\n" if _count_row_lines(table) > 1 else "\n"
    lines = [
        rf"\begin{{{environment}}}[tp]",
        r"\centering\small\setlength{\tabcolsep}{4pt}",
        rf"\caption{{{escape_latex(caption)}}}\label{{{label}}}",
        r"\smallskip",
        rf"\begin{{tabular}}{{{alignment}}}",
        *(r"\toprule", header, r"\midrule", row_separator.join(body), r"\bottomrule"),
        r"\end{tabular}",
        rf"\end{{{environment}}}",
    ]
    return "\n".join(lines) + "\n"


def _count_row_lines(table: Table) -> int:
    """Return the number of lines in the tallest row of `table`."""
    return 1 + max((cell.count("\n") for row in table.rows for cell in row), default=0)


def _wrap_parentheses(table: Table) -> Table:
    """Return `table` with a line break between each number and its parenthesis, if it is wider than a page."""
    if len(table.paginate_columns(PAGE_CHARACTERS)) == 1:
        return table
    return replace(table, rows=[[re.sub(r"^([\d,]+) \(", r"\1\n(", cell) for cell in row] for row in table.rows])


def _wrap_cells(table: Table) -> Table:
    return _wrap_parentheses(table).wrap_header(MIN_HEADING_WIDTH)


def measure_table(table: Table) -> int:
    """Return the width of `table` in characters, as `format_latex` sets it."""
    return sum(_wrap_cells(table).measure_columns())


def count_characters(inches: float) -> int:
    """Return the capacity of a line of `inches`, which is at most a page's."""
    return min(PAGE_CHARACTERS, int(inches * CHARACTERS_PER_INCH))


def _make_unique_label(title: str, label_counts: Counter[str]) -> str:
    """Return a `\\ref` label from `title`, with a numeric suffix if `label_counts` already has it."""
    label = "tab:" + "-".join(re.findall(r"[a-z0-9]+", title.lower()))
    label_counts[label] += 1
    return label if label_counts[label] == 1 else f"{label}:{label_counts[label]}"


def format_latex(tables: Iterable[Table]) -> str:
    """Return `tables` as floats. A table that is too wide or too long for a page is split over several."""
    floats = ["% Needs \\usepackage{booktabs}.\n"]
    label_counts: Counter[str] = Counter()
    for unwrapped in tables:
        table = _wrap_cells(unwrapped)
        caption, max_rows = " ".join([f"{table.title}.", *table.notes]), max(1, PAGE_LINES // _count_row_lines(table))
        for columns in table.paginate_columns(PAGE_CHARACTERS):
            for start in range(0, len(table.rows), max_rows):
                label = _make_unique_label(table.title, label_counts)
                floats.append(_format_float(table, columns, table.rows[start : start + max_rows], caption, label))
                caption = f"{table.title}, continued."
    return "\n".join(floats)
