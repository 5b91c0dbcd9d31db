"""Classification, regression, tagging and transduction on the user's own labelled sequences."""

import unicodedata
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from copy import copy
from hashlib import blake2b
from itertools import pairwise, takewhile
from operator import eq
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np
import torch
from pydantic import PositiveInt
from torch import Tensor

from rnnbench.data.metrics import ACCURACY, PERPLEXITY, Metric
from rnnbench.data.spaces import Bits, Fields, Reals, Space, Symbols
from rnnbench.data.task import Batch, Task
from rnnbench.errors import InputError

from .files import SplitOptions, build_overlap_facts, loaded
from .labelled import BATCH_TOKENS, require_known_tokens, vocabulary
from .sequence_files import ColumnOptions, Records
from .sequence_values import ColumnParser, Ragged

Answers = Literal["one", "sequence", "steps"]
MAX_VALIDATION_EXAMPLES = 2048
MAX_EXACT_LENGTHS = 8
"""Up to this many distinct test lengths are scored one by one. More are scored in quartiles."""
MAX_FIELD_SYMBOLS = 256
ALIGNMENT_EXAMPLES = 2000
MIN_SHARED_STEPS = 20


class StandardizedReals(Reals):
    """Real numbers in their own units, which the network reads and predicts in standard deviations from `mean`."""

    def __init__(self, mean: np.ndarray, std: np.ndarray) -> None:
        super().__init__(len(mean) if mean.ndim else None, tolerance=0.02 * float(std.mean()))
        self.mean, self.std = (torch.tensor(values, dtype=torch.float32) for values in (mean, std))

    def encode(self, values: Tensor) -> Tensor:
        return super().encode((values - self.mean.to(values.device)) / self.std.to(values.device))

    def decode(self, outputs: Tensor) -> Tensor:
        return super().decode(outputs) * self.std.to(outputs.device) + self.mean.to(outputs.device)

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return (outputs - self.encode(targets)).abs().mean(-1)


class Encoded(NamedTuple):
    """The inputs or the targets of all examples, and their space."""

    ragged: Ragged
    space: Space
    table: np.ndarray | None = None
    """For symbols, the value in `space` of each of `ragged.names`."""

    def build_tensors(self, indices: np.ndarray) -> tuple[Tensor, Tensor | None]:
        """Return the zero-padded sequences `indices`, and their lengths unless all are equal."""
        values, lengths = self.ragged.pad_sequences(indices)
        values = values if self.table is None else self.table[values]
        values[np.arange(values.shape[1]) >= lengths[:, None]] = 0
        return torch.from_numpy(values), None if lengths.min() == lengths.max() else torch.from_numpy(lengths)


class Dataset(NamedTuple):
    inputs: Encoded
    targets: Encoded
    splits: dict[str, np.ndarray]
    """The indices of the `train`, `validate` and `test` examples."""
    answers: Answers
    forecast: bool
    facts: dict[str, float]


