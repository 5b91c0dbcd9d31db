"""Print results to stdout and messages to stderr. User text is never interpreted as markup."""

import json
from collections.abc import Iterable
from typing import Any

from rich import box
from rich.console import Console, JustifyMethod
from rich.table import Table as RichTable
from rich.text import Text

from rnnbench.formatting import Table, escape_unprintable, format_values

UNLIMITED_WIDTH = 100_000
MAX_RICH_ROWS = 300
"""Longer tables print as plain text, because rich would take seconds to lay them out."""


def make_console(stderr: bool = False) -> Console:
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def print_message(message: str, style: str = "") -> None:
    make_console(stderr=True).print(Text(escape_unprintable(message), style=style), soft_wrap=True)


def _build_rich_table(table: Table, columns: list[int]) -> RichTable:
    is_multiline = any("\n" in cell for row in table.rows for cell in row)
    style = box.HORIZONTALS if is_multiline else box.SIMPLE_HEAD
    rich_table = RichTable(box=style, show_edge=False, show_lines=is_multiline, pad_edge=False, padding=(0, 1, 0, 0))
    for column in columns:
        justify: JustifyMethod = "left" if column < table.words else "right"
        rich_table.add_column(escape_unprintable(table.header[column]), justify=justify, overflow="fold")
    for row in table.rows:
        rich_table.add_row(*(Text(escape_unprintable(row[column])) for column in columns))
    return rich_table


def print_tables(tables: Iterable[Table]) -> None:
    console = make_console()
    text_width = console.width if console.is_terminal else 120
    for table in tables:
        # In a pipe, each row stays on one line, for grep.
        console.width = text_width if console.is_terminal else UNLIMITED_WIDTH
        console.print(Text(f"\n{escape_unprintable(table.title)}\n", style="bold"))
        if len(table.rows) > MAX_RICH_ROWS or not console.is_terminal:
            _print_plain_table(table)
        elif table.rows:
            fitted = table if len(table.paginate_columns(console.width)) == 1 else table.wrap_header()
            for page in fitted.paginate_columns(console.width):
                console.print(_build_rich_table(fitted, page), "")
        console.width = text_width
        if table.notes:
            separator, style = ("\n\n", "") if any("\n" in note for note in table.notes) else (" ", "dim")
            console.print(Text(escape_unprintable(separator.join(table.notes)), style=style))


def _print_plain_table(table: Table) -> None:
    rows = [[escape_unprintable(cell.replace("\n", " ")) for cell in row] for row in [table.header, *table.rows]]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows if table.rows else []:
        cells = ((cell.ljust if i < table.words else cell.rjust)(widths[i]) for i, cell in enumerate(row))
        print("   ".join(cells).rstrip())
    print(end="\n" if table.rows and table.notes else "", flush=True)


def print_examples(examples: Iterable[dict[str, list[Any]]], as_json: bool) -> None:
    for index, example in enumerate(examples):
        if as_json:
            print(json.dumps(example))
        else:
            separator = "\n" if index else ""
            print(f"{separator}input   {format_values(example['input'])}\ntarget  {format_values(example['target'])}")


def print_prediction(prediction: dict[str, Any], as_json: bool) -> None:
    if as_json:
        print(json.dumps(prediction))
    elif "generated" in prediction:
        print(escape_unprintable(prediction["generated"]))
    else:
        probabilities = prediction.get("likeliest", {}).items()
        lines = {
            "output": format_values(prediction["output"]),
            "target": format_values(prediction["target"] or []),
            "likeliest": ", ".join(
                f"{json.dumps(name, ensure_ascii=False)[1:-1]} {p:.1%}" for name, p in probabilities
            ),
        }
        for name, line in lines.items():
            if line or name == "output":
                print(escape_unprintable(f"{name:10}{line}"))
