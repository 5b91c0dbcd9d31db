"""`result.json`: the data of a trial for tables and reports. Reading it runs no model and no plug-in."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from statistics import fmean
from typing import Any, Final, Literal

from pydantic import BaseModel

from rnnbench.data.metrics import Metric
from rnnbench.errors import InputError
from rnnbench.spec.lengths import get_length_bounds
from rnnbench.spec.migrations import migrate_result
from rnnbench.spec.settings import INIT_FROM, hash_json
from rnnbench.store.files import RESULT, write_atomically
from rnnbench.store.tuning import Tuning

FORMAT = 1
FILE: Final = "file"
Length = int | Literal["file"]
Status = Literal["pending", "running", "interrupted", "failed", "done"]
Limit = Literal["model", "cap", "memory", "task", "error"]
Admission = tuple[int, float, int]
"""An update after which the adaptive curriculum admitted lengths, the budget's fraction by then, and the longest."""
MIN_IMPROVEMENT = 0.01
"""A validation score counts as rising if it gains this fraction of a perfect score or, without one, of itself."""
MAX_HELD_OUT_OVERLAP = 0.1
"""The fraction of a test file that may repeat training or validation data, as quotations and boilerplate do."""


class ReportMetadata(BaseModel):
    """The keys of a spec that only the report uses, as stored in `about.json`."""

    description: str = ""
    published: dict[str, dict[str, float]] = {}
    labels: dict[str, str] = {}


class Score(BaseModel):
    """The test scores at one length."""

    length: Length
    values: dict[str, float | None]
    """`loss`, `accuracy`, `exact`, and the task's own. None represents NaN or infinity."""
    baseline: float
    heuristic_baseline: float | None = None
    """The score of the task's best known shortcut, if it has one."""
    floor: float | None = None
    goal: float | None = None
    solved: bool | None = None
    """None if the task has no goal."""
    samples: int
    state_bytes: int | None = None
    changes: dict[str, Any] = {}
    """Options that differ from those of training, such as `model.slots`."""
    by_position: list[tuple[int, int, float]] | None = None
    """For a task with a target at every step: (first position, last position, accuracy), with positions from 1."""
    seconds_per_token: float | None = None
    """Forward time per token, excluding padding and compilation."""
    searched: bool = False
    """Whether only this seed's search under `eval.up_to` chose the length, so that other seeds may lack it."""
    error: str | None = None
    """Why this length could not be tested. If it is set, `values` holds no numbers."""

    def get_overlap_exposure(self) -> str | None:
        """Return `trained` or `validated` if that split's overlap with the test file exceeds the held-out threshold."""
        trained, validated = (self.values.get(f"{name}_fraction") or 0.0 for name in ("trained", "validated"))
        if self.length != FILE or trained + validated <= MAX_HELD_OUT_OVERLAP:
            return None
        return "trained" if trained > min(validated, MAX_HELD_OUT_OVERLAP) else "validated"


class Search(BaseModel):
    """The outcome of the search for the longest solved length."""

    up_to: int
    longest_solved: int
    """0 if no length was solved."""
    limit: Limit
    """Why the search stopped. `model` means an unsolved length, and `task` that the task has no longer one."""
    changes: dict[str, Any] = {}


class Parent(BaseModel):
    """The trial that `train.init_from` names."""

    setup: str
    """A digest of its configuration, which is equal for all seeds."""
    seed: int
    spans: dict[str, tuple[int, int]]
    """The minimum and maximum length under the keys `trained` and `validated`, including its ancestors."""
    complete: bool = True
    """False if an ancestor's result is missing."""
    steps: int = 0
    """The number of updates, including those of its ancestors."""
    seconds: float = 0.0


class StoredTrain(BaseModel):
    """A typed view of a resolved spec's `train` section. Unlike `Train`, it imports no plug-in."""

    steps: int | None
    tokens: int | None = None
    lr: float
    device: str
    threads: int
    compile: Literal["auto"] | bool


