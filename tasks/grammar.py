"""Unsegmented sentences from a template grammar: sampling, and the Bayes-optimal perplexity."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from fractions import Fraction
from functools import cached_property

import numpy as np
import torch

from rnnbench.data.metrics import PERPLEXITY
from rnnbench.data.spaces import Symbols
from rnnbench.data.task import Batch, Task

Template = tuple[str, ...]
Belief = frozenset[tuple[Template, Fraction]]
"""The probability of each remaining suffix of the current sentence. The empty suffix means a new sentence."""


class Grammar:
    """A sentence is a uniformly sampled template, with a uniformly sampled symbol of each position's class."""

    def __init__(self, templates: Sequence[Template], classes: Mapping[str, Sequence[str]]) -> None:
        self.templates, self.classes = templates, classes
        self.symbols = Symbols(dict.fromkeys(symbol for members in classes.values() for symbol in members))
        # Each template's class at each position (-1 past its end), and each class's symbols, repeated to one width so
        # that a uniform column is a uniform symbol.
        size, width = max(map(len, templates)), math.lcm(*map(len, classes.values()))
        self._class_ids = torch.tensor([[*map(list(classes).index, t)] + [-1] * (size - len(t)) for t in templates])
        self._members = torch.tensor([[self.symbols.index[s] for s in m] * (width // len(m)) for m in classes.values()])

    def draw(self, count: int, length: int, generator: torch.Generator) -> Batch:
        """Sample `count` sequences of `length`. `marks` flags the targets that begin a sentence."""
        sentence_count = length // min(map(len, self.templates)) + 1
        sampled = torch.randint(len(self.templates), (count, sentence_count), generator=generator)
        symbols = torch.randint(self._members.shape[1], (count, length + 1), generator=generator)  # first, as columns
        starts = torch.empty(count, length + 1, dtype=torch.bool)
        size = max(1, 2**18 // length)  # a few rows at a time, since sorting holds several copies
        for templates, columns, marks in zip(sampled.split(size), symbols.split(size), starts.split(size), strict=True):
            classes = self._class_ids[templates].flatten(1)
            positions = (classes < 0).argsort(dim=1, stable=True)[:, : length + 1]
            columns.copy_(self._members[classes.gather(1, positions), columns])
            marks.copy_(positions % self._class_ids.shape[1] == 0)
        return Batch(symbols[:, :-1], symbols[:, 1:], marks=starts[:, 1:])

    def floor(self, length: int) -> float:
        """Return the Bayes-optimal perplexity at `length`, from the expected entropy of the belief at each step."""
        transitions, entropy = self._belief_chain
        distribution, total = transitions[0], 0.0  # the first symbol is given, not predicted
        for _ in range(length):
            total += distribution @ entropy
            distribution = distribution @ transitions
        return math.exp(total / length)

    def _predict_symbols(self, belief: Belief) -> list[tuple[Fraction, Belief]]:
        """Return the probability and the exact posterior belief of each possible next symbol, given `belief`."""
        joint: dict[str, dict[Template, Fraction]] = defaultdict(lambda: defaultdict(Fraction))
        for rest, probability in belief:
            suffixes = [rest] if rest else self.templates
            for suffix in suffixes:
                for symbol in self.classes[suffix[0]]:
                    joint[symbol][suffix[1:]] += probability / len(suffixes) / len(self.classes[suffix[0]])
        totals = [(sum(rests.values(), Fraction()), rests) for _, rests in sorted(joint.items())]
        return [(total, frozenset((rest, p / total) for rest, p in rests.items())) for total, rests in totals]

    @cached_property
    def _belief_chain(self) -> tuple[np.ndarray, np.ndarray]:
        """The transition matrix between the finitely many beliefs, and each belief's next-symbol entropy."""
        beliefs: list[Belief] = [frozenset({((), Fraction(1))})]
        edges = []
        for source, belief in enumerate(beliefs):  # the list grows as new beliefs are discovered
            for probability, posterior in self._predict_symbols(belief):
                if posterior not in beliefs:
                    beliefs.append(posterior)
                edges.append((source, beliefs.index(posterior), float(probability)))
        transitions, entropy = np.zeros((len(beliefs), len(beliefs))), np.zeros(len(beliefs))
        for source, target, p in edges:
            transitions[source, target] += p
            entropy[source] -= p * math.log(p)
        return transitions, entropy


class GrammarTask(Task):
    grammar: Grammar
    answers = "steps"
    forecast = True
    metric = PERPLEXITY
    recipe = {"lengths": 32, "steps": 1500, "schedule": "cosine"}

    def draw(self, count: int, length: int, generator: torch.Generator) -> Batch:
        return self.grammar.draw(count, length, generator)

    def floor(self, length: int) -> float:
        return self.grammar.floor(length)
