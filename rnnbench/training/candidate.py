"""One candidate of a learning-rate search: a trial that is validated, but neither tested nor reported."""

import math
from statistics import fmean

import torch

from rnnbench.errors import Diverged
from rnnbench.evaluation.scoring import iter_examples, list_split_lengths, score_baseline
from rnnbench.spec.setup import Setup
from rnnbench.store.checkpoint import Checkpoint
from rnnbench.store.files import CANDIDATE_RESULT, CHECKPOINT
from rnnbench.store.result import Result
from rnnbench.training.monitor import Monitor
from rnnbench.training.trial import Trial


class CandidateTrial(Trial):
    """A candidate that diverges is `done`, without a validation score, since a retry would diverge too."""

    result_name = CANDIDATE_RESULT

    def read_final_result(self) -> Result | None:
        return self.read_trained_result()

    def run(self, monitor: Monitor) -> Result:
        result = super().run(monitor)
        if result.status == "done":
            (self.directory / CHECKPOINT).unlink(missing_ok=True)
        return result

    def _train_and_test(self, result: Result, monitor: Monitor) -> None:
        try:
            super()._train_and_test(result, monitor)
        except Diverged:
            result.validation = result.validation_loss = None

    def _run_test(
        self, result: Result, setup: Setup, state: Checkpoint, device: torch.device, monitor: Monitor
    ) -> None:
        """Set only `result.validation_baseline`."""
        task, train, seed = setup.build_task(result.seed), setup.train, result.seed
        score = fmean(
            score_baseline(
                task, seed, n, iter_examples(task, seed, "validate", n, train.validation.samples, train.lengths[-1])
            )
            for n in list_split_lengths(task, "validate", train.validation.lengths or ())
        )
        result.validation_baseline = score if math.isfinite(score) else None
