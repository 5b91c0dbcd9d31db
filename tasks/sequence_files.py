"""Read the input and target of each example, as text, from a table, JSON lines or a file of UCR series."""

import csv
import json
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from rnnbench.errors import InputError, suggest_name

from .files import SPLIT_NAMES, FileOptions, read_lines

STEP, CHANNEL = "\0", "\1"
"""To save memory a list is one string: `STEP` precedes each step, and `CHANNEL` separates a step's values."""
NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
COMMA_NUMBER = re.compile(r"[-+]?(\d[\d.]*,\d+([eE][-+]?\d+)?|\d{1,3}(,\d{3})+(\.\d+)?)")
MISSING_VALUE = re.compile(r"NaN|nan|[nN]/[aA]|#N/A|#[A-Z/0]+[!?]")
COLUMN_NAMES = {
    "input": re.compile("(input|sequence|seq|text|sentence|token|review|peptide|protein|dna|smile|serie|x)s?"),
    "target": re.compile("(target|label|class|category|sentiment|output|answer|tag|y)s?"),
}
METADATA_NAME = re.compile(r"(.*[ _])?id|idx|index|name|length|split|unnamed.*|")
QUOTED_TEXT = r'(?:[^"\t]|"")*+'
SEPARATORS = "\t;|,"
MAX_TITLE_ROWS = 20
SAMPLE_ROWS = 1000
decode_json = json.JSONDecoder(parse_float=str, parse_int=str, parse_constant=str).decode
Row = tuple[int, list[str]]
"""A line number and the cells that start on that line."""


class ColumnOptions(FileOptions):
    input_column: str | None = None
    """The input's column name or JSON key, or its column number from 1. By default it is inferred."""
    target_column: str | None = None
    """The target's column name or JSON key, or its column number from 1. By default it is inferred."""
    split_column: str = "split"
    """If `path` has this column or key, it assigns each example to `train`, `validate` or `test`."""
    separator: str | None = None
    """The character between a table's columns, or `tab` or `space`. By default it is inferred."""


@dataclass
class Column:
    """The unparsed inputs or targets of all examples."""

    role: str
    locations: list[tuple[Path, int]]
    cells: list[str] = field(default_factory=list)
    is_quoted: bool = False
    """Whether the cells are JSON lists of strings, in which integers are symbols."""
    is_series: bool = False
    """Whether the cells come from a file of series, whose inputs are numbers and whose targets are usually classes."""

    def build_error(self, index: int, message: str) -> InputError:
        return InputError("{}:{}: {}".format(*self.locations[index], message))


class Layout(NamedTuple):
    first_row: int
    width: int | None
    """The number of columns, or None if each row is a series of its own length."""
    input_index: int | None
    """None if all columns but the target's are the steps of a series."""
    target_index: int
    split_index: int | None = None


