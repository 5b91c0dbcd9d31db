"""The commands that inspect one model or task, and those that help to write a spec."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import rnnbench
from rnnbench.cli import complete
from rnnbench.cli.exits import FAILED
from rnnbench.cli.parameters import Options, TrainedDirectory, TrustCode, Where


def plot_model(
    directory: TrainedDirectory,
    where: Where = None,
    length: Annotated[
        int | None, Option(min=1, max=100_000, metavar="N", help="Default: a training length, and 8 times that.")
    ] = None,
    untrained: Annotated[bool, Option("--untrained", help="Use the initial weights.")] = False,
    out: Annotated[Path | None, Option(metavar="DIR", help="Also copy the PNG files to DIR.")] = None,
    trust_code: TrustCode = False,
) -> None:
    """Plot a trained model's outputs and state. The PNG files are also added to the report and to TensorBoard."""
    from rnnbench.cli.output import print_tables
    from rnnbench.cli.progress import ConsoleWatcher

    plots = rnnbench.show(
        directory,
        where=where or (),
        length=length,
        untrained=untrained,
        out=out,
        watcher=ConsoleWatcher(),
        trust_code=trust_code,
    )
    for table, paths in plots:
        print_tables([table])
        print("", *paths, sep="\n")


def probe_memory(
    directory: TrainedDirectory,
    where: Where = None,
    length: Annotated[int | None, Option(metavar="N", help="Default: the longest training length.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object. Needs one configuration.")] = False,
    trust_code: TrustCode = False,
) -> None:
    """Find what a trained model's state holds, and what it gets wrong."""
    from rnnbench.api.trial_selection import find_only_trial
    from rnnbench.cli.output import print_tables
    from rnnbench.cli.progress import ConsoleWatcher
    from rnnbench.report.probe_tables import build_probe_tables

    watcher = ConsoleWatcher()
    if as_json:
        directory, where = find_only_trial(directory, where or (), watcher), None
    probes = rnnbench.probe(directory, where=where or (), length=length, watcher=watcher, trust_code=trust_code)
    if as_json:
        print(probes[0].model_dump_json())
    else:
        print_tables(build_probe_tables(probes))


def predict_input(
    directory: TrainedDirectory,
    tokens: Annotated[list[str], Argument(metavar="INPUT", help="In the notation that sample prints.")],
    where: Where = None,
    generate: Annotated[int, Option(min=0, max=100_000, metavar="N", help="Generate N more symbols.")] = 0,
    temperature: Annotated[float, Option(min=0, max=1000, metavar="T", help="For sampling; 0 is greedy.")] = 1.0,
    seed: Annotated[int, Option(metavar="N", help="Random seed for --generate.")] = 0,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
    trust_code: TrustCode = False,
) -> None:
    """Run a trained model on your own input."""
    from rnnbench.cli.output import print_prediction
    from rnnbench.cli.progress import ConsoleWatcher

    text, watcher = " ".join(tokens), ConsoleWatcher()
    prediction = rnnbench.predict(
        directory,
        text,
        where=where or (),
        generate=generate,
        temperature=temperature,
        seed=seed,
        watcher=watcher,
        trust_code=trust_code,
    )
    print_prediction(prediction, as_json)


def print_samples(
    task: Annotated[
        str, Argument(metavar="TASK", help="A task's name, or my_file.py:Name.", autocompletion=complete.list_tasks)
    ],
    options: Options = None,
    length: Annotated[int, Option(min=1, metavar="N", help="Example length.")] = 6,
    count: Annotated[int, Option(min=1, metavar="N", help="Number of examples.")] = 3,
    seed: Annotated[int, Option(min=0, metavar="N", help="Random seed.")] = 0,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object per line.")] = False,
) -> None:
    """Print examples of a task."""
    from rnnbench.api.diagnostics import iter_decoded_examples
    from rnnbench.cli.output import print_examples

    print_examples(iter_decoded_examples(task, options or (), length, count, seed), as_json)


def check_part(
    name: Annotated[
        str, Argument(metavar="NAME", help="my_file.py:Name, or a built-in name.", autocompletion=complete.list_parts)
    ],
    options: Options = None,
) -> None:
    """Run the conformance checks on a model, cell or task."""
    from rnnbench.checks.conformance import Remark
    from rnnbench.formatting import escape_unprintable

    findings = rnnbench.check(name, options or ())
    for finding in findings:
        status = "note" if isinstance(finding, Remark) else "ok"
        print(
            escape_unprintable(
                f"FAIL  {finding.check}: {finding.fault}" if finding.fault else f"{status:6}{finding.check}"
            )
        )
    if any(finding.fault for finding in findings):
        raise typer.Exit(FAILED)


def list_catalog(
    name: Annotated[
        str | None, Argument(metavar="NAME", help="A listed name, train or eval.", autocompletion=complete.list_names)
    ] = None,
) -> None:
    """List the models, tasks and bundled experiments. With a NAME, list its options and their defaults."""
    from rnnbench.cli.output import print_tables

    print_tables(rnnbench.describe(name))


def create_template(
    name: Annotated[
        str,
        Argument(metavar="NAME", help="An experiment or file. Default: exp.", autocompletion=complete.list_experiments),
    ] = "exp",
    out: Annotated[Path | None, Option(metavar="FILE", help="Output file. Default: NAME.yaml.")] = None,
) -> None:
    """Write a template spec or cell. A bundled experiment's name gives a copy of it, and NAME.py a cell."""
    from rnnbench.api.templates import format_next_step, new
    from rnnbench.cli.output import print_message

    path = new(name, out)
    print(path)
    print_message(format_next_step(name, path))


def print_schema() -> None:
    """Print the JSON Schema of a spec. Editors use it for completion and validation."""
    from rnnbench.api.json_schema import format_schema

    print(format_schema(), end="")
