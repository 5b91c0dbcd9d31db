"""The arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from rnnbench.cli import complete

Spec = Annotated[
    str,
    Argument(metavar="SPEC", help="A spec file, or a bundled experiment's name.", autocompletion=complete.list_specs),
]
TrainedDirectory = Annotated[Path, Argument(metavar="DIR", help="An experiment directory, or a trial directory.")]
Axes = Annotated[
    list[str] | None,
    Argument(
        metavar="KEY=A,B,C", help="Overrides; commas give several values.", autocompletion=complete.list_override_keys
    ),
]
Options = Annotated[list[str] | None, Argument(metavar="KEY=VALUE", help="Options of the model or task.")]
OutputDirectory = Annotated[Path | None, Option(metavar="DIR", help="Output directory. Default: results/<name>.")]
Where = Annotated[
    list[str] | None,
    Option(metavar="KEY=A,B", help="Only the trials with one of these values, as in model=lstm,gru. Repeatable."),
]
Jobs = Annotated[
    int | None, Option("--jobs", "-j", min=1, metavar="N", help="Parallel trials. Default: one per core or GPU.")
]
Scheduler = Annotated[str | None, Option(metavar="ADDRESS", help="Run the trials on this Dask cluster.")]
TrustCode = Annotated[
    bool, Option("--trust-code", help="Run a stored trial's plug-in code that you have not trained or trusted before.")
]
