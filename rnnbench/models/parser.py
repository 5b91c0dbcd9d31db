"""A policy that builds a tree by repeatedly choosing which two adjacent nodes to merge."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from rnnbench.data.streams import gumbel
from rnnbench.data.task import within
from rnnbench.data.trees import Tree, from_gaps
from rnnbench.models.composites import Gated


class Parse(NamedTuple):
    trees: list[Tree]
    log_prob: Tensor  # (batch,)
    entropy: Tensor  # (batch,), summed over the merges


class Parser(nn.Module):
    """A merge policy with separate node vectors, which scores each pair together with its right neighbour."""

    def __init__(self, inputs: int, hidden: int) -> None:
        super().__init__()
        self.leaf = nn.Sequential(nn.Linear(inputs, hidden), nn.LayerNorm(hidden))
        self.composite = Gated(hidden)
        self.score = nn.Sequential(nn.Linear(3 * hidden, hidden), nn.ReLU(), nn.Linear(hidden, 1, bias=False))

    def forward(self, x: Tensor, lengths: Tensor, generator: torch.Generator) -> Parse:
        """Return a parse of `x`: sampled from `generator` in training, and greedy in evaluation."""
        batch, time, _ = x.shape
        # Longest first, so that the examples that are not finished are always the first rows.
        lengths, order = lengths.sort(descending=True, stable=True)
        nodes = F.pad(self.leaf(x[order]) * within(lengths, time).unsqueeze(-1), (0, 0, 0, 1))
        gaps, counts = torch.arange(time, device=x.device).expand(batch, -1), lengths.tolist()
        gap_order = gaps.new_zeros(batch, time)
        log_prob, entropy = x.new_zeros(batch), x.new_zeros(batch)
        for merge in range(counts[0] - 1):
            active, pairs = sum(count - merge > 1 for count in counts), counts[0] - merge - 1
            nodes, gaps = nodes[:active, : pairs + 2], gaps[:active]
            scores = self.score(torch.cat([nodes[:, :-2], nodes[:, 1:-1], nodes[:, 2:]], dim=-1)).squeeze(-1)
            log_probs = scores.masked_fill(~within(lengths[:active] - merge - 1, pairs), -1e9).log_softmax(1)
            noisy = log_probs + gumbel(log_probs.shape, generator).to(log_probs) if self.training else log_probs
            choice = noisy.argmax(1, keepdim=True)
            log_prob = log_prob + F.pad(log_probs.gather(1, choice)[:, 0], (0, batch - active))
            entropy = entropy - F.pad((log_probs.exp() * log_probs).sum(1), (0, batch - active))
            gap_order[:active, merge] = gaps.gather(1, choice)[:, 0]

            rows = torch.arange(active, device=x.device)[:, None]
            positions = torch.arange(pairs + 1, device=x.device)
            parent = self.composite(nodes[rows, choice + positions[:2]].flatten(1)).unsqueeze(1)
            nodes = nodes[:, :-1].where((positions < choice).unsqueeze(-1), nodes[:, 1:])
            nodes = parent.where((positions == choice).unsqueeze(-1), nodes)
            gaps = gaps[:, :pairs].where(positions[:-1] < choice, gaps[:, 1 : pairs + 1])
        unsort = order.argsort()
        trees = [from_gaps(row[: count - 1]) for row, count in zip(gap_order.tolist(), counts, strict=True)]
        return Parse([trees[row] for row in unsort.tolist()], log_prob[unsort], entropy[unsort])
