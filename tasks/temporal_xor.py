"""The first experiment of Elman (1990)."""

from .grammar import Grammar, GrammarTask


class TemporalXOR(GrammarTask):
    """Predict each next bit of a sequence of two random bits, then their XOR, and so on.

    1 0 1 0 0 0 1 -> 0 1 0 0 0 1 1

    Only every third bit is predictable, so the floor tends to 2/3 bits per step: a perplexity of 1.587.
    """

    grammar = Grammar([tuple(bits) for bits in ("000", "011", "101", "110")], {"0": "0", "1": "1"})
    inputs = targets = grammar.symbols
    recipe = {**GrammarTask.recipe, "lengths": 30}