class TrialPlan(BaseModel):
    """The fields of `result.json` that are known before the trial runs."""

    format: int = FORMAT
    trial: str
    """The name of the trial directory."""
    identity: str
    variant: str | None = None
    variant_digest: str | None = None
    """A digest of the variant's overrides, which shows whether a later spec uses its name for something else."""
    seed: int
    spec: dict[str, Any]
    settings: dict[str, Any]
    """The identity without the seed, flattened. Trials are pooled as seeds only if these are equal."""
    defaults: list[str] = []
    """The settings that were at their defaults. A trial from before an option existed is pooled with these."""
    parent: Parent | None = None
    metric: Metric
    length_unit: str = "sequence length"
    """What the task's `length` counts, as an axis label."""
    length_ranges: dict[str, tuple[int, int]] = {}
    """The minimum and maximum `trained` and `validated` lengths, if the task's files determine them."""
    parameters: int
    budget: int | None = None
    """The `model.parameters` that chose its size, if one did."""
    state_budget: int | None = None
    """The `model.state_bytes` that chose its size, if one did."""
    budgeted_state_bytes: int | None = None
    """The state size nearest to `state_budget`, at the longest training length and before training."""
    tuning: Tuning | None = None

    @property
    def model(self) -> str:
        return str(self.spec["model"]["name"])

    @property
    def task(self) -> str:
        return str(self.spec["task"]["name"])

    @property
    def short_name(self) -> str:
        return self.trial.removesuffix(f"-{self.identity}")

    @property
    def train(self) -> StoredTrain:
        return StoredTrain.model_construct(**self.spec["train"])

    def to_result(self, status: Status, error: str | None = None) -> "Result":
        return Result(**dict(self) | {"status": status, "error": error})


