"""Write `report.html`, a self-contained page."""

from base64 import b64encode
from collections.abc import Mapping, Sequence
from functools import partial
from hashlib import sha256
from importlib.metadata import version
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader

from rnnbench.formatting import Table, escape_unprintable, format_value
from rnnbench.report.aggregates import Group, drop_reevaluations
from rnnbench.report.costs import Cost, build_cost_table
from rnnbench.report.figure_files import SVG, FigureFormat, find_existing_formats
from rnnbench.report.labels import Labels, relabel_table
from rnnbench.report.longest_solved import build_longest_solved_tables
from rnnbench.report.probe_tables import build_probe_tables
from rnnbench.report.tables import build_score_tables
from rnnbench.report.task_matrix import build_task_matrix_tables
from rnnbench.report.tuning_tables import build_candidate_tables, build_selected_rate_tables
from rnnbench.spec.settings import CODE, find_differing_keys
from rnnbench.store.commands import Command
from rnnbench.store.files import REPORT, write_atomically
from rnnbench.store.plots import PlotIndex
from rnnbench.store.probes import Probe
from rnnbench.store.result import ReportMetadata, Result

PAGE_CHARACTERS = 110
"""A wider table is split by columns."""
MAX_OVERVIEW_ROWS = 24
"""With more rows, the table of longest solved lengths follows the figures."""


def list_stale_profiles(costs: Sequence[Cost], results: Sequence[Result]) -> list[str]:
    """Return the labels of the `costs` whose plug-in was edited between the profile and the latest of `results`."""
    latest = {(r.model, r.task): r.settings.get(CODE) for r in sorted(results, key=lambda result: result.began)}
    measured = {(cost.model, cost.task, cost.code) for cost in costs}
    stale = (c for c in costs if c.code and (c.model, c.task, latest.get((c.model, c.task), c.code)) not in measured)
    return list(dict.fromkeys(cost.label for cost in stale))


def find_shared_settings(groups: Sequence[Group]) -> dict[str, str]:
    """Return the settings shared by `groups`. A key specific to some models or tasks is suffixed with their names."""
    varying_keys, shared = find_differing_keys([group.settings for group in groups]), {}
    for key in dict.fromkeys(key for group in groups for key in group.settings if key not in varying_keys):
        configs = [group.settings for group in groups if key in group.settings]
        owners = dict.fromkeys(config.get(key.partition(".")[0], config["model"]) for config in configs)
        shared[key if len(configs) == len(groups) else f"{key} ({', '.join(owners)})"] = format_value(configs[0][key])
    return shared


def render_page(labels: Labels, **contents: Any) -> str:
    environment = Environment(loader=PackageLoader("rnnbench.report", "."), autoescape=True)
    environment.filters["relabel_table"] = partial(relabel_table, labels=labels)
    template = environment.get_template("report.html")
    return escape_unprintable(template.render(page_characters=PAGE_CHARACTERS, **contents))


def write_report(
    directory: Path,
    title: str,
    groups: Sequence[Group],
    costs: Sequence[Cost],
    probes: Sequence[Probe],
    metadata: ReportMetadata,
    trial_plots: Mapping[str, tuple[PlotIndex, dict[str, bytes]]],
    extra_keys: Sequence[str],
    notes: Sequence[str],
    formats: Sequence[FigureFormat],
    requested_tables: Sequence[Table],
    redraw_command: str,
    commands: Sequence[Command],
) -> Path:
    """Write the page and its figures to `directory`, unless they are up to date. Return the page's path.

    `requested_tables`, of `--against` and `--mean-over`, come first.
    """
    results = list({result.identity: result for group in groups for result in group.results}.values())
    existing_formats = find_existing_formats(directory)
    formats = sorted({SVG, *formats, *existing_formats})
    code = [path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.*"))]
    records = [record.model_dump_json() for record in [metadata, *results, *costs, *probes]]
    inputs = [version("rnnbench"), code, title, *extra_keys, *notes, records, trial_plots, requested_tables]
    inputs += [redraw_command, commands, [(group.label, group.style_index) for group in groups]]
    inputs_hash, path = sha256(repr(inputs).encode()).hexdigest(), directory / REPORT
    old_page = path.read_bytes() if path.is_file() else b""
    if existing_formats >= set(formats) and inputs_hash.encode() in old_page and b"</html>" in old_page:
        return path

    from rnnbench.report.drawing import write_figures  # matplotlib is slow to import

    trials = {result.trial: (group.trained_label, result) for group in groups for result in group.results}
    tables = [*build_score_tables(groups, extra_keys), *build_selected_rate_tables(groups)]
    tables += [
        *build_candidate_tables(groups),
        *([build_cost_table(costs)] if costs else []),
        *build_probe_tables(probes),
    ]
    longest_solved = build_longest_solved_tables(groups)
    if any(len(table.rows) > MAX_OVERVIEW_ROWS for table in longest_solved):
        tables, longest_solved = longest_solved + tables, []
    page = render_page(
        metadata.labels,
        inputs_hash=inputs_hash,
        title=title,
        description=metadata.description,
        overview=[*requested_tables, *build_task_matrix_tables(groups, metadata.published), *longest_solved],
        stale_profiles=list_stale_profiles(costs, results),
        notes=notes,
        plots=write_figures(directory, groups, costs, probes, metadata.labels, formats),
        tables=tables,
        trial_plots=[
            (*trials[trial], index.table, {title: b64encode(png).decode() for title, png in files.items()})
            for trial, (index, files) in trial_plots.items()
        ],
        unfinished=[result for result in results if result.status != "done"],
        shared=find_shared_settings(drop_reevaluations(groups)),
        machines=sorted(
            {", ".join([*(f"{k} {v}" for k, v in r.versions.items()), f"on {r.device}"]) for r in results if r.device}
        ),
        redraw_command=redraw_command,
        commands=commands,
        trial_count=len(results),
    )
    write_atomically(path, page)
    return path
