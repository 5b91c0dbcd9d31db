"""`profile`, `sample` and `check`, which need no trained model."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rnnbench.api.arguments import (
    LengthsLike,
    Overrides,
    PartLike,
    get_output_directory,
    make_lengths_override,
    read_named_part,
    read_overrides,
    split_name_and_options,
)
from rnnbench.api.notebook import get_default_watcher
from rnnbench.api.recording import build_recording, format_command_line
from rnnbench.checks.conformance import Finding, check_model, check_task
from rnnbench.errors import InputError
from rnnbench.evaluation.scoring import iter_examples
from rnnbench.parts import TASKS, find_registry
from rnnbench.report.compare import refresh_report
from rnnbench.report.costs import Cost, fit_row_exponents
from rnnbench.runner.configs import resolve_configs
from rnnbench.runner.watch import Watcher
from rnnbench.spec.source import SpecLike, open_spec
from rnnbench.store.commands import Command
from rnnbench.store.files import (
    COMMANDS,
    PROFILE,
    lock_experiment,
    require_replaceable,
    require_writable,
    write_atomically,
)
from rnnbench.store.table import to_csv

Example = dict[str, list[Any]]


def profile(
    spec: SpecLike,
    overrides: Overrides = (),
    *,
    lengths: LengthsLike | None = None,
    out: str | Path | None = None,
    watcher: Watcher | None = None,
    trust_code: bool = False,
) -> list[Cost]:
    """Return the memory and time of each model of `spec` at each of `lengths`, and write them to `profile.csv`."""
    from rnnbench.analysis.profiling import measure_costs

    source, watcher = open_spec(spec, trust_code), watcher or get_default_watcher()
    directory = require_writable(get_output_directory(source, out))
    changes, length_changes = read_overrides(overrides, as_axes=True), make_lengths_override(lengths, "train.lengths")
    require_replaceable(directory / COMMANDS)
    costs = list(measure_costs(resolve_configs(source, changes + length_changes), lengths is not None, watcher))
    rows = [
        cost.model_dump() | {f"{measure}_exponent": exponent for measure, exponent in exponents.items()}
        for cost, exponents in zip(costs, fit_row_exponents(costs), strict=True)
    ]
    with lock_experiment(directory):
        write_atomically(directory / PROFILE, to_csv(rows))
    length_list = next((",".join(values[0]) for _, values in length_changes), None)
    line = format_command_line("profile", spec, changes, lengths=length_list, out=out)
    command = Command(name="profile", line=line, lengths=length_list)
    build_recording(command, source.tree, changes, directory).save(directory)
    watcher.show_note(f"Wrote {directory / PROFILE} and {refresh_report(directory)}")
    return costs


def iter_decoded_examples(task: str, options: Overrides, length: int, count: int, seed: int) -> Iterator[Example]:
    """Yield `count` decoded examples of `task`, holding one batch in memory at a time."""
    built_task = read_named_part(TASKS, task, options).build()
    make_lengths_override(length, "length")  # raises if `length` is out of range
    if reason := built_task.refusal(length):
        raise InputError(f"--length: {task} cannot have length {length}: {reason}.")
    batches = iter_examples(built_task, seed, "test", length, count)
    return (example for batch in batches for example in built_task.spell(batch))


def sample(task: PartLike, options: Overrides = (), *, length: int = 6, count: int = 3, seed: int = 0) -> list[Example]:
    """Return `count` examples from the test set of `task` for `seed`, as `{"input": [...], "target": [...]}`."""
    return list(iter_decoded_examples(*split_name_and_options(task, options), length, count, seed))


def check(name: PartLike, options: Overrides = ()) -> list[Finding]:
    """Return the conformance findings for the model or task `name`: a built-in, `my_file.py:Name`, or a class."""
    name, options = split_name_and_options(name, options)
    part_registry = find_registry(name)
    part = read_named_part(part_registry, name, options)
    return check_task(part) if part_registry is TASKS else check_model(part)