class Records:
    """The examples of any number of files, in the order read."""

    def __init__(self, options: ColumnOptions) -> None:
        self.options = options
        self.locations: list[tuple[Path, int]] = []
        self.inputs, self.targets = Column("input", self.locations), Column("target", self.locations)
        self.splits: list[str] = []

    def read_file(self, path: Path, file_split: str) -> None:
        """Append the examples of `path` to `file_split`. In a training file, the split column takes precedence."""
        lines = [line for _, line in islice(read_lines(path, self.options.encoding), SAMPLE_ROWS)]
        is_json = any(re.match(r"""\s*\[?\s*\{\s*["']\w.*["']\s*:|\[$""", line) for line in lines[:3])
        start = len(self.locations)
        for number, source, target, split in self._read_json(path) if is_json else self._read_table(path, lines):
            if not (source and target):
                role, text = "target" if source else "input", (source or target).replace(STEP, " ").strip()
                raise InputError(
                    f"{path}:{number}: the {role} beside '{text:.30}' is empty. "
                    "Complete that line, or delete it if it is a title or a comment."
                )
            if split is None or file_split != "train":
                split = file_split
            elif (split := SPLIT_NAMES.get(name := split.strip().lower())) is None:
                raise InputError(
                    f"{path}:{number}: the split is '{name}'; expected train, validate or test. "
                    "To ignore that column, set task.split_column to another name."
                )
            self.locations.append((path, number))
            self.inputs.cells.append(source)
            self.targets.cells.append(target)
            self.splits.append(split)
        if len(self.locations) == start:
            raise InputError(f"{path} has no examples.")

    def _read_json(self, path: Path) -> Iterator[tuple[int, str, str, str | None]]:
        keys: list[str] = []
        for number, line in read_lines(path, self.options.encoding):
            try:
                if not isinstance(record := decode_json(line), dict):
                    raise ValueError("expected one JSON object per line")
                if not keys:
                    names = list(record)
                    keys = [names[index] for index in _require_columns(names, self.options, f"{path}:{number}")]
                    keys += [names[index] for index in _find_name(names, self.options.split_column)]
                    for column, key in zip((self.inputs, self.targets), keys, strict=False):
                        value = json.loads(line)[key]
                        column.is_quoted |= isinstance(value, list) and all(isinstance(step, str) for step in value)
                source, target, *split = [format_cell(record[key]) for key in keys]
            except json.JSONDecodeError as error:
                message = f"expected one JSON object per line. {error.msg} at column {error.colno}"
                raise InputError(f"{path}:{number}: {message}.") from None
            except KeyError as error:
                raise InputError(f"{path}:{number}: the object has no key {error}.") from None
            except (ValueError, RecursionError) as error:
                raise InputError(f"{path}:{number}: {error}.") from None
            yield number, source, target, split[0] if split else None

    def _read_table(self, path: Path, lines: list[str]) -> Iterator[tuple[int, str, str, str | None]]:
        separator = _choose_separator(lines, self.options.separator)
        rows = _iter_rows(path, self.options.encoding, separator)
        if not (sample := list(islice(rows, SAMPLE_ROWS))):
            return
        first_row, width, input_index, target_index, split_index = _infer_layout(path, sample, self.options)
        header = sample[first_row - 1][1] if first_row else None  # concatenated files repeat it
        if input_index is None:
            self.inputs.is_series = self.targets.is_series = True
        for number, cells in chain(sample[first_row:], rows):
            if cells == header:
                continue
            if width and len(cells) > width:
                raise InputError(
                    f"{path}:{number}: the row has {len(cells)} columns; expected {width}. "
                    f"Quote any value that contains the separator {separator!r}, or set task.separator."
                )
            cells += [""] * ((width or target_index + 1) - len(cells))
            target = cells[target_index].strip()
            split = None if split_index is None else cells[split_index]
            if input_index is not None:
                yield number, cells[input_index].strip(), target, split
                continue
            del cells[target_index]
            yield number, STEP.join(["", *cells]), target, split


def format_cell(value: Any) -> str:
    """Return the JSON `value`, whose numbers are strings, as a cell. Raises ValueError if it has another structure."""
    try:
        if not isinstance(value, list):
            cell = json.dumps(value) if isinstance(value, bool) else "" if value is None else "".join([value]).strip()
        elif value and all(isinstance(step, list) and len(step) == len(value[0]) for step in value):
            cell = STEP.join(["", *map(CHANNEL.join, value)])
        else:
            cell = STEP.join(["", *value])
    except TypeError:
        raise ValueError(
            f"expected text, a number, a list of those, or a list of equally long lists; got {json.dumps(value):.60}"
        ) from None
    return unicodedata.normalize("NFC", cell)


def _choose_separator(lines: list[str], option: str | None) -> str:
    """Return the separator that occurs outside quotes in the most `lines`, or a space if most lines have none."""
    if option:
        if len(separator := {"tab": "\t", "\\t": "\t", "space": " "}.get(option, option)) != 1:
            raise InputError(f"task.separator is '{option}'; expected one character, tab or space.")
        return separator
    unquoted = re.sub(r'(?<![^\t;|,\n ])"(?:[^"]|"")*+"(?![^\t;|,\n])', "", "\n".join(lines)).split("\n")
    counts = {separator: sum(separator in line for line in unquoted) for separator in SEPARATORS}
    # A tab is rare in text, so it also wins if a title or a malformed row gives another separator a few more lines.
    best = "\t" if 2 * counts["\t"] > max(counts.values()) else max(counts, key=counts.__getitem__)
    return (
        " " if 2 * counts[best] < sum(" " in line for line in unquoted[MAX_TITLE_ROWS:]) or not counts[best] else best
    )


def _iter_rows(path: Path, encoding: str, separator: str) -> Iterator[Row]:
    """Yield the rows of `path` that are not empty, without their trailing empty cells."""
    csv.field_size_limit(2**31 - 1)
    lines = read_lines(path, encoding, keep_blank=True)
    for number, cells in _split_lines(lines, separator) if separator in "\t " else _parse_csv(path, lines, separator):
        while cells and not cells[-1].strip():
            cells.pop()
        if cells and not (number == 1 and cells[0].startswith("sep=")):  # Excel's separator hint
            yield number, cells


