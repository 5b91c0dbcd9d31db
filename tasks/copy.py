"""The copy tasks of Graves et al. (2014), sections 4.1 and 4.2."""

import torch
from torch import Tensor
from torch.nn import functional as F

from rnnbench.data.spaces import Bits
from rnnbench.data.task import Batch
from rnnbench.spec.lengths import MAX_LENGTH, Lengths

from .vectors import BitsAndNumber, VectorOptions, VectorTask


class Copy(VectorTask):
    """Read vectors of random bits and a delimiter, then repeat the vectors.

    0110 1011 0001 -> 0110 1011 0001
    """

    Options = VectorOptions
    delimiter = True

    def __init__(self, options: VectorOptions) -> None:
        super().__init__(options)
        self.inputs = self.targets = Bits(options.bits)

    def draw(self, count: int, length: int, generator: torch.Generator) -> Batch:
        return self.answer(self.vectors(count, length, generator, torch.int8))  # a million steps take 8 MB

    def answer(self, inputs: Tensor) -> Batch:
        return Batch(inputs, inputs)


class RepeatCopy(VectorTask):
    """Read vectors of bits and then a count. Repeat the vectors that many times, and mark the end.

    1,0,0,0.0 1,1,0,0.0 0,0,1,0.2 -> 100 110 100 110 001

    The input adds a flag for the count's step, and the count divided by 10. The targets add an end-of-sequence flag.
    """

    class Options(VectorOptions):
        repeats: Lengths = tuple(range(1, 11))
        """The counts to choose from, uniformly for each example."""

    recipe = {"lengths": "1..10"}

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self.inputs, self.targets = BitsAndNumber(options.bits + 1), Bits(options.bits + 1)

    def refusal(self, length: int) -> str | None:
        too_long = length * self.options.repeats[-1] > MAX_LENGTH
        return f"the target would exceed {MAX_LENGTH:,} steps; lower task.repeats" if too_long else None

    def draw(self, count: int, length: int, generator: torch.Generator) -> Batch:
        vectors, choices = self.vectors(count, length, generator), torch.tensor(self.options.repeats)
        repeats = choices[torch.randint(len(choices), (count,), generator=generator)]
        inputs = F.pad(vectors.float(), (0, 2, 0, 1))
        inputs[:, -1, -2], inputs[:, -1, -1] = 1, repeats / 10
        return self.answer(inputs)

    def answer(self, inputs: Tensor) -> Batch:
        vectors, repeats = inputs[:, :-1, :-2].long(), (10 * inputs[:, -1, -1]).round().long()
        count, length, _ = vectors.shape
        if not length or repeats.min() < 1 or length * int(repeats.max()) > MAX_LENGTH:
            raise ValueError("expected bit vectors, then a step whose last value is the repeat count divided by 10")
        targets = F.pad(vectors.repeat(1, int(repeats.max()), 1), (0, 1, 0, 1))
        targets[torch.arange(count), length * repeats] = torch.eye(self.targets.size, dtype=torch.long)[-1]
        return Batch(inputs, targets, target_lengths=length * repeats + 1)
