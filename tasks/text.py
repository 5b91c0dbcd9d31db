"""A language model on the user's own corpus, as in Mikolov et al. (2010)."""

import math
import re
import unicodedata
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from itertools import compress
from itertools import count as counter
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from pydantic import PositiveInt

from rnnbench.data.metrics import PERPLEXITY
from rnnbench.data.spaces import Symbols
from rnnbench.data.streams import derive_seed, stream
from rnnbench.data.task import Batch, Task
from rnnbench.errors import InputError

from . import smoothing
from .files import SplitOptions, build_overlap_facts, loaded, read_lines
from .labelled import UNKNOWN, require_known_tokens
from .next_word import NextWord
from .overlap import find_repeated_tokens

END = {"word": "<eos>", "char": "\n"}
NGRAM_ORDER = {"word": 3, "char": 5}
PASSAGE_TOKENS = {"word": 16, "char": 80}
"""A shared run of this many non-whitespace tokens counts as overlap between two splits."""
MIN_HELD_OUT = 10
MAX_VALIDATION_TOKENS = 200_000
MAX_NGRAM_TOKENS = 5_000_000
"""The n-gram baseline is fitted to at most this many tokens, to bound its memory."""
CHUNK_TOKENS = 2**20


class Corpus(NamedTuple):
    symbols: Symbols
    parts: dict[str, np.ndarray]
    rare: set[str]
    """Training tokens that are too infrequent for the vocabulary."""


