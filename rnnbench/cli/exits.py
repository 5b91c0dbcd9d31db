"""Exit statuses, and the error messages that replace tracebacks."""

import atexit
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import typer
from typer.core import TyperGroup

from rnnbench.errors import InputError

FAILED, BAD_INPUT, INTERRUPTED = 1, 2, 130


def _get_message_and_status(error: BaseException) -> tuple[str | None, int]:
    """Return the message and exit status for `error`. The message is None for a bug or one of typer's exceptions."""
    if isinstance(error, KeyboardInterrupt):
        return f"Interrupted. {str(error) or 'Run the same command again to resume.'}", INTERRUPTED
    if isinstance(error, InputError):
        return f"Error: {error}", BAD_INPUT
    if isinstance(error, BrokenPipeError) or type(error).__module__.startswith(("typer", "click")):
        return None, FAILED
    from rnnbench.training.failures import explain_error, is_disk_full

    message = explain_error(error)
    return message and f"Error: {message}", FAILED if is_disk_full(error) else BAD_INPUT


@contextmanager
def skip_teardown_on_interrupt() -> Iterator[None]:
    """Context manager around the program that skips interpreter teardown after an interrupt."""
    interrupted = False

    def exit_if_interrupted() -> None:
        if interrupted:
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(INTERRUPTED)

    atexit.register(exit_if_interrupted)  # runs after the libraries' handlers, and before torch's slow unloading
    try:
        yield
    except SystemExit as system_exit:
        interrupted = system_exit.code == INTERRUPTED
        if (background := sys.modules.get("rnnbench.training.background")) and background.has_running_thread():
            exit_if_interrupted()  # Python would first join the thread of a cancelled evaluation
        raise


class ErrorHandlingGroup(TyperGroup):
    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except (Exception, KeyboardInterrupt) as error:
            if (option := getattr(error, "option_name", None)) and hasattr(error, "possibilities"):
                commands = [name for name, cmd in self.commands.items() if any(option in p.opts for p in cmd.params)]
                if commands or "." in option:
                    key_hint = f"An override takes no dashes: write {option.lstrip('-')}=VALUE."
                    hint = f"It is an option of: {', '.join(commands)}." if commands else key_hint
                    vars(error)["message"] = f"{vars(error)['message'].rstrip('.')}. {hint}"
            message, status = _get_message_and_status(error)
            if message is None:
                raise
            from rnnbench.cli.output import print_message

            print_message(message, "" if status == INTERRUPTED else "red")
            raise typer.Exit(status) from None
