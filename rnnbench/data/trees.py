"""Binary trees over a sequence, as lists of merges. All functions are iterative, so depth is unlimited."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch


@dataclass(frozen=True, eq=False)
class Tree:
    """The leaves are nodes 0 to n - 1. Merge k makes node n + k, and the last node is the root."""

    children: np.ndarray  # (n - 1, 2)
    heights: np.ndarray  # (2n - 1,)


def from_merges(merges: Sequence[tuple[int, int]]) -> Tree:
    heights = [0] * (len(merges) + 1)
    for left, right in merges:
        heights.append(1 + max(heights[left], heights[right]))
    return Tree(np.array(merges, dtype=np.int64).reshape(-1, 2), np.array(heights))


def from_gaps(order: Sequence[int]) -> Tree:
    """Return the tree that merges across the gaps between adjacent leaves in `order`. Gap i follows leaf i."""
    leaves = len(order) + 1
    node = list(range(leaves))  # at either end of a merged span, the node that covers it
    other_end = list(range(leaves))
    merges: list[tuple[int, int]] = []
    for gap in order:
        first, last = other_end[gap], other_end[gap + 1]
        merges.append((node[gap], node[gap + 1]))
        node[first] = node[last] = leaves + len(merges) - 1
        other_end[first], other_end[last] = last, first
    return from_merges(merges)


@lru_cache(maxsize=256)
def fixed_tree(shape: str, leaves: int) -> Tree:
    gaps = range(leaves - 1)
    if shape == "balanced":
        # Every second gap, then every second one of the rest, and so on. An odd node is carried up unchanged.
        return from_gaps(sorted(gaps, key=lambda gap: (gap + 1) & -(gap + 1)))
    return from_gaps(gaps if shape == "left" else gaps[::-1])


def random_tree(leaves: int, generator: torch.Generator) -> Tree:
    """Return a tree in which each merge joins a uniformly sampled pair of adjacent nodes."""
    return from_gaps(torch.randperm(leaves - 1, generator=generator).tolist())


def spans(tree: Tree) -> list[tuple[int, int]]:
    """Return the (start, stop) leaf interval of each node of `tree`."""
    intervals = [(leaf, leaf + 1) for leaf in range(len(tree.children) + 1)]
    for left, right in tree.children.tolist():
        intervals.append((intervals[left][0], intervals[right][1]))
    return intervals


def subtree(tree: Tree, node: int) -> tuple[slice, Tree]:
    """Return the slice of the leaves below `node`, and the subtree over them."""
    leaves, descendants = len(tree.children) + 1, [node]
    for descendant in descendants:
        if descendant >= leaves:
            descendants.extend(tree.children[descendant - leaves].tolist())
    nodes = np.sort(descendants)
    children = np.searchsorted(nodes, tree.children[nodes[nodes >= leaves] - leaves])
    return slice(min(descendants), min(descendants) + len(children) + 1), Tree(children, tree.heights[nodes])


def from_brackets(tokens: Iterable[str]) -> tuple[list[str], Tree]:
    """Parse `tokens`, such as `( ( a b ) c )`, into leaves and a tree. Raises ValueError if unbalanced.

    Unary nodes are collapsed, and nodes with more than two children are binarized from the left.
    """
    leaves: list[str] = []
    gap_order: list[int] = []  # the gaps, in the order in which they close
    starts: list[list[int]] = [[]]  # for each open bracket, the first leaf of each of its children
    for token in (*tokens, None):
        if token == "(":
            starts.append([])
        elif token in (")", None):
            if (len(starts) == 1) != (token is None):
                raise ValueError(f"unbalanced parentheses: unmatched '{token or '('}'")
            if not (children := starts.pop()):
                raise ValueError("empty parentheses '( )': a node requires at least one child")
            gap_order += [start - 1 for start in children[1:]]
            if token:
                starts[-1].append(children[0])
        elif token:
            starts[-1].append(len(leaves))
            leaves.append(token)
    return leaves, from_gaps(gap_order)
