"""Evaluate a batch of trees, merging all nodes of one height, across the batch, in one call."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rnnbench.data.trees import Tree


class Level(NamedTuple):
    """The routing of the nodes of one height to their parents."""

    sorting: Tensor | None
    """The permutation that sorts the nodes by parent height, or None for the identity."""
    parent_heights: list[int]
    counts: list[int]
    pairing: Tensor | None
    """The permutation that sorts the next height's operands by parent, left child first."""


def fold(leaves: Tensor, trees: Sequence[Tree], merge: Callable[[Tensor], Tensor]) -> Tensor:
    """Return the (batch, width) roots of `trees`, for their concatenated (leaves, width) `leaves`.

    `merge` maps concatenated children (nodes, 2 * width) to parents (nodes, width). Each node is routed directly to its
    parent's height, so time and memory are linear in the node count at any depth.
    """
    pending: dict[int, list[Tensor]] = defaultdict(list)
    vectors = leaves
    for height, level in enumerate(_plan_levels(tuple(trees))):
        if height:
            vectors = merge(vectors.view(-1, 2 * vectors.shape[1]))
        vectors = _permute(vectors, level.sorting)
        parts = vectors.split(level.counts) if len(level.counts) > 1 else [vectors]
        for parent_height, part in zip(level.parent_heights, parts, strict=True):
            pending[parent_height].append(part)
        operands = pending.pop(height + 1)
        vectors = _permute(torch.cat(operands) if len(operands) > 1 else operands[0], level.pairing)
    return vectors


def fold_nodes(leaves: Tensor, trees: Sequence[Tree], merge: Callable[[Tensor], Tensor]) -> tuple[Tensor, Tensor]:
    """Return the roots, as `fold` does, and all (nodes, width) vectors: tree by tree, in `Tree`'s node order."""
    by_height = [leaves]

    def merge_and_record(children: Tensor) -> Tensor:
        by_height.append(merge(children))
        return by_height[-1]

    roots = fold(leaves, trees, merge_and_record)
    order = np.concatenate([tree.heights for tree in trees]).argsort(kind="stable")
    return roots, _permute(torch.cat(by_height), _to_permutation(order.argsort()))


@lru_cache(maxsize=32)  # fixed-shape trees recur
def _plan_levels(trees: tuple[Tree, ...]) -> list[Level]:
    sizes = np.array([len(tree.heights) for tree in trees])
    heights = np.concatenate([tree.heights for tree in trees])
    offsets = np.repeat(sizes.cumsum() - sizes, sizes // 2)
    children = np.concatenate([tree.children for tree in trees]) + offsets[:, None]
    parent_heights = np.full(len(heights), heights.max() + 1)  # roots go to a final level
    parent_heights[children] = heights[heights > 0, None]
    position = np.arange(len(heights))
    position[children] = np.arange(children.size).reshape(-1, 2)

    positions: dict[int, list[np.ndarray]] = defaultdict(list)
    levels = []
    for height, nodes in enumerate(np.split(heights.argsort(kind="stable"), np.bincount(heights).cumsum()[:-1])):
        order = parent_heights[nodes].argsort(kind="stable")
        unique_heights, starts, counts = np.unique(parent_heights[nodes[order]], return_index=True, return_counts=True)
        for level, start, count in zip(unique_heights.tolist(), starts, counts, strict=True):
            positions[level].append(position[nodes[order[start : start + count]]])
        pairing = np.concatenate(positions.pop(height + 1)).argsort()
        levels.append(Level(_to_permutation(order), unique_heights.tolist(), counts.tolist(), _to_permutation(pairing)))
    return levels


def _to_permutation(order: np.ndarray) -> Tensor | None:
    return None if (order[1:] > order[:-1]).all() else torch.from_numpy(order)


def _permute(vectors: Tensor, order: Tensor | None) -> Tensor:
    return vectors if order is None else vectors.index_select(0, order.to(vectors.device))
