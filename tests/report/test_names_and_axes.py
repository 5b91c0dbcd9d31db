"""Labels for plug-ins, LaTeX labels, and ticks on narrow axes."""

import re

import pytest
from matplotlib.figure import Figure

import rnnbench
from rnnbench.formatting import Table
from rnnbench.report.axes import set_log_ticks
from rnnbench.report.compare import Outcome
from rnnbench.report.labels import apply_labels
from rnnbench.report.latex import format_latex
from rnnbench.store.result import Search
from tests.helpers import TINY_SPEC, find_table, list_trials, read_rows, run_cli, run_without_report


def test_class_label_replaces_its_file_unless_the_qualified_name_has_a_label():
    labels = {"Cell": "Ours", "old.py:Cell": "Old"}
    text = "../my/new.py:Cell code=v2, mixer=pkg.mod:Cell, old.py:Cell, new.py:Cell2"
    assert apply_labels(text, labels) == "Ours code=v2, mixer=Ours, Old, new.py:Cell2"


def test_eval_preserves_labels():
    run_without_report(TINY_SPEC | {"labels": {"lstm": "Ours"}}, out="out")
    assert {row["label"] for row in rnnbench.evaluate(list_trials("out")[0], lengths=[3], out="again").summary} == {
        "Ours"
    }
    assert {row["label"] for row in read_rows("again/summary.csv")} == {"Ours"}
    labels = ["lsmt=A", "Ours=reverse", "gru=B", "sequence length=C", "accuracy=D"]
    stderr = run_cli("compare", "out", *(f"--label={label}" for label in labels)).stderr
    assert re.findall(r"label for '(.*?)' .*'(.*?)'", stderr) == [("lsmt", "lstm"), ("Ours", "reverse")]


def test_three_budgets_share_a_float_and_each_float_has_its_own_label():
    cells = [["model.mixer.negative_eigenvalues", *["true"] * 3], ["state bytes", *["1,024 (+0.0% from 1,024)"] * 3]]
    text = format_latex([Table("R&D: what differs", ["", "a", "b", "c"], cells)] * 2)
    assert re.findall(r"\\label\{(.*?)\}", text) == ["tab:r-d-what-differs", "tab:r-d-what-differs:2"]


@pytest.mark.parametrize(("last_accuracy", "expected"), [(1, ["≥ 96", "cap"]), (0.5, ["48", "grid"])])
def test_longer_test_overrides_a_capped_length_search(make_result, last_accuracy, expected):
    result = make_result({20: 1, 48: 1, 96: last_accuracy}, searches=[Search(up_to=20, longest_solved=20, limit="cap")])
    assert find_table(Outcome([result]), "Longest").rows[0][2:4] == expected


@pytest.mark.parametrize(("low", "high"), [(750, 1330), (1100, 1900), (210, 990), (150, 760)])
def test_narrow_log_axis_has_two_ticks(low, high):
    axes = Figure().add_subplot(xscale="log", xlim=(low, high))
    set_log_ticks(axes.xaxis)
    assert sum(low <= tick <= high for tick in axes.get_xticks()) >= 2