class Text(Task):
    """Predict each next word or character of your own text.

    the cat sat -> cat sat <eos>

    The length is the window of truncated backpropagation: each row of a batch iterates over its own segment of the
    text, and its state is carried from window to window. Without `path` the text is drawn from Elman's grammar.
    """

    class Options(SplitOptions):
        unit: Literal["word", "char"] = "word"
        """Words are split at spaces. Each line ends in a token of its own."""
        min_count: PositiveInt | None = None
        """Training tokens rarer than this become `<unk>`. By default 2, or 1 if the text has its own `<unk>`."""
        blank_lines: bool = True
        """Whether a blank line gives an end-of-line token, as other lines do."""

    revision = 3
    earlier_options = {1: {"min_count": 1, "blank_lines": False, "named_splits": False}, 2: {"named_splits": False}}

    inputs: Symbols
    answers = "steps"
    forecast = streams = True
    any_length = False
    metric = PERPLEXITY
    recipe = {"lengths": 64, "schedule": "cosine", "validate": {"every": 500}}

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        corpus: Corpus = loaded(_load_corpus, options)
        self.inputs = self.targets = corpus.symbols
        self.parts, self.rare = corpus.parts, corpus.rare

    @classmethod
    def revision_for(cls, options: Options) -> int:
        """Return revision 3 if `options` has named splits, 2 for other user text, and 1 for the built-in text."""
        if options.find_named_splits():
            return cls.revision
        return 2 if options.path or options.min_count else 1

    @classmethod
    def retest_options(cls, trained: Mapping[str, Any], options: Options) -> dict[str, Any]:
        return options.same_split(trained)

    def ignored(self) -> dict[str, str]:
        return {**super().ignored(), **self.options.ignored()}

    def _build_windows(self, starts: np.ndarray, length: int, continues: bool = False) -> Batch:
        tokens = self.parts["train"].take(starts[:, None] + np.arange(length + 1), mode="wrap")
        windows = torch.from_numpy(tokens.astype(np.int64))
        return Batch(windows[:, :-1], windows[:, 1:], continues=continues)

    def draw(self, count: int, length: int, generator: torch.Generator) -> Batch:
        starts = torch.randint(max(1, len(self.parts["train"]) - length), (count,), generator=generator)
        return self._build_windows(starts.numpy(), length)

    def training_batch(self, count: int, length: int, seed: int, step: int) -> Batch:
        """Return the window for `step`. Each epoch starts at a random offset, from the initial state."""
        size = len(self.parts["train"])
        epoch, window = divmod(step - 1, math.ceil(size / count / length))
        starts = derive_seed(seed, "lap", epoch) % size + np.arange(count) * size // count + window * length
        return self._build_windows(starts, length, continues=window > 0)

    def file(self, purpose: str, window: int) -> Iterator[Batch]:
        """Yield windows of the split `purpose`, in up to 32 rows. Every token but the first is predicted once."""
        tokens = self.parts[purpose][: MAX_VALIDATION_TOKENS if purpose == "validate" else None]
        rows = min(max(len(tokens) // 2048, 1), 32)
        row_length = math.ceil((len(tokens) - 1) / rows)
        for start in range(0, row_length, window):
            offsets = start + np.arange(window + 1)
            positions = row_length * np.arange(rows)[:, None] + offsets
            windows = torch.from_numpy(tokens.take(positions, mode="clip").astype(np.int64))
            scored = torch.from_numpy((positions < len(tokens)) & (offsets <= row_length))[:, 1:]
            yield Batch(windows[:, :-1], windows[:, 1:], scored=scored, continues=start > 0)

    def read(self, text: str) -> torch.Tensor:
        text = unicodedata.normalize("NFC", text)
        if not (symbols := text.replace("\n", " <eos> ").split() if self.options.unit == "word" else text):
            raise ValueError("the input is empty")
        return torch.tensor([[0 if symbol in self.rare else self.inputs.read_step(symbol) for symbol in symbols]])

    def write(self, symbols: list[str]) -> str:
        return "".join(symbols) if self.options.unit == "char" else re.sub(" ?<eos> ?", "\n", " ".join(symbols))

    @cached_property
    def _ngram_perplexity(self) -> float:
        train, order = self.parts["train"][-MAX_NGRAM_TOKENS:], NGRAM_ORDER[self.options.unit]
        return smoothing.compute_perplexity(train, self.parts["test"], self.inputs.size, order)

    @cached_property
    def _overlap(self) -> dict[str, float]:
        window, index = PASSAGE_TOKENS[self.options.unit], self.inputs.index
        separators = [index.get(symbol, -1) for symbol in (END[self.options.unit], " ")]
        trained, validated = (
            find_repeated_tokens(self.parts["test"], source, window, separators)
            for source in (self.parts["train"], self.parts["validate"][:MAX_VALIDATION_TOKENS])
        )
        return build_overlap_facts(trained.mean(), (validated & ~trained).mean()) if len(trained) else {}

    def facts(self) -> dict[str, float]:
        unknown_fraction = float((self.parts["test"] == 0).mean())
        return {"ngram_perplexity": self._ngram_perplexity, "unknown_share": unknown_fraction} | self._overlap


def _iter_lines(files: list[Path], options: Text.Options) -> Iterable[str]:
    if files:
        return (line for file in files for _, line in read_lines(file, options.encoding, options.blank_lines))
    return map(" ".join, map(NextWord.inputs.spell, NextWord.grammar.draw(1000, 50, stream("text")).inputs))


def _load_corpus(options: Text.Options) -> Corpus:
    """Return the tokenized splits of `options`, at four bytes per token."""
    token_ids: dict[str, int] = defaultdict(counter(1).__next__, {UNKNOWN: 0})

    def tokenize_files(files: list[Path]) -> np.ndarray:
        tokens = array("I")
        for line in _iter_lines(files, options):
            tokens.extend(map(token_ids.__getitem__, line.split() if options.unit == "word" else line))
            tokens.append(token_ids[END[options.unit]])
        return np.frombuffer(tokens, dtype=np.uint32)

    parts = options.split(tokenize_files, MIN_HELD_OUT, "tokens")
    if options.retest_file:
        parts["test"] = tokenize_files(options.files(options.retest_file))
        if (size := len(parts["test"])) < MIN_HELD_OUT:
            raise InputError(f"{options.retest_file}: too short to test on: {size} tokens (minimum {MIN_HELD_OUT}).")
    counts = np.zeros(len(token_ids), dtype=np.int64)
    for start in range(0, len(parts["train"]), CHUNK_TOKENS):
        counts += np.bincount(parts["train"][start : start + CHUNK_TOKENS], minlength=len(token_ids))
    # Training must contain <unk>, or its probability goes to zero. A preprocessed corpus already has it.
    min_count = options.min_count or (1 if counts[0] >= np.count_nonzero(counts == 1) else 2)
    known = counts >= min_count
    known[0] = True
    if known.sum() < 2:
        raise InputError(f"{options.path}: no token occurs {min_count} times. Lower task.min_count.")
    line_count = int(counts[end_token := token_ids[END[options.unit]]])
    known_count = int(counts[known].sum()) - line_count * int(known[end_token])
    remedy = "Words are split at spaces. For a text without spaces, set task.unit=char."
    require_known_tokens(options.path, known_count, len(parts["train"]) - line_count, remedy)
    renumbered = np.where(known, known.cumsum() - 1, 0)
    for part in parts.values():
        for start in range(0, len(part), CHUNK_TOKENS):
            part[start : start + CHUNK_TOKENS] = renumbered[part[start : start + CHUNK_TOKENS]]
    return Corpus(Symbols(compress(token_ids, known)), parts, set(compress(token_ids, ~known & (counts > 0))))
