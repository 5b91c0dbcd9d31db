"""Score trained weights on the test set, which is never used for checkpoint selection or early stopping."""

import math
import sys
import traceback
from collections.abc import Iterator
from contextlib import nullcontext
from statistics import fmean
from typing import Any

import torch

from rnnbench.checks.plugin_network import require_no_leaks
from rnnbench.data.task import Batch, Task
from rnnbench.errors import InputError
from rnnbench.evaluation.length_search import search_longest_solved
from rnnbench.evaluation.scoring import (
    iter_baseline_examples,
    iter_examples,
    list_split_lengths,
    score_baseline,
    score_network,
    score_validation_set,
)
from rnnbench.execution.memory import is_out_of_memory
from rnnbench.network import Network
from rnnbench.spec.setup import Setup
from rnnbench.store.checkpoint import Checkpoint
from rnnbench.store.result import FILE, Length, Result, Score, Search, get_length_key
from rnnbench.training.executors import set_executor
from rnnbench.training.failures import explain_error
from rnnbench.training.memory_estimate import PeakRecorder
from rnnbench.training.monitor import Monitor, Progress
from rnnbench.training.weights import load_weights

LOSS_RTOL, LOSS_ATOL = 0.05, 1e-3
"""A rebuilt network's validation loss may differ this much, since rounding on another device can flip a hard choice."""


def check_vocabulary(network: Network, checkpoint: Checkpoint, source: object) -> None:
    """Raise InputError if `checkpoint`, from `source`, indexes its symbols differently from `network`."""
    if checkpoint.vocabulary not in (None, network.hash_vocabulary()):
        raise InputError(f"{source} was trained on another vocabulary, so its weights do not apply to this task.")


class Tester:
    """Tests one trial's weights. Every network is scored on the same examples, against the same baseline."""

    def __init__(self, setup: Setup, seed: int, monitor: Monitor, task: Task | None = None) -> None:
        self.setup, self.seed, self.monitor = setup, seed, monitor
        self.task = task or setup.build_task(seed)
        self.baselines: dict[Length, float] = {}
        self.infer_ms: dict[int, float] = {}
        self.first_error: Exception | None = None

    def _iter_batches(self, task: Task, length: Length, activity: str = "testing") -> Iterator[Batch]:
        setup = self.setup
        phase = f"{activity} on the file" if length == FILE else f"{activity} at {length}"
        done_count, total = 0, 0 if length == FILE else setup.eval.samples
        iter_batches = iter_baseline_examples if activity == "baseline" else iter_examples
        self.monitor.report(Progress(phase, done_count, total))
        for batch in iter_batches(task, self.seed, "test", length, setup.eval.samples, setup.train.lengths[-1]):
            done_count = min(done_count + len(batch.inputs), total or sys.maxsize)
            yield batch
            del batch  # before the next is drawn
            self.monitor.report(Progress(phase, done_count, total))

    def score_length(self, network: Network, length: Length, changes: dict[str, Any]) -> Score:
        task, key = self.task, (self.seed, "test", length)
        if length not in self.baselines:
            batches = self._iter_batches(task, length, "baseline")
            self.baselines[length] = score_baseline(task, self.seed, length, batches)
        start_time = network.executor.read_clock()
        evaluation = score_network(network, self._iter_batches(task, length), key)
        if not changes and length != FILE:
            self.infer_ms[length] = 1000 * (network.executor.read_clock() - start_time) / evaluation.examples
        values = dict(evaluation.values)
        for name, relative in task.relatives().items():
            relative_values = score_network(network, self._iter_batches(relative, length), key).values
            values |= {f"{name}_{metric}": value for metric, value in relative_values.items() if metric != "loss"}
        values |= task.facts() if length == FILE else {}
        floor = None if length == FILE else task.floor(length)
        goal, main_score = task.metric.get_threshold(self.setup.eval.solved, floor), values[task.metric.name]
        return Score(
            length=length,
            values={name: value if math.isfinite(value) else None for name, value in values.items()},
            baseline=self.baselines[length],
            heuristic_baseline=None if length == FILE else task.heuristic_baseline(length),
            floor=floor,
            goal=goal,
            solved=None if goal is None else task.metric.is_solved(main_score, goal, self.baselines[length], floor),
            samples=evaluation.examples,
            state_bytes=evaluation.state_bytes,
            changes=changes,
            by_position=evaluation.by_position,
            seconds_per_token=evaluation.seconds_per_token,
        )

    def try_score_length(
        self, network: Network, length: Length, changes: dict[str, Any], raises_out_of_memory: bool = False
    ) -> Score:
        """Like `score_length`, but if the model fails at `length`, return a Score with the error and no values."""
        try:
            return self.score_length(network, length, changes)
        except Exception as error:
            if raises_out_of_memory and is_out_of_memory(error):
                raise
            # A failure of the task, of the file system or of rnnbench itself says nothing about the model's limits.
            if length not in self.baselines or isinstance(error, OSError) or not (explanation := explain_error(error)):
                raise
            self.first_error = self.first_error or error
            is_traceback = explanation.startswith("Traceback")
            message = f"{type(error).__name__}: {error}".splitlines()[0] if is_traceback else explanation
            traceback.clear_frames(error.__traceback__)  # free the pass's tensors
        self.monitor.note(f"{self.setup.model.name} could not be tested at length {length}: {message}")
        values = dict.fromkeys([self.task.metric.name, "loss"])
        baseline = self.baselines[length]
        return Score(length=length, values=values, baseline=baseline, samples=0, changes=changes, error=message)

    def score_file_by_length(self, network: Network, changes: dict[str, Any]) -> Iterator[Score]:
        """Yield a score for each range of lengths in the test file, if the task partitions it."""
        for length, subset in self.task.partition_by_length().items():
            score = Tester(self.setup, self.seed, self.monitor, subset).try_score_length(network, FILE, changes)
            yield score.model_copy(update={"length": length})

    def require_validated_loss(self, network: Network, expected_loss: float) -> None:
        """Raise InputError unless the rebuilt `network` reproduces the validation loss recorded in training."""

        def compute_loss() -> float:
            scores = score_validation_set(network, self.setup.train, self.seed)
            return fmean(values["loss"] for values in scores.values())

        loss = compute_loss()
        if math.isclose(loss, expected_loss, rel_tol=LOSS_RTOL, abs_tol=LOSS_ATOL):
            return
        # If a second pass differs from the first, the task draws unseeded examples, and no loss is reproducible.
        if math.isclose(loss, compute_loss(), rel_tol=1e-6):
            raise InputError(
                f"{self.setup.model.name} on {self.setup.task.name} is not restored by its checkpoint: its validation "
                f"loss was {expected_loss:.4g} in training, and is {loss:.4g} when it is rebuilt. Store all trained "
                "state in a buffer or in get_extra_state, and seed every generator that a constructor "
                "creates, as in np.random.default_rng(np.random.randint(2**31))."
            )

    def can_search(self) -> bool:
        task = self.task
        if not task.any_length:
            return False
        if task.metric.get_threshold(self.setup.eval.solved, task.floor(self.setup.train.lengths[-1])) is None:
            self.monitor.note(f"eval.up_to needs eval.solved: {self.setup.task.name} does not say what solves it.")
            return False
        return True

    def search_lengths(
        self, network: Network, lengths: list[Length], changes: dict[str, Any], up_to: int
    ) -> tuple[list[Score], Search]:
        """Return the scores at `lengths` and at each searched length, and the result of the search up to `up_to`."""
        recorder = PeakRecorder()

        def score_and_record(length: Length) -> Score:
            with nullcontext() if length == FILE else recorder.record_peak(length):
                return self.try_score_length(network, length, changes, raises_out_of_memory=length not in lengths)

        scores = {length: score_and_record(length) for length in lengths}

        def is_solved(length: int) -> bool:
            if length not in scores:
                if not recorder.can_fit(length):
                    raise MemoryError
                scores[length] = score_and_record(length).model_copy(update={"searched": True})
            # The longest solved length has no shorter failure, even at a length of eval.lengths.
            shorter_scores = (score for tested, score in scores.items() if tested != FILE and tested <= length)
            return all(score.solved for score in shorter_scores)

        length, limit = search_longest_solved(self.task, is_solved, self.setup.train.lengths[-1], up_to)
        # A length of eval.lengths may lie between the search's last solved length and its first failed one.
        length = max([length, *(n for n in lengths if n != FILE and length < n <= up_to and is_solved(n))])
        next_length = min((n for n in scores if n != FILE and length < n <= up_to), default=None)
        limit = "error" if next_length and scores[next_length].error else limit
        search = Search(up_to=up_to, longest_solved=length, limit=limit, changes=changes)
        return sorted(scores.values(), key=get_length_key), search


