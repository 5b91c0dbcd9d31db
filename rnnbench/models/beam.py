"""Efficient Beam Tree Recursion (Ray Chowdhury and Caragea 2023): a beam search over which neighbours to merge.

The search runs without gradients, and a beam holds only node indices. Training then recomputes, with gradients, only
the nodes that the final beams use.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from rnnbench.data.streams import gumbel
from rnnbench.data.trees import Tree
from rnnbench.models.beam_nodes import PADDING, Nodes, on_pairs, take


class Step(NamedTuple):
    """One merge in every beam of the unfinished examples, which are always the first rows."""

    origin: np.ndarray
    """(examples, beams) index of each beam's parent beam."""
    merged: np.ndarray
    """(examples, beams) index of the merged pair."""
    offered: np.ndarray | None
    """(examples, beams, pairs) candidate pairs, kept only for the gradient."""


class BeamSearch(nn.Module):
    """root = Σ_b softmax(s)_b root_b, where s_b sums the log-probabilities of the merges of beam b.

    The scorer receives gradients only through these softmax weights.
    """

    def __init__(self, width: int, hidden: int, beams: int) -> None:
        super().__init__()
        self.beams, self.features = beams, min(hidden, width)
        self.norm = nn.LayerNorm(width)
        self.scorer = nn.Sequential(nn.Linear(2 * self.features, hidden), nn.GELU(), nn.Linear(hidden, 1, bias=False))

    def score(self, vectors: Tensor, pairs: np.ndarray) -> Tensor:
        """Return a score for each of the (pairs, 2) indices into `vectors`, from the first `features` columns."""
        return on_pairs(self.scorer, vectors[:, : self.features], pairs).squeeze(1)

    def forward(
        self, leaves: Tensor, counts: list[int], merge: Callable[[Tensor], Tensor], generator: torch.Generator
    ) -> tuple[Tensor, list[Tree]]:
        """Return the (batch, width) roots and each best beam's tree, for the concatenated (leaves, width) `leaves`."""
        leaves, differentiate = self.norm(leaves), torch.is_grad_enabled()
        order = np.argsort(-np.array(counts), kind="stable")
        lengths, offsets = np.array(counts)[order], (np.cumsum(counts) - counts)[order]
        with torch.no_grad():
            # Each token is a leaf and starts a pair, and each merge of each beam makes at most two more pairs.
            nodes = Nodes(leaves, (2 + 2 * self.beams) * len(leaves), merge, self.score)
            steps, beam_scores = self._run_search(nodes, offsets, lengths, generator, differentiate)
        steps = _backtrack_beams(steps, *beam_scores.shape)
        merges = np.full((*beam_scores.shape, len(steps)), PADDING)
        roots = np.repeat(offsets[:, None], self.beams, axis=1)
        for time, step in enumerate(steps):
            merges[: len(step.merged), :, time] = roots[: len(step.merged)] = step.merged

        vectors, log_probs = nodes.vectors, torch.from_numpy(beam_scores).to(leaves)
        if differentiate and steps:
            vectors, rows = nodes.recompute(leaves, np.bincount(merges[merges != PADDING]).nonzero()[0])
            children = rows[nodes.children[: nodes.count]]
            recomputed = self._compute_log_probs(steps, vectors, children, log_probs.numel())
            log_probs, roots = log_probs.where(log_probs.isinf(), recomputed.view_as(log_probs)), rows[roots]
        elif differentiate:
            vectors = leaves
        root = (log_probs.softmax(1).unsqueeze(2) * take(vectors, roots)).sum(1)

        unsort, best = order.argsort(), beam_scores.argmax(1)
        trees = [nodes.tree(offsets[row], merges[row, best[row], : lengths[row] - 1]) for row in unsort]
        return take(root, unsort), trees

    def _run_search(
        self, nodes: Nodes, offsets: np.ndarray, lengths: np.ndarray, generator: torch.Generator, keep_offered: bool
    ) -> tuple[list[Step], np.ndarray]:
        """Return the merge steps, and the final (examples, beams) log-probabilities: -inf for an unused beam."""
        positions = np.arange(lengths[0] - 1)
        left = offsets[:, None] + positions
        pairs = nodes.pair(np.where(positions < lengths[:, None] - 1, left, PADDING), left + 1)
        pairs = np.repeat(pairs[:, None], self.beams, axis=1)
        log_probs = np.full(pairs.shape[:2], -np.inf)
        log_probs[:, 0] = 0
        forests = np.zeros(pairs.shape[:2], dtype=np.uint64)  # the sum of the tags of all that a beam has merged

        steps = []
        for time in positions:
            active = int((lengths - time > 1).sum())
            pairs, rows = pairs[:active], np.arange(active)[:, None]
            choices = torch.from_numpy(nodes.scores[pairs]).log_softmax(2).numpy()
            candidates = (log_probs[:active, :, None] + choices).reshape(active, -1)
            hashes = (forests[:active, :, None] + nodes.tags[pairs]).reshape(active, -1)
            noise = gumbel(candidates.shape, generator).numpy() if self.training else 0
            chosen, exists = _select_top_distinct(candidates + noise, hashes, self.beams)
            log_probs[:active], forests = np.where(exists, candidates[rows, chosen], -np.inf), hashes[rows, chosen]

            origin, index = np.divmod(chosen, pairs.shape[2])
            offered = pairs[rows, origin]
            merged = pairs[rows, origin, index]
            nodes.compose(merged)
            pairs = _update_pairs(nodes, offered, index, merged)
            steps.append(Step(origin, merged, offered if keep_offered else None))
        return steps, log_probs

    def _compute_log_probs(self, steps: list[Step], vectors: Tensor, children: np.ndarray, beams: int) -> Tensor:
        """Return each beam's Σ log softmax(candidate scores)[merged pair], scoring every pair once."""
        blocks = [step.offered for step in steps if step.offered is not None]
        offered = np.concatenate([block[block != PADDING] for block in blocks])
        sizes = np.concatenate([(block != PADDING).sum(2).ravel() for block in blocks])
        merged = np.concatenate([step.merged.ravel() for step in steps])
        beam = np.concatenate([np.arange(step.merged.size) for step in steps])
        choice = np.repeat(np.arange(len(merged)), sizes)

        used = np.bincount(offered) > 0
        scores, rows = self.score(vectors, children[used.nonzero()]), used.cumsum() - 1
        logits = take(scores, rows[offered])
        index, zeros = torch.from_numpy(choice).to(scores.device), scores.new_zeros(len(merged))
        maxima = zeros.scatter_reduce(0, index, logits.detach(), "amax", include_self=False)
        totals = zeros.index_add(0, index, (logits - take(maxima, choice)).exp())
        step_log_probs = take(scores, rows[merged]) - maxima - totals.log()
        return scores.new_zeros(beams).index_add(0, torch.from_numpy(beam).to(scores.device), step_log_probs)