class Result(TrialPlan):
    """A trial's plan with its status, training statistics and scores."""

    status: Status = "pending"
    error: str | None = None
    steps: int = 0
    continued_from: int | None = None
    """How many of `steps` were copied from a trial with fewer `train.steps`."""
    best_step: int = 0
    admitted: int | None = None
    """The longest length that the curriculum had reached by the best step."""
    admissions: list[Admission] = []
    tokens: int | None = None
    """The time steps that it trained on, without padding."""
    train_seconds: float = 0.0
    train_seconds_per_token: float | None = None
    """Update time per token, excluding padding, compilation and validation."""
    validation: float | None = None
    """The best checkpoint's main metric on the validation set. `validation_loss` is of the same checkpoint."""
    validation_loss: float | None = None
    validation_baseline: float | None = None
    """The input-blind baseline's validation score. Only learning-rate candidates have one."""
    curve: list[tuple[int, float, float]] = []
    """Step, seconds and validation score, subsampled to a few hundred points."""
    scores: list[Score] = []
    searches: list[Search] = []
    infer_ms: dict[int, float] = {}
    """By length, the test's wall time for each sequence."""
    device: str | None = None
    threads: int | None = None
    compiled: bool = False
    """Whether any cell trained in the compiled loop."""
    compiled_from: int | None = None
    versions: dict[str, str] = {}
    began: float = 0.0
    """The Unix time of its first start."""
    source_directory: str | None = None
    """In an evaluation, the experiment directory of its trial: `.` if that also holds the evaluation."""
    file_digests: dict[str, str] = {}
    """In an evaluation, the digest of each data file that it read, by path."""

    @property
    def earlier_steps(self) -> int:
        """The total update count of this trial's ancestors through `train.init_from`."""
        return self.parent.steps if self.parent else 0

    @property
    def total_steps(self) -> int:
        return self.earlier_steps + self.steps

    @property
    def total_seconds(self) -> float:
        return self.train_seconds + (self.parent.seconds if self.parent else 0.0)

    @property
    def has_adaptive_curriculum(self) -> bool:
        return bool(self.spec["train"].get("curriculum") == "adaptive")

    @property
    def spent_budget(self) -> float:
        """The fraction of `train.steps` or of `train.tokens` that training spent, whichever is larger."""
        return max(self.steps / (self.train.steps or math.inf), (self.tokens or 0) / (self.train.tokens or math.inf))

    @property
    def still_improving(self) -> bool | None:
        """Whether the budget ended while the validation score was rising. None if one validation cannot tell.

        The last quarter of the validations must exceed all earlier ones in its best score, and the quarter before it in
        its mean. An adaptive curriculum that admitted a length in the second half of the budget also counts.
        """
        metric, train, goal = self.metric, self.train, self.spec["train"]["validate"].get("goal")
        goal = metric.perfect if goal is None else goal
        if self.validation is None or train.steps == 0:
            return None
        is_at_goal = goal is not None and metric.reaches_score(self.validation, goal)
        if is_at_goal or (self.status == "done" and self.spent_budget < 1):
            return False
        if self.admissions and self.admissions[-1][1] > 0.5:
            return True
        ranks = [metric.rank(score) for _, _, score in self.curve]
        if len(ranks) < 2:
            return False if self.has_adaptive_curriculum else None
        count, margin = math.ceil(len(ranks) / 4), MIN_IMPROVEMENT * abs(metric.perfect or self.validation)
        earlier, last = ranks[:-count], ranks[-count:]
        return max(last) > max(earlier) + margin and fmean(last) > fmean(earlier[-count:]) + margin

    def get_length_range(self, exposure: str) -> tuple[int, int]:
        """Return the minimum and maximum length for `exposure` (`trained` or `validated`), including ancestors."""
        train = self.spec["train"]
        lengths = (train if exposure == "trained" else train["validate"])["lengths"]
        min_length, max_length = get_length_bounds(lengths)
        if exposure == "trained" and self.admitted:
            max_length = self.admitted
        min_length, max_length = self.length_ranges.get(exposure, (min_length, max_length))
        inherited = self.parent.spans[exposure] if self.parent else (min_length, max_length)
        if exposure == "trained" and train["steps"] == 0:
            return inherited
        return min(min_length, inherited[0]), max(max_length, inherited[1])

    def has_known_ancestry(self) -> bool:
        return self.parent.complete if self.parent else INIT_FROM not in self.settings

    def as_parent(self) -> Parent:
        settings = self.settings | ({INIT_FROM: self.parent.setup} if self.has_parent_seed() and self.parent else {})
        non_default = {key: value for key, value in settings.items() if key not in self.defaults}
        return Parent(
            setup=hash_json(non_default if self.status == "done" else [non_default, self.seed]),
            seed=self.seed,
            spans={exposure: self.get_length_range(exposure) for exposure in ("trained", "validated")},
            complete=self.has_known_ancestry(),
            steps=self.total_steps,
            seconds=self.total_seconds,
        )

    def has_parent_seed(self) -> bool:
        """Return whether this trial was initialised from a `parent` trial with the same `seed`."""
        return self.parent is not None and self.parent.seed == self.seed

    def get_max_length(self, exposure: str) -> int:
        return self.get_length_range(exposure)[1]

    def get_exposure(self, length: Length) -> str:
        """Return the `exposure` column for `length`: whether training or validation included that length."""
        if length == FILE:
            return "held out"
        (min_length, trained), (first, validated) = self.get_length_range("trained"), self.get_length_range("validated")
        if min_length <= length <= trained:
            return "trained"
        if (first if length < min_length else trained) <= length <= validated:
            return "validated"
        return "unknown" if not self.has_known_ancestry() else "shorter" if length < min_length else "unseen"

    def drop_stale_scores(self, file_digests: Mapping[str, str]) -> "Result":
        """Return a copy without the retest scores whose file digest differs from that in `file_digests`."""
        stale_paths = [path for path, digest in file_digests.items() if self.file_digests.get(path) != digest]
        scores = [score for score in self.scores if not any(path in score.changes.values() for path in stale_paths)]
        searches = [item for item in self.searches if not any(path in item.changes.values() for path in stale_paths)]
        digests = {path: digest for path, digest in self.file_digests.items() if path not in stale_paths}
        return self.model_copy(update={"scores": scores, "searches": searches, "file_digests": digests})

    def save(self, directory: Path, name: str = RESULT) -> None:
        write_atomically(directory / name, self.model_dump_json(indent=1))


def get_length_key(score: Score) -> float:
    """Return the sort key of `score`: its length, or infinity for a test file."""
    return math.inf if score.length == FILE else score.length


def check_format(stored_format: Any, path: Path) -> None:
    if stored_format != FORMAT:
        raise InputError(f"{path} has format {stored_format!s:.20}, but rnnbench reads {FORMAT}. Upgrade rnnbench.")


def read_result(path: Path) -> Result:
    try:
        stored = json.loads(path.read_bytes())
        check_format(stored["format"], path)
        result = Result.model_validate(stored | ({"trial": path.resolve().parent.name} if path.name == RESULT else {}))
        migrate_result(result, path.resolve().parent, read_result)
        return result
    except (ValueError, KeyError, TypeError, RecursionError):
        raise InputError(f"{path} is corrupt. Delete that file; running its spec again rebuilds it.") from None
