"""The dynamic n-grams of Graves et al. (2014), section 4.4."""

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from rnnbench import options
from rnnbench.data.metrics import PERPLEXITY
from rnnbench.data.spaces import Symbols
from rnnbench.data.streams import stream
from rnnbench.data.task import Batch, Task

FLOOR_SAMPLE_BITS = 2**21


class NGrams(Task):
    """Predict each next bit of a source that is resampled for every example, and so must be learned in context.

    0 0 1 1 1 1 -> 0 1 1 1 1 1

    Each context of `order - 1` bits has its own probability of a 1, from Beta(½, ½); the first context is uniform. The
    floor is the Bayes-optimal predictor's perplexity, and `optimal_loss` its loss on the test examples.
    """

    class Options(options.Options):
        order: int = Field(default=6, ge=2, le=12)
        """The n of n-gram."""

    inputs = targets = Symbols("01")
    answers = "steps"
    forecast = True
    metric = PERPLEXITY
    recipe = {"lengths": 200, "schedule": "cosine"}

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self.context = options.order - 1
        self._floors: dict[int, float] = {}

    def draw(self, count: int, length: int, generator: torch.Generator) -> Batch:
        # Beta(½, ½) is the arcsine distribution.
        probabilities = (torch.rand(count << self.context, generator=generator) * torch.pi / 2).sin().square().numpy()
        uniform = torch.rand(length + 1, count, generator=generator).numpy()
        bits, tables, recent = uniform < 0.5, np.arange(count) << self.context, np.zeros(count, dtype=np.int64)
        for time in range(length + 1):
            if time >= self.context:
                bits[time] = uniform[time] < probabilities[tables + recent]
            recent = (2 * recent + bits[time]) % 2**self.context
        sequence = torch.from_numpy(bits.T.astype(np.int64))
        return Batch(sequence[:, :-1], sequence[:, 1:])

    def compute_optimal_loss(self, batch: Batch) -> Tensor:
        """Return each example's nats per bit under the Krichevsky-Trofimov estimator, (N₁ + ½) / (N₀ + N₁ + 1)."""
        bits = torch.cat([batch.inputs[:, :1], batch.targets], dim=1).cpu()
        count, length = batch.targets.shape
        counts = torch.zeros(count, 2 ** (self.context + 1), dtype=torch.float64)
        if length >= self.context:
            grams = (bits.unfold(1, self.context + 1, 1) << torch.arange(self.context, -1, -1)).sum(2)
            counts.scatter_add_(1, grams, torch.ones_like(grams, dtype=torch.float64))
        # The product of a context's predictions does not depend on their order: it is a ratio of gamma functions.
        counts = counts.view(count, -1, 2)
        log_likelihood = (counts + 0.5).lgamma().sum(2) - (counts.sum(2) + 1).lgamma() - np.log(np.pi)
        nats: Tensor = min(length, self.context - 1) * np.log(2) - log_likelihood.sum(1)
        return nats / length

    def measure(self, outputs: Tensor, batch: Batch) -> dict[str, Tensor]:
        return {"optimal_loss": self.compute_optimal_loss(batch)}

    def floor(self, length: int) -> float:
        if length not in self._floors:
            batch = self.draw(min(max(FLOOR_SAMPLE_BITS // length, 64), 8192), length, stream("floor"))
            self._floors[length] = self.compute_optimal_loss(batch).mean().exp().item()
        return self._floors[length]
