"""User-defined display names for models, tasks and settings."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from difflib import get_close_matches

from rnnbench.errors import InputError
from rnnbench.formatting import Table
from rnnbench.plugins import registry

Labels = Mapping[str, str]
WORD_END = r"(?![\w-]|\.\w)"
SETTING = r" [\w.]+=(?:\[[^=]*\]|[^\s,;]*[^\s,;.:])"
"""A space and `key=value`, without the punctuation that follows it."""


def parse_labels(arguments: Iterable[str]) -> dict[str, str]:
    """Parse `NAME=LABEL` `arguments`. The last `=` is the separator, as in `lstm hidden=8=Small`."""
    labels = {}
    for argument in arguments:
        name, _, label = argument.rpartition("=")
        if not name.strip():
            raise InputError(f"--label {argument}: write NAME=LABEL, as in --label deltanet=DeltaNet.")
        labels[name.strip()] = label.strip()
    return labels


def _build_pattern(name: str) -> str:
    """Return a regular expression for `name`. Its `key=value` settings match any superset, in any order."""
    base_name, settings = _split_name(name)
    lookaheads = (rf"(?=(?:{SETTING})*? {re.escape(setting)}{WORD_END})" for setting in settings)
    return re.escape(base_name) + "".join(lookaheads) + (f"(?:{SETTING})+" if settings else WORD_END)


def _split_name(name: str) -> tuple[str, list[str]]:
    """Split `lstm hidden=8 lr=0.1` into `lstm` and its settings."""
    match = re.search(rf"(?:{SETTING})+$", name)
    return (name[: match.start()], _list_settings(match[0])) if match else (name, [])


def _list_settings(text: str) -> list[str]:
    return [setting.lstrip() for setting in re.findall(SETTING, text)]


def apply_labels(text: str, labels: Labels) -> str:
    """Return `text` with the names in `labels` replaced: whole words, the longest match first, in one pass.

    A class's label also replaces its file. A label for `lstm lr=0.1` turns `lstm conv=2 lr=0.1` into `LABEL conv=2`.
    """
    if not (names := sorted(filter(None, labels), key=len, reverse=True)):
        return text

    def build_replacement(match: re.Match[str]) -> str:
        index = match.lastindex or 1
        base_name, labelled_settings = _split_name(name := names[index - 1])
        settings = _list_settings(match[index].removeprefix(base_name))
        return " ".join([labels[name], *(setting for setting in settings if setting not in labelled_settings)])

    alternatives = "|".join(f"({_build_pattern(name)})" for name in names)
    return re.sub(rf"(?<![\w.-])(?:[\w./\\-]+:)??(?:{alternatives})", build_replacement, text)


def relabel_table(table: Table, labels: Labels) -> Table:
    """Return `table` with `labels` applied to its title, header and text columns."""
    rows = [[*(apply_labels(cell, labels) for cell in row[: table.words]), *row[table.words :]] for row in table.rows]
    header = [apply_labels(cell, labels) for cell in table.header]
    return replace(table, title=apply_labels(table.title, labels), header=header, rows=rows)


def list_label_warnings(labels: Labels, tables: Iterable[Table]) -> list[str]:
    """Return a warning for each name in `labels` that is misspelled, or swapped with its label, according to `tables`.

    Any other unmatched name may refer to a figure's axis, or to a model that was not run.
    """
    cells = (cell for t in tables for cell in (t.title, *t.header, *(c for row in t.rows for c in row[: t.words])))
    texts = list(dict.fromkeys(cells))
    all_text = "\n".join(texts)
    known_names = {name.lower(): name for name in [*texts, *re.findall(r"[\w.]+", all_text)]}
    warnings = []
    for name, label in labels.items():
        if name in registry.MODELS | registry.TASKS or apply_labels(all_text, {name: "\0"}) != all_text:
            continue
        if matches := get_close_matches(name.lower(), known_names, n=1, cutoff=0.75):
            warnings.append(f"The label for '{name}' matches no name. Did you mean '{known_names[matches[0]]}'?")
        elif label in known_names.values():
            warnings.append(f"The label for '{name}' matches no name. Put the name, '{label}', before its label.")
    return warnings
