"""`probe.json`: the result of `probe` in a trial's directory, which the report reads."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

from rnnbench.store.files import PROBE, is_generated_file, read_json_file, require_replaceable, write_atomically
from rnnbench.store.result import Result


class Probe(BaseModel):
    """What one trial's state holds of its input, and the shortest inputs on which its output is wrong."""

    memory_metric: Literal["accuracy", "r2"]
    memory_curve: list[float]
    """By lag from 0, a linear probe's score on held-out sequences."""
    untrained_curve: list[float]
    chance_curve: list[float]
    """The score of the constant prediction that best fits the probe's training sequences."""
    capacity: float
    """The sum over lags of (score - chance) / (1 - chance). For R² that is Jaeger's memory capacity."""
    untrained_capacity: float
    source: Literal["state", "output"]
    """What was probed. `output` is the last step's features, for a model that does not report its state."""
    state_size: int
    """The number of real values that were probed."""
    feature_count: int
    """The probe's input width: less than `state_size` if the state was projected."""
    train_sequences: int
    test_sequences: int
    length: int
    """The length of the examples, in the task's unit."""
    failures: list[dict[str, Any]]
    """Each has `input`, `target` and `output`. The shortest is first."""
    failure_search_limit: int | None
    """The maximum length of the search for `failures`, or None if it covered the test file."""
    name: str
    """The configuration's name, which is unique within `task`."""
    task: str
    trial: str
    seed: int
    step: int
    """The update whose weights were probed. The record is stale if `best_step` differs."""

    def save(self, trial_directory: Path) -> None:
        require_replaceable(trial_directory / PROBE)
        write_atomically(trial_directory / PROBE, self.model_dump_json())


def read_probes(directories: Sequence[Path], results: Sequence[Result]) -> dict[str, Probe]:
    """Return, by trial name, the probes in `directories` that are of the current weights of one of `results`."""
    paths = [path for directory in directories for path in (*directory.glob(PROBE), *directory.glob(f"*/{PROBE}"))]
    probes = {path.resolve().parent.name: read_json_file(Probe, path) for path in filter(is_generated_file, paths)}
    return {r.trial: probe for r in results if (probe := probes.get(r.trial)) and probe.step == r.best_step}
