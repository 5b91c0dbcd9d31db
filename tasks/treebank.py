"""Classify the user's own parse trees, as in Socher et al. (2013)."""

import random
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from copy import copy
from functools import cache
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple

import torch
from pydantic import PositiveInt

from rnnbench.data.directories import get_file_version
from rnnbench.data.spaces import Symbols
from rnnbench.data.streams import stream
from rnnbench.data.task import Batch, Task
from rnnbench.data.trees import Tree, fixed_tree, spans, subtree
from rnnbench.errors import InputError

from .files import SplitOptions, list_data_files, loaded, read_lines
from .labelled import Example, LabelledFiles, require_known_tokens, to_batch, vocabulary
from .penn import ANNOTATION, read_tree, strip_annotations, tree_texts


class Phrase(NamedTuple):
    """A labelled node. Its words are copied lazily, because the phrases of a deep tree are quadratic in total."""

    tokens: Sequence[str]
    tree: Tree
    node: int
    label: str

    def to_example(self) -> Example:
        leaves, tree = subtree(self.tree, self.node)
        return Example(self.tokens[leaves], self.label, tree)


class Treebank(NamedTuple):
    sets: dict[str, list[Example]]
    words: Symbols
    labels: Symbols
    phrases: dict[str, list[Phrase]]
    """The phrases of the `train` and `test` splits, if `train_on` is `phrases`."""


class Trees(LabelledFiles):
    """Predict the root label of each of your own trees, which are in Penn's bracket form.

    (3 (2 It) (4 (2 works) (2 .))) -> 3

    The input is the words and the unlabelled tree. Unary nodes are collapsed, and wider nodes are binarized from the
    left. Validation and `accuracy` use the root labels, for every value of `train_on`.
    """

    class Options(SplitOptions):
        path: Path
        """The training file or directory. A split with no file is sampled from it: 5% to validate, and 5% to test."""
        train_on: Literal["roots", "nodes", "phrases"] = "roots"
        """`nodes` has a loss at every labelled node of a tree. `phrases` makes each an example, and suits any model."""
        vocabulary: Literal["train", "all"] = "train"
        """`all` keeps every word, the held-out parts' too, for a `model.embedding` that starts from word vectors."""
        min_count: PositiveInt = 2
        """Words that occur fewer times than this in the training split become `<unk>`."""
        normalize: bool = True
        """Drop traces, and take the label from below a `ROOT` or `TOP` wrapper, less its function tags."""
        drop_annotations: bool = True
        """With `normalize`, drop the historical corpora's `ID` and `CODE` nodes, and empty elements such as `*pro*`."""
        group_copies: bool = True
        """Keep trees that have the same words on one side of the split."""
        min_classes: PositiveInt = 2
        """The minimum number of distinct labels in the training split."""

        data_suffixes: ClassVar[frozenset[str]] = frozenset({".mrg", ".parse", ".tree", ".psd"})

    revision = 3
    earlier_options = {
        1: {"min_count": 1, "normalize": False, "group_copies": False, "min_classes": 1, "named_splits": False},
        2: {"named_splits": False, "drop_annotations": False},
    }
    has_trees = True

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self.sets, self.inputs, self.targets, self.phrases = loaded(_load_treebank, options)
        self.has_node_targets = options.train_on == "nodes"
        self.require_classes(options.path, options.min_classes)

    @classmethod
    def revision_for(cls, options: Options) -> int:
        """Return revision 3 if `options` has named splits or annotated files, and otherwise revision 2."""
        paths = [path for path in (options.path, options.validate_file, options.test_file) if path and path.exists()]
        has_annotations = _drops_annotations(options) and any(
            _has_annotations(file, options.encoding, get_file_version(file))
            for path in paths
            for file in list_data_files(path)
        )
        return cls.revision if has_annotations or options.find_named_splits() else 2

    def training_batch(self, count: int, length: int, seed: int, step: int) -> Batch:
        """Sample phrases if `train_on` is `phrases`. `draw` samples whole trees, for the input-blind baseline."""
        require_known_tokens(self.options.path, *self.token_counts, "Use more trees, or set task.vocabulary=all.")
        if not self.phrases:
            return super().training_batch(count, length, seed, step)
        phrases = self.phrases["train"]
        indices = torch.randint(len(phrases), (count,), generator=stream(seed, "train", step)).tolist()
        return to_batch([phrases[index].to_example() for index in indices], self.inputs, self.targets)

    def relatives(self) -> dict[str, Task]:
        if not self.phrases:
            return {}
        nodes = copy(self)
        nodes.sets = {"test": [phrase.to_example() for phrase in self.phrases["test"]]}
        return {"node": nodes}

    def ignored(self) -> dict[str, str]:
        keeps_all = self.options.vocabulary == "all"
        return super().ignored() | ({"task.min_count": "vocabulary=all keeps every word"} if keeps_all else {})

    @classmethod
    def retest_options(cls, trained: Mapping[str, Any], options: Options) -> dict[str, Any]:
        return options.same_split(trained)

    def read(self, text: str) -> Batch:
        """Parse `text` as a tree, ignoring its labels, or as words, which get a left-branching tree."""
        if text.lstrip().startswith("("):
            text = strip_annotations(text) or text if _drops_annotations(self.options) else text
            example = read_tree(text, self.options.normalize)
            return self.unlabelled(example.tokens, example.tree)
        return self.unlabelled(text.split(), fixed_tree("left", max(1, len(text.split()))))


