"""ListOps, of Nangia and Bowman (2018)."""

import random
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median
from typing import Literal

import torch

from rnnbench.data.spaces import Symbols
from rnnbench.data.streams import stream
from rnnbench.data.task import Batch, Task
from rnnbench.data.trees import from_brackets, from_gaps
from rnnbench.errors import InputError

from .files import FileOptions, loaded, read_lines
from .labelled import Example, in_batches, to_batch
from .nesting import DEEPEST, NESTING, arguments

OPERATORS: dict[str, Callable[[list[int]], int]] = {
    "[MIN": min,
    "[MAX": max,
    "[MED": lambda values: int(median(values)),
    "[SM": lambda values: sum(values) % 10,
}
NAMES, DIGITS = list(OPERATORS), Symbols(range(10))
TOKENS = Symbols([*range(10), *OPERATORS, "]"])


def sample_expression(max_length: int, uniform: Callable[[], float]) -> list[str]:
    """Return an expression of at most `max_length` tokens, by rejection sampling."""
    while True:
        tokens: list[str] = []
        remaining = [1]  # for each open list, how many arguments are still to come
        while (len(remaining) > 1 or remaining[0]) and len(tokens) <= max_length:
            if not remaining[-1]:
                remaining.pop()
                tokens.append("]")
                continue
            remaining[-1] -= 1
            if not tokens or (len(remaining) <= DEEPEST and uniform() < NESTING):
                remaining.append(2 + int(4 * uniform()))
                tokens.append(NAMES[int(4 * uniform())])
            else:
                tokens.append(DIGITS.names[int(10 * uniform())])
        if len(tokens) <= max_length:
            return tokens


def sample_exact_expression(length: int, uniform: Callable[[], float]) -> list[str]:
    """Return an expression from the distribution of `sample_expression`, conditioned on exactly `length` tokens."""
    sample_sizes = arguments(length)

    def sample_tokens(size: int, depth: int) -> list[str]:
        if size == 1:
            return [DIGITS.names[int(10 * uniform())]]
        inside = (token for part in sample_sizes(size, depth, uniform) for token in sample_tokens(part, depth + 1))
        return [NAMES[int(4 * uniform())], *inside, "]"]

    return sample_tokens(length, 1)


def evaluate_tokens(tokens: list[str]) -> Example:
    """Return `tokens` as an example with its value and tree. Raises ValueError unless they are one expression."""
    lists: list[tuple[int, list[int]]] = [(0, [])]  # where each open list starts, and its values so far
    gaps = []
    for position, token in enumerate(tokens):
        if token in OPERATORS:
            lists.append((position, []))
            continue
        if token != "]":
            value = int(token)
        elif len(lists) > 1 and lists[-1][1]:
            gaps.append(position - 1)
            position, values = lists.pop()
            value = OPERATORS[tokens[position]](values)
        else:
            raise ValueError("unexpected ']': no list is open, or the open list is empty")
        lists[-1][1].append(value)
        gaps.append(position - 1)
    if len(lists) > 1:
        raise ValueError(f"unclosed list: expected {len(lists) - 1} more ']'")
    if len(lists[0][1]) != 1:
        raise ValueError(f"expected one top-level expression, found {len(lists[0][1])}")
    return Example(tokens, str(lists[0][1][0]), from_gaps(gaps[:-1]))


class ListOps(Task):
    """The value of nested lists of digits: the minimum, the maximum, the median rounded down, or the sum modulo 10.

    [MAX 2 9 [MIN 4 7 ] 0 ] -> 9

    Validation and test examples have exactly as many tokens as the length. Training examples have at most that many,
    in the paper's proportions, so most are short. The given tree is left-branching within each list.
    """

    class Options(FileOptions):
        test_file: Path | None = None
        """Also score this file. Each line is a label, a tab, and the tokens, with round brackets that give the tree."""
        exact_length: Literal["test", "always", "never"] = "test"
        """Which examples have exactly the length, not at most: `test` is those of validation and testing."""

    revision = 2
    earlier_options = {1: {"exact_length": "never"}}
    inputs, targets = TOKENS, DIGITS
    answers = "one"
    has_trees = True
    recipe = {"lengths": 24, "batch": 64, "schedule": "cosine", "validate": {"samples": 1024}}

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self.test = loaded(_load_test_file, options) if options.test_file else None

    def refusal(self, length: int) -> str | None:
        return "the shortest list has 4 tokens" if length < 4 else None

    def ignored(self) -> dict[str, str]:
        return dict(self.options.ignored())

    def draw(self, count: int, length: int, generator: torch.Generator) -> Batch:
        return _sample_batch(count, length, generator, exact=self.options.exact_length != "never")

    def training_batch(self, count: int, length: int, seed: int, step: int) -> Batch:
        return _sample_batch(count, length, stream(seed, "train", step), exact=self.options.exact_length == "always")

    def read(self, text: str) -> Batch:
        tokens = TOKENS.spell(TOKENS.read(re.sub(r"[()]", " ", text).replace("]", " ] ").replace("[", " [")))
        return to_batch([evaluate_tokens(tokens)], TOKENS, DIGITS)

    def file(self, purpose: str, window: int) -> Iterator[Batch] | None:
        return in_batches(self.test, TOKENS, DIGITS) if self.test and purpose == "test" else None


def _sample_batch(count: int, length: int, generator: torch.Generator, exact: bool) -> Batch:
    uniform = random.Random(int(torch.randint(2**62, (), generator=generator))).random
    sample = sample_exact_expression if exact else sample_expression
    return to_batch([evaluate_tokens(sample(length, uniform)) for _ in range(count)], TOKENS, DIGITS)


def _load_test_file(options: ListOps.Options) -> list[Example]:
    examples = []
    for number, line in read_lines(options.test_file or Path(), options.encoding):
        label, *words = re.findall(r"[()\]]|[^\s()\]]+", line)
        try:
            if label not in DIGITS.index or not words:
                raise ValueError(f"expected a digit, a tab and an expression, got {line[:40]!r}")
            tokens, tree = from_brackets(words)
            if unknown := sorted(set(tokens) - set(TOKENS.names)):
                raise ValueError(f"'{unknown[0]}' is not one of {' '.join(TOKENS.names)}")
            default_tree = evaluate_tokens(tokens).tree
        except ValueError as error:
            raise InputError(f"{options.test_file}:{number}: {error}.") from None
        examples.append(Example(tokens, label, tree if "(" in words else default_tree))
    if not examples:
        raise InputError(f"{options.test_file} has no examples.")
    return examples
