"""Only rnnbench's own files are replaced or removed, and text in CSV cells is escaped."""

import csv
import io
from base64 import b64encode
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import rnnbench
from rnnbench.analysis import show
from rnnbench.store.files import validate_output_directory
from rnnbench.store.log import open_summary_writer
from rnnbench.store.table import to_csv
from tests.helpers import TINY_SPEC, list_trials, read_rows, run_cli, write_spec

USER_DATA = b'{"description": "my thesis", "published": true}'


def create_user_files(directory, *names):
    paths = [Path(directory, name) for name in names]
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(USER_DATA)
    return paths


def assert_unchanged(paths):
    assert [path for path in paths if not path.is_file() or path.read_bytes() != USER_DATA] == []


@pytest.fixture
def plot_name(monkeypatch):
    """Make `show` draw one empty figure, and return its file name."""
    from matplotlib.figure import Figure

    monkeypatch.setattr(show, "iter_plots", lambda *_: [("gradients", Figure(figsize=(1, 1)))])
    return "gradients.png"


def test_a_description_does_not_replace_a_user_about_file():
    paths = create_user_files("user", "about.json")
    result = run_cli("run", write_spec(), "description=x", "--out", "user")
    assert_unchanged(paths)
    assert (
        result.exit_code == 2 and "about.json was not written by rnnbench" in result.stderr and not list_trials("user")
    )


def test_unrelated_files_in_the_output_directory_are_neither_read_nor_removed():
    names = "about.json", ".thesis.pdf.partial", "figures/.plot.partial", "figures/score-final.pdf"
    paths = create_user_files("user", *names, "evaluations/notes.json", "old-notes/result.json", "pictures/index.json")
    assert run_cli("run", write_spec(), "--out", "user").exit_code == 0
    assert run_cli("eval", "user", "--out", "user").exit_code == 0
    assert rnnbench.compare("user").about.description == ""
    assert_unchanged(paths)


@pytest.mark.parametrize("name", ["summary.csv", "figures/score.pdf", "figures/state.svg", "figures/cost-column.pdf"])
def test_a_file_added_to_an_experiment_directory_is_not_replaced(name):
    rnnbench.run(TINY_SPEC, out="out")
    paths = create_user_files("out", name)
    result = run_cli("compare", "out")
    assert_unchanged(paths)
    assert result.exit_code == 2 and f"{Path(name).name} was not written by rnnbench" in result.stderr


def test_figures_that_an_earlier_release_embedded_in_its_page_are_replaceable():
    svg = b"<svg>Matplotlib v3</svg>"
    Path("out/figures").mkdir(parents=True)
    Path("out/figures/score.svg").write_bytes(svg)
    Path("out/figures/score-column.pdf").write_bytes(b"%PDF Matplotlib v3")
    Path("out/report.html").write_bytes(b"rnnbench-inputs " + b64encode(svg))
    assert validate_output_directory("out") == Path("out")
    Path("out/figures/state.svg").write_bytes(b"<svg>the user's own, also by Matplotlib</svg>")
    with pytest.raises(rnnbench.InputError, match=r"state\.svg was not written by rnnbench"):
        validate_output_directory("out")


def test_show_and_a_new_test_preserve_user_files_in_a_trial(plot_name):
    rnnbench.run(write_spec(), out="out")
    (trial,) = list_trials("out")
    paths = create_user_files(trial, "pictures/paper.pdf", "pictures/a.png", "by-length/notes.txt", ".draft.partial")
    for _ in range(2):
        assert run_cli("show", "out").exit_code == 0
    assert run_cli("run", "exp.yaml", "eval.lengths=3", "--out", "out").exit_code == 0
    assert_unchanged(paths)
    assert (trial / "pictures" / plot_name).is_file() and len(list(trial.glob("pictures/events.*"))) == 1


def test_show_replaces_generated_plots_but_not_user_files(plot_name):
    rnnbench.run(TINY_SPEC, out="out")
    for _ in range(2):
        assert run_cli("show", "out", "--out", "copies").exit_code == 0
    paths = create_user_files("copies", plot_name)
    result = run_cli("show", "out", "--out", "copies")
    assert_unchanged(paths)
    assert result.exit_code == 2 and f"{plot_name} was not written by rnnbench" in result.stderr


def test_a_carriage_return_in_a_variant_name_stays_in_its_cell():
    assert run_cli("run", write_spec(variants={"a\r=2+2": {}}), "--out", "out").exit_code == 0
    assert [row["variant"] for row in read_rows("out/results.csv")] == ["a\r=2+2"] * 2
    assert [row["label"] for row in read_rows("out/summary.csv")] == ["a\r=2+2"] * 2


@given(st.lists(st.text('a=+ ,"\r\n\t'), min_size=1, max_size=4))
def test_csv_has_one_record_for_each_row_and_no_formula(texts):
    records = list(csv.reader(io.StringIO(to_csv([{"id": 0, "text": text} for text in texts]), newline="")))[1:]
    assert [text.removeprefix("'") for _, text in records] == texts
    assert not any(text.lstrip().startswith(("=", "+")) for _, text in records)


def test_a_user_table_with_similar_columns_is_not_replaced():
    Path("user").mkdir()
    Path("user/results.csv").write_text(table := "trial,model,task,score\n1,bert,sst,0.9\n")
    assert run_cli("run", write_spec(), "--out", "user").exit_code == 2
    assert Path("user/results.csv").read_text() == table


def test_a_user_matplotlib_figure_is_not_replaced_by_the_gradient_overlay(plot_name, monkeypatch):
    from matplotlib.figure import Figure

    monkeypatch.setattr(show, "overlay_gradients", lambda *_: b"overlay")
    rnnbench.sweep(TINY_SPEC, {"model.hidden": [4, 8]}, out="out")
    Path("out/pictures").mkdir()
    Figure(figsize=(1, 1)).savefig(path := Path("out/pictures", plot_name))
    expected = path.read_bytes()
    assert run_cli("show", "out").exit_code == 2 and path.read_bytes() == expected


def test_a_symbolic_link_to_user_figures_is_not_written_through():
    paths = create_user_files("paper", "score.svg")
    rnnbench.run(TINY_SPEC, out="out")
    Path("out/figures").symlink_to(Path("paper").absolute())
    assert run_cli("compare", "out").exit_code == 2
    assert_unchanged(paths)


def test_a_new_summary_writer_replaces_the_embedding_without_a_warning(capsys):
    paths = create_user_files("pictures", "notes.tsv")
    for _ in range(2):
        with open_summary_writer(Path("pictures")) as board:
            board.add_embedding(torch.eye(2), ["a", "b"])
    assert capsys.readouterr().out == ""
    assert_unchanged(paths)
