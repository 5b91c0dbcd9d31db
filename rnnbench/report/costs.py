"""Memory and time by length: `profile.csv`, and the growth exponents fitted to it."""

import csv
import math
from collections.abc import Mapping, Sequence
from operator import attrgetter
from pathlib import Path
from statistics import fmean, linear_regression

from pydantic import BaseModel, Field

from rnnbench.errors import InputError
from rnnbench.formatting import Table, format_bytes
from rnnbench.report.aggregates import Group, split_by_task
from rnnbench.spec.settings import group_by_key
from rnnbench.store.files import PROFILE
from rnnbench.store.table import unescape_cell

NO_RECOMPUTE_BYTES = "no_recompute_train_bytes"
FLOPS = "flops_per_token"
MEASURES = {
    "state_bytes": "carried state",
    FLOPS: "FLOPs per token",
    "train_bytes": "training peak",
    NO_RECOMPUTE_BYTES: "peak without recomputation",
    "train_ms": "training update",
    "infer_ms": "inference",
    "serial_steps": "sequential steps",
}
METHOD_FLAGS = {
    "train_bytes": ("compiled", "fused", "recomputed"),
    NO_RECOMPUTE_BYTES: ("compiled", "fused"),
    "train_ms": ("compiled", "fused", "recomputed", "compiled_update"),
    "infer_ms": ("infer_compiled",),
}
"""For each measure that depends on how the model is executed, the fields of `Cost` that identify the method."""
MIN_EXPONENT, MIN_RECOMPUTED_BYTES_EXPONENT = 0.8, 0.4
"""The measures in `METHOD_FLAGS` grow at least linearly, and the peak with recomputation at least as the square root.

A fitted exponent below these limits therefore shows that fixed overhead dominates the measurements.
"""
MAX_CONSTANT_FLOPS_RATIO = 1.01
"""A count that grows by at most this factor over all lengths is constant. The readout's fraction varies slightly."""


class Cost(BaseModel):
    model: str
    label: str
    task: str
    length: int
    batch: int
    parameters: int
    state_bytes: int | None = None
    """Per sequence."""
    flops_per_token: float | None = None
    """Of the forward pass: two for each multiply-add."""
    train_bytes: int | None = None
    no_recompute_train_bytes: int | None = None
    """The training peak when every step's activations are kept. It equals `train_bytes` unless `recomputed`."""
    train_ms: float | None = None
    """One update, without generating its batch."""
    data_ms: float | None = None
    """Generating one training batch."""
    infer_ms: float | None = None
    token_microseconds: float | None = Field(default=None, exclude=True)
    """The inference time per token, measured during testing. `profile.csv` does not store it."""
    serial_steps: int | None = None
    """The number of sequentially dependent steps."""
    compiled: bool = False
    fused: bool = False
    """Whether training used a fused kernel for the full sequence."""
    recomputed: bool | None = False
    """Whether training recomputed activations in the backward pass. None if the file does not record the methods."""
    compiled_update: bool = False
    """Whether the timed update was one compiled pass. Memory is always measured layer by layer."""
    infer_compiled: bool = False
    """Whether inference ran in the compiled loop."""
    code: str | None = None
    """The digest of its plug-in files."""
    length_unit: str = "sequence length"
    """The unit of `length`."""


def read_profile(directory: Path) -> list[Cost]:
    path = directory / PROFILE
    if not path.is_file():
        return []
    try:
        with path.open(newline="", encoding="utf-8-sig") as file:
            rows = list(csv.DictReader(file))
        records = [{key: unescape_cell(cell) for key, cell in row.items() if cell} for row in rows]
        return [Cost.model_validate({"recomputed": None} | record) for record in records]
    except (ValueError, AttributeError, csv.Error):
        raise InputError(f"{path} is not a valid profile. Delete it, or run 'rnnbench profile' again.") from None


def collect_test_costs(lines: Sequence[tuple[str, Group]]) -> list[Cost]:
    """Return the state sizes and inference times measured while testing `lines`, which are (name, group) pairs."""
    costs, has_several_tasks = [], len(split_by_task(group for _, group in lines)) > 1
    # A network's cost does not depend on `train.lengths`, so one group per name and task suffices.
    for (name, group), *_ in group_by_key(lines, lambda line: [line[0], line[1].task]):
        network = {key: getattr(group.first, key) for key in ("model", "task", "parameters", "length_unit")}
        label = f"{name} on {group.task_title}" if has_several_tasks else name
        for point in group.points:
            times = [result.infer_ms[point.length] for result in group.results if point.length in result.infer_ms]
            per_token = [1e6 * score.seconds_per_token for score in point.scores if score.seconds_per_token]
            cost = Cost(**network, label=label, length=point.length, batch=1, state_bytes=point.state_bytes)
            cost.infer_ms = fmean(times) if times else None
            cost.token_microseconds = fmean(per_token) if per_token else None
            costs.append(cost)
    return costs


def get_series(costs: Sequence[Cost], measure: str) -> list[tuple[int, float]]:
    return sorted((cost.length, value) for cost in costs if (value := getattr(cost, measure)))


def split_by_method(costs: Sequence[Cost], measure: str) -> list[list[Cost]]:
    """Group the rows that have `measure` by network, batch size and execution method. No fit or line spans groups."""
    fields = ("label", "task", "parameters", "batch", "code", *METHOD_FLAGS.get(measure, ()))
    return group_by_key((cost for cost in costs if getattr(cost, measure)), attrgetter(*fields))


