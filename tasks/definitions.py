"""Hill et al. (2016), "Learning to understand phrases by embedding the dictionary"."""

import re
import unicodedata
from collections import Counter
from copy import copy
from itertools import groupby
from pathlib import Path

from pydantic import PositiveInt
from torch import Tensor

from rnnbench.data.metrics import Metric
from rnnbench.data.spaces import Symbols
from rnnbench.data.streams import derive_seed
from rnnbench.data.task import Batch, Task
from rnnbench.errors import InputError

from . import dictionaries
from .files import FileOptions, loaded
from .labelled import Example, LabelledFiles, require_known_tokens, vocabulary

MAX_HELD_OUT = 2000


class Definitions(LabelledFiles):
    """Read a definition, and predict the defined word: a reverse dictionary.

    a cat that fears a dog -> dogfearing-cat

    The model ranks the dictionary's words. The test split has held-out definitions of words from the training split;
    the scores named `seen_…` are on the training definitions.
    """

    class Options(FileOptions):
        path: Path | None = None
        """A file of words and definitions, or a WordNet directory. By default, a small synthetic dictionary."""
        words: PositiveInt | None = None
        """Keep only this many words, those with the most definitions. Training time grows with their number."""
        min_count: PositiveInt = 2
        """Tokens that occur fewer times than this in the training definitions become `<unk>`."""
        min_classes: PositiveInt = 2
        """The minimum number of words in the dictionary."""

    revision = 2
    earlier_options = {1: {"min_count": 1, "min_classes": 1}}
    metric = Metric("accuracy", higher_is_better=True)
    recipe = {"batch": 128, "steps": 1500, "schedule": "cosine", "validate": {"every": 250}}

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self.sets = loaded(_load_splits, options)
        tokens = (token for example in self.sets["train"] for token in example.tokens)
        self.inputs = vocabulary(tokens, options.min_count)
        self.targets = Symbols(sorted({example.label for example in self.sets["train"]}))
        self.require_classes(options.path, options.min_classes)
        remedy = "Definitions are split into words at spaces and punctuation: put spaces between a sequence's symbols."
        require_known_tokens(options.path, *self.token_counts, remedy)

    @classmethod
    def revision_for(cls, options: Options) -> int:
        """Return 1 for the default `options`, because the built-in dictionary has no rare token."""
        return cls.revision if options.path or options.words or options.min_count != 2 else 1

    def ignored(self) -> dict[str, str]:
        return {**super().ignored(), **self.options.ignored()}

    def measure(self, outputs: Tensor, batch: Batch) -> dict[str, Tensor]:
        scores = outputs[:, 0]
        ranks = (scores >= scores.gather(1, batch.targets)).sum(1)  # a tie counts against the right word
        return {"accuracy_at_10": ranks <= 10, "accuracy_at_100": ranks <= 100, "median_rank": ranks}

    def read(self, text: str) -> Batch:
        return self.unlabelled(tokenize_definition(text))

    def relatives(self) -> dict[str, Task]:
        seen = copy(self)
        seen.sets = {"test": self.sets["train"][:MAX_HELD_OUT]}
        return {"seen": seen}


def tokenize_definition(text: str) -> tuple[str, ...]:
    """Return the lowercase runs of letters, combining marks and digits in `text`, in any script."""
    if text.isascii():
        return tuple(re.findall("[a-z0-9]+", text.lower()))
    runs = groupby(text.lower(), lambda character: unicodedata.category(character)[0] in "LMN")
    return tuple("".join(run) for is_word, run in runs if is_word)


def _load_splits(options: Definitions.Options) -> dict[str, list[Example]]:
    path, entries = options.path, dictionaries.generate_synthetic()
    if path:
        entries = (dictionaries.read_wordnet if path.is_dir() else dictionaries.read_table)(path, options.encoding)
    pairs = sorted({(tokenize_definition(definition) or (definition,), word) for word, definition in entries})
    remaining = Counter(dict(Counter(word for _, word in pairs).most_common(options.words)))
    # Words that share a definition go to one set together, or the test would hold definitions that training saw.
    groups = groupby(pairs, lambda pair: pair[0])
    definitions = [(tokens, [word for _, word in group if word in remaining]) for tokens, group in groups]
    held_out_count = min(max(1, remaining.total() // 10), MAX_HELD_OUT)
    sets: dict[str, list[Example]] = {"test": [], "validate": [], "train": []}
    for tokens, words in sorted(definitions, key=lambda pair: derive_seed(*pair[0])):
        split = min(("test", "validate"), key=lambda name: len(sets[name]))
        if len(sets[split]) >= held_out_count or any(remaining[word] < 2 for word in words):
            split = "train"
        else:
            remaining.subtract(words)
        sets[split] += [Example(tokens, word) for word in words]
    if not sets["validate"]:
        raise InputError(f"{path}: the validation split is empty: too few words have 2 or more definitions.")
    return sets
