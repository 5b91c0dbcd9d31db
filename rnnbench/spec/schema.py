"""The options of the `train` and `eval` sections, and the top-level keys of a spec."""

import math
from bisect import bisect_right
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Final, Literal

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PlainValidator,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from rnnbench.options import OptionError, Options, parse_integer
from rnnbench.plugins.loading import Function
from rnnbench.spec.lengths import MAX_LENGTH, Lengths, read_integers
from rnnbench.spec.optimizer import OptimizerName, ParameterGroup

MAX_TRIALS = 10_000
MAX_SAMPLES = 10_000_000
ADAPTIVE: Final = "adaptive"
INITIAL_RATE = 1e-2
"""The first candidate of the learning-rate search, and the rate of a configuration until it is tuned."""


class Validation(Options):
    lengths: Lengths | None = None
    """Lengths to validate at. By default the longest training length; if `adaptive`, also its half, quarter, etc."""
    every: PositiveInt = 100
    """Updates between validations. In the eager loop, each also saves a checkpoint."""
    samples: Annotated[int, Field(ge=1, le=MAX_SAMPLES)] = 128
    """Examples at each length, at most 10,000,000."""
    goal: float | None = None
    """The main metric's score at which to stop early. By default an accuracy of 1, and none for other metrics."""
    hold: PositiveInt = 2
    """How many validations in a row must reach the goal, at every length."""
    patience: PositiveInt | None = None
    """Also stop after this many validations in a row that are no better than the best."""


class Train(Options):
    lengths: Lengths = (1, 2, 3, 4, 5, 6, 7, 8)
    """A number, a range such as `1..8`, or a list. Each batch takes one, uniformly."""
    steps: NonNegativeInt | None = 3000
    """The maximum number of updates."""
    tokens: PositiveInt | None = None
    """In place of `steps`, the maximum number of time steps, summed over all examples, without padding."""
    batch: PositiveInt = 32
    """Examples in each update."""
    optimizer: OptimizerName = "adam"
    """PyTorch's optimiser of that name, or `my_file.py:name`. `muon` leaves all but hidden matrices to AdamW."""
    lr: PositiveFloat | Literal["tune"] = 5e-3
    """The learning rate, at its peak. `tune` chooses one per configuration, on validation, with a separate seed."""
    momentum: Annotated[float, Field(ge=0, lt=1)] = 0.9
    """Momentum, which is β₁ in Adam and AdamW."""
    smoothing: Annotated[float, Field(ge=0, lt=1)] = 0.99
    """The decay rate of the mean squared gradient: β₂ in Adam and AdamW, α in RMSprop."""
    weight_decay: NonNegativeFloat = 0.0
    """Decoupled in AdamW and Muon, an L2 penalty in the others. It excludes biases, norms and other vectors."""
    parameter_groups: tuple[ParameterGroup, ...] = ()
    """Other rates for some parameters, as in `[{match: readout.*, lr: 1e-3, weight_decay: 0}]`."""
    clip: PositiveFloat | None = 1.0
    """The largest gradient norm. `null` switches clipping off."""
    schedule: Literal["constant", "cosine", "linear", "trapezoid"] = "constant"
    """How the learning rate falls to zero over `steps` or `tokens`. `trapezoid` falls only in the last third."""
    warmup: NonNegativeInt = 0
    """Updates over which the learning rate first rises from zero."""
    curriculum: NonNegativeInt | Literal["adaptive"] = 0
    """Updates over which the lengths are admitted, shortest first. `adaptive` admits more as those are learned."""
    validation: Validation = Field(default=Validation(), alias="validate")
    """When to validate, and when to stop."""
    early_stop: bool = True
    """`false` spends the whole budget, regardless of validation scores."""
    init_from: Path | None = None
    """A trial directory whose best weights start training. For an experiment directory, the trial with this seed."""
    device: Literal["auto", "cpu", "cuda", "mps"] = "auto"
    """`auto` takes a usable CUDA GPU for a million parameters or more with no per-step loop, and else the CPU."""
    threads: Annotated[int, Field(ge=1, le=1024)] = 1
    """CPU threads for each trial. In the compiled loop they change no result."""
    compile: Literal["auto"] | bool = "auto"
    """Run cells in the compiled loop. `auto` does so in all but the shortest runs."""

    @model_validator(mode="after")
    def _reject_groups_with_factory(self) -> "Train":
        if self.parameter_groups and isinstance(self.optimizer, Function):
            raise OptionError("parameter_groups", f"{self.optimizer.name} builds the optimiser and must define them.")
        return self

    @model_validator(mode="after")
    def _require_budget(self) -> "Train":
        if self.steps is None and self.tokens is None:
            raise OptionError("steps", "needs a number, unless train.tokens is set.")
        return self

    def estimate_steps(self) -> int:
        """Return `steps`, or else the updates that `tokens` allows at the longest length, with as long an answer."""
        if self.steps is not None:
            return self.steps
        return math.ceil((self.tokens or 0) / (2 * self.batch * self.lengths[-1]))

    def list_validation_lengths(self) -> tuple[int, ...]:
        if self.validation.lengths or self.curriculum != ADAPTIVE:
            return self.validation.lengths or self.lengths[-1:]
        # A model may never reach the longest length, where its score would then select arbitrary weights.
        limits = (self.lengths[-1] >> shift for shift in range(self.lengths[-1].bit_length()))
        return tuple(sorted({self.lengths[max(0, bisect_right(self.lengths, limit) - 1)] for limit in limits}))


