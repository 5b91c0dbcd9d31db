"""`new`, which writes a template spec or cell."""

import shlex
from contextlib import suppress
from difflib import get_close_matches
from pathlib import Path

from rnnbench.api.json_schema import SCHEMA_FILE, format_schema
from rnnbench.errors import InputError
from rnnbench.plugins import registry
from rnnbench.spec.source import find_bundled_spec

SPEC_TEMPLATE = Path(__file__).with_name("template.yaml")
CELL_TEMPLATE = Path(__file__).with_name("my_cell.py")


def format_next_step(name: str, path: Path) -> str:
    """Return the instructions to print after `new(name)` wrote `path`."""
    if path.suffix == ".py":
        return f"Edit it, then: rnnbench check {shlex.quote(f'{path}:MyCell')}"
    instruction = f"Edit it, then: rnnbench run {shlex.quote(str(path))}"
    if find_bundled_spec(name):
        return instruction
    matches = get_close_matches(name, registry.list_experiments(), n=1, cutoff=0.8)
    hint = f"For the bundled experiment: rnnbench new {matches[0]}\n" if matches else ""
    return f"{hint}This is the default template, an NTM on copy. {instruction}"


def new(name: str = "exp", out: str | Path | None = None) -> Path:
    """Write a template to `out`, by default `name`.yaml, and return its path.

    It is a cell if the path ends in `.py`, else the bundled experiment `name`, or a commented spec and its schema.
    """
    path = Path(out or (name if name.endswith((".yaml", ".yml", ".py")) else f"{name}.yaml"))
    source = CELL_TEMPLATE if path.suffix == ".py" else find_bundled_spec(name) or SPEC_TEMPLATE
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with path.open("xb") as file:
            file.write(source.read_bytes())
    except FileExistsError:
        raise InputError(f"{path} already exists, and was not overwritten. Choose another path with --out.") from None
    if source == SPEC_TEMPLATE:
        with suppress(FileExistsError), path.with_name(SCHEMA_FILE).open("xb") as file:
            file.write(format_schema().encode())
    return path
