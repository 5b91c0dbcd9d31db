"""The record of a learning-rate search, as stored in a tuned trial's result."""

from typing import Literal

from pydantic import BaseModel


class Candidate(BaseModel):
    """The validation scores of one learning rate's best checkpoint. They are None if training diverged."""

    lr: float
    score: float | None = None
    loss: float | None = None
    baseline: float | None = None
    """The input-blind baseline's score on the same examples."""
    steps: int = 0
    seconds: float = 0.0


StopReason = Literal["inside", "solved", "chance", "limit"]
STOP_REASONS: dict[StopReason, str] = {
    "inside": "neither adjacent rate scored better",
    "solved": "it and its neighbour both have a perfect score",
    "chance": "no rate clearly beat the baseline, so it was chosen by loss",
    "limit": "the search reached the end of its range, and a rate beyond it may be better",
}


class Tuning(BaseModel):
    lr: float
    ending: StopReason
    """Why the search stopped."""
    seed: int
    rungs: list[Candidate]
    """The candidates, by ascending learning rate."""
