"""Output for papers: statistics, the longest length solved, LaTeX, figures at a given width, and labels."""

import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from rnnbench.formatting import Table
from rnnbench.report import drawing, figures
from rnnbench.report.compare import Outcome
from rnnbench.report.labels import apply_labels
from rnnbench.report.latex import format_latex
from rnnbench.report.pooling import pool_seeds
from rnnbench.report.position_figure import plot_accuracy_by_position
from rnnbench.report.state_figure import plot_score_by_state
from rnnbench.report.style import LineStyles
from rnnbench.store.files import FIGURE_METADATA
from rnnbench.store.result import ReportMetadata, Search
from tests.helpers import (
    TINY_SPEC,
    find_table,
    make_blocks_result,
    read_rows,
    replace_scores,
    run_cli,
    run_without_report,
    write_spec,
)

NAME = "my_cell 50% R&D"
SPECIAL_CHARACTERS = r"[a]*{b}\c$d#e<f>g|h--i"


@given(st.lists(st.integers(0, 100), min_size=2, max_size=9))
def test_statistics_match_scipy(make_result, percents):
    values = [percent / 100 for percent in percents]
    (row,) = Outcome([make_result({5: value}, seed) for seed, value in enumerate(values)]).summary
    low, high = stats.ttest_1samp(values, 0).confidence_interval(0.95) if len(set(values)) > 1 else values[:2]
    assert [row["ci95_low"], row["ci95_high"], row["median"]] == pytest.approx(
        [max(0, low), min(1, high), np.median(values)], abs=1e-9
    )


def test_statistics_table_has_expected_header_and_cells(make_result):
    table = find_table(
        Outcome([make_result({5: value}, seed) for seed, value in enumerate([0.6, 0.6, 0.9])]), "over seeds"
    )
    assert table.header == ["length", "seeds", "mean", "std", "95% interval", "median", "solved"]
    assert table.rows == [["5", "3", "0.7000", "0.1732", "0.2697 to 1.0000", "0.6000", "0 of 3"]]


@given(st.lists(st.lists(st.booleans(), min_size=3, max_size=3), min_size=1, max_size=6), st.integers(0, 2))
def test_longest_length_is_solved_by_more_than_half_of_all_seeds(make_result, solved, failed):
    results = [
        make_result(dict(zip([2, 4, 8], map(float, flags), strict=True)), seed) for seed, flags in enumerate(solved)
    ]
    results += [make_result({}, 10 + seed, status="failed") for seed in range(failed)]
    solved_lengths = [2**n for n in (1, 2, 3) if 2 * sum(all(flags[:n]) for flags in solved) > len(results)]
    row = Outcome(results).summary[0]
    assert row["longest_solved"] == max(solved_lengths, default=0)
    assert (row["longest_solved_limit"] == "cap") == (8 in solved_lengths)


@pytest.mark.parametrize(("limit", "expected"), [("model", "40"), ("cap", "≥ 40"), ("memory", "≥ 40")])
def test_length_search_reports_limit_and_costs_and_is_excluded_from_means(make_result, limit, expected):
    results = []
    for seed, length in enumerate([20, 40, 90]):
        search = Search(up_to=100, longest_solved=length, limit=limit)
        result = make_result({5: 1}, seed, searches=[search], train_seconds_per_token=(seed + 1) * 1e-5)
        searched = replace_scores(
            make_result({length: 1}), searched=True, state_bytes=10 * length, seconds_per_token=2.5e-6
        )
        result.scores += searched.scores
        results.append(result)
    outcome = Outcome(results)
    seed_range = f"{expected.replace('40', '20')} to {expected.replace('40', '90')}"
    (row,) = find_table(outcome, "Longest").rows
    assert row == ["reverse", "lstm", expected, limit, "2 of 3", seed_range, "400 B", "20.0", "2.50"]
    assert [(row["length"], row["longest_solved"]) for row in outcome.summary] == [(5, 40)]
    assert {row["length"] for row in outcome.rows} == {5, 20, 40, 90}


def test_blocks_are_named_and_matched_to_published_scores_by_mixer(make_result):
    configs = [("gla", {}), *(("deltanet", {"model.mixer.reflections": n}) for n in (1, 2))]
    results = [
        make_blocks_result(make_result, m, {5: 1}, settings | {"task": task})
        for m, settings in configs
        for task in ("reverse", "sort")
    ]
    published = {"reverse": {"gla": 0.1, "deltanet": 0.2, "deltanet reflections=2": 0.3}}
    table = find_table(Outcome(results, about=ReportMetadata(published=published)), "Every task")
    assert table.header[1:] == ["deltanet reflections=1", "deltanet reflections=2", "gla"]
    assert [cell[-5:] for cell in table.rows[0][1:]] == ["0.200", "0.300", "0.100"]
    both = [make_result({5: 1}), make_blocks_result(make_result, "lstm", {5: 1}, {"task": "sort"})]
    assert {group.name for group in pool_seeds(both)} == {"lstm", "lstm in blocks"}


