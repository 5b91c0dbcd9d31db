"""Toy languages, for the shared encoders and decoders of section 2.2 of Solberg's note."""

from copy import copy
from string import ascii_lowercase

import torch
from pydantic import Field
from torch import Tensor

from rnnbench import options
from rnnbench.data.spaces import Symbols
from rnnbench.data.task import Batch, Task


def get_word_order(language: int, length: int) -> Tensor:
    """Return the concept index at each position: rotated by `language // 2`, and reversed if `language` is odd."""
    order = torch.arange(length).roll(language // 2)
    return order.flip(0) if language % 2 else order


class Translation(Task):
    """Translate between toy languages, each with its own words and its own word order.

    a3 a0 a7 -> b7 b0 b3

    A sentence encodes a sequence of concepts. The answers' steps are marked with the target language. Training never
    translates from `a` into `b`: the scores named `held_out_…` are for that direction. For `predict`, end the
    input with the target language, as in `a3 a0 > c`.
    """

    class Options(options.Options):
        languages: int = Field(default=4, ge=3, le=26)
        """The number of languages."""
        concepts: int = Field(default=10, ge=2, le=10_000)
        """The number of words in each language."""

    recipe = {"lengths": "2..5", "batch": 96, "schedule": "cosine"}
    answer_cue = "target_language"

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self.languages, languages = options.languages, range(options.languages)
        words = (
            f"{ascii_lowercase[language]}{concept}" for language in languages for concept in range(options.concepts)
        )
        self.inputs = self.targets = Symbols(words)
        names = Symbols(ascii_lowercase[: options.languages])
        self.extra_inputs = {"source_language": names, "target_language": names}
        self.directions = torch.tensor([(a, b) for a in languages for b in languages if a != b and (a, b) != (0, 1)])

    def draw(self, count: int, length: int, generator: torch.Generator) -> Batch:
        meanings = torch.randint(self.options.concepts, (count, length), generator=generator)
        directions = self.directions[torch.randint(len(self.directions), (count,), generator=generator)]
        return self._build_batch(meanings, directions)

    def _build_batch(self, meanings: Tensor, directions: Tensor) -> Batch:
        orders = torch.stack([get_word_order(language, meanings.shape[1]) for language in range(self.languages)])

        def encode_words(language: Tensor) -> Tensor:
            concepts: int = self.options.concepts
            return meanings.gather(1, orders[language]) + concepts * language[:, None]

        source, target = directions.unbind(1)
        extra_inputs = {"source_language": source, "target_language": target}
        return Batch(encode_words(source), encode_words(target), extra_inputs=extra_inputs)

    def read(self, text: str) -> Batch:
        """Parse `text` such as `a3 a0 a7 > c`. The default target is the language after the source."""
        words, _, requested = text.partition(">")
        symbols = self.inputs.read(words)
        if len(source := (symbols // self.options.concepts).unique()) != 1:
            raise ValueError(f"expected words of exactly one language, got words of {len(source)}")
        names = Symbols(ascii_lowercase[: self.languages])
        target = names.read_step(requested.strip()) if requested else (int(source) + 1) % self.languages
        meaning = symbols[get_word_order(int(source), len(symbols)).argsort()] % self.options.concepts
        return self._build_batch(meaning[None], torch.tensor([(int(source), target)]))

    def relatives(self) -> dict[str, Task]:
        held_out = copy(self)
        held_out.directions = torch.tensor([(0, 1)])
        return {"held_out": held_out}
