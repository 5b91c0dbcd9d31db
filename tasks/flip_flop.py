"""Liu et al. (2023), "Exposing attention glitches with flip-flop language modeling"."""

import torch
from pydantic import Field
from torch import Tensor

from rnnbench import options
from rnnbench.data.spaces import Symbols
from rnnbench.data.task import Batch, Task

WRITE, READ, IGNORE = 2, 3, 4
TEST_IGNORE_FRACTIONS = {"sparse": 0.98, "dense": 0.1}


class FlipFlop(Task):
    """Read pairs of an instruction (write, read or ignore) and a bit. At each read, predict the last bit written.

    w 1 i 0 r 1 w 0 i 1 r 0 -> 1 0

    The first instruction is a write and the last a read, whose bit is omitted at odd lengths. The same weights are also
    tested with 98% of ignores, as `sparse_accuracy`, and with 10%, as `dense_accuracy`.
    """

    class Options(options.Options):
        ignore: float = Field(default=0.8, ge=0, le=1)
        """The fraction of instructions that are ignores. Writes and reads have half of the rest each."""

    inputs = targets = Symbols("01wri")
    answers = "steps"
    forecast = True
    recipe = {"lengths": 64, "steps": 1000, "validate": {"samples": 512, "hold": 3}}

    def refusal(self, length: int) -> str | None:
        return "the minimum length is 3, for a write, its bit and a read" if length < 3 else None

    def relatives(self) -> dict[str, Task]:
        return {name: FlipFlop(self.Options(ignore=fraction)) for name, fraction in TEST_IGNORE_FRACTIONS.items()}

    def heuristic_baseline(self, length: int) -> float:
        """Return the accuracy of repeating the previous bit, which is wrong after half of the ignores."""
        ignore: float = self.options.ignore
        instruction_count, read_probability = (length + 1) // 2, (1 - ignore) / 2
        read_count = 1 + read_probability * (instruction_count - 2)
        reads_after_first_write = read_probability if instruction_count > 2 else 1
        return 1 - ignore / 2 * (1 - reads_after_first_write / read_count)

    def draw(self, count: int, length: int, generator: torch.Generator) -> Batch:
        shape, ignore = (count, (length + 1) // 2), self.options.ignore
        uniform = torch.rand(shape, generator=generator)
        instructions = torch.where(uniform < ignore, IGNORE, torch.where(uniform < (1 + ignore) / 2, WRITE, READ))
        instructions[:, 0], instructions[:, -1] = WRITE, READ
        bits = torch.randint(2, shape, generator=generator)
        bits = torch.where(instructions == READ, _find_last_written(instructions, bits), bits)
        return self.answer(torch.stack([instructions, bits], dim=-1).flatten(1)[:, :length])

    def answer(self, inputs: Tensor) -> Batch:
        instructions, bits, reads = inputs[:, 0::2], inputs[:, 1::2], inputs == READ
        if (instructions < WRITE).any() or (bits >= WRITE).any():
            raise ValueError("instructions and bits must alternate, as in 'w 1 i 0 r'")
        if (inputs[:, 0] != WRITE).any() or not reads.any():
            raise ValueError("the input must begin with a write ('w') and contain a read ('r')")
        following = inputs.roll(-1, 1)
        stored = _find_last_written(inputs, following)
        if len(mismatches := (reads & (following != stored))[:, :-1].nonzero()):
            raise ValueError(f"the bit after the read at index {int(mismatches[0, 1])} must equal the last one written")
        return Batch(inputs, stored * reads, scored=reads)


def _find_last_written(instructions: Tensor, bits: Tensor) -> Tensor:
    """Return, at each position, the element of `bits` at the latest write in `instructions`."""
    positions = torch.arange(instructions.shape[1]) * (instructions == WRITE)
    return bits.gather(1, positions.cummax(1).values)
