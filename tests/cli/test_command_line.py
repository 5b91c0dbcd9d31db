"""Help text, dry runs and usage errors."""

import re

import pytest
from typer.core import TyperArgument

from rnnbench.cli.commands import COMMANDS
from tests.helpers import run_cli, write_spec


def test_dry_run_shows_state_bytes_and_budget_deviation():
    stdout = run_cli("run", write_spec(model={"name": "gru", "state_bytes": 41}), "--dry-run").stdout
    assert "state bytes" in stdout and "40 (-2.4% from 41)" in stdout


def test_help_has_no_python_types_or_truncated_summaries():
    pages = [run_cli(name, "--help").stdout for name in COMMANDS]
    assert not re.search(r"<(list|str|int|float|path)|{", "".join(pages))
    assert "..." not in run_cli("--help").stdout.partition("Commands:")[2]


def test_help_works_when_click_erases_argument_help(monkeypatch):
    monkeypatch.setattr(TyperArgument, "help", property(lambda self: None, lambda self, text: None), raising=False)
    result = run_cli("run", "--help")
    assert result.exit_code == 0 and "--dry-run" in result.stdout and "A spec file" not in result.stdout


def test_exact_budget_shows_no_deviation():
    stdout = run_cli("run", write_spec(model={"name": "gru", "state_bytes": 40}), "--dry-run").stdout
    assert re.search(r" 40$", stdout, re.M) and "%" not in stdout


def test_list_truncates_description_at_sentence_end_not_citation():
    stdout = run_cli("list").stdout
    assert re.search(r"^capacity .*\?$", stdout, re.M) and re.search(r"^graves .*Graves et al\. \(2014\)", stdout, re.M)


@pytest.mark.parametrize(
    ("arguments", "hint"),
    [
        (["my_cell.py"], "model=my_cell.py:Name"),
        (["cells/my_cell.py:MyCell"], "my_cell.py:MyCell."),
        (["copy", "--train.steps", "10"], "write train.steps=VALUE"),
        (["copy", "--train.lr=0.1"], "write train.lr=VALUE"),
    ],
)
def test_usage_error_suggests_correct_syntax(arguments, hint):
    result = run_cli("run", *arguments)
    assert result.exit_code == 2 and hint in result.stderr
