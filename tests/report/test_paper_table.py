"""The default LaTeX table, and the marks on configurations that were still improving."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

from rnnbench.report.compare import Outcome
from rnnbench.store.result import ReportMetadata
from tests.helpers import find_table, make_blocks_result

MIXERS = ["gated_deltanet", "self_attention", "mamba2", "gla", "rwkv7"]
RISING, FLAT = [(3, 1, 0.5), (6, 2, 0.8)], [(3, 1, 0.8), (6, 2, 0.8)]


def make_sweep(make_result, lengths, tasks=("reverse",), mixers=MIXERS):
    """Return five seeds of each mixer, whose accuracy rises with its index. The last mixer is still improving."""
    return [
        make_blocks_result(
            make_result,
            mixer,
            dict.fromkeys(lengths, 0.5 + index / 10 + seed / 100),
            {"task": task},
            seed=seed,
            validation=0.8,
            curve=RISING if mixer == mixers[-1] else FLAT,
        )
        for task in tasks
        for index, mixer in enumerate(mixers)
        for seed in range(5)
    ]


def read_cells(latex):
    """Return the body rows of the only table in `latex`."""
    (body,) = re.findall(r"\\midrule\n(.*?)\n\\bottomrule", latex, re.S)
    return [line.removesuffix(r" \\").split(" & ") for line in body.splitlines()]


def test_one_table_has_means_significance_and_improving_marks(make_result):
    results = make_sweep(make_result, [4, 8], mixers=["gla", "kda"])
    outcome = Outcome(results, against="gla", about=ReportMetadata(labels={"gla": "GLA"}))
    assert read_cells(latex := outcome.latex()) == [
        ["GLA", "434", *[r"0.520$\pm$.016"] * 2, "none"],
        [r"kda \dag{}", "434", *[r"{*}0.620$\pm$.016"] * 2, "none"],
        ["baseline", "", "0.500", "0.500", ""],
    ]
    assert "Differs from GLA" in latex and outcome.latex(all_tables=True).count(r"\toprule") > 3


def test_table_of_several_tasks_has_the_mean_over_unseen_lengths(make_result):
    results = [make_result({2: 1, 5: 0.8, 9: 0.6}, settings={"task": task}) for task in ("reverse", "sort")]
    assert read_cells(Outcome(results).latex()) == [["reverse", "0.700"], ["sort", "0.700"]]
    assert read_cells(Outcome(results, mean_over="1..5").latex())[0] == ["reverse", "0.900"]


def test_improving_seeds_are_counted_in_tables_and_summary(make_result):
    results = make_sweep(make_result, [4], mixers=["gla", "kda"])
    results[-1].curve = FLAT
    outcome = Outcome(results, against="gla")
    assert [row["still_improving"] for row in outcome.summary] == [0, 4]
    assert find_table(outcome, "at each length").rows[-1][:3] == ["still improving", "", "4 of 5"]
    assert [row[-1] for row in find_table(outcome, "Longest").rows] == ["", "4 of 5"]
    assert find_table(outcome, "difference in").rows[0][-1] == "4 and 0"
    assert Outcome(results[5:6]).tables()[0].title.endswith("still improving")
    assert "improving" not in Outcome(results[:5]).markdown()


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="no pdflatex on the PATH")
@pytest.mark.integration
def test_tables_fit_a_column_or_a_page(make_result):
    many_lengths = Outcome(make_sweep(make_result, range(41, 101)), against="gla")
    few_lengths = Outcome(make_sweep(make_result, [8, 16, 32]), against="gla", mean_over="16..32")
    many_tasks = Outcome(make_sweep(make_result, [8], [f"modular_arithmetic_{index}" for index in range(15)]))
    tables = [
        many_lengths.latex(),
        many_lengths.latex("column"),
        few_lengths.latex(),
        few_lengths.latex("column"),
        many_tasks.latex(),
    ]
    assert [re.findall(r"\\begin{(table\*?)}", table) for table in tables] == [["table*"], ["table"]] * 2 + [["table*"]]
    assert "of the 60 tested lengths are shown" in tables[0]
    start = r"\documentclass[twocolumn]{article}\usepackage{booktabs}\begin{document}Text."
    Path("paper.tex").write_text("\n".join([start, *tables, r"\end{document}"]), "utf-8")
    command = ["pdflatex", "-interaction=nonstopmode", "-no-shell-escape", "paper.tex"]
    log = subprocess.run(command, capture_output=True, text=True, check=True, timeout=60).stdout
    assert "Overfull" not in log and "Float too large" not in log