def _parse_csv(path: Path, lines: Iterable[tuple[int, str]], separator: str) -> Iterator[Row]:
    reader = csv.reader((line + "\n" for _, line in lines), delimiter=separator, skipinitialspace=True, strict=True)
    number = 1
    try:
        for cells in reader:
            yield number, cells
            number = reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{path}:{number}: the row's quotes are invalid: {error}.") from None


def _split_lines(lines: Iterable[tuple[int, str]], separator: str) -> Iterator[Row]:
    """Split `lines` at tabs or spaces. Such files are often unquoted, so a quote that is invalid in CSV is text.

    A quoted cell spans lines only if it has no tab, since two lone quotes would otherwise merge the rows between them.
    """

    def split_line(line: str) -> list[str]:
        if '"' in line:
            with suppress(csv.Error):
                return next(csv.reader([line], delimiter=separator, skipinitialspace=True, strict=True))
        return line.split(separator.strip(" ") or None)

    pending: list[tuple[int, str]] = []
    for number, line in chain(lines, [(0, "\t")]):  # the last, an empty row, flushes `pending`
        if pending and re.fullmatch(QUOTED_TEXT, line):
            pending.append((number, line))
            continue
        if pending and re.match(f'{QUOTED_TEXT}"(\t|$)', line):
            number, line = pending[0][0], "\n".join([*(text for _, text in pending), line])
        else:
            yield from ((pending_number, split_line(text)) for pending_number, text in pending)
        pending = [(number, line)] if '"' in line and re.search(f'(^|\t)"{QUOTED_TEXT}$', line) else []
        if not pending:
            yield number, split_line(line)


def _find_name(names: Sequence[str], name: str) -> list[int]:
    return [index for index, other in enumerate(names) if other.strip().casefold() == name.strip().casefold()]


def _find_columns(names: Sequence[str], options: ColumnOptions) -> dict[str, list[int]]:
    """Return the indices of the `names` that may denote the `input` and the `target` column."""
    return {
        role: _find_name(names, requested)
        if (requested := getattr(options, f"{role}_column")) and not requested.isdecimal()
        else [index for index, name in enumerate(names) if pattern.fullmatch(name.strip().casefold())]
        for role, pattern in COLUMN_NAMES.items()
    }


def _require_columns(names: Sequence[str], options: ColumnOptions, location: str) -> tuple[int, int]:
    """Return the indices of the input and the target among `names`. Raise InputError unless both are unambiguous."""
    names, candidates = [name.strip() for name in names], _find_columns(names, options)
    for role, other_role in (("input", "target"), ("target", "input")):
        if requested := getattr(options, f"{role}_column"):
            if requested.isdecimal():
                candidates[role] = [index for index in range(len(names)) if index + 1 == int(requested)]
            if not candidates[role]:
                hint = f"There are {len(names)} columns." if requested.isdecimal() else suggest_name(requested, names)
                raise InputError(f"{location}: task.{role}_column='{requested}' is not a column. {hint}")
            candidates[other_role] = [index for index in candidates[other_role] if index not in candidates[role]]
    unassigned = set(range(len(names))).difference(*candidates.values())
    remaining = [index for index in unassigned if not METADATA_NAME.fullmatch(names[index].casefold())]
    for role, indices in candidates.items():
        if not indices and len(remaining) == 1:
            indices.append(remaining.pop())
        if len(indices) != 1:
            choices = ", ".join(f"'{names[index]:.30}'" for index in (indices or range(len(names)))[:12])
            raise InputError(f"{location}: cannot infer the {role} column among {choices}. Set task.{role}_column.")
    return candidates["input"][0], candidates["target"][0]


def is_numeric(cell: str) -> bool:
    return any(pattern.fullmatch(cell.strip()) for pattern in (NUMBER, COMMA_NUMBER, MISSING_VALUE))


def _is_series(rows: Sequence[Row]) -> bool:
    """Return whether `rows` have more than two columns, most of which hold numbers."""
    cells = [cell.strip("−-()").lower() for _, row in rows[-20:] for cell in row[:100] if cell]
    return len(cells) > 2.5 * len(rows[-20:]) and sum(map(is_numeric, cells)) > 0.6 * len(cells)


def _get_column(rows: Sequence[Row], index: int) -> list[str]:
    return [cells[index].strip() for _, cells in rows if len(cells) > index]


