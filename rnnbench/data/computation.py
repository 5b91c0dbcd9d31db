"""Computation steps: blank steps between input and answer, as a number or as a multiple of the input's length."""

import re
from typing import Annotated, Any

from pydantic import BeforeValidator
from torch import Tensor

from rnnbench.options import parse_integer

MAX_STEPS, MAX_MULTIPLIER = 10_000, 100


def _parse_amount(value: Any) -> int | str:
    """Return the canonical form of `value`, so that `1n` and `n` identify the same trial."""
    text = str(value).strip().lower()
    if multiple := re.fullmatch(r"([0-9]{0,9}) ?n", text):
        if (factor := int(multiple[1] or 1)) <= MAX_MULTIPLIER:
            return f"{factor}n" if factor > 1 else "n" if factor else 0
    elif isinstance(number := parse_integer(text), int) and 0 <= number <= MAX_STEPS:
        return number
    raise ValueError(
        f"expected an integer from 0 to {MAX_STEPS:,} or a length multiple (n to {MAX_MULTIPLIER}n), got '{value}'."
    )


ComputationSteps = Annotated[int | str, BeforeValidator(_parse_amount)]


def count_steps(amount: int | str, length: Tensor | int) -> Tensor | int:
    """Return the number of computation steps that `amount` specifies for an input of `length` steps."""
    return amount if isinstance(amount, int) else int(amount.removesuffix("n") or 1) * length
