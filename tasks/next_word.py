"""The sentence grammar of Elman (1990), "Finding structure in time"."""

from .grammar import Grammar, GrammarTask

CLASSES = {
    "HUM": ["man", "woman", "boy", "girl"],
    "ANIM": ["cat", "dog", "mouse"],
    "INANIM": ["book", "rock", "car"],
    "AGRESS": ["dragon", "monster", "lion"],
    "FRAG": ["glass", "plate"],
    "FOOD": ["cookie", "bread", "sandwich"],
    "INTRAN": ["think", "sleep", "exist"],
    "TRAN": ["see", "chase", "like"],
    "AGPAT": ["move", "break"],
    "PERCEPT": ["smell", "see"],
    "DESTROY": ["break", "smash"],
    "EAT": ["eat"],
}
CONTINUATIONS = {
    "HUM": ["EAT FOOD", "PERCEPT INANIM", "DESTROY FRAG", "INTRAN", "TRAN HUM", "AGPAT INANIM", "AGPAT"],
    "ANIM": ["EAT FOOD", "TRAN ANIM", "AGPAT INANIM", "AGPAT"],
    "INANIM": ["AGPAT"],
    "AGRESS": ["DESTROY FRAG", "EAT HUM", "EAT ANIM", "EAT FOOD"],
}
TEMPLATES = [(subject, *rest.split()) for subject, rests in CONTINUATIONS.items() for rest in rests]


class NextWord(GrammarTask):
    """Predict each next word in a sequence of short sentences with no delimiters.

    woman smash plate cat move -> smash plate cat move man

    The grammar is stochastic, so the optimal perplexity exceeds 1. This floor is computed from the grammar for each
    length, and tends to 7.02 on a long sequence.
    """

    grammar = Grammar(TEMPLATES, CLASSES)
    inputs = targets = grammar.symbols
