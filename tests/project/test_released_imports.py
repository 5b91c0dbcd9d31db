"""A stored plug-in may be a copy of a built-in model or task, so all names that those imported must be kept."""

import pytest

from tests.helpers import ROOT


@pytest.mark.parametrize("statement", (ROOT / "tests/stored/release-0.3.0-imports.txt").read_text().splitlines())
def test_import_used_by_released_builtin_resolves(statement):
    exec(statement, namespace := {})
    assert set(statement.partition(" import ")[2].split(", ")) <= namespace.keys()