def _select_top_distinct(scores: np.ndarray, forests: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's top `count` `scores` with distinct `forests`, as indices and a validity mask.

    Independent merges commute, so the beams would otherwise fill with permutations of one tree.
    """
    rows = np.arange(len(scores))
    chosen, exists = np.empty((len(rows), count), dtype=np.int64), np.empty((len(rows), count), dtype=bool)
    for beam in range(count):
        chosen[:, beam] = best = scores.argmax(1)  # with none left it is 0, which is always a real pair
        exists[:, beam] = scores[rows, best] > -np.inf
        scores[forests == forests[rows, best, None]] = -np.inf
    return chosen, exists


def _update_pairs(nodes: Nodes, pairs: np.ndarray, index: np.ndarray, merged: np.ndarray) -> np.ndarray:
    """Return `pairs` without the one at `index`, and with the `merged` node in its two adjacent pairs."""
    examples, beams, count = pairs.shape
    rows, index, merged = np.arange(examples * beams), index.ravel(), merged.ravel()
    padded = np.full((len(rows), count + 2), PADDING)
    padded[:, 1:-1] = pairs.reshape(-1, count)
    before, after = nodes.children[padded[rows, index], 0], nodes.children[padded[rows, index + 2], 1]
    padded[rows, index], padded[rows, index + 2] = nodes.pair(np.array([before, merged]), np.array([merged, after]))
    remaining = np.where(np.arange(count - 1) < index[:, None], padded[:, 1:-2], padded[:, 2:-1])
    return remaining.reshape(examples, beams, count - 1)


def _backtrack_beams(steps: list[Step], examples: int, beams: int) -> list[Step]:
    """Return the `steps` that led to the final beams, reordered by final beam."""
    ancestors, traced = np.tile(np.arange(beams), (examples, 1)), []
    for step in reversed(steps):
        active = len(step.origin)
        index = np.arange(active)[:, None], ancestors[:active]
        traced.append(Step(*(None if field is None else field[index] for field in step)))  # type: ignore[arg-type]
        ancestors[:active] = traced[-1].origin
    return traced[::-1]
