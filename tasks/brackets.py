"""The context-free arithmetic tasks of Delétang et al. (2023)."""

import re

import numpy as np
import torch
from torch import Tensor

from rnnbench.data.spaces import Symbols

from .rule import RuleTask

SYMBOLS = "01234+-*()x="
PLUS, MINUS, TIMES, OPEN, CLOSE, UNKNOWN, EQUALS = range(5, 12)


def sample_expressions(count: int, length: int, operators: int, generator: torch.Generator) -> np.ndarray:
    """Return (count, length) expressions `(A op B)`, split uniformly down to `d`, `-d`, `(d)` or `(-d)`."""
    random = np.random.default_rng(int(torch.randint(2**62, (), generator=generator)))
    text = random.integers(5, size=count * length)  # what is not overwritten is a digit
    starts, sizes = np.arange(count) * length, np.full(count, length)
    while len(starts):
        wrapped = sizes >= 3
        text[starts[wrapped]], text[(starts + sizes - 1)[wrapped]] = OPEN, CLOSE
        text[(starts + wrapped)[(sizes == 2) | (sizes == 4)]] = MINUS
        starts, sizes = starts[sizes > 4], sizes[sizes > 4]
        left = random.integers(1, sizes - 3)
        text[starts + 1 + left] = PLUS + random.integers(operators, size=len(starts))
        starts, sizes = np.concatenate([starts + 1, starts + 2 + left]), np.concatenate([left, sizes - 3 - left])
    return text.reshape(count, length)


def evaluate_expressions(text: np.ndarray) -> np.ndarray:
    """Return the value modulo 5 of each row of `text`, using a stack with one entry per open bracket."""
    count, length = text.shape
    previous = np.pad(text, ((0, 0), (1, 0)), constant_values=OPEN)[:, :-1]
    unary = (text == MINUS) & (previous >= PLUS) & (previous != CLOSE)
    digits = np.where(np.roll(unary, 1, axis=1), -text, text)
    binary = (text >= PLUS) & (text <= TIMES) & ~unary
    depth = np.cumsum((text == OPEN).astype(np.int64) - (text == CLOSE), axis=1)
    slots = depth + (length + 1) * np.arange(count)[:, None]
    # A bracket's value so far is `offset + factor * (the next operand)`.
    offset, factor, value = np.zeros((3, count * (length + 1)), dtype=np.int64)
    factor += 1
    for symbol, digit, operator, slot in zip(text.T, digits.T, binary.T, slots.T, strict=True):
        operand = np.where(symbol == CLOSE, value[slot + 1], digit)
        ends_operand = (symbol < PLUS) | (symbol == CLOSE)
        value[slot] = current = np.where(ends_operand, (offset[slot] + factor[slot] * operand) % 5, value[slot])
        changed = operator | (symbol == OPEN)
        offset[slot[changed]] = (current * (symbol < TIMES))[changed]
        factor[slot[changed]] = np.where(symbol == TIMES, current, 1 - 2 * (symbol == MINUS))[changed]
    return np.asarray(value[:: length + 1])


def is_expression(text: str) -> bool:
    text = re.sub(r"(?<![\d)])-\d", "0", text)
    while (shorter := re.sub(r"\(\d([-+*]\d)?\)", "0", text)) != text:
        text = shorter
    return len(text) == 1 and text.isdigit()


class BracketArithmetic(RuleTask):
    """The value of a bracketed expression, modulo 5.

    ( ( 4 ) * - 3 ) -> 3
    """

    inputs, targets = Symbols(SYMBOLS[:UNKNOWN]), Symbols(range(5))
    answers = "one"

    def well_formed(self, text: str) -> bool:
        return is_expression(text)

    def pose(self, count: int, length: int, generator: torch.Generator) -> Tensor:
        return torch.from_numpy(sample_expressions(count, length, 3, generator))

    def solve(self, inputs: Tensor) -> Tensor:
        return torch.from_numpy(evaluate_expressions(inputs.numpy())).unsqueeze(1)


class SolveEquation(RuleTask):
    """Solve for x, modulo 5. There are no products, so the solution is unique.

    ( 1 - x ) = 3 -> 3
    """

    inputs, targets = Symbols(SYMBOLS), Symbols(range(5))
    answers = "one"
    shortest = 3
    recipe = {"lengths": "3..12"}
    form = r"[^*x]*x[^*x]*=\d"

    def well_formed(self, text: str) -> bool:
        return super().well_formed(text) and is_expression(text[:-2].replace("x", "0"))

    def pose(self, count: int, length: int, generator: torch.Generator) -> Tensor:
        text = sample_expressions(count, length - 2, 2, generator)
        sides = np.column_stack([text, np.full(count, EQUALS), evaluate_expressions(text)])
        # As in the suite: the first digit at or after a uniform position, wrapping around.
        start = torch.randint(length - 2, (count, 1), generator=generator).numpy()
        distance = np.where(text < PLUS, (np.arange(length - 2) - start) % (length - 2), length)
        sides[np.arange(count), distance.argmin(1)] = UNKNOWN
        return torch.from_numpy(sides)

    def solve(self, inputs: Tensor) -> Tensor:
        left, right = inputs.numpy()[:, :-2], inputs.numpy()[:, -1]
        # The left side is a ± x, and ±1 is its own inverse.
        substituted = np.concatenate([np.where(left == UNKNOWN, x, left) for x in (0, 1)])
        at_0, at_1 = np.split(evaluate_expressions(substituted), 2)
        return torch.from_numpy((right - at_0) * (at_1 - at_0) % 5).unsqueeze(1)
