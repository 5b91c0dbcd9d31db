"""Write a scorecard's CSV file, figures and HTML report."""

from base64 import b64encode
from pathlib import Path

from rnnbench.formatting import Table
from rnnbench.report.figure_files import SCREEN_FORMATS, SVG, parse_paper_format
from rnnbench.report.html_page import render_page
from rnnbench.report.style import use_style
from rnnbench.scorecards.figures import create_plots
from rnnbench.scorecards.spec import get_unit, read_suite_tree
from rnnbench.scorecards.tables import Scorecard
from rnnbench.store.files import FIGURES, REPORT, SCORECARD, lock_experiment, write_atomically
from rnnbench.store.table import to_csv

DESCRIPTION = (
    "Each mixer runs in the same small block, and trains on ever longer sequences as it learns them. A number is the "
    "longest length at which it is 90% of the way from chance to perfect. It is a lower bound: more width, layers or "
    "training can raise it."
)
FOOTER = (
    f"The directory {FIGURES} beside this page has each figure as SVG, PDF and PNG, and {SCORECARD} has every seed."
)


def _build_suite_table() -> Table:
    rows = []
    for name, variant in read_suite_tree()["variants"].items():
        task, train = variant["task"], variant["train"]
        definition = " ".join(value if key == "name" else f"{key}={value}" for key, value in task.items())
        limits = [variant["eval"]["up_to"], f"{train['tokens']:,}", f"{train['steps']:,}"]
        rows.append([name, definition, get_unit(name), *map(str, [train["lengths"], *limits])])
    header = ["task", "definition", "unit", "trained lengths", "cap", "max tokens", "max updates"]
    return Table("Task suite", header, rows, ["The limits are those of the default budget."], words=3)


def write_files(card: Scorecard, directory: Path) -> Path:
    """Write the files of `card` to `directory`. Return the report's path."""
    files = {directory / SCORECARD: to_csv(card.rows).encode()}
    for formats in ([parse_paper_format("column")], SCREEN_FORMATS):
        with use_style(formats[0].inches):
            plots = create_plots(card)
            files |= {fmt.build_path(directory, p.name): p.encode(fmt.extension) for p in plots for fmt in formats}
    page = render_page(
        {},
        title=card.title,
        description=DESCRIPTION,
        plots=[(plot, b64encode(files[SVG.build_path(directory, plot.name)]).decode()) for plot in plots],
        tables=[*card.tables()[1:], card.build_seed_table(), _build_suite_table()],  # a plot replaces the first table
        unfinished=card.failed,
        footer=FOOTER,
    )
    with lock_experiment(directory):
        for path, data in (files | {directory / REPORT: page.encode()}).items():
            write_atomically(path, data)
    return directory / REPORT
