"""The public function `rnnbench.scorecard`."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from rnnbench.api.arguments import Overrides, PartLike, read_overrides, split_name_and_options
from rnnbench.api.experiments import run_plan
from rnnbench.api.notebook import get_default_watcher
from rnnbench.errors import InputError
from rnnbench.formatting import format_value
from rnnbench.runner.plan import build_plan
from rnnbench.runner.watch import Watcher
from rnnbench.scorecards.entries import build_entries, read_shipped_results, select_entries, summarize_trial
from rnnbench.scorecards.spec import MAX_BUDGET, QUICK_SEEDS, SEEDS, TaskSuite, build_overrides
from rnnbench.scorecards.tables import Scorecard
from rnnbench.spec.assignments import Assignment
from rnnbench.spec.grid import Override
from rnnbench.spec.resolve import SECTION_KEYS
from rnnbench.store.directories import list_trial_directories
from rnnbench.store.files import FIGURES, SCORECARD, require_writable, validate_output_directory

TRIALS = "trials"
"""The subdirectory of a scorecard's output directory that holds its trials."""
PLOT_NAMES = ("scorecard", "capacity")
EXECUTION_KEYS = (("train", "device"), ("train", "threads"), ("train", "compile"))
"""The only keys of the suite that a user may override."""


def scorecard(
    model: PartLike | None = None,
    options: Overrides = (),
    *,
    quick: bool = False,
    budget: float = 1,
    out: str | Path | None = None,
    jobs: int | None = 0,
    scheduler: str | None = None,
    watcher: Watcher | None = None,
) -> Scorecard:
    """Train the mixer `model` on the task suite, and return its longest solved lengths beside the built-in mixers'.

    `budget` multiplies the training budget. Without `model`, return only the shipped results, and write files only if
    `out` is set.
    """
    if not 0 < budget <= MAX_BUDGET:
        raise InputError(f"--budget {budget}: the factor must be above 0 and at most {MAX_BUDGET}, as in --budget 4.")
    suite, shipped = TaskSuite(QUICK_SEEDS if quick else SEEDS, budget), read_shipped_results()
    entries = select_entries(shipped, suite.seeds, budget)
    card = Scorecard(suite, entries or select_entries(shipped, suite.seeds))
    if model is None:
        if options:
            raise InputError(f"options={options!r} need a model. Name the mixer first: my_cell.py:MyCell heads=2")
        if not entries:
            raise InputError(f"no results are shipped for --budget {budget:g}. Name a mixer to train it.")
        return _write_scorecard(card, _check_output_directory(out)) if out else card
    name, options = split_name_and_options(model, options)
    if not name.strip() or re.match(r"[\w.]+=|{", name):
        raise InputError(f"argument '{name}': name the mixer first, and then its options: my_cell.py:MyCell heads=2")
    overrides = read_overrides(options)
    directory = _check_output_directory(out or Path("results", _build_directory_name(name, overrides, suite)))
    card = run_suite(card, name, overrides, directory / TRIALS, jobs, scheduler, watcher or get_default_watcher())
    return _write_scorecard(card, directory) if card.user_entries else card


def run_suite(
    card: Scorecard,
    name: str,
    overrides: Sequence[Override],
    directory: Path,
    jobs: int | None,
    scheduler: str | None,
    watcher: Watcher,
) -> Scorecard:
    """Return `card` with the results and entries of the mixer `name`. There are no entries if every trial failed."""
    mixer_options = _extract_mixer_options(overrides)
    changes = build_overrides(name, mixer_options) + [item for item in overrides if item[0] in EXECUTION_KEYS]
    planned = build_plan(card.suite.build_source(name, changes), changes, directory, local=not scheduler)
    results = run_plan(planned, jobs, scheduler, watcher, report=False).results
    label = " ".join([results[0].spec["model"]["mixer"]["name"], *_format_options(mixer_options)])
    entries = build_entries(summarize_trial(label, card.suite.budget, result) for result in results)
    has_scores = any(result.status == "done" for result in results)
    return replace(card, user_entries=entries if has_scores else [], results=results)


def _extract_mixer_options(overrides: Sequence[Override]) -> list[Override]:
    """Return the `overrides` of the mixer's options, which are written `heads=2` or `model.mixer.heads=2`."""
    mixer_options = []
    for path, values in overrides:
        if path[:2] == ("model", "mixer") and len(path) > 2:
            mixer_options.append((path[2:], values))
        elif path[0] not in (*SECTION_KEYS[""], "name", "parameters"):
            mixer_options.append((path, values))
        elif path not in EXECUTION_KEYS:
            raise Assignment(path, None).make_error(
                "the task suite is fixed, so that lengths are comparable. Set only the mixer's options, as in heads=2, "
                "--budget, train.device, train.threads and train.compile. For other keys, use 'rnnbench run'."
            )
    return mixer_options


def _format_options(options: Sequence[Override]) -> list[str]:
    """Return `options` as sorted `key=value` strings, with booleans in lower case as on the command line."""
    values = {".".join(path): format_value(value) for path, (value,) in options}
    return [f"{key}={value.lower() if value in ('True', 'False') else value}" for key, value in sorted(values.items())]


def _build_directory_name(name: str, overrides: Sequence[Override], suite: TaskSuite) -> str:
    label = " ".join([name.rpartition(":")[2], *_format_options(_extract_mixer_options(overrides))])
    suffix = "-quick" * suite.is_quick + f"-budget-{suite.budget:g}" * (suite.budget != 1)
    return f"scorecard-{re.sub(r'[^A-Za-z0-9_.]+', '-', label)[:80].strip('-.')}{suffix}"


def _check_output_directory(out: str | Path) -> Path:
    directory = validate_output_directory(out)
    if list_trial_directories(directory):
        raise InputError(f"{directory} contains an experiment, whose report would be overwritten. Set another --out.")
    table = directory / SCORECARD
    files = [
        *directory.glob(SCORECARD),
        *(path for name in PLOT_NAMES for path in directory.glob(f"{FIGURES}/{name}*")),
    ]
    if files and not (
        table.is_file() and re.match(rb"\W*model\W+task\W+(longest_solved\W+unit|score\W+std)", table.read_bytes())
    ):
        raise InputError(f"{files[0]} was not written by rnnbench, and would be overwritten. Set another --out.")
    validate_output_directory(directory / TRIALS)
    return require_writable(directory)


def _write_scorecard(card: Scorecard, directory: Path) -> Scorecard:
    from rnnbench.scorecards.page import write_files  # matplotlib is slow to import

    return replace(card, report=write_files(card, directory))
