"""The letters-in-words experiment of Elman (1990), Figure 6."""

from torch import Tensor

from rnnbench.data.task import Batch

from .grammar import Grammar, GrammarTask

LEXICON = "many years ago a boy and girl lived by the sea they played happily there"


class Letters(GrammarTask):
    """Predict each next letter of words from a lexicon of 15, written with no spaces.

    t h e s e a b o -> h e s e a b o y

    Words are sampled uniformly, with no sentence delimiter, so sentences of 4 to 9 words form one word sequence. The
    loss peaks at word starts: `loss_at_starts` and `loss_inside` report the two cases separately.
    """

    grammar = Grammar(
        [tuple(word) for word in LEXICON.split()], {letter: letter for letter in sorted(LEXICON) if letter != " "}
    )
    inputs = targets = grammar.symbols

    def measure(self, outputs: Tensor, batch: Batch) -> dict[str, Tensor]:
        assert batch.marks is not None
        losses = self.targets.loss(outputs, batch.targets)
        return {"loss_at_starts": losses[batch.marks], "loss_inside": losses[~batch.marks]}
