"""Sizes and indices that are known only at run time, as polynomials in named integer variables."""

import math
from collections.abc import Iterable, Mapping, Sequence

TYPICAL_SIZE = 64
"""The value that cost estimates assume for a variable."""


class Polynomial:
    """A polynomial with at least one variable. Arithmetic that cancels every variable returns an `int`."""

    def __init__(self, terms: Mapping[tuple[str, ...], int]) -> None:
        self.terms = terms
        """The coefficient of each product of variables."""

    def __add__(self, other: "Size") -> "Size":
        return _collect_terms([*self.terms.items(), *get_terms(other).items()])

    def __mul__(self, other: "Size") -> "Size":
        return _collect_terms(
            (tuple(sorted(left_names + right_names)), left * right)
            for left_names, left in self.terms.items()
            for right_names, right in get_terms(other).items()
        )

    __radd__, __rmul__ = __add__, __mul__

    def __sub__(self, other: "Size") -> "Size":
        return self + -1 * other

    def __rsub__(self, other: "Size") -> "Size":
        return -1 * self + other

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Polynomial) and self.terms == other.terms

    def __hash__(self) -> int:
        return hash(frozenset(self.terms.items()))

    def __repr__(self) -> str:
        return " + ".join("*".join([str(coefficient), *names]) for names, coefficient in self.terms.items())


Size = int | Polynomial
Shape = tuple[Size, ...]


def make_variable(name: str) -> Polynomial:
    return Polynomial({(name,): 1})


def get_terms(size: Size) -> Mapping[tuple[str, ...], int]:
    return size.terms if isinstance(size, Polynomial) else {(): size}


def _collect_terms(terms: Iterable[tuple[tuple[str, ...], int]]) -> Size:
    sums: dict[tuple[str, ...], int] = {}
    for names, coefficient in terms:
        sums[names] = sums.get(names, 0) + coefficient
    sums = {names: coefficient for names, coefficient in sums.items() if coefficient}
    return Polynomial(sums) if any(sums) else sums.get((), 0)


def evaluate_size(size: Size, values: Mapping[str, int]) -> int:
    """Return `size` with `values` substituted. A missing variable counts as `TYPICAL_SIZE`."""
    return sum(
        coefficient * math.prod(values.get(name, TYPICAL_SIZE) for name in names)
        for names, coefficient in get_terms(size).items()
    )


def count_elements(shape: Iterable[Size]) -> Size:
    product: Size = 1
    for size in shape:
        product = product * size
    return product


def estimate_elements(shape: Iterable[Size]) -> int:
    return evaluate_size(count_elements(shape), {})


def is_static(shape: Iterable[Size]) -> bool:
    return all(isinstance(size, int) for size in shape)


def flatten_index(index: Sequence[Size], shape: Sequence[Size]) -> Size:
    """Return the offset of element `index` in a contiguous tensor of `shape`."""
    offset: Size = 0
    for position, size in zip(index, shape, strict=True):
        offset = offset * size + position
    return offset