def _solve_flops_exponent(flops: Mapping[int, float]) -> float | None:
    """Return the k of a + b * length^k, from the longest three lengths of `flops` that have a constant ratio.

    The weights' constant `a` would bias a log-log slope at any practical length. Differences cancel it, and are
    usable because counts have no timing noise. Return None if no three lengths determine k.
    """
    longest, *shorter = sorted(flops, reverse=True)
    if flops[longest] <= MAX_CONSTANT_FLOPS_RATIO * flops[shorter[-1]]:
        return 0.0
    # A slot count that is rounded to a power of two is proportional only to lengths whose ratio is at least two.
    for middle in (length for length in shorter if 2 * length <= longest):
        if (shortest := middle**2 / longest) in flops:
            first, second = flops[middle] - flops[int(shortest)], flops[longest] - flops[middle]
            if second <= max(first, 0):  # bounded, or at most logarithmic
                return 0.0
            return round(math.log(second / first, longest / middle), 2) if first > 0 else None
    return None


def fit_exponent(costs: Sequence[Cost], measure: str) -> float | None:
    """Fit the k of cost ∝ length^k to one group of `split_by_method`, by least squares on log axes.

    The fit takes the lengths within a factor of 8 of the longest, and at least two. Return None if there is only one
    length, if the method is unknown, or if fixed overhead dominates.
    """
    pairs = sorted(dict(get_series(costs, measure)).items())
    if len(pairs) < 2:
        return None
    if measure == FLOPS:
        return _solve_flops_exponent(dict(pairs))
    pairs = [pair for pair in pairs if pair[0] >= min(pairs[-1][0] / 8, pairs[-2][0])]
    slope = linear_regression([math.log(n) for n, _ in pairs], [math.log(value) for _, value in pairs]).slope
    min_exponent = MIN_RECOMPUTED_BYTES_EXPONENT if measure == "train_bytes" and costs[0].recomputed else MIN_EXPONENT
    if measure in METHOD_FLAGS and (slope < min_exponent or costs[0].recomputed is None):
        return None
    return round(slope, 2) + 0.0  # never -0.0


def fit_row_exponents(costs: Sequence[Cost]) -> list[dict[str, float | None]]:
    """Return, for each row and measure, the exponent of the rows that share its method."""
    exponents: dict[int, dict[str, float | None]] = {id(cost): dict.fromkeys(MEASURES) for cost in costs}
    for measure in MEASURES:
        for group in split_by_method(costs, measure):
            exponent = fit_exponent(group, measure)
            for cost in group:
                exponents[id(cost)][measure] = exponent
    return [exponents[id(cost)] for cost in costs]


def select_measures(costs: Sequence[Cost]) -> dict[str, str]:
    """Return `MEASURES`, omitting uncounted FLOPs, and a no-recomputation peak that always equals the training peak."""
    is_shown = {NO_RECOMPUTE_BYTES: any(cost.recomputed for cost in costs), FLOPS: bool(get_series(costs, FLOPS))}
    return {measure: title for measure, title in MEASURES.items() if is_shown.get(measure, True)}


def _format_cost(measure: str, value: float | None) -> str:
    if measure.endswith("bytes") or value is None:
        return format_bytes(value)
    return f"{value:,.2f} ms" if measure.endswith("ms") else f"{value:,.0f}"


def _format_exponents(costs: Sequence[Cost], measure: str) -> str:
    """Format one exponent for each method, in order of length."""
    exponents = [fit_exponent(group, measure) for group in split_by_method(costs, measure)]
    return ", ".join("n/a" if exponent is None else f"{exponent:.2f}" for exponent in exponents)


def _describe_flagged_rows(costs: Sequence[Cost], flag: str) -> str:
    """List the labels that have `flag` set, with the lengths if it is set in only some of a label's rows."""
    descriptions = []
    for group in group_by_key((cost for cost in costs if cost.train_ms), attrgetter("label")):
        if lengths := [str(cost.length) for cost in group if getattr(cost, flag)]:
            descriptions.append(group[0].label + (f" (at {', '.join(lengths)})" if len(lengths) < len(group) else ""))
    return ", ".join(descriptions)


def build_cost_table(costs: Sequence[Cost]) -> Table:
    measures, rows = select_measures(costs), []
    for group in group_by_key(costs, attrgetter("label")):
        group = sorted(group, key=attrgetter("length"))
        rows += [[c.label, str(c.length), *(_format_cost(m, getattr(c, m)) for m in measures)] for c in group]
        if len(group) > 1:
            rows.append([group[0].label, "exponent", *(_format_exponents(group, measure) for measure in measures)])
    batches = " or ".join(dict.fromkeys(str(cost.batch) for cost in costs))
    notes = [
        f"State and FLOPs are for one sequence; the other columns are for a batch of {batches}.",
        "Exponent: 0 is constant, 1 linear and 2 quadratic in the length. Each execution method has its own.",
    ]
    if FLOPS in measures:
        notes.append(
            "FLOPs: two for each multiply-add of the forward pass. Their exponent excludes the constant term, "
            "and needs lengths such as n, 2n and 4n."
        )
    if any(cost.recomputed is None for cost in costs):
        notes.append("This profile does not record its execution methods. Run 'rnnbench profile' again.")
    elif any("n/a" in cell for row in rows for cell in row[2:]):
        notes.append("n/a: fixed overhead dominates, or the method ran at only one length. Add longer --lengths.")
    if data_times := [cost.data_ms for cost in costs if cost.data_ms is not None]:
        notes.append(f"Times exclude generating the batch, which took up to {max(data_times):,.2f} ms.")
    for flag, description in (
        ("fused", "in a fused kernel, which is faster than the eager loop"),
        ("compiled", "compiled, which is faster than the eager loop"),
        ("recomputed", "with recomputed activations, which saves memory and can cost time"),
    ):
        if labels := _describe_flagged_rows(costs, flag):
            notes.append(f"Trained {description}: {labels}.")
    return Table("Measured cost against length", ["model", "length", *measures.values()], rows, notes)
