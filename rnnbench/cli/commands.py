"""The typer application. Each command imports its dependencies when it runs, so that `--help` starts quickly."""

from typing import Annotated, Any

import typer
from typer import Option
from typer.core import TyperArgument, TyperCommand

import rnnbench
from rnnbench.cli import experiments, tools
from rnnbench.cli.exits import ErrorHandlingGroup

app = typer.Typer(
    cls=ErrorHandlingGroup,
    help="Which kind of memory lets a network solve this task, at what length, and at what cost?\n\n"
    "Start with: rnnbench run memory-scaling",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


class Command(TyperCommand):
    """A command whose help shows each argument's metavar without the Python type that typer appends."""

    def _list_arguments(self) -> list[TyperArgument]:
        return [parameter for parameter in self.params if isinstance(parameter, TyperArgument)]

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        names = [(f"{arg.metavar}{'' if arg.nargs == 1 else '...'}", arg.required) for arg in self._list_arguments()]
        return [*(name if required else f"[{name}]" for name, required in names), "[OPTIONS]"]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        # Click 8.5 erases the help that an older typer gave an argument.
        arguments = [(parameter.metavar, parameter.help or "") for parameter in self._list_arguments()]
        options = [arg.get_help_record(ctx) for arg in self.get_params(ctx) if not isinstance(arg, TyperArgument)]
        for title, rows in (("Arguments", arguments), ("Options", options)):
            if rows:
                with formatter.section(title):
                    formatter.write_dl(rows)


@app.callback(invoke_without_command=True)
def _print_version(version: Annotated[bool, Option("--version", help="Print the version.")] = False) -> None:
    if version:
        print(f"rnnbench {rnnbench.__version__}")
        raise typer.Exit


COMMANDS: dict[str, Any] = {
    "run": experiments.run_spec,
    "sweep": experiments.run_sweep,
    "eval": experiments.evaluate_trials,
    "compare": experiments.compare_trials,
    "scorecard": experiments.run_scorecard,
    "profile": experiments.profile_models,
    "show": tools.plot_model,
    "probe": tools.probe_memory,
    "predict": tools.predict_input,
    "sample": tools.print_samples,
    "check": tools.check_part,
    "list": tools.list_catalog,
    "new": tools.create_template,
    "schema": tools.print_schema,
}
# The INPUT of predict may begin with a minus sign.
CONTEXT_SETTINGS = {"predict": {"ignore_unknown_options": True, "help_option_names": ["--help"]}}

for name, function in COMMANDS.items():
    app.command(name, cls=Command, context_settings=CONTEXT_SETTINGS.get(name))(function)
