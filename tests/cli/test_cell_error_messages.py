"""Error messages for common mistakes in a user's cell."""

from pathlib import Path

import pytest

import rnnbench
from tests.helpers import TINY_SPEC, run_cli, run_without_report


def write_cell_template(old="", new=""):
    rnnbench.new("my_cell.py")
    Path("my_cell.py").write_text(Path("my_cell.py").read_text("utf-8").replace(old, new), "utf-8")


@pytest.mark.parametrize(
    "model", ["model: blocks\nsweep: {model.mixer: [gru, my_cell.py: MyCell]}", "model:\n  my_cell.py: MyCell"]
)
def test_space_in_plugin_address_is_reported(model):
    write_cell_template()
    Path("exp.yaml").write_text(f"task: parity\n{model}\n", "utf-8")
    result = run_cli("run", "exp.yaml", "--dry-run")
    assert result.exit_code == 2 and "exp.yaml:3: write my_cell.py:MyCell with no space" in result.stderr


@pytest.mark.parametrize("as_overrides", [False, True])
def test_plugin_name_with_dot_accepts_label_and_published_score(as_overrides):
    write_cell_template()
    name = "my_cell.py:MyCell"
    metadata = {"labels": {name: "Ours", "my_cell.py": "File"}, "published": {"reverse": {name: 0.75}}}
    spec = TINY_SPEC | {"model": name}
    outcome = (
        run_without_report(spec, metadata, out="out")
        if as_overrides
        else run_without_report(spec | metadata, out="out")
    )
    assert outcome.about.model_dump(include=set(metadata)) == metadata
    assert {row["label"] for row in outcome.summary} == {"Ours"}


def test_check_names_changed_state_shape():
    write_cell_template("return state, state", "return state, state[:, :5]")
    (finding,) = rnnbench.check("my_cell.py:MyCell")
    assert "RuntimeError" in finding.fault
    assert finding.fault.endswith("has the shapes [(3, 64)], but the first step returned [(3, 5)].")


def test_check_names_wrong_output_shape_only():
    write_cell_template("return state, state", "return state[:, :5], state")
    (finding,) = rnnbench.check("my_cell.py:MyCell")
    assert finding.fault == "MyCell.forward returned an output of (3, 5), not (batch, outputs) = (3, 64)"
