"""The node table of a beam search. Beams share most nodes, so each is scored once and composed once."""

from collections import defaultdict
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from rnnbench.data.trees import Tree, from_merges

PADDING = -1
"""The null node. It indexes the extra last row of each table, whose score is -inf and children are PADDING."""


def take(values: Tensor, index: np.ndarray) -> Tensor:
    """Gather: return `values[index]`, with a faster backward pass."""
    rows = values.index_select(0, torch.from_numpy(index.ravel()).to(values.device))
    return rows.view(*index.shape, *values.shape[1:])


def on_pairs(function: Callable[[Tensor], Tensor], vectors: Tensor, pairs: np.ndarray) -> Tensor:
    """Apply `function` to the two concatenated rows of `vectors` that each row of the (pairs, 2) `pairs` indexes."""
    # On a CPU, GELU builds a kernel for each shape that is not in its cache, so pad to few shapes.
    padding = np.zeros((-len(pairs) % 16, 2), dtype=np.int64)
    return function(take(vectors, np.concatenate([pairs, padding])).flatten(1))[: len(pairs)]


class Nodes:
    """Node table: the leaves, then every candidate pair. A pair's vector is computed only when it is merged."""

    def __init__(
        self,
        leaves: Tensor,
        capacity: int,
        merge: Callable[[Tensor], Tensor],
        score: Callable[[Tensor, np.ndarray], Tensor],
    ) -> None:
        self.merge, self.score = merge, score
        self.leaves = self.count = len(leaves)
        self.vectors = leaves.new_empty(capacity, leaves.shape[1])
        self.vectors[: len(leaves)] = leaves
        self.children = np.full((capacity + 1, 2), PADDING)
        self.scores = np.full(capacity + 1, -np.inf)
        self.heights = np.zeros(capacity + 1, dtype=np.int64)
        """Zero for a pair that has no vector yet."""
        self.tags = np.random.PCG64(0).random_raw(capacity + 1)
        """Fixed 64-bit integers, whose sum is a hash of a set of nodes."""
        self._pair_indices: dict[int, int] = {}

    def pair(self, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        """Return the node indices of the pairs (`left`, `right`), or PADDING where either is. New pairs are scored."""
        valid, pairs = (left != PADDING) & (right != PADDING), np.full(left.shape, PADDING)
        left, right, indices = left[valid], right[valid], self._pair_indices
        keys = (left * len(self.children) + right).tolist()
        pairs[valid] = ids = self.leaves + np.array([indices.setdefault(key, len(indices)) for key in keys], np.int64)
        self.children[ids, 0], self.children[ids, 1] = left, right
        new = slice(self.count, self.leaves + len(indices))
        self.count = new.stop
        # A diverged model must still finish its search, so that the trainer can report it.
        self.scores[new] = self.score(self.vectors, self.children[new]).nan_to_num(0, 0, 0).cpu().numpy()
        return pairs

    def compose(self, pairs: np.ndarray) -> None:
        new = np.array(sorted(set(pairs[self.heights[pairs] == 0].tolist())), dtype=np.int64)
        children = self.children[new]
        self.heights[new] = 1 + self.heights[children].max(1)
        parents = on_pairs(self.merge, self.vectors, children)
        self.vectors.index_copy_(0, torch.from_numpy(new).to(parents.device), parents)

    def recompute(self, leaves: Tensor, merged: np.ndarray) -> tuple[Tensor, np.ndarray]:
        """Return the vectors of `leaves` and of the `merged` nodes, with gradients, and each node's row index.

        As in `fold`, all nodes of one height merge in one call. Here a node may have several parents.
        """
        merged = merged[self.heights[merged].argsort(kind="stable")]
        rows = np.full(len(self.children), PADDING)
        rows[: len(leaves)], rows[merged] = np.arange(len(leaves)), len(leaves) + np.arange(len(merged))
        children = self.children[merged].ravel()
        child_heights, parent_heights = self.heights[children], self.heights[merged].repeat(2)
        by_child = child_heights.argsort(kind="stable")
        by_parent = by_child[parent_heights[by_child].argsort(kind="stable")]
        pairings = np.split(by_parent, np.bincount(parent_heights).cumsum()[:-1])

        pending: dict[int, list[Tensor]] = defaultdict(list)
        levels, first = [leaves], 0
        for height, uses in enumerate(np.split(by_child, np.bincount(child_heights).cumsum()[:-1])):
            counts = np.bincount(parent_heights[uses])
            parts = take(levels[-1], rows[children[uses]] - first).split(counts[counts > 0].tolist())
            for parent_height, part in zip(counts.nonzero()[0].tolist(), parts, strict=True):
                pending[parent_height].append(part)
            first += len(levels[-1])
            pairs = pairings[height + 1].argsort().reshape(-1, 2)
            levels.append(on_pairs(self.merge, torch.cat(pending.pop(height + 1)), pairs))
        return torch.cat(levels), rows

    def tree(self, first_leaf: int, merged: np.ndarray) -> Tree:
        """Return the tree of one example's `merged` nodes, whose leaves start at `first_leaf`."""
        node_ids = [*range(first_leaf, first_leaf + len(merged) + 1), *merged.tolist()]
        local_ids = {node: index for index, node in enumerate(node_ids)}
        return from_merges([(local_ids[left], local_ids[right]) for left, right in self.children[merged].tolist()])
