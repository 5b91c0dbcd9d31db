"""A set of lengths, written as a number, a range such as `1..8`, or a list of those."""

import re
from functools import lru_cache
from typing import Annotated, Any

from pydantic import PlainSerializer, PlainValidator

from rnnbench.options import parse_integer
from rnnbench.origins import Text

MAX_LENGTH = 1_000_000


def _read_ranges(value: Any, minimum: int, maximum: int) -> list[range]:
    ranges: list[range] = []
    if isinstance(value, Text) and value.origin.line and re.fullmatch(r"\d{1,3}(,\d{3})+", value):
        raise ValueError(f"'{value}' is ambiguous. Write {value.replace(',', '')} or [{value.replace(',', ', ')}].")
    items = value if isinstance(value, list | tuple) else str(value).split(",")
    for item in items:
        bounds = [parse_integer(bound) for bound in str(item).split("..")]
        if len(bounds) > 2 or not all(isinstance(bound, int) for bound in bounds):
            raise ValueError(f"'{item}' is not an integer or a range. Write 8, 1..8 or [8, 16, 32].")
        first, last = bounds[0], bounds[-1]
        if first > last:
            raise ValueError(f"the range {item} is empty. Did you mean {last}..{first}?")
        if first < minimum or last > maximum:
            raise ValueError(f"{item} is out of range: use {minimum} to {maximum:,}.")
        ranges.append(range(first, last + 1))
    if sum(span.stop - span.start for span in ranges) > MAX_LENGTH:
        raise ValueError(f"the ranges contain more than the maximum of {MAX_LENGTH:,} integers.")
    if not ranges:
        raise ValueError("the list is empty. Expected at least one integer.")
    return ranges


def read_integers(value: Any, minimum: int, maximum: int) -> tuple[int, ...]:
    """Return the distinct integers in `value`, ascending. Each must lie between `minimum` and `maximum`."""
    return _expand_ranges(tuple(_read_ranges(value, minimum, maximum)))


def get_length_bounds(lengths: Any) -> tuple[int, int]:
    ranges = _read_ranges(lengths, 1, MAX_LENGTH)
    return min(span[0] for span in ranges), max(span[-1] for span in ranges)


@lru_cache(maxsize=8)  # so that all the points of a sweep share one long range
def _expand_ranges(ranges: tuple[range, ...]) -> tuple[int, ...]:
    return tuple(sorted(set().union(*ranges)))


def read_lengths(value: Any) -> tuple[int, ...]:
    return read_integers(value, 1, MAX_LENGTH)


def write_lengths(lengths: tuple[int, ...]) -> int | str | list[int]:
    if len(lengths) == 1:
        return lengths[0]
    return f"{lengths[0]}..{lengths[-1]}" if lengths[-1] - lengths[0] == len(lengths) - 1 else list(lengths)


Lengths = Annotated[tuple[int, ...], PlainValidator(read_lengths), PlainSerializer(write_lengths)]