def _find_header(rows: Sequence[Row], options: ColumnOptions) -> int | None:
    """Return the index of the row that names the columns, or None. The rows above it are a title."""
    candidates = []
    for index, (number, cells) in enumerate(rows[:MAX_TITLE_ROWS]):
        others = [row for row in rows[index:] if row[1] != cells]
        # A name that recurs in its column is a value, such as the label `y`.
        name_count = sum(
            any(cells[column].strip() not in _get_column(others, column) for column in columns)
            for columns in _find_columns(cells, options).values()
        )
        follows_title = all(len(row) == 1 for _, row in rows[:index]) or rows[index - 1][0] < number - 1
        if len(cells) > 1 and name_count >= (1 if follows_title else 2):
            candidates.append((-name_count, index))
    return min(candidates)[1] if candidates else None


def _infer_layout(path: Path, rows: Sequence[Row], options: ColumnOptions) -> Layout:
    """Return the layout of the table that starts with `rows`."""
    if (header_index := _find_header(rows, options)) is None:
        return _infer_unnamed_layout(path, rows, options)
    number, names = rows[header_index]
    if not options.input_column and len(targets := _find_columns(names, options)["target"]) == 1:
        suffixes = [re.sub(r"^\D*", "", name.strip()) for index, name in enumerate(names) if index not in targets]
        numberings = ([str(start + offset) for offset in range(len(suffixes))] for start in (0, 1))
        if suffixes in numberings and _is_series(rows):  # as in `label,t1,t2,t3`
            return Layout(header_index + 1, len(names), None, targets[0])
    indices = _require_columns(names, options, f"{path}:{number}")
    return Layout(header_index + 1, len(names), *indices, *_find_name(names, options.split_column)[:1])


def _infer_unnamed_layout(path: Path, rows: Sequence[Row], options: ColumnOptions) -> Layout:
    """Return the layout of a table whose first `rows` have no known column name."""
    is_series = not options.input_column and _is_series(rows)
    start = next((index for index, (_, cells) in enumerate(rows) if len(cells) > 1), None)
    if start is None:
        raise InputError(
            f"{path}:{rows[0][0]}: expected an input and a target, separated by a tab, comma or semicolon."
        )
    if not is_series and rows[start - 1][0] == rows[start][0] - 1:
        start = 0  # with no empty row below it, a single cell may be an example that lacks its target
    if is_series:
        for index in range(start, min(len(rows), MAX_TITLE_ROWS) - 1):
            if len(rows[index][1]) > 2 or is_numeric(rows[index][1][-1]):
                break
            start = index + 1  # a line of metadata, such as `Exported,May`
    (number, first), body = rows[start], rows[start + 1 :]
    location, width = f"{path}:{number}", max(len(first), 2)
    has_header = width > 2 and first == list(map(str, range(width)))  # as pandas numbers unnamed columns
    if is_series and (options.target_column or "1").isdecimal():
        labels = _get_column(rows[start:], 0)
        fractions = [label for label in labels if NUMBER.fullmatch(label) and not float(label).is_integer()]
        if not options.target_column and 2 * len(fractions) > len(labels):
            raise InputError(
                f"{location}: a series starts with its class, but the first column has '{fractions[0]:.30}'. "
                f"Set task.target_column to the target's column number, such as 1 or {width}."
            )
        return Layout(start + has_header, None, None, max(0, int(options.target_column or 1) - 1))
    if options.input_column or options.target_column:
        is_numbered = (options.input_column or options.target_column or "").isdecimal()
        names = [f"column {index + 1}" for index in range(width)] if is_numbered else first
        input_index, target_index = _require_columns(names, options, location)
    else:
        columns = [_get_column(body, index) for index in (0, 1)]
        distinct_counts = [len(set(column)) for column in columns]
        sizes = [sum(map(len, column)) for column in columns]
        input_index, target_index = (0, 1) if sizes[0] > sizes[1] else (1, 0)
        if width > 2 or distinct_counts[target_index] >= distinct_counts[input_index] * 0.8:
            raise InputError(
                f"{location}: cannot infer the input and target among {width} columns, the first of which is "
                f"'{first[0]:.30}'. Set task.input_column and task.target_column to their names or numbers."
            )
    if len(first) > target_index and all(map(is_numeric, _get_column(body, target_index))):
        has_header |= all(re.fullmatch(r"[^\W\d][^\d/]{0,30}", cell.strip()) and not is_numeric(cell) for cell in first)
    return Layout(start + has_header, width, input_index, target_index)
