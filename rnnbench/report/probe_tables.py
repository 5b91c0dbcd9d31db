"""The tables of `probe`: memory curves and the shortest wrong inputs."""

from collections.abc import Mapping, Sequence
from typing import Any

from rnnbench.formatting import Table, format_values
from rnnbench.report.aggregates import Group
from rnnbench.spec.settings import group_by_key
from rnnbench.store.probes import Probe

METRIC_NAMES = {"accuracy": "accuracy", "r2": "R²"}
MAX_LAG_COLUMNS = 10
MAX_PRINTED_STEPS = 80


def name_probes(groups: Sequence[Group], probes: Mapping[str, Probe]) -> list[Probe]:
    """Return the first of each group's `probes`, which are keyed by trial, with the names that the group has."""
    return [
        probe.model_copy(update={"name": group.trained_name, "task": group.task_title})
        for group in groups
        if not group.changes and (probe := next((probes[r.trial] for r in group.results if r.trial in probes), None))
    ]


def group_comparable_probes(probes: Sequence[Probe]) -> list[tuple[str, list[Probe]]]:
    """Return a title and the probes of each task and length. They have one chance level."""
    probe_sets = group_by_key(probes, lambda probe: (probe.task, probe.length, probe.chance_curve))
    return [(f"{probes[0].task}, length {probes[0].length:,}", probes) for probes in probe_sets]


def _select_lags(lag_count: int) -> list[int]:
    """Return up to `MAX_LAG_COLUMNS` lags from the first to the last, in roughly geometric steps."""
    if lag_count <= MAX_LAG_COLUMNS:
        return list(range(lag_count))
    return [max(index, round(lag_count ** (index / (MAX_LAG_COLUMNS - 1))) - 1) for index in range(MAX_LAG_COLUMNS)]


def _list_caveats(probes: Sequence[Probe]) -> list[str]:
    caveats = []
    if names := [probe.name for probe in probes if probe.source == "output"]:
        caveats.append(f"No per-sequence state is reported by {', '.join(names)}, so the last output was probed.")
    if projected := [probe for probe in probes if probe.feature_count < probe.state_size]:
        caveats.append(
            f"A state of more than {projected[0].feature_count:,} values was randomly projected to that many, "
            "so it may hold more than this shows."
        )
    return caveats


def _build_curve_table(title: str, probes: Sequence[Probe]) -> Table:
    first, lags = probes[0], _select_lags(len(probes[0].memory_curve))

    def format_curve(curve: list[float]) -> list[str]:
        return [f"{curve[lag]:z.2f}" for lag in lags]

    rows = []
    for probe in probes:
        rows.append([probe.name, f"{probe.state_size:,}", f"{probe.capacity:z.1f}", *format_curve(probe.memory_curve)])
        rows.append(["  untrained", "", f"{probe.untrained_capacity:z.1f}", *format_curve(probe.untrained_curve)])
    rows.append(["chance", "", "0.0", *format_curve(first.chance_curve)])
    note = (
        f"The {METRIC_NAMES[first.memory_metric]} with which a linear probe recovers the input of each lag from the "
        f"state after the last input step. It is fitted to {first.train_sequences:,} sequences of independent "
        f"steps and tested on {first.test_sequences:,} others, for one seed. Capacity is the sum over all lags of "
        "(score − chance) / (1 − chance)."
    )
    header = ["model", "values", "capacity", "lag 0", *map(str, lags[1:])]
    return Table(f"Memory curve: {title}", header, rows, [note, *_list_caveats(probes)])


def _format_sequence(values: list[Any]) -> str:
    if len(values) <= MAX_PRINTED_STEPS:
        return format_values(values)
    half = MAX_PRINTED_STEPS // 2
    return f"{format_values(values[:half])} … {format_values(values[-half:])}"


def _build_failure_table(probe: Probe) -> Table:
    keys, limit = ["input", "target", "output"], probe.failure_search_limit
    rows = [
        [str(len(failure["input"])), *(_format_sequence(failure[key]) for key in keys)] for failure in probe.failures
    ]
    scope = f"random examples of lengths up to {limit:,}" if limit else "the test split"
    title = f"Shortest wrong inputs: {probe.name} on {probe.task}, seed {probe.seed}"
    note = f"The shortest found in {scope}." if rows else f"None was found in {scope}."
    return Table(title, ["steps", *keys] if rows else [], rows, [note], words=4 if rows else 0)


def build_probe_tables(probes: Sequence[Probe]) -> list[Table]:
    curve_tables = [_build_curve_table(*titled_probes) for titled_probes in group_comparable_probes(probes)]
    return [*curve_tables, *map(_build_failure_table, probes)]
