"""The command line: parse, call the library, print."""

import atexit
import gc
import signal
import sys
from io import TextIOWrapper

from rnnbench.cli.commands import app
from rnnbench.cli.exits import skip_teardown_on_interrupt


def main() -> None:
    # Importing PyTorch creates half a million long-lived objects, which slow every garbage collection.
    gc.set_threshold(10_000)
    atexit.register(gc.freeze)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if isinstance(sys.stdout, TextIOWrapper):  # Python already does this for stderr
        sys.stdout.reconfigure(errors="backslashreplace")
    with skip_teardown_on_interrupt():
        app(prog_name="rnnbench")
