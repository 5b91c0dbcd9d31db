"""What depends on the progress of training: the end of the budget, the learning rate and the admitted lengths."""

import math
from bisect import bisect_right
from collections.abc import Callable

from rnnbench.data.metrics import FLOOR_TOLERANCE
from rnnbench.data.streams import derive_seed
from rnnbench.data.task import Task
from rnnbench.evaluation.scoring import compute_baseline_metrics, iter_examples
from rnnbench.spec.schema import ADAPTIVE, Train
from rnnbench.store.checkpoint import Checkpoint

LR_DECAYS: dict[str, Callable[[float], float]] = {
    "constant": lambda progress: 1.0,
    "linear": lambda progress: 1 - progress,
    "cosine": lambda progress: (1 + math.cos(math.pi * progress)) / 2,
    "trapezoid": lambda progress: min(1.0, 3 * (1 - progress)),
}
LENGTH_GROWTH = 1.4
"""An admission multiplies the longest admitted length by at most this, or else adds the next length."""
ADMISSION_ERROR, RESTART_ERROR, ERROR_DECAY = 0.2, 0.5, 0.9
"""The threshold, the value after an admission, and the decay of the running relative error on the newest lengths."""
LAST_ADMISSION_PROGRESS = 0.8
BASELINE_SAMPLES = 256


def _count_lengths(train: Train, state: Checkpoint, step: int) -> tuple[int, int]:
    """Return how many lengths precede the newest of an adaptive curriculum, and how many are admitted, at `step`."""
    lengths, curriculum = train.lengths, train.curriculum
    if curriculum == ADAPTIVE:
        counts = [0, 1, *(bisect_right(lengths, length) for start, _, length in state.admissions if start < step)]
        return counts[-2], counts[-1]
    return 0, len(lengths) if step >= curriculum else max(1, math.ceil(len(lengths) * step / curriculum))


def get_admitted_length(train: Train, state: Checkpoint, step: int) -> int:
    """Return the longest length that the curriculum allows at `step`."""
    return train.lengths[_count_lengths(train, state, step)[1] - 1]


class Schedule:
    """The schedules of `train`. They are functions of the step and of `state`, so they resume exactly."""

    def __init__(self, train: Train, task: Task, seed: int, state: Checkpoint | None = None) -> None:
        self.train, self.task, self.seed = train, task, seed
        self.state = state or Checkpoint("cpu", 1)
        self.is_adaptive = train.curriculum == ADAPTIVE and task.any_length
        self._error_scales: dict[int, tuple[str, float, float]] = {}

    def get_progress(self, step: int) -> float:
        """Return the fraction of the budget that is spent: of `train.steps` at `step`, or of `train.tokens` if more."""
        steps, tokens = self.train.steps, self.train.tokens
        return min(1.0, max(step / steps if steps else 0.0, self.state.tokens / tokens if tokens else 0.0))

    def is_exhausted(self, step: int, extra_tokens: int = 0) -> bool:
        """Return whether the budget ends with update `step`, whose `extra_tokens` are not in `state.tokens`."""
        return step == self.train.steps or self.state.tokens + extra_tokens >= (self.train.tokens or math.inf)

    def estimate_step_count(self) -> int:
        """Return the total number of updates, if the rest have as many tokens as those so far."""
        progress = self.get_progress(self.state.step)
        return round(self.state.step / progress) if progress else self.train.steps or 0

    def scale_lr(self, peak_lr: float, step: int) -> float:
        """Return the learning rate at the 1-based `step`, for a schedule whose maximum is `peak_lr`."""
        train, decay = self.train, LR_DECAYS[self.train.schedule]
        if train.tokens or train.steps is None:
            return peak_lr * min(1, step / max(1, train.warmup)) * decay(self.get_progress(step - 1))
        if step <= train.warmup:
            return peak_lr * step / train.warmup
        return peak_lr * decay((step - 1 - train.warmup) / max(1, train.steps - train.warmup))

    def sample_length(self, step: int) -> int:
        """Return the length of update `step`. Half of an adaptive curriculum's updates are on its newest lengths."""
        first, count = _count_lengths(self.train, self.state, step)
        first = first if first and derive_seed(self.seed, "newest", step) % 2 else 0
        return self.train.lengths[first + derive_seed(self.seed, "length", step) % (count - first)]

    def record_update(self, step: int, length: int, get_metric: Callable[[str], float]) -> None:
        """Admit longer lengths if the newest are learned. `get_metric` returns a metric of update `step`, by name."""
        if not self.is_adaptive:
            return
        state, lengths, (first, count) = self.state, self.train.lengths, _count_lengths(self.train, self.state, step)
        progress = self.get_progress(step)
        if length < lengths[first] or count == len(lengths) or progress > LAST_ADMISSION_PROGRESS:
            return
        name, optimum, scale = self._get_error_scale(length)
        error = min(1.0, (get_metric(name) - optimum) * scale)
        state.newest_error = ERROR_DECAY * state.newest_error + (1 - ERROR_DECAY) * error
        if state.newest_error < ADMISSION_ERROR:
            next_count = max(count + 1, bisect_right(lengths, round(LENGTH_GROWTH * lengths[count - 1])))
            state.admissions.append((step, progress, lengths[next_count - 1]))
            state.newest_error = RESTART_ERROR

    def _get_error_scale(self, length: int) -> tuple[str, float, float]:
        """Return a metric's name, its optimum at `length`, and the factor that makes the baseline's error 1.

        The metric is the loss, unless the task has a floor. The factor is 0 if the baseline is optimal.
        """
        if length not in self._error_scales:
            task, floor = self.task, self.task.floor(length)
            name, optimum = ("loss", 0.0) if floor is None else (task.metric.name, floor)
            batches = iter_examples(task, self.seed, "curriculum", length, BASELINE_SAMPLES)
            gap = compute_baseline_metrics(task, self.seed, length, batches)[name] - optimum
            is_trivial = not abs(gap) > FLOOR_TOLERANCE * abs(optimum)
            self._error_scales[length] = name, optimum, 0.0 if is_trivial else 1 / gap
        return self._error_scales[length]
