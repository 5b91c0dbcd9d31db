"""A mixer's longest solved lengths, from its trials or from the results that ship with the package."""

import csv
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel

from rnnbench.scorecards.spec import SIZED_TASK, SMALLER_SIZES, get_cap
from rnnbench.spec.settings import group_by_key
from rnnbench.store.result import Result

SHIPPED = Path(__file__).with_name("shipped.csv")
CAP_MARK, RISING_MARK, ERROR_MARK = "≥", "+", "!"


class SeedResult(BaseModel):
    """One trial of the suite, and one row of `SHIPPED`."""

    model: str
    task: str
    """A variant of the suite: a task, or a smaller size of one."""
    budget: float
    seed: int
    longest_solved: int
    """0 if no length is solved, or if the trial failed."""
    admitted: int
    still_improving: bool
    failed: bool
    """Whether training, or the test of a longer length, ended in an error."""
    hidden: int
    parameters: int
    state_bytes: int | None = None
    """At `longest_solved`, or else at the shortest length."""
    fingerprint: str = ""
    """Of a shipped result, the digest of the suite and of the code's revisions."""


def summarize_trial(model: str, budget: float, result: Result) -> SeedResult:
    search = result.searches[0] if result.status == "done" else None
    length = search.longest_solved if search else 0
    score = next((score for score in result.scores if int(score.length) >= length), None)
    return SeedResult(
        model=model,
        task=str(result.variant),
        budget=budget,
        seed=result.seed,
        longest_solved=length,
        admitted=result.admitted or 0,
        still_improving=bool(search and result.still_improving),
        failed=not search or search.limit in ("error", "memory"),
        hidden=result.spec["model"]["hidden"],
        parameters=result.parameters,
        state_bytes=score.state_bytes if score else None,
    )


@dataclass(frozen=True)
class Entry:
    """The seeds of one mixer on one task."""

    seeds: Sequence[SeedResult]

    @property
    def median(self) -> SeedResult:
        """The seed whose length more than half of the seeds reach, as in `summary.csv`."""
        return sorted(self.seeds, key=lambda seed: seed.longest_solved)[(len(self.seeds) - 1) // 2]

    @property
    def model(self) -> str:
        return self.seeds[0].model

    @property
    def task(self) -> str:
        return self.seeds[0].task

    @property
    def longest_solved(self) -> int:
        return self.median.longest_solved

    @property
    def lengths(self) -> list[int]:
        return [seed.longest_solved for seed in self.seeds]

    @property
    def is_at_cap(self) -> bool:
        return self.longest_solved >= get_cap(SIZED_TASK if self.task in SMALLER_SIZES else self.task)

    @property
    def is_rising(self) -> bool:
        return not self.is_at_cap and 2 * sum(seed.still_improving for seed in self.seeds) > len(self.seeds)

    @property
    def failed_count(self) -> int:
        return sum(seed.failed for seed in self.seeds)

    def __str__(self) -> str:
        suffix = RISING_MARK * self.is_rising + ERROR_MARK * bool(self.failed_count)
        return f"{CAP_MARK * self.is_at_cap}{self.longest_solved}{suffix}"


def build_entries(results: Iterable[SeedResult]) -> list[Entry]:
    return [Entry(seeds) for seeds in group_by_key(results, lambda result: (result.model, result.task))]


def read_shipped_results(path: Path = SHIPPED) -> list[SeedResult]:
    with path.open(encoding="utf-8", newline="") as file:
        return [SeedResult.model_validate({k: v for k, v in row.items() if v}) for row in csv.DictReader(file)]


def select_entries(results: Iterable[SeedResult], seeds: Sequence[int], budget: float = 1) -> list[Entry]:
    """Return the entries of `results` at `budget` that have all of `seeds`."""
    entries = build_entries(result for result in results if result.seed in seeds and result.budget == budget)
    return [entry for entry in entries if len(entry.seeds) == len(seeds)]
