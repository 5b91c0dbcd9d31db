"""Infer the type of a column of inputs or targets, and parse it into one flat array of symbols or numbers."""

import ast
import json
import math
import re
from array import array
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import count as counter
from typing import NamedTuple
from unicodedata import normalize

import numpy as np

from .sequence_files import (
    CHANNEL,
    COMMA_NUMBER,
    MISSING_VALUE,
    NUMBER,
    SAMPLE_ROWS,
    STEP,
    Column,
    decode_json,
    format_cell,
    is_numeric,
)

INTEGER = re.compile(r"[-+]?\d+")
LEADING_ZERO = re.compile(r"0\d+")
MAX_INTEGER_SYMBOLS = 128
MAX_INTEGER_CLASSES = 20
"""With more distinct values than these two limits, integers may be quantities or identifiers."""
MAX_MAGNITUDE = 1e30
CHUNK_STEPS = 2**20
Splitter = Callable[[str], Sequence[str]]


class Ragged(NamedTuple):
    """Sequences of different lengths, concatenated."""

    values: np.ndarray
    """(steps,) indices into `names`, or numbers of shape (steps,) or (steps, width)."""
    offsets: np.ndarray
    """Sequence `i` is `values[offsets[i] : offsets[i + 1]]`."""
    names: list[str] | None = None
    is_chars: bool = False

    def get_lengths(self) -> np.ndarray:
        return np.diff(self.offsets)

    def get_sequence(self, index: int) -> np.ndarray:
        return self.values[self.offsets[index] : self.offsets[index + 1]]

    def truncate(self, count: int) -> "Ragged":
        """Return the first `count` sequences."""
        return self._replace(offsets=self.offsets[: count + 1])

    def iter_chunks(self, indices: np.ndarray) -> Iterator[np.ndarray]:
        """Yield the steps of the sequences `indices`, in chunks of bounded size."""
        is_selected = np.zeros(len(self.offsets) - 1, dtype=bool)
        is_selected[indices] = True
        mask = is_selected.repeat(self.get_lengths())
        for start in range(0, len(mask), CHUNK_STEPS):
            yield self.values[start : start + CHUNK_STEPS][mask[start : start + CHUNK_STEPS]]

    def pad_sequences(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the sequences `indices`, padded with copies of their last step, and their lengths."""
        starts, stops = self.offsets[indices, None], self.offsets[indices + 1, None]
        return self.values[np.minimum(starts + np.arange((stops - starts).max()), stops - 1)], (stops - starts)[:, 0]


class ColumnParser:
    """Parses `column`. Its type is inferred from the first `count` cells alone, so that a retest cannot change it."""

    def __init__(self, column: Column, count: int, decimal_comma: bool | None) -> None:
        self.column, self.count, self.decimal_comma = column, count, decimal_comma
        self.type_key = f"task.{column.role}_type"
        self.sample_indices = np.unique(np.linspace(0, count - 1, SAMPLE_ROWS).astype(int)).tolist()
        self._convert_list_literals()

    def _get_text_sample(self) -> list[str]:
        return [cell for index in self.sample_indices if not (cell := self.column.cells[index]).startswith(STEP)]

    def _convert_list_literals(self) -> None:
        """Convert cells such as `[1, 2]` and `['a', 'b']`, as pandas writes lists, if all sampled cells are lists."""
        sample = self._get_text_sample()
        if sample and all(cell[0] == "[" and re.search(r"\w", cell) and _parse_list(cell) for cell in sample):
            cells = self.column.cells
            self.column.is_quoted |= sample[0][1] in "'\""
            for index, cell in enumerate(cells):
                cells[index] = cell if cell.startswith(STEP) else _parse_list(cell)
                if not cells[index]:
                    raise self.column.build_error(index, f"the {self.column.role} '{cell:.40}' is not a list of steps.")

    def parse_targets(self, value_type: str, distinct_input_count: int) -> Ragged:
        """Like `parse_sequences`, but `value_type` may be `class`, and `auto` may choose it."""
        if value_type == "auto" and (value_type := self._infer_target_type(distinct_input_count)) == "class":
            self._validate_labels(labels := self._parse_labels())
            return labels
        return self._parse_labels() if value_type == "class" else self.parse_sequences(value_type)

    def parse_sequences(self, value_type: str) -> Ragged:
        """Return the column as sequences of `value_type`: `chars`, `words`, `numbers` or `auto`."""
        split_text = list if value_type == "chars" else self._choose_splitter(value_type)

        def split(cell: str) -> Sequence[str]:
            return cell[1:].split(STEP) if cell[0] == STEP else split_text(cell)

        sample = {index: split(self.column.cells[index])[:100] for index in self.sample_indices}
        steps = {step.strip(): index for index, steps in reversed(sample.items()) for step in steps}
        if value_type == "numbers" or (value_type == "auto" and self._has_real_steps(steps)):
            return self._parse_numbers(split, self._has_decimal_comma(steps))
        ragged = self._parse_symbols(split)._replace(is_chars=split_text is list)
        if value_type == "auto" and split_text is list:  # spreadsheets round a long string of digits
            self._reject_cells(re.compile(rf"{MISSING_VALUE.pattern}|\d[.,]\d+E\+\d+").fullmatch, "chars")
        elif value_type == "auto" and all(map(is_numeric, names := ragged.names or [])):
            invalid = {name for name in names if not INTEGER.fullmatch(name)}
            self._reject_cells(lambda cell: invalid and invalid.intersection(split(cell)), "words")
        return ragged

    def _infer_target_type(self, distinct_input_count: int) -> str:
        column, cells = self.column, self.column.cells[: self.count]
        if any(cell.count(STEP) > 1 or CHANNEL in cell for cell in cells):
            return "auto"
        counts = Counter(map(_normalize_label, cells))
        distinct_fraction = len(counts) / distinct_input_count
        has_few_values = len(counts) <= 2 or (len(counts) <= MAX_INTEGER_CLASSES and distinct_fraction <= 0.5)
        numbers = [label for label in counts if NUMBER.fullmatch(label) or COMMA_NUMBER.fullmatch(label)]
        if sum(counts[label] for label in numbers) >= 0.9 * len(cells):
            if not all(map(INTEGER.fullmatch, numbers)):
                return "numbers"
            if has_few_values or column.is_quoted or (column.is_series and distinct_fraction <= 0.5):
                return "class"
            if any(map(LEADING_ZERO.fullmatch, numbers)):
                return "chars"
            choices = "class, numbers (a quantity) or chars (a sequence of digits)"
        elif has_few_values or distinct_fraction <= 0.1 or column.is_series or cells[0][0] == STEP:
            return "class"
        elif distinct_fraction >= 1 / 3:  # a quantity with a unit, such as 2.5%, is rejected as a number
            return "numbers" if 2 * sum(bool(re.search(r"\d\.\d", label)) for label in counts) > len(counts) else "auto"
        else:
            choices = "class, or chars or words (a sequence)"
        message = f"the {len(counts):,} distinct targets, such as '{next(iter(counts)):.30}', have an ambiguous type."
        raise column.build_error(0, f"{message} Set {self.type_key} to {choices}.")

    def _choose_splitter(self, value_type: str) -> Splitter:
        """Return the function that splits a cell of text into its steps."""
        sample = [cell[:2000] for cell in self._get_text_sample()]
        has_commas = any(map(COMMA_NUMBER.fullmatch, sample)) and all(map(is_numeric, sample))
        if not sample or (has_commas and self.decimal_comma is not False):
            return str.split
        brackets = "[]" if all(cell[0] == "[" for cell in sample) else ""
        for separator in (None, ";", "|", *("" if self.decimal_comma else ",")):
            split = partial(_split_numbers, separator=separator, brackets=brackets)
            steps = [step for cell in sample for step in split(cell)[:100]]
            if len(steps) > len(sample) and sum(map(is_numeric, steps)) >= 0.9 * len(steps):
                return split
        has_spaces = [len(cell.split()) > 1 for cell in sample]
        is_single_step = [len(cell) == 1 for cell in sample]
        if value_type != "auto" or 2 * sum(has_spaces) >= len(sample) - sum(is_single_step):
            return str.split
        if not any(has_spaces):
            has_decimals = 2 * sum(bool(NUMBER.fullmatch(cell)) and "." in cell[1:-1] for cell in sample) > len(sample)
            return str.split if has_decimals else list
        raise self.column.build_error(
            self.column.cells.index(self._get_text_sample()[has_spaces.index(True)]),
            f"this {self.column.role} has a space, but most have none. Set {self.type_key} to chars or words.",
        )

    def _has_real_steps(self, steps: dict[str, int]) -> bool:
        """Return whether the distinct `steps`, each with the index of a cell that has it, are real numbers."""
        if (self.column.is_series and self.column.role == "input") or any(CHANNEL in step for step in steps):
            return True
        numbers = [step for step in steps if is_numeric(step) and not MISSING_VALUE.fullmatch(step)]
        if len(numbers) < 0.9 * sum(not MISSING_VALUE.fullmatch(step) for step in steps):
            return False
        if not all(map(INTEGER.fullmatch, numbers)):
            return True
        if len(numbers) > MAX_INTEGER_SYMBOLS and not (self.column.is_quoted or any(map(LEADING_ZERO.match, numbers))):
            raise self.column.build_error(
                0,
                f"the {self.column.role}s have over {MAX_INTEGER_SYMBOLS} distinct integers. "
                f"Set {self.type_key} to numbers (quantities) or words (token identifiers).",
            )
        return False

    def _has_decimal_comma(self, steps: dict[str, int]) -> bool:
        numbers = [step for step in steps if COMMA_NUMBER.fullmatch(step)]
        if self.decimal_comma is not None or not numbers:
            return bool(self.decimal_comma)
        if self.column.is_series and not all(re.fullmatch(r"[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d+)?", n) for n in numbers):
            return True
        raise self.column.build_error(
            steps[numbers[0]],
            f"the comma in '{numbers[0]:.30}' is ambiguous. Set task.decimal_comma to true if it is a decimal mark, "
            "or to false if it separates steps. Remove any thousands separator.",
        )

    def _parse_symbols(self, split: Splitter) -> Ragged:
        indices: dict[str, int] = defaultdict(counter().__next__)
        values, offsets = array("B"), array("q", [0])
        for cell in self.column.cells:
            steps = list(map(indices.__getitem__, split(cell)))
            if len(indices) > 256 and values.typecode == "B":
                values = array("I", values)
            values.fromlist(steps)
            offsets.append(len(values))
        return self._require_steps(Ragged(np.asarray(values), np.array(offsets), list(indices)))

    def _parse_labels(self) -> Ragged:
        return self._parse_symbols(lambda cell: [_normalize_label(cell)])

    def _parse_numbers(self, split: Splitter, decimal_comma: bool) -> Ragged:
        values, offsets = array("f"), array("q", [0])
        width = split(self.column.cells[0])[0].count(CHANNEL) + 1
        for index, cell in enumerate(self.column.cells):
            steps = list(split(cell.replace(",", ".") if decimal_comma else cell))
            while len(steps) > 1 and steps[-1].strip().lower() in ("nan", ""):  # the padding of a shorter series
                steps.pop()
            numbers = CHANNEL.join(steps).split(CHANNEL) if CHANNEL in cell else steps
            if len(numbers) != width * len(steps):
                message = f"each step of this {self.column.role} needs {width} number(s), as in the first example."
                raise self.column.build_error(index, message)
            try:
                parsed = list(map(float, numbers))
            except ValueError:
                parsed = [float(number) if NUMBER.fullmatch(number.strip()) else math.nan for number in numbers]
            if not math.hypot(*parsed) < MAX_MAGNITUDE:
                invalid = next((text for text, x in zip(numbers, parsed, strict=True) if not abs(x) < 1e20), "")
                message = f"'{invalid:.30}' in the {self.column.role} is not a finite number. Fix or delete that line"
                raise self.column.build_error(index, f"{message}, or set {self.type_key}.")
            values.fromlist(parsed)
            offsets.append(offsets[-1] + len(steps))
        shaped = np.frombuffer(values, np.float32).reshape(-1, *[width] * (CHANNEL in self.column.cells[0]))
        return self._require_steps(Ragged(shaped, np.array(offsets)))

    def _require_steps(self, ragged: Ragged) -> Ragged:
        if not (lengths := ragged.get_lengths()).all():
            raise self.column.build_error(int(lengths.argmin()), f"the {self.column.role} is empty.")
        return ragged

    def _reject_cells(self, is_invalid: Callable[[str], object], value_type: str) -> None:
        """Raise InputError at the first cell that `is_invalid`. Setting the type to `value_type` skips this check."""
        for index, cell in enumerate(self.column.cells):
            if is_invalid(cell):
                raise self.column.build_error(
                    index,
                    f"the {self.column.role} '{cell.replace(STEP, ' ').strip():.40}' has a missing or malformed value. "
                    f"Fix or delete that line, or set {self.type_key}={value_type} to accept it.",
                )

    def _validate_labels(self, labels: Ragged) -> None:
        """Raise InputError if a class is probably a missing value, a header, a total or another spelling of a class."""
        names, counts = labels.names or [], np.bincount(labels.values)
        if self.column.is_quoted:
            return
        is_number = np.array([bool(NUMBER.fullmatch(name)) for name in names])
        has_numeric_labels = counts[is_number].sum() >= 0.9 * counts.sum()
        invalid = {
            name
            for name, numeric in zip(names, is_number, strict=True)
            if MISSING_VALUE.fullmatch(name) or name in ("NA", "null", "NULL") or (has_numeric_labels and not numeric)
        }
        if invalid:
            self._reject_cells(lambda cell: _normalize_label(cell) in invalid, "class")
        remedy = f"set {self.type_key}=class to accept it"
        spellings: dict[str, str] = {}
        for label, name in enumerate(names):
            if (other := spellings.setdefault(normalize("NFKC", name).casefold().rstrip("."), name)) != name and name[
                1:
            ]:
                message = (
                    f"the classes '{name}' and '{other}' differ only in case or form. Use one spelling, or {remedy}."
                )
                raise self.column.build_error(int((labels.values == label).argmax()), message)
        for index in (0, self.count - 1) if (counts == 1).sum() <= 2 and np.median(counts) >= 5 else ():
            if counts[label := labels.values[index]] == 1:
                message = f"the class '{names[label]:.30}' occurs only on this line, which may be a header or a total."
                raise self.column.build_error(index, f"{message} Delete it, name the columns, or {remedy}.")


def _normalize_label(cell: str) -> str:
    """Return the label in `cell`, with one spelling for each integer: `1.0` and `+1` become `1`, but `01` remains."""
    label = cell.replace(STEP, " ").strip()
    if (label.isascii() and label.isdigit()) or not NUMBER.fullmatch(label):
        return label
    return str(int(number)) if (number := float(label)).is_integer() else label


def _split_numbers(cell: str, separator: str | None, brackets: str) -> list[str]:
    steps = cell.strip(brackets + (separator or "")).split(separator)
    return [step.strip() for step in steps] if separator and " " in cell else steps


def _parse_list(text: str) -> str:
    """Return the JSON or Python list in `text` as a cell, or an empty string if it is not one."""
    with suppress(ValueError, SyntaxError, TypeError, RecursionError):
        value = decode_json(json.dumps(ast.literal_eval(text)) if "'" in text else text)
        return format_cell(value) if isinstance(value, list) else ""
    return ""
