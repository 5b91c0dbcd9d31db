"""Graves et al. (2006), "Connectionist temporal classification"."""

import numpy as np
import torch
from pydantic import Field, NonNegativeFloat, PositiveInt
from torch import Tensor
from torch.nn import functional as F

from rnnbench import options
from rnnbench.data.metrics import Metric
from rnnbench.data.spaces import Reals, Symbols
from rnnbench.data.task import Batch, Task
from rnnbench.errors import InputError

from .draws import distinct

BLANK = 0


def compute_edit_distances(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the Levenshtein distance between the rows of `first` and `second`, up to their first blank."""
    ends, positions = (first != BLANK).sum(1), np.arange(second.shape[1] + 1)
    row = np.tile(positions, (len(first), 1))
    for index in range(ends.max()):
        changed = np.minimum(row[:, 1:] + 1, row[:, :-1] + (first[:, index, None] != second))
        next_row = np.minimum.accumulate(np.column_stack([row[:, 0] + 1, changed]) - positions, axis=1) + positions
        row = np.where((index < ends)[:, None], next_row, row)
    return np.asarray(row[np.arange(len(first)), (second != BLANK).sum(1)])


class Unaligned(Symbols):
    """CTC targets: labels followed by blanks.

    Per-frame outputs are decoded by merging repeats and dropping blanks. Loss and errors are averaged over the labels.
    """

    def decode(self, outputs: Tensor) -> Tensor:
        best = outputs.argmax(-1)
        collapsed = best * (best != F.pad(best, (1, -1)))
        return collapsed.gather(1, (collapsed == BLANK).argsort(dim=1, stable=True))

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        if outputs.device.type == "mps":  # torch has no CTC kernel there
            return self.loss(outputs.cpu(), targets.cpu()).to(outputs.device)
        counts, frames = (targets != BLANK).sum(1), outputs.shape[1]
        repeats = ((targets[:, 1:] == targets[:, :-1]) & (targets[:, 1:] != BLANK)).sum(1)
        if (needed := int((counts + repeats).max())) > frames:
            raise InputError(f"an input of {frames} frames is too short for its labels, which need {needed}")
        nats = F.ctc_loss(
            outputs.log_softmax(-1).transpose(0, 1), targets, torch.full_like(counts, frames), counts, reduction="none"
        )
        return (nats / counts.clamp(min=1)).unsqueeze(1).expand_as(targets)

    def measure(self, answers: Tensor, targets: Tensor) -> dict[str, Tensor]:
        counts = (targets != BLANK).sum(1)
        edits = compute_edit_distances(answers.cpu().numpy(), targets[:, : int(counts.max())].cpu().numpy())
        errors = (torch.from_numpy(edits).to(counts.device) / counts.clamp(min=1)).unsqueeze(1).expand_as(targets)
        return {"accuracy": (1 - errors).clamp(min=0), "label_errors": errors}

    def guess(self, targets: Tensor, scored: Tensor) -> Tensor:
        """Return the encoded labels of the first example of `targets`, since labels are uniformly random."""
        return self.encode(targets[:1])


class Unsegmented(Task):
    """Read noisy frames, in which each label spans a random number of frames. Output the label sequence.

    0.9,0.2 1.1,-0.3 0.1,0.8 -0.2,1.2 0.3,0.9 -> 0 1

    The length is the number of frames. A frame is its label's one-hot vector plus noise, and neighbours differ. The
    loss is CTC's, and `label_errors` is the edit distance over the number of labels.
    """

    class Options(options.Options):
        vocab: int = Field(default=8, ge=2, le=10_000)
        """The number of distinct labels."""
        labels: PositiveInt | None = None
        """Labels in each example. By default one for each five frames."""
        shortest: PositiveInt = 2
        """The minimum number of frames per label."""
        noise: NonNegativeFloat = 0.3
        """The noise's standard deviation."""

    answers = "steps"
    metric = Metric("label_errors", higher_is_better=False, solved=0.05, perfect=0.0)
    recipe = {"lengths": "10..40", "steps": 1500, "lr": 1e-2, "schedule": "cosine"}

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self.inputs, self.targets = Reals(options.vocab), Unaligned(["-", *range(options.vocab)])

    def _count_labels(self, length: int) -> int:
        return int(self.options.labels or max(1, length // 5))

    def refusal(self, length: int) -> str | None:
        needed = self._count_labels(length) * self.options.shortest
        return f"the labels require at least {needed} frames" if length < needed else None

    def draw(self, count: int, length: int, generator: torch.Generator) -> Batch:
        vocab, labels, extra = self.options.vocab, self._count_labels(length), self.options.shortest - 1
        changes = torch.randint(1, vocab, (count, labels), generator=generator)
        symbols = (changes.cumsum(1) + torch.randint(vocab, (count, 1), generator=generator)) % vocab
        cuts = distinct(count, labels - 1, length - labels * extra - 1, generator).sort().values
        starts = cuts + 1 + extra * torch.arange(1, labels)
        label_indices = torch.zeros(count, length, dtype=torch.long).scatter(1, starts, 1).cumsum(1)
        frames = F.one_hot(symbols.gather(1, label_indices), vocab)
        targets = F.pad(symbols + 1, (0, length - labels), value=BLANK)
        noise = self.options.noise * torch.randn(frames.shape, generator=generator)
        return Batch(frames + noise, targets, scored=targets != BLANK)

    def scored(self, batch: Batch) -> Tensor:
        """Return the label mask of `batch`. An example without labels counts as one, so that insertions count."""
        scored = super().scored(batch).clone()
        scored[:, 0] |= (batch.targets == BLANK).all(1)
        return scored

    def trim(self, answers: Tensor, batch: Batch) -> Tensor:
        return answers[answers != BLANK]