class Sequences(Task):
    """Predict the class, number or sequence that your own file gives for each sequence.

    KWKLFKKIGIGAVL -> 1

    The file is a table, JSON lines, or UCR series. The test split is scored as a whole, and by input length.
    """

    class Options(ColumnOptions, SplitOptions):
        path: Path
        """The training file or directory. A split with no file is sampled from it: 15%, falling to 5% of large data."""
        input_type: Literal["auto", "chars", "words", "numbers"] = "auto"
        """What a step of the input is. `words` are split at spaces."""
        target_type: Literal["auto", "class", "chars", "words", "numbers"] = "auto"
        """One class, or steps as in `input_type`. `numbers` are scored by `mae`."""
        answers: Literal["auto", "sequence", "steps"] = "auto"
        """Whether a sequence of targets follows the input, or has one target at each of the input's `steps`."""
        decimal_comma: bool | None = None
        """Whether `0,5` is one number, or two steps. It is required only if the file is ambiguous."""
        max_train_length: PositiveInt | None = None
        """Train only on inputs of at most this many steps. Longer ones join the test split, unless it is given."""
        min_count: PositiveInt = 2
        """Input symbols that occur fewer times than this in the training split become `<unk>`."""

        data_suffixes: ClassVar[frozenset[str]] = frozenset({".csv", ".tsv", ".jsonl", ".ndjson"})

    length_unit = "input steps, upper end of each range"
    any_length = False

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self.dataset: Dataset = loaded(_load_dataset, options)
        inputs, targets, self.splits, self.answers, self.forecast, facts = self.dataset
        self.test_facts: dict[str, float] = facts
        self.inputs, self.targets, self.lengths = inputs.space, targets.space, inputs.ragged.get_lengths()
        # The units are the user's, so no error counts as solved.
        is_real = isinstance(self.targets, Reals)
        self.metric = Metric("mae", higher_is_better=False) if is_real else PERPLEXITY if self.forecast else ACCURACY

    @classmethod
    def retest_options(cls, trained: Mapping[str, Any], options: Options) -> dict[str, Any]:
        for key in ("input_column", "input_type", "split_column", "max_train_length"):
            if trained.get(key) != getattr(options, key):
                raise InputError(f"task.{key} cannot change after training, since it determines the splits.")
        return options.same_split(trained)

    def ignored(self) -> dict[str, str]:
        return super().ignored() | {
            "train.lengths": "its examples have fixed lengths; task.max_train_length limits them"
        }

    def _build_batch(self, indices: np.ndarray) -> Batch:
        inputs, lengths = self.dataset.inputs.build_tensors(indices)
        targets, target_lengths = self.dataset.targets.build_tensors(indices)
        return Batch(inputs, targets, lengths, None if self.answers == "steps" else target_lengths)

    def draw(self, count: int, length: int, generator: torch.Generator) -> Batch:
        train = self.splits["train"]
        return self._build_batch(train[torch.randint(len(train), (count,), generator=generator).numpy()])

    def file(self, purpose: str, window: int) -> Iterator[Batch]:
        indices = self.splits[purpose]
        ordered, start = indices[np.argsort(-self.lengths[indices], kind="stable")], 0
        while start < len(ordered):
            size = min(max(1, BATCH_TOKENS // self.lengths[ordered[start]]), 256)
            yield self._build_batch(ordered[start : start + size])
            start += size

    def facts(self) -> dict[str, float]:
        return self.test_facts

    def get_length_ranges(self) -> dict[str, tuple[int, int]]:
        lengths = {"trained": self.lengths[self.splits["train"]], "validated": self.lengths[self.splits["validate"]]}
        return {exposure: (int(values.min()), int(values.max())) for exposure, values in lengths.items()}

    def partition_by_length(self) -> dict[int, Task]:
        """Return the test split in ranges of length, each of which has one `exposure`."""
        test, subsets = self.splits["test"], dict[int, Task]()
        (_, trained), (_, validated) = self.get_length_ranges().values()
        lengths, edges = self.lengths[test], {0, trained, max(trained, validated)}
        for low, high in pairwise([0, trained, np.inf]):
            selected = lengths[(low < lengths) & (lengths <= high)]
            if len(distinct := np.unique(selected)) > MAX_EXACT_LENGTHS:
                distinct = np.quantile(selected, [0.25, 0.5, 0.75, 1], method="lower")
            edges.update(distinct.tolist())
        for low, high in pairwise(sorted(edges)):
            if len(indices := test[(low < lengths) & (lengths <= high)]):
                subset = subsets[int(self.lengths[indices].max())] = copy(self)
                subset.splits, subset.test_facts = self.splits | {"test": indices}, {}
        return subsets if len(subsets) > 1 else {}

    def read(self, text: str) -> Batch | Tensor:
        """Parse `text`. The number of answers is in proportion to that of the training example nearest in length."""
        (ragged, space, table), text = self.dataset.inputs, unicodedata.normalize("NFC", text).strip()
        steps = list(text) if ragged.is_chars else text.split()
        if ragged.is_chars and " " not in (ragged.names or ()):
            steps = [step for step in steps if step != " "]  # as `sample` prints them
        if not steps:
            raise ValueError("the input is empty")
        indices = {name: index for index, name in enumerate(ragged.names or ())}
        rows = [table[indices[s]].tolist() if table is not None and s in indices else space.read_step(s) for s in steps]
        if self.answers != "sequence":
            return torch.tensor([rows])
        nearest = self.splits["train"][np.abs(self.lengths[self.splits["train"]] - len(steps)).argmin()]
        answer_count = len(self.dataset.targets.ragged.get_sequence(nearest)) * len(steps) / self.lengths[nearest]
        return Batch(torch.tensor([rows]), torch.full((1, max(1, round(answer_count)), *self.targets.shape), -1))


def _hash_inputs(inputs: Ragged) -> np.ndarray:
    """Return a 64-bit digest of each input. Inputs that differ only in letter case are copies."""
    folded = {name.casefold(): index for index, name in enumerate(inputs.names or ())}
    # With fewer symbols, case is probably the distinction that the task is about, as in a language of `a` and `A`.
    is_folded = 4 <= len(folded) < len(inputs.names or ())
    table = np.array([folded[name.casefold()] for name in inputs.names or ()], dtype=np.uint32)
    sequences = (inputs.values[start:stop] for start, stop in pairwise(inputs.offsets.tolist()))
    digests = (blake2b((table[values] if is_folded else values).data, digest_size=8).digest() for values in sequences)
    return np.frombuffer(b"".join(digests), dtype=np.uint64)


def _split_examples(
    assigned: np.ndarray, keys: np.ndarray, lengths: np.ndarray, options: Sequences.Options
) -> dict[str, np.ndarray]:
    """Return the indices of each split. Examples with equal `keys` are copies, which training shares with no split."""
    splits = {name: np.flatnonzero(assigned == name) for name in ("validate", "test")}
    is_available = (assigned == "train") & ~np.isin(keys, keys[np.concatenate(list(splits.values()))])
    is_long = lengths > (options.max_train_length or np.inf)
    pool = np.flatnonzero(is_available & ~is_long)
    _, first_indices, groups = np.unique(keys[pool], return_index=True, return_inverse=True)
    group_count, missing = len(first_indices), [name for name in ("test", "validate") if not len(splits[name])]
    if group_count <= len(missing):
        limit = f" within task.max_train_length={options.max_train_length}" if options.max_train_length else ""
        raise InputError(
            f"{options.path}: too short to train on: {group_count} different inputs{limit} that are not held out; "
            f"expected at least {len(missing) + 1}."
        )
    generator = np.random.RandomState(0)  # its stream is frozen across NumPy's releases
    ranks = generator.permutation(group_count)[first_indices.argsort().argsort()][groups]
    size = max(1, group_count // 20, min(group_count * 15 // 100, 500))
    held_out_count = 0
    for name in missing:
        start = held_out_count
        held_out_count += min(size, MAX_VALIDATION_EXAMPLES) if name == "validate" else size
        splits[name] = pool[(start <= ranks) & (ranks < held_out_count)]
    if "test" in missing:
        splits["test"] = np.concatenate([splits["test"], np.flatnonzero(is_available & is_long)])
    splits["validate"] = generator.permutation(splits["validate"])[:MAX_VALIDATION_EXAMPLES]
    return splits | {"train": pool[ranks >= held_out_count]}


def _count_symbols(ragged: Ragged, indices: np.ndarray) -> Counter[str]:
    """Return the count of each symbol that occurs in the sequences `indices`."""
    names = ragged.names or []
    counts = np.sum([np.bincount(chunk, minlength=len(names)) for chunk in ragged.iter_chunks(indices)], axis=0)
    return +Counter(dict(zip(names, counts.tolist(), strict=True)))


def _index_symbols(ragged: Ragged, symbols: Symbols) -> Encoded:
    return Encoded(ragged, symbols, np.array([symbols.index.get(name, 0) for name in ragged.names or ()]))


def _encode_numbers(ragged: Ragged, train: np.ndarray) -> Encoded:
    """Return vectors of 0 and 1 as bits, and other numbers standardized by the examples `train` alone.

    Numbers that are already of order one are left as they are, so that they train as a generated task's do.
    """
    if ragged.values.ndim > 1 and all(np.isin(chunk, (0, 1)).all() for chunk in ragged.iter_chunks(train)):
        return Encoded(ragged, Bits(ragged.values.shape[1]))
    step_count = ragged.get_lengths()[train].sum()
    mean = sum(chunk.sum(0, dtype=np.float64) for chunk in ragged.iter_chunks(train)) / step_count
    squares = sum(np.square(chunk.astype(np.float64) - mean).sum(0) for chunk in ragged.iter_chunks(train))
    std = np.sqrt(squares / step_count)
    if np.all((std >= 0.02) & (std <= 3) & (np.abs(mean) <= 5 * std)):
        return Encoded(ragged, Reals(*ragged.values.shape[1:]))
    return Encoded(ragged, StandardizedReals(np.asarray(mean), np.where(std, std, 1)))


def _encode_inputs(ragged: Ragged, train: np.ndarray, options: Sequences.Options) -> Encoded:
    if ragged.names is None:
        return _encode_numbers(ragged, train)
    counts = _count_symbols(ragged, train)
    if len(colon_counts := {name.count(":") for name in counts}) == 1 and (last := colon_counts.pop()):
        columns = zip(*(name.split(":") for name in counts), strict=True)  # such as `key:value`
        space = Fields(*(vocabulary(column, 1) for column in columns))
        if space.size <= MAX_FIELD_SYMBOLS:
            parts = ((name + ":" * last).split(":") for name in ragged.names)
            table = [[field.index.get(part, 0) for field, part in zip(space.fields, p, strict=False)] for p in parts]
            return Encoded(ragged, space, np.array(table))
    symbols = vocabulary(counts, options.min_count)
    known_count = sum(counts[name] for name in symbols.names)
    require_known_tokens(options.path, known_count, counts.total(), "Set task.input_type to chars or numbers.")
    return _index_symbols(ragged, symbols)


def _encode_targets(ragged: Ragged, splits: dict[str, np.ndarray], options: Sequences.Options) -> Encoded:
    if ragged.names is None:
        return _encode_numbers(ragged, splits["train"])
    counts = {name: _count_symbols(ragged, indices) for name, indices in splits.items()}
    if len(counts["train"]) < 2:
        raise InputError(f"{options.path}: the training split has only one class, '{min(counts['train']):.30}'.")
    for name, split_counts in counts.items():
        if split_counts.total() > 5 and not split_counts.keys() & counts["train"].keys():
            raise InputError(
                f"{options.path}: no target of the {name} split, such as '{min(split_counts):.30}', occurs in the "
                f"training split, which has '{min(counts['train']):.30}'."
            )
    return _index_symbols(ragged, Symbols(sorted(set().union(*counts.values()))))


def _count_shared_steps(first: Sequence[str], second: Sequence[str]) -> int:
    return sum(takewhile(bool, map(eq, first, second)))


def _infer_answers(
    inputs: Ragged, targets: Ragged, train: np.ndarray, options: Sequences.Options
) -> tuple[Answers, bool]:
    """Return where the answers go, and whether each is the next input."""
    is_aligned = inputs.get_lengths() == targets.get_lengths()
    if options.answers == "auto" and targets.get_lengths().max() == 1:
        return "one", False
    if options.answers == "sequence" or (options.answers == "auto" and not is_aligned.all()):
        return "sequence", False

    def decode_steps(ragged: Ragged, index: int) -> list[str]:
        steps = ragged.get_sequence(index)[:1000].tolist()
        return [ragged.names[step] if ragged.names else str(step) for step in steps]

    indices = train[:: max(1, len(train) // ALIGNMENT_EXAMPLES)]
    pairs = sorted({(tuple(decode_steps(inputs, i)), tuple(decode_steps(targets, i))) for i in indices})
    if any(len(source) > 1 for source, _ in pairs) and all(source[1:] == target[:-1] for source, target in pairs):
        return "steps", True
    if options.answers == "steps":
        return "steps", False
    if all(len(source) == 1000 or sorted(source) == sorted(target) for source, target in pairs):
        return "sequence", False  # a copy or a permutation of the input
    shared_lengths = np.array([list(map(_count_shared_steps, *neighbours)) for neighbours in pairwise(pairs)])
    if shared_lengths.size and shared_lengths[:, 0].sum() >= MIN_SHARED_STEPS and np.diff(shared_lengths).min() >= 0:
        return "steps", False  # inputs with a common prefix have targets with a common prefix
    raise InputError(
        f"{options.path}: every target is as long as its input, which is ambiguous. Set task.answers=steps for a "
        "target at each input step, as in tagging, or task.answers=sequence for targets that follow the whole input."
    )


def _load_dataset(options: Sequences.Options) -> Dataset:
    records = Records(options)
    for split, files in options.list_split_files().items():
        for file in files:
            records.read_file(file, split)
    count = len(records.splits)
    for file in options.files(options.retest_file) if options.retest_file else ():
        records.read_file(file, "retest")
    inputs = ColumnParser(records.inputs, count, options.decimal_comma).parse_sequences(options.input_type)
    keys = _hash_inputs(inputs)
    target_parser = ColumnParser(records.targets, count, options.decimal_comma)
    targets = target_parser.parse_targets(options.target_type, len(np.unique(keys[:count])))
    lengths, target_lengths = inputs.get_lengths(), targets.get_lengths()
    assigned = np.array(records.splits, dtype=object)
    splits = _split_examples(assigned, keys, lengths, options)
    train = splits["train"]
    answers, forecast = _infer_answers(inputs.truncate(count), targets.truncate(count), train, options)
    if answers != "sequence" and (is_invalid := target_lengths != (lengths if answers == "steps" else 1)).any():
        index = int(is_invalid.argmax())
        message = (
            f"the target has {target_lengths[index]} steps; expected {lengths[index] if answers == 'steps' else 1}"
        )
        raise records.targets.build_error(index, f"{message}, since task.answers is {answers}.")
    encoded_inputs = _encode_inputs(inputs, train, options)
    if forecast and isinstance(encoded_inputs.space, Symbols):
        encoded_targets = _index_symbols(targets, encoded_inputs.space)
    else:
        encoded_targets = _encode_targets(targets, splits, options)
    if options.retest_file:
        splits["test"] = np.flatnonzero((assigned == "retest") & ~np.isin(keys, keys[train]))
        if not len(splits["test"]):
            raise InputError(f"{options.retest_file} has no held-out example: all occur in the training split.")
        classes = encoded_targets.space.names if isinstance(encoded_targets.space, Symbols) and not forecast else ()
        if classes and (unknown := _count_symbols(targets, splits["test"]).keys() - set(classes)):
            raise InputError(f"{options.retest_file} has the target '{min(unknown)}', which is not a trained class.")
    facts = build_overlap_facts(0, np.isin(keys[splits["test"]], keys[splits["validate"]]).mean())
    if isinstance(symbols := encoded_inputs.space, Symbols):
        counts = _count_symbols(inputs, splits["test"])
        facts["unknown_share"] = sum(n for name, n in counts.items() if not symbols.index.get(name)) / counts.total()
    return Dataset(encoded_inputs, encoded_targets, splits, answers, forecast, facts)
