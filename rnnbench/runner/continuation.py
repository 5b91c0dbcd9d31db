"""Continue a stored trial that has a smaller budget, if the result equals that of training from step 0."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from rnnbench.errors import InputError
from rnnbench.network import Network
from rnnbench.spec.architecture import format_architecture
from rnnbench.spec.schema import ADAPTIVE
from rnnbench.spec.settings import has_same_values, hash_json
from rnnbench.spec.setup import Setup
from rnnbench.store.checkpoint import Checkpoint
from rnnbench.store.result import Result, TrialPlan
from rnnbench.training.executors import should_compile
from rnnbench.training.trial import VERSIONS, Trial


def _drop_budget(settings: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if key not in ("train.steps", "train.tokens")}


def _digest_without_budget(plan: TrialPlan) -> str:
    return hash_json([{k: v for k, v in _drop_budget(plan.settings).items() if k not in plan.defaults}, plan.seed])


def _find_incompatibility(directory: Path, shorter: Result, setup: Setup, network: Network) -> str | None:
    """Return why the updates of `shorter`, in `directory`, may not be a prefix of those of `setup`, or None."""
    train, key = setup.train, "train.tokens" if setup.train.tokens else "train.steps"
    if setup.tunes_lr:
        return "train.lr is tuned again, and the search may choose another rate"
    if train.schedule != "constant" and (train.tokens or shorter.steps > train.warmup + 1):
        return f"the {train.schedule} schedule depends on {key}"
    if (train.steps and train.tokens) or (shorter.train.steps and shorter.train.tokens):
        return "one of them has both train.steps and train.tokens"
    if train.curriculum == ADAPTIVE:
        return f"the adaptive curriculum depends on {key}"
    try:
        checkpoint = Checkpoint.load(directory)
    except InputError:
        return "its checkpoint cannot be read"
    if shorter.versions != VERSIONS or checkpoint.reads_progress is None:
        return "it was trained with other versions of rnnbench, PyTorch or Python"
    if checkpoint.reads_progress:
        return f"the model reads Steps.progress, which depends on {key}"
    stored_loop = shorter.train.compile is False, bool(checkpoint.compile_from)
    if network.list_cells() and stored_loop != (train.compile is False, should_compile(train)):
        return "train.compile selects another loop, which rounds differently"
    if checkpoint.threads != train.threads or train.device not in (shorter.train.device, checkpoint.device):
        return "it had another train.device or train.threads"
    return None


class ShorterTrials:
    """An index of the finished trials, by their settings other than the budget."""

    def __init__(self, stored: Iterable[tuple[Path, Result]]) -> None:
        self.notes: list[str] = []
        self._index: dict[str, list[tuple[Path, Result]]] = {}
        for directory, result in sorted(stored, key=lambda pair: -pair[1].steps):
            if result.status == "done" and result.steps:
                self._index.setdefault(_digest_without_budget(result), []).append((directory, result))

    def link_trial(self, trial: Trial, setup: Setup, network: Network) -> Trial:
        """Return `trial` with `shorter` set to the longest stored trial from which training can continue, if any."""
        planned, rejections, architecture = trial.planned, [], format_architecture(trial.planned.spec["model"])
        unit, budget = ("tokens", setup.train.tokens) if setup.train.tokens else ("steps", setup.train.steps or 0)
        for directory, result in self._index.get(_digest_without_budget(planned), []):
            name, stored_budget = f"{architecture} on {planned.task}", getattr(result.train, unit)
            # The last batch overshoots a budget of tokens, and may have spent the larger one too.
            is_shorter = stored_budget and max(stored_budget, getattr(result, unit) or 0) < budget
            if (
                not is_shorter
                or not has_same_values(_drop_budget(result.settings), planned.settings)
                or trial.has_checkpoint()
            ):
                continue
            if (reason := _find_incompatibility(directory, result, setup, network)) is None:
                self.notes.append(f"{name} continues from the trial with train.{unit}={stored_budget}.")
                return replace(trial, shorter=directory)
            rejections.append(
                f"{name} starts from step 0, not from the trial with train.{unit}={stored_budget}: {reason}. "
                "To start from that trial's weights, set train.init_from=DIRECTORY."
            )
        self.notes += rejections[:1]
        return trial
