"""Rerun bundled experiments, and compare the results with `results/reference/` or replace the reference."""

import csv
import json
import platform
import shlex
import subprocess
import sys
from collections import defaultdict
from hashlib import sha256
from pathlib import Path
from typing import Annotated

import cpuinfo
import typer

import rnnbench
from rnnbench.cli.output import print_message, print_tables
from rnnbench.errors import suggest_name
from rnnbench.formatting import Table, format_score
from rnnbench.plugins import registry
from rnnbench.store.directories import read_results
from rnnbench.store.files import FIGURES, RESULTS

ROOT = Path(__file__).parent.parent
REFERENCE = ROOT / "results" / "reference"
CLUSTER_ONLY = {"chomsky-paper"}
SEEDS = {
    "copy": "20..29",
    "reverse": "10..19",
    "min": "10..14",
    "next-word": "10..12",
    "stack-reverse": "20..29",
    "copy-long": "200..209",
}
"""Seed overrides for claims that need more seeds, or held-out ones. None was used to tune its spec."""
MAIN_FIGURES = {
    "recall-vs-state": "state",
    "capacity": "capacity",
    "more-slots": "slots",
    "copy-long": "solved",
    "gradients": "learning",
}
MAX_ROWS = 20
Rows = dict[tuple[str, ...], dict[str, str]]


def make_arguments(name: str) -> list[str]:
    return ["run", name, *([f"seeds={SEEDS[name]}"] if name in SEEDS else [])]


def get_work_directory() -> Path:
    """Return a directory named by the source's digest, so that a run resumes only trials of the same code."""
    files = sorted(path for top in ("rnnbench", "tasks") for path in (ROOT / top).rglob("*.py"))
    return Path("results", "reproduced", sha256(b"".join(path.read_bytes() for path in files)).hexdigest()[:12])


def save_reference(name: str, directory: Path, commit: str) -> None:
    target, results = REFERENCE / name, read_results([directory])
    target.mkdir(parents=True, exist_ok=True)
    (target / RESULTS).write_bytes((directory / RESULTS).read_bytes())
    rnnbench.compare(directory)  # writes the PNG files
    choices = (directory / FIGURES / f"{stem}.png" for stem in (MAIN_FIGURES.get(name, "score"), "file"))
    (target / "figure.png").write_bytes(next(filter(Path.exists, choices)).read_bytes())
    processor = "{brand_raw}, family {family}, model {model}".format_map(defaultdict(str, cpuinfo.get_cpu_info()))
    record = {
        "command": shlex.join(["rnnbench", *make_arguments(name)]),
        "commit": commit,
        "versions": results[0].versions,
        "hardware": {"processor": processor, "device": results[0].device, "threads": results[0].threads},
        "system": f"{platform.system()} {platform.machine()}",
        "metrics": {result.task: result.metric.name for result in results},
        "trials": len(results),
        "failed": [result.trial for result in results if result.status != "done"],
        "train_seconds": round(sum(result.train_seconds for result in results)),
    }
    (target / "run.json").write_text(json.dumps(record, indent=1) + "\n", "utf-8")


def _read_rows(directory: Path) -> Rows:
    with (directory / RESULTS).open(newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    return {
        (row["trial"], row["length"], *(row[key] for key in row.get("retested", "").split())): row
        | {"train_seconds": ""}
        for row in rows
    }


def compare_with_reference(name: str, directory: Path) -> Table:
    """Return a table of the rows in `directory` that differ from the reference `name`, ignoring `train_seconds`."""
    old, new = _read_rows(REFERENCE / name), _read_rows(directory)
    metrics = json.loads((REFERENCE / name / "run.json").read_bytes())["metrics"]
    changed = [key for key in old | new if key not in old or key not in new or old[key].items() - new[key].items()]
    if not changed:
        return Table(f"{name}: all {len(old)} rows are identical to the reference's", [], [])

    def get_score(rows: Rows, key: tuple[str, ...]) -> float | None:
        cell = rows[key].get(metrics.get(rows[key]["task"])) if key in rows else None
        return float(cell) if cell else None

    def get_change(key: tuple[str, ...]) -> float:
        old_score, new_score = get_score(old, key), get_score(new, key)
        return float("inf") if old_score is None or new_score is None else new_score - old_score

    table_rows = []
    for key in sorted(changed, key=lambda key: -abs(get_change(key)))[:MAX_ROWS]:
        scores = (format_score(get_score(rows, key)) for rows in (old, new))
        table_rows.append([" ".join([key[0], *key[2:]]), key[1], *scores, f"{get_change(key):+.2g}"])
    solved = [sum(row["solved"] == "True" for row in rows.values()) for rows in (old, new)]
    notes = [
        f"Solved rows: {solved[0]} of {len(old)} in the reference, and {solved[1]} of {len(new)} in this run.",
        "Rounding differs between processors and torch versions, which changes a run as much as another seed.",
    ]
    title = f"{name}: {len(changed)} of {len(old | new)} rows differ"
    return Table(title, ["trial", "length", "reference", "this run", "change"], table_rows, notes)


def main(
    names: Annotated[list[str] | None, typer.Argument(help="Default: all with a reference.")] = None,
    replace: Annotated[bool, typer.Option("--save", help="Replace the reference with these runs.")] = False,
) -> None:
    known = [name for name in registry.list_experiments() if name not in CLUSTER_ONLY]
    for name in set(names or ()) - set(known):
        raise typer.BadParameter(f"'{name}' has no reference. {suggest_name(name, known)}")
    work_directory, failed = get_work_directory(), False
    commit = subprocess.getoutput("git describe --always --dirty") if replace else ""
    for name in names or known:
        directory = work_directory / name
        command = [sys.executable, "-m", "rnnbench", *make_arguments(name), "--out", str(directory)]
        if subprocess.run(command, stdout=subprocess.DEVNULL).returncode:
            failed = True
            print_message(f"{name} failed; see its messages above.", "red")
            continue
        if (REFERENCE / name).exists():
            print_tables([compare_with_reference(name, directory)])
        if replace:
            save_reference(name, directory, commit)
    raise typer.Exit(failed)


if __name__ == "__main__":
    typer.run(main)