def _drops_annotations(options: Trees.Options) -> bool:
    return options.normalize and options.drop_annotations


@cache
def _has_annotations(file: Path, encoding: str, version: tuple[int, ...]) -> bool:
    """Return whether `file` has historical-corpus annotations. `version` is only a cache key."""
    return bool(ANNOTATION.search(file.read_text(encoding, errors="replace")))


def _read_trees(files: list[Path], options: Trees.Options) -> list[Example]:
    examples = []
    for file in files:
        for number, text in tree_texts(read_lines(file, options.encoding)):
            if _drops_annotations(options) and not (text := strip_annotations(text)):
                continue
            try:
                examples.append(read_tree(text, options.normalize, with_nodes=options.train_on != "roots"))
            except ValueError as error:
                raise InputError(f"{file}:{number}: {error}.") from None
    return examples


def _drop_seen(examples: Iterable[Example], seen: Iterable[Sequence[str]]) -> list[Example]:
    sentences = set(map(tuple, seen))
    return [example for example in examples if tuple(example.tokens) not in sentences]


def _find_shared_phrases(examples: list[Example], others: list[Example]) -> list[dict[int, tuple[str, ...]]]:
    """Return, for each of `examples`, the words of each labelled node that equals a sentence of `others`."""
    sentences = {tuple(other.tokens) for other in others}
    signatures = {(words[0], words[-1], len(words)) for words in sentences}  # so that few phrases need be copied

    def iter_matches(example: Example) -> Iterator[tuple[int, tuple[str, ...]]]:
        tokens, labels = tuple(example.tokens), example.node_labels or {}
        for node, (start, stop) in enumerate(spans(example.tree) if example.tree and labels else ()):
            may_match = node in labels and (tokens[start], tokens[stop - 1], stop - start) in signatures
            if may_match and tokens[start:stop] in sentences:
                yield node, tokens[start:stop]

    return [dict(iter_matches(example)) for example in examples]


def _remove_leakage(examples: list[Example], held_out: list[Example]) -> list[Example]:
    """Return `examples` without the trees and node labels that reveal the label of a `held_out` tree."""
    examples = _drop_seen(examples, (example.tokens for example in held_out))
    for example, leaked_nodes in zip(examples, _find_shared_phrases(examples, held_out), strict=True):
        for node in leaked_nodes:
            (example.node_labels or {}).pop(node)
    return examples


def _split_trees(options: Trees.Options) -> dict[str, list[Example]]:
    def read_groups(files: list[Path]) -> list[list[Example]]:
        copies = defaultdict(list)
        for index, example in enumerate(_read_trees(files, options)):
            copies[tuple(example.tokens) if options.group_copies else index].append(example)
        groups = list(copies.values())
        random.Random(0).shuffle(groups)  # or a file that is sorted by label would hold out only its last one
        return groups

    parts = options.split(read_groups, 1, "different trees", least_cut=1)
    sets = {split: [example for group in groups for example in group] for split, groups in parts.items()}
    if options.group_copies:
        # The files to validate and test on are not filtered, so that scores are comparable with published ones.
        sets["train"] = _remove_leakage(sets["train"], sets["validate"] + sets["test"])
        if not sets["train"]:
            raise InputError(f"{options.path}: the training split is empty: every tree is also in a held-out split.")
    return sets


def _collect_labels(examples: Iterable[Example]) -> set[str]:
    return {label for example in examples for label in (example.label, *(example.node_labels or {}).values())}


def _load_retest_split(path: Path, options: Trees.Options, trained: list[Example], labels: Symbols) -> list[Example]:
    examples = _read_trees(options.files(path), options)
    if options.group_copies:
        seen = [words for phrases in _find_shared_phrases(trained, examples) for words in phrases.values()]
        examples = _drop_seen(examples, [*seen, *(example.tokens for example in trained)])
    if not examples:
        raise InputError(f"{path} has no held-out tree: all of its trees occur in the training split.")
    if unknown := sorted(_collect_labels(examples) - set(labels.names)):
        raise InputError(f"{path} has the label '{unknown[0]}', which is not among the trained model's classes.")
    return examples


def _list_phrases(examples: list[Example]) -> list[Phrase]:
    return [
        Phrase(tokens, tree, node, label)
        for tokens, _, tree, labels in examples
        if tree and labels
        for node, label in labels.items()
    ]


def _load_treebank(options: Trees.Options) -> Treebank:
    sets = _split_trees(options)
    if options.train_on != "roots" and all(len(example.node_labels or {}) == 1 for example in sets["train"]):
        raise InputError(f"{options.path}: only the roots have labels, so task.train_on cannot be {options.train_on}.")
    all_examples = [example for examples in sets.values() for example in examples]
    counted, min_count = (all_examples, 1) if options.vocabulary == "all" else (sets["train"], options.min_count)
    words = vocabulary((token for example in counted for token in example.tokens), min_count)
    labels = Symbols(sorted(_collect_labels(all_examples)))
    if options.retest_file:
        sets["test"] = _load_retest_split(options.retest_file, options, sets["train"], labels)
    if options.train_on != "phrases":
        return Treebank(sets, words, labels, {})
    roots = {split: [example._replace(node_labels=None) for example in sets[split]] for split in sets}
    return Treebank(roots, words, labels, {split: _list_phrases(sets[split]) for split in ("train", "test")})
