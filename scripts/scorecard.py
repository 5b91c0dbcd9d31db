"""Train the shipped scorecard's missing or stale results, draw its figures, and print its stability."""

import argparse
from collections.abc import Sequence
from functools import partial
from itertools import combinations
from pathlib import Path

from filelock import FileLock
from scipy.stats import spearmanr

from rnnbench.api.arguments import read_overrides
from rnnbench.api.scorecards import run_suite
from rnnbench.formatting import Table
from rnnbench.report.style import use_style
from rnnbench.runner.watch import SILENT
from rnnbench.scorecards.entries import SHIPPED, Entry, SeedResult, read_shipped_results, select_entries
from rnnbench.scorecards.figures import create_plots
from rnnbench.scorecards.mixers import is_representative, list_mixers
from rnnbench.scorecards.spec import QUICK_SEEDS, SEEDS, TaskSuite, compute_fingerprint, list_tasks
from rnnbench.scorecards.tables import Scorecard
from rnnbench.spec.settings import hash_json
from rnnbench.store.files import LOCK, write_atomically
from rnnbench.store.table import to_csv

OUTPUT_DIRECTORY = Path("results", "scorecard")
FIGURE_DIRECTORY = Path(__file__).parent.parent / "results" / "reference" / "scorecard"
OTHER_SEEDS, LONG_BUDGET = (3, 4, 5), 4
LONG_BUDGET_MIXERS = (
    *("self_attention", "stack", "deltanet", "deltanet negative_eigenvalues=true", "gla"),
    *("mamba2", "mamba", "mingru", "lstm", "rnn"),
)


def list_missing_seeds(mixer: str, seeds: Sequence[int], budget: float) -> list[int]:
    key = mixer, budget, compute_fingerprint(mixer)
    stored = {row.seed for row in read_shipped_results(SHIPPED) if (row.model, row.budget, row.fingerprint) == key}
    return [seed for seed in seeds if seed not in stored]


def train_mixer(mixer: str, seeds: Sequence[int], budget: float, jobs: int | None) -> list[SeedResult]:
    name, *options = mixer.split()
    suite = TaskSuite(tuple(seeds), budget, is_representative(mixer) and budget == 1 and min(seeds) in SEEDS)
    directory = OUTPUT_DIRECTORY / f"{name}-{hash_json([options, budget, seeds])[:4]}"
    card = run_suite(Scorecard(suite, []), name, read_overrides(options), directory, jobs, None, SILENT)
    for result in card.failed:
        print(f"{result.trial} failed, and counts as 0: {result.error}")
    if not card.user_entries:
        raise SystemExit(f"No trial of {mixer} finished. Fix the errors above, and run it again.")
    print(mixer, *(f"{entry.task} {entry.lengths}" for entry in card.user_entries), sep="; ", flush=True)
    fingerprint = {"fingerprint": compute_fingerprint(mixer)}
    return [seed.model_copy(update=fingerprint) for entry in card.user_entries for seed in entry.seeds]


def store_results(results: Sequence[SeedResult]) -> None:
    """Add one mixer's `results` to `SHIPPED`, and drop its stale rows and those of unregistered mixers."""
    mixers, model, fingerprint = list_mixers(), results[0].model, results[0].fingerprint
    with FileLock(OUTPUT_DIRECTORY / LOCK):
        stored = [row for row in read_shipped_results(SHIPPED) if row.model != model or row.fingerprint == fingerprint]
        rows = {(mixers.index(r.model), r.budget, r.seed, r.task): r for r in [*stored, *results] if r.model in mixers}
        write_atomically(SHIPPED, to_csv([rows[key].model_dump() for key in sorted(rows)]))


def compute_rank_correlation(first: Sequence[Entry], second: Sequence[Entry], task: str) -> tuple[float, int]:
    """Return Spearman's correlation on `task`, and the number of mixers, without those at the cap in both tables."""
    by_model = {entry.model: entry for entry in second if entry.task == task}
    pairs = [(entry, by_model[entry.model]) for entry in first if entry.task == task and entry.model in by_model]
    lengths = [(a.longest_solved, b.longest_solved) for a, b in pairs if not (a.is_at_cap and b.is_at_cap)]
    return float(spearmanr(lengths).statistic) if len(lengths) > 2 else float("nan"), len(lengths)


def build_stability_table(results: Sequence[SeedResult]) -> Table:
    """Return the rank correlations between each two tables that `results` has."""
    shipped, select_seeds = select_entries(results, SEEDS), partial(select_entries, results)
    comparisons = {
        "Seeds 0 to 2, and 3 to 5": (shipped, select_seeds(OTHER_SEEDS)),
        **{f"Seed {a}, and seed {b}": (select_seeds([a]), select_seeds([b])) for a, b in combinations(SEEDS, 2)},
        "Full, and quick (its seed 0)": (shipped, select_seeds(QUICK_SEEDS)),
        "Full, and seed 3": (shipped, select_seeds(OTHER_SEEDS[:1])),
        f"Full, and {LONG_BUDGET} times its budget": (shipped, select_seeds(SEEDS, LONG_BUDGET)),
    }
    rows = [
        [name, *("{:.2f} ({})".format(*compute_rank_correlation(*tables, task)) for task in list_tasks())]
        for name, tables in comparisons.items()
        if all(tables)
    ]
    return Table("Rank correlation (number of mixers)", ["Tables", *list_tasks()], rows)


def write_figures(results: Sequence[SeedResult]) -> None:
    if entries := select_entries(results, SEEDS):
        with use_style():
            for plot in create_plots(Scorecard(TaskSuite(), entries)):
                write_atomically(FIGURE_DIRECTORY / f"{plot.name}.png", plot.encode("png"))


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mixers", nargs="*", help="The mixers to train. Default: all built-in mixers.")
    parser.add_argument("--force", action="store_true", help="Also train results that are up to date.")
    parser.add_argument("--stability", action="store_true", help="Also train the other seeds and the longer budget.")
    parser.add_argument("--jobs", type=int, help="Number of parallel trials. Default: one per core.")
    options = parser.parse_args(arguments)
    if unknown := [mixer for mixer in options.mixers if mixer not in list_mixers()]:
        parser.error(f"{unknown[0]} is not one of: {', '.join(list_mixers())}")
    runs = [(mixer, SEEDS, 1) for mixer in options.mixers or list_mixers()]
    if options.stability:
        longer_runs = [(mixer, SEEDS, LONG_BUDGET) for mixer, _, _ in runs if mixer in LONG_BUDGET_MIXERS]
        runs += [(mixer, OTHER_SEEDS, 1) for mixer, _, _ in runs] + longer_runs
    for mixer, seeds, budget in runs:
        if missing_seeds := seeds if options.force else list_missing_seeds(mixer, seeds, budget):
            store_results(train_mixer(mixer, missing_seeds, budget, options.jobs))
    write_figures(results := read_shipped_results(SHIPPED))
    print(build_stability_table(results).markdown())


if __name__ == "__main__":
    main()
