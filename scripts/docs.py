"""Write the parts of the manual that come from the code."""

import re
from pathlib import Path

import rnnbench
from rnnbench.api.catalog import SECTIONS, option_rows, summary_of
from rnnbench.api.editors import SCHEMA, schema_text
from rnnbench.formatting import Table, show
from rnnbench.plugins import registry

DOCS = Path(__file__).parent.parent / "docs"
MARKED = re.compile(r"(<!-- options: `make docs` writes these -->\n).*(<!-- end of options -->)", re.S)


def _markdown(table: Table) -> str:
    """The descriptions are Markdown already, so what they set as code stays so."""
    return re.sub(r"`[^`]*`", lambda code: code[0].replace("\\", ""), table.markdown().replace("\\`", "`"))


def _parts(builtins: dict[str, str]) -> str:
    sections = []
    for name, address in builtins.items():
        kind = registry.load_builtin(address)
        recipe = ", ".join(f"`{key}: {show(value)}`" for key, value in kind.recipe.items())
        table = Table("", ["option", "default", "meaning"], option_rows(kind.Options), words=3)
        about = f"{summary_of(kind)} Training defaults: {recipe}." if recipe else summary_of(kind)
        options = _markdown(table).partition("\n")[2] if table.rows else ""
        sections.append(f"### {name}\n\n{about}\n{options}")
    return "\n".join(sections)


def _filled(name: str, tables: str) -> str:
    return MARKED.sub(lambda marks: f"{marks[1]}\n{tables}\n{marks[2]}", (DOCS / name).read_text("utf-8"))


def fresh() -> dict[str, str]:
    """By file name."""
    sections = "\n".join(_markdown(rnnbench.describe(name)[0]) for name in SECTIONS)
    return {
        "specs.md": _filled("specs.md", sections),
        "models.md": _filled("models.md", _parts(registry.MODELS)),
        "tasks.md": _filled("tasks.md", _parts(registry.TASKS)),
        SCHEMA: schema_text(),
    }


if __name__ == "__main__":
    for file, text in fresh().items():
        (DOCS / file).write_text(text, "utf-8")