def fit_default_ramps(train: Train, recipes: Sequence[Mapping[str, Any]], written_keys: Collection[str]) -> Train:
    """Shorten a `curriculum` or `warmup` from `recipes` to a fraction of the budget.

    It takes at most half of the run, or the fraction that it has in its own recipe if that is larger. The last recipe
    has precedence. A value that the spec gives, under one of the dotted `written_keys`, is left as it is.
    """
    changes, steps = {}, train.estimate_steps()
    for name in ("warmup", "curriculum") if len(train.lengths) > 1 else ("warmup",):
        recipe = next((recipe for recipe in reversed(recipes) if name in recipe), None)
        if recipe is None or f"train.{name}" in written_keys or not steps or recipe[name] == ADAPTIVE:
            continue
        ramp_steps = getattr(train, name)
        recipe_steps = parse_integer(recipe.get("steps", Train.model_fields["steps"].default))
        scaled_steps = ramp_steps * steps // recipe_steps if ramp_steps < recipe_steps else 0
        changes[name] = min(ramp_steps, max(steps // 2, scaled_steps))
    return train.model_copy(update=changes)


EXECUTION_KEYS = {"device", "threads", "compile", "init_from"}
"""Keys of `train` that do not enter the trial hash. The weights that `init_from` refers to do."""


class Eval(Options):
    lengths: Lengths | None = None
    """Lengths to test at. By default 1, 2, 4 and 8 times the sweep's longest training length, if the task allows."""
    samples: Annotated[int, Field(ge=1, le=MAX_SAMPLES)] = 256
    """Examples at each length, at most 10,000,000."""
    solved: float | None = None
    """The main metric's score that counts as solved. By default, the task's."""
    slots: Lengths | None = None
    """Also test the same weights with each of these slot counts, if the model has slots."""
    up_to: Annotated[int, Field(ge=1, le=MAX_LENGTH)] | None = None
    """Also search for the longest solved length up to this one, by doubling and bisection, to within 10%."""


def read_seeds(value: Any) -> tuple[int, ...]:
    count = parse_integer(value) if isinstance(value, str | int) else None
    if isinstance(count, int) and not 1 <= count <= MAX_TRIALS:
        raise ValueError(f"a single number is a count, from 1 to {MAX_TRIALS:,}. For that one seed, write [{count}].")
    return tuple(range(count)) if isinstance(count, int) else read_integers(value, 0, 2**63 - 1)


class Experiment(Options):
    """The top-level keys of a spec other than `model`, `task`, `train`, `eval`, `sweep` and `variants`."""

    seeds: Annotated[tuple[int, ...], PlainValidator(read_seeds)] = (0,)
    """A count (3 means seeds 0, 1 and 2), or a list such as `[7, 8]`."""
    description: str = ""
    """A sentence or two for the top of the report."""
    published: dict[str, dict[str, float]] = Field(default={})
    """A paper's figures, by task and then by configuration, mixer or model, for the table of several tasks."""
    labels: dict[str, str] = Field(default={})
    """Names to show in tables and figures instead of rnnbench's, as in `{deltanet: DeltaNet}`."""