def add_scores(
    result: Result,
    setup: Setup,
    state: Checkpoint,
    device: torch.device,
    changes: dict[str, Any],
    monitor: Monitor,
    verifies_rebuild: bool = False,
) -> None:
    """Test at every length, on any test file and up to `eval.up_to`, and again with each of `eval.slots`.

    Set `verifies_rebuild` if `setup` is the one that was trained. If every length fails, the first error is raised.
    """
    tester, configs = Tester(setup, result.seed, monitor), [(setup, changes)]
    for option, slots, resized in setup.list_resized_configs():
        if option not in changes:
            configs.append((resized, changes | {option: slots}))
    lengths = list_split_lengths(tester.task, "test", setup.eval.lengths or ())
    up_to = setup.eval.up_to if setup.eval.up_to and tester.can_search() else None
    scores, searches = list(result.scores), list(result.searches)  # a stopped test leaves `result` unchanged
    for config, config_changes in configs:
        network = load_weights(config.build_network(result.seed, tester.task), state.best_weights, result.trial)
        set_executor(network.to(device), setup.train, bool(state.compile_from), monitor.note)
        if up_to:
            new_scores, search = tester.search_lengths(network, lengths, config_changes, up_to)
            searches.append(search)
        else:
            new_scores = [tester.try_score_length(network, length, config_changes) for length in lengths]
        if tester.first_error and config is setup and all(score.error for score in new_scores):
            raise tester.first_error
        require_no_leaks(network, config, [score.length for score in new_scores if not score.error])
        if verifies_rebuild and config is setup and any(part.sources for part in setup.list_parts()):
            tester.require_validated_loss(network, state.best_loss)
        scores += [*tester.score_file_by_length(network, config_changes), *new_scores]
    result.scores, result.searches, result.infer_ms = scores, searches, result.infer_ms | tester.infer_ms