def test_state_figure_joins_each_mixers_sizes_and_omits_none(make_result):
    results = [
        replace_scores(
            make_blocks_result(make_result, f"m{mixer_index}", {2: size / 10, 5: 0}, {"model.hidden": size}),
            state_bytes=size * mixer_index,
        )
        for mixer_index in range(1, 19)
        for size in (8, 2, 4)
    ]
    plot = plot_score_by_state(pool_seeds(results), LineStyles())
    named = [text.get_text() for axes in plot.figure.axes for text in axes.get_legend().texts]
    assert named == [f"m{mixer_index} hidden={size}" for mixer_index in range(1, 19) for size in (2, 4, 8)]
    assert "Not shown" not in plot.caption
    assert [[6, 0.2], [12, 0.4], [24, 0.8]] in [line.get_xydata().tolist() for line in plot.figure.axes[0].lines]
    assert (
        plot_score_by_state(
            pool_seeds([make_result({2: 1}), make_result({2: 1}, settings={"train.lr": 1})]), LineStyles()
        )
        is None
    )


def test_accuracy_by_position_is_the_mean_over_seeds_at_the_longest_length(make_result):
    spans = [[(1, 2, 1.0), (3, 4, 0.5)], [(1, 2, 0.5), (3, 4, 0.0)]]
    results = [make_result({2: 1}, seed) for seed in (0, 1)]
    for result, seed_spans in zip(results, spans, strict=True):
        result.scores = replace_scores(result, by_position=[(1, 1, 1.0), (2, 2, 1.0)]).scores
        result.scores += replace_scores(make_result({4: 0.6}), by_position=seed_spans).scores
    groups = pool_seeds(results)
    (axes,) = plot_accuracy_by_position(groups, LineStyles()).figure.axes
    assert axes.lines[0].get_xydata().tolist() == [[1.5, 0.75], [3.5, 0.25]]


def test_labels_replace_whole_names_once():
    labels = {"lstm": "lstm (ours)", "lstm hidden=8": "Small", "ours": "x"}
    assert apply_labels("mlstm, lstm hidden=8, lstm hidden=80", labels) == "mlstm, Small, lstm (ours) hidden=80"


def test_oversized_latex_table_is_split_into_floats():
    cells = [[f"row{row}", *(f"{row}:{column}.0000" for column in range(20))] for row in range(60)]
    text = format_latex([Table("Large", ["", *map(str, range(20))], cells)])
    assert sorted(re.findall(r"\d+:\d+\.0000", text)) == sorted(cell for row in cells for cell in row[1:])
    assert text.count("Large, continued.") == text.count(r"\toprule") - 1 > 2


@pytest.fixture(scope="module")
def paper(tmp_path_factory):
    directory = tmp_path_factory.mktemp("paper")
    spec = TINY_SPEC | {"seeds": 2, "variants": {NAME: {}, "b": {"model": "gru"}}, "labels": {"reverse": "Reversal"}}
    run_without_report(spec, out=directory)
    return directory


@pytest.fixture
def only_score_plot(monkeypatch):
    monkeypatch.setattr(
        drawing, "create_plots", lambda groups, *_: {"score": figures.plot_scores(groups, LineStyles())}
    )


def test_latex_and_a_figure_of_the_report_compile_in_two_columns(paper, only_score_plot):
    stdout = run_cli(
        "compare", paper, "--format", "latex", "--width", "column", "--label", f"b={SPECIAL_CHARACTERS} β"
    ).stdout
    assert read_rows(paper / "summary.csv")[0]["label"] == f"{SPECIAL_CHARACTERS} β"
    shutil.copy(paper / "figures/score-column.pdf", "score.pdf")
    assert re.search(rb"/MediaBox \[ 0 0 234 ", Path("score.pdf").read_bytes())  # 3.25 inches
    if not all(map(shutil.which, ["pdflatex", "pdftotext", "pdffonts"])):
        pytest.skip("no pdflatex and Poppler on the PATH")
    figure = r"\begin{figure}\includegraphics[width=\linewidth]{score}\end{figure}"
    start = r"\documentclass[twocolumn]{article}\usepackage{booktabs,graphicx}\begin{document}"
    Path("paper.tex").write_text(f"{start}\nText.{figure}\n{stdout}\\end{{document}}", "utf-8")

    def run_program(*command):
        return subprocess.run(command, capture_output=True, text=True, check=True, timeout=60).stdout

    assert "Overfull" not in run_program("pdflatex", "-interaction=nonstopmode", "-no-shell-escape", "paper.tex")
    tables, figure_text = (run_program("pdftotext", name, "-") for name in ("paper.pdf", "score.pdf"))
    assert NAME in figure_text and SPECIAL_CHARACTERS in figure_text and "Reversal" in figure_text
    assert "50% R&D" in tables and SPECIAL_CHARACTERS in tables
    fonts = run_program("pdffonts", "score.pdf").splitlines()[2:]
    assert fonts and all("Type 3" not in font and font.split()[-5] == "yes" for font in fonts)


def test_later_run_redraws_every_existing_format_of_the_report(only_score_plot):
    spec = TINY_SPEC | {"eval": {"lengths": [2], "samples": 8}}
    run_cli("run", write_spec(spec), "--out", "out")
    assert "5.5in" in run_cli("compare", "out", "--width", "wide").stderr
    assert "NAME=LABEL" in run_cli("compare", "out", "--label", "LSTM").stderr
    for name in ("score.png", "score-5.5in.pdf", "score-mine.pdf"):
        Path("out/figures", name).write_text(f"old {FIGURE_METADATA['Creator']}")
    run_cli("run", write_spec(spec), "eval.lengths=[2,3]", "--out", "out")
    starts = [Path("out/figures", name).read_bytes()[:4] for name in ("score.png", "score-5.5in.pdf", "score-mine.pdf")]
    assert starts == [b"\x89PNG", b"%PDF", b"old "]
