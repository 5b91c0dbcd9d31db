"""State tracking as the word problem of a finite group: Liu et al. (2023), Merrill et al. (2024)."""

import math
import re
from itertools import combinations, permutations
from typing import Self

import torch
from pydantic import field_validator, model_validator
from torch import Tensor

from rnnbench import options
from rnnbench.data.metrics import Metric
from rnnbench.data.spaces import Symbols
from rnnbench.data.task import Batch, Task

PERMUTATION_GROUPS = ("S3", "S4", "A5", "S5")
MAX_CYCLIC_ORDER = 60


class WordProblem(Task):
    """Read elements of a group, and output the prefix product at every step.

    102 021 120 210 -> 102 120 201 102

    A permutation is named in one-line form, and (a·b)[i] = a[b[i]], where b is the newer. Early steps are easy, so the
    main metric is the accuracy on the last tenth of the positions.
    """

    class Options(options.Options):
        group: str = "S3"
        """`Z2` to `Z60`, which is addition modulo that number, or the permutations `S3`, `S4`, `A5` or `S5`."""
        transpositions: bool = False
        """Use only transpositions as inputs. For `S3`, `S4` and `S5`."""

        @field_validator("group")
        @classmethod
        def _validate_group(cls, name: str) -> str:
            group = name.strip().upper()
            cyclic = re.fullmatch("Z([1-9][0-9]?)", group)
            if group in PERMUTATION_GROUPS or (cyclic and 2 <= int(cyclic[1]) <= MAX_CYCLIC_ORDER):
                return group
            raise ValueError(f"'{name}' is not one of Z2 to Z{MAX_CYCLIC_ORDER}, {', '.join(PERMUTATION_GROUPS)}")

        @model_validator(mode="after")
        def _validate_transpositions(self) -> Self:
            if self.transpositions and not self.group.startswith("S"):
                raise options.OptionError("transpositions", f"requires group S3, S4 or S5, got {self.group}.")
            return self

    answers = "steps"
    metric = Metric("last_tenth_accuracy", higher_is_better=True, solved=0.99, perfect=1.0)
    recipe = {"lengths": "2..32", "batch": 64, "curriculum": 1000, "schedule": "cosine"}

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        letter, size = options.group[0], int(options.group[1:])
        names, self.table = _build_cyclic_group(size) if letter == "Z" else _build_permutations(size, letter == "A")
        input_names = [name for name in names if not options.transpositions or _count_moved_points(name) == 2]
        self.inputs, self.targets = Symbols(input_names), Symbols(names)
        self.elements = torch.tensor([names.index(name) for name in input_names])

    def draw(self, count: int, length: int, generator: torch.Generator) -> Batch:
        return self.answer(torch.randint(self.inputs.size, (count, length), generator=generator))

    def answer(self, inputs: Tensor) -> Batch:
        return Batch(inputs, _compute_prefix_products(self.elements[inputs], self.table))

    def measure(self, outputs: Tensor, batch: Batch) -> dict[str, Tensor]:
        last = math.ceil(batch.targets.shape[1] / 10)
        correct = self.targets.decode(outputs[:, -last:]) == batch.targets[:, -last:]
        return {self.metric.name: correct.flatten().float()}


def _build_cyclic_group(order: int) -> tuple[list[str], Tensor]:
    """Return the element names and multiplication table of the cyclic group of `order`."""
    numbers = torch.arange(order)
    return [str(number) for number in range(order)], (numbers.unsqueeze(1) + numbers) % order


def _build_permutations(degree: int, even: bool) -> tuple[list[str], Tensor]:
    """Return the element names and multiplication table of S_`degree`, or of A_`degree` if `even`."""
    members = [member for member in permutations(range(degree)) if not even or _count_inversions(member) % 2 == 0]
    index = {member: number for number, member in enumerate(members)}
    table = [[index[tuple(a[point] for point in b)] for b in members] for a in members]
    return ["".join(map(str, member)) for member in members], torch.tensor(table)


def _count_inversions(permutation: tuple[int, ...]) -> int:
    return sum(earlier > later for earlier, later in combinations(permutation, 2))


def _count_moved_points(name: str) -> int:
    return sum(int(digit) != point for point, digit in enumerate(name))


def _compute_prefix_products(elements: Tensor, table: Tensor) -> Tensor:
    """Return the prefix products of the (batch, time) `elements` under `table`, by a parallel scan."""
    time = elements.shape[1]
    products = elements.clone()
    if time > 1:
        products[:, 1::2] = _compute_prefix_products(table[elements[:, : time - 1 : 2], elements[:, 1::2]], table)
        products[:, 2::2] = table[products[:, 1 : time - 1 : 2], elements[:, 2::2]]
    return products
