"""Word vectors in the text form of GloVe, word2vec and fastText: a word and its numbers on each line.

A file may be gigabytes long, so it is streamed, and only the lines of a vocabulary's words are parsed.
"""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple, TextIO

import numpy as np
import torch
from torch import Tensor

from rnnbench.data.directories import get_file_version
from rnnbench.errors import InputError

SAMPLE_CHARACTERS = 2**18
"""The number of leading characters from which the vector width is inferred."""
HEADER = re.compile(r"[0-9]+\s+([0-9]{1,9})")
"""word2vec's first line: the vector count and the width."""
NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", re.IGNORECASE)
FORMAT_HINT = "Each line must be a word and then its numbers, separated by spaces, as in 'the 0.42 -0.25'."


class WordVectors(NamedTuple):
    found: Tensor
    """(words,) mask of the words that have a vector."""
    vectors: Tensor
    """(found, width)"""
    other_case: int
    """The number of words that matched only case-insensitively."""

    def build_table(self, generator: torch.Generator) -> Tensor:
        """Return the (words, width) embedding table. Missing rows are normal, with the mean and std of `vectors`."""
        noise = torch.randn(len(self.found), self.vectors.shape[1], generator=generator)
        embeddings = self.vectors.mean() + self.vectors.std(correction=0) * noise
        embeddings[self.found] = self.vectors
        return embeddings


@contextmanager
def _open_vector_file(path: Path) -> Iterator[TextIO]:
    try:  # word2vec truncates long words, even inside a character, so invalid bytes are tolerated
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            yield file
    except OSError as error:
        raise InputError(f"{path}: cannot read the word-vector file: {error.strerror}.") from None


def _count_trailing_numbers(line: str) -> int:
    """Return the number of numeric fields at the end of `line`. The first field is always the word."""
    return len(list(takewhile(NUMBER.fullmatch, reversed(line.split()[1:]))))


def _read_layout(path: Path) -> tuple[int, bool]:
    """Return the vector width and whether `path` has a header. The width is the mode: words may end in numbers."""
    with _open_vector_file(path) as file:
        sample = file.read(SAMPLE_CHARACTERS)
    lines = [line.strip() for line in sample.split("\n") if line.strip()]
    header = HEADER.fullmatch(lines[0]) if lines else None
    widths = Counter(map(_count_trailing_numbers, lines[1:] if header else lines))
    if not (width := max(widths, key=widths.__getitem__, default=0)):
        raise InputError(
            f"{path} has no word vectors, or is not UTF-8 text. {FORMAT_HINT} Decompress it if necessary. "
            "Convert word2vec's binary form to text, as gensim's save_word2vec_format(path, binary=False) does."
        )
    if header and int(header[1]) != width:
        raise InputError(f"{path}: the header declares a width of {header[1]}, but the vectors have {width} numbers.")
    return width, bool(header)


def read_vector_width(path: Path) -> int:
    return _read_layout(path)[0]


def _normalize_word(word: str) -> str:
    """Return `word` in NFC with its whitespace collapsed, since treebanks put no-break spaces inside words."""
    return unicodedata.normalize("NFC", " ".join(word.split()))


def _parse_vector(numbers: list[str], width: int, location: str) -> np.ndarray:
    if len(numbers) != width:
        raise InputError(f"{location}: the vector has {len(numbers)} numbers; expected {width}. Is the file truncated?")
    for number in numbers:
        if not NUMBER.fullmatch(number) or abs(float(number)) > 1e30:
            raise InputError(f"{location}: '{number[:40]}' is not a finite number. {FORMAT_HINT}")
    return np.array(numbers, dtype=np.float32)


def read_vectors(path: Path, words: tuple[str, ...]) -> WordVectors:
    """Return the vectors in `path` for `words`: the first exact match, or else the first case-insensitive one.

    The result is cached per process until the file changes.
    """
    return _read_vectors_cached(path, words, *_read_layout(path), get_file_version(path))


@lru_cache(maxsize=4)
def _read_vectors_cached(
    path: Path, words: tuple[str, ...], width: int, has_header: bool, version: object
) -> WordVectors:
    keys = [_normalize_word(word) for word in words]
    requested, lowercase_keys = set(keys), {key.lower() for key in keys}
    first_tokens = {key.partition(" ")[0] for key in lowercase_keys}
    exact: dict[str, np.ndarray] = {}
    any_case: dict[str, np.ndarray] = {}
    with _open_vector_file(path) as file:
        lines = ((number, line) for number, line in enumerate(file, 1) if not line.isspace())
        if has_header:
            next(lines)
        for number, line in lines:
            if _normalize_word(line.split(maxsplit=1)[0]).lower() not in first_tokens:
                continue
            word, *numbers = line.rsplit(maxsplit=width)
            if line[0].isspace() and len(numbers) == width - 1:  # the word is whitespace
                continue
            key = _normalize_word(word)
            if (key in requested and key not in exact) or (
                key.lower() in lowercase_keys and key.lower() not in any_case
            ):
                exact[key] = _parse_vector(numbers, width, f"{path}:{number}")
                any_case.setdefault(key.lower(), exact[key])
    found = [key.lower() in any_case for key in keys]
    if not any(found):
        raise InputError(f"{path} has none of the task's words, such as {', '.join(map(repr, words[-3:]))}.")
    rows = [exact.get(key, any_case[key.lower()]) for key in keys if key.lower() in any_case]
    other_case = len(rows) - sum(key in exact for key in keys)
    return WordVectors(torch.tensor(found), torch.from_numpy(np.stack(rows)), other_case)
