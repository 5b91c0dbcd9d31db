"""Names, units, baselines and missing seeds in tables and figures."""

import cProfile
import math
import pstats
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import rnnbench
from rnnbench.analysis.recording import record_traces
from rnnbench.data.metrics import MAE, Metric
from rnnbench.data.streams import stream
from rnnbench.report import drawing, figures
from rnnbench.report.compare import Outcome
from rnnbench.report.labels import apply_labels
from rnnbench.report.pooling import pool_seeds
from rnnbench.report.style import LineStyles, use_style
from rnnbench.runner.configs import resolve_configs
from rnnbench.spec.source import open_spec
from rnnbench.store.result import ReportMetadata, Search
from tests.helpers import (
    TINY_SPEC,
    find_table,
    get_legend_handles,
    make_blocks_result,
    read_rows,
    replace_scores,
    run_cli,
)


def draw_figures(results, labels=None):
    with use_style(labels=labels):
        return drawing.create_plots(pool_seeds(results))


def draw_score_plot(results, labels=None):
    with use_style(labels=labels):
        return figures.plot_scores(pool_seeds(results), LineStyles())


def get_column(table, heading):
    return [row[table.header.index(heading)] for row in table.rows]


def get_colours(plot, prefix):
    return {
        text: handle.get_color() for text, handle in get_legend_handles(plot.figure).items() if text.startswith(prefix)
    }


def add_test_error(result, length, **fields):
    fields |= {"length": length, "values": {}, "solved": None, "error": "IndexError: index out of range"}
    return result.model_copy(update={"scores": [*result.scores, result.scores[0].model_copy(update=fields)]})


def test_latex_tables_mark_a_failed_seed_and_clip_the_interval_at_1(make_result):
    for seed, accuracy in enumerate([1, 1, 0.9, None]):
        result = make_result({5: accuracy}, seed) if accuracy else make_result({}, seed, status="failed")
        Path(f"out/seed{seed}").mkdir(parents=True)
        result.model_copy(update={"identity": f"{seed:012}"}).save(Path(f"out/seed{seed}"))
    _, *tables = run_cli("compare", "out", "--format", "latex").stdout.split(r"\toprule")
    assert len(tables) == 1 and all("1 failed" in table.partition(r"\bottomrule")[0] for table in tables)
    (row,) = read_rows("out/summary.csv")
    assert float(row["ci95_high"]) == 1 and float(row["ci95_low"]) == pytest.approx(2.9 / 3 - 4.302653 / 30)


def test_tables_and_figures_of_several_configurations_mark_a_failed_seed(make_result):
    results = []
    for task in ("reverse", "copy"):
        for lr in (0.1, 0.2):
            settings = {"task": task, "train.lr": lr}
            values = {"accuracy": 1, "loss": 0, "first": 1, "last": 1}
            results += [replace_scores(make_result({5: 1}, seed, settings=settings), values=values) for seed in (0, 1)]
            results += [make_result({}, 2, settings=settings, status="failed")] if lr == 0.2 else []
    tables = Outcome(results).tables()
    assert len(tables) == 10 and all("1 failed" in str(table.rows) for table in tables)
    assert "1 failed seed of lstm lr=0.2 copy" in draw_score_plot(results).caption


def test_configuration_whose_seeds_all_failed_is_in_every_table_and_renames_no_other(make_result):
    results = [make_result({5: 1}, seed) for seed in (0, 1)]
    results += [make_result({}, seed, settings={"model.hidden": 4}, status="failed") for seed in (0, 1)]
    for table in Outcome(results).tables():
        assert "2 failed" in str(table.rows) and "lstm hidden=8" in str([table.header, table.rows])
    assert list(get_colours(draw_score_plot(results), "lstm")) == ["lstm hidden=8"]


@given(st.lists(st.floats(0, 1), min_size=2, max_size=5))
def test_interval_of_an_error_is_not_negative(make_result, errors):
    results = [
        replace_scores(make_result({5: 0}, seed, metric=MAE), values={"mae": error})
        for seed, error in enumerate(errors)
    ]
    (row,) = Outcome(results).summary
    assert 0 <= row["ci95_low"] <= row["mean"] <= row["ci95_high"]


def test_score_that_is_not_finite_is_the_worst_seed(make_result):
    metric = Metric("reward", higher_is_better=True)
    results = [
        replace_scores(make_result({5: 0}, seed, metric=metric), values={"reward": v})
        for seed, v in enumerate([0.5, None])
    ]
    assert get_column(Outcome(results).tables()[0], "worst to best") == ["-inf to 0.5000"]


def test_shorter_failure_overrides_the_length_search(make_result):
    result = make_result({2: 1, 3: 0.6, 5: 1}, searches=[Search(up_to=16, longest_solved=5, limit="model")])
    result.scores += replace_scores(make_result({6: 0.6, 10: 0.5}), searched=True).scores
    outcome = Outcome([result])
    assert {row["longest_solved"] for row in outcome.summary} == {2}
    table = find_table(outcome, "Longest")
    assert (get_column(table, "longest solved"), get_column(table, "also solved")) == (["2"], ["5"])


@given(st.dictionaries(st.integers(1, 12), st.tuples(st.booleans(), st.booleans()), min_size=1))
def test_longest_solved_length_agrees_with_every_tested_length(make_result, outcomes):
    searched_length = max((length for length, (solved, searched) in outcomes.items() if solved and searched), default=0)
    result = make_result({}, searches=[Search(up_to=12, longest_solved=searched_length, limit="model")])
    for length, (solved, searched) in outcomes.items():
        result.scores += replace_scores(make_result({length: float(solved)}), searched=searched).scores
    expected = 0
    for length in sorted(outcomes):
        if not outcomes[length][0]:
            break
        expected = length
    assert Outcome([result]).summary[0]["longest_solved"] == expected


def test_longest_solved_length_shows_its_range_over_seeds(make_result):
    outcome = Outcome([make_result({8: 1, 30: 0.6, 64: 0.5}), make_result({8: 1, 30: 1, 64: 0.5}, seed=1)])
    assert "8 to 30" in find_table(outcome, "Longest").rows[0]
    assert (outcome.summary[0]["longest_solved_min"], outcome.summary[0]["longest_solved_max"]) == (8, 30)


CELLS = """
import torch, rnnbench

class Drift(rnnbench.Cell):
    def __init__(self, inputs, options):
        super().__init__(outputs=4)
    def initial_state(self, batch, length, generator):
        return torch.full((batch, 1, 4, 4), 3.0)
    def forward(self, x, state):
        return state.sum((1, 2)), state + 0.001

class Append(Drift):
    def forward(self, x, state):
        return state.sum((1, 2)), torch.cat([state, torch.ones_like(state[:, :, :1])], dim=2)
"""


def record_changes(class_name):
    Path("matrix_cells.py").write_text(CELLS)
    spec = {"model": f"{Path.cwd()}/matrix_cells.py:{class_name}", "task": "parity"}
    network = resolve_configs(open_spec(spec), [])[0].setup.build_network().eval()
    (matrix,) = record_traces(network, network.task.draw(1, 3, stream(0))).matrices.values()
    return matrix.changes


def test_change_at_step_0_is_from_the_initial_state():
    changes = torch.stack(record_changes("Drift"))
    assert changes.flatten().tolist() == pytest.approx([0.001 * math.sqrt(4)] * changes.numel(), rel=1e-3)


def test_only_the_new_row_of_a_growing_matrix_changes():
    changes = [change.flatten().tolist() for change in record_changes("Append")]
    assert changes[:3] == [[0] * row_count + [2] for row_count in (4, 5, 6)]


def make_mixer_result(make_result, state_bytes, settings, **fields):
    return replace_scores(
        make_blocks_result(make_result, "titans", {2: 1, 5: 0.6}, settings, **fields), state_bytes=state_bytes
    )


def test_each_value_of_an_integer_option_has_one_name_and_colour_and_only_sizes_are_joined(make_result):
    results = [
        make_mixer_result(make_result, 10 * depth * hidden, {"model.mixer.depth": depth, "model.hidden": hidden})
        for depth in (1, 3)
        for hidden in (4, 8)
    ]
    plots = draw_figures(results)
    colours = get_colours(plots["score"], "titans")
    assert len(set(colours.values())) == 4 and set(colours) == set(
        get_column(find_table(Outcome(results), "Longest"), "model")
    )
    assert get_colours(plots["state"], "titans") == get_colours(plots["capacity"], "titans") == colours
    lines = [line for line in plots["state"].figure.axes[0].lines if line.get_linestyle() == "-"]
    assert [list(line.get_xdata()) for line in lines] == [[40, 80], [120, 240]]


@pytest.mark.parametrize(
    ("hidden_sizes", "budget", "expected"),
    [
        ({False: [12], True: [8]}, 1000, {"Plain"}),
        ({False: [4, 8], True: [4, 8]}, None, {"Plain hidden=4", "Plain hidden=8"}),
    ],
)
def test_label_with_a_setting_applies_in_tables_and_figures(make_result, hidden_sizes, budget, expected):
    results = [
        make_mixer_result(
            make_result, hidden * (1 + 3 * on), {"model.hidden": hidden, "model.momentum": on}, budget=budget
        )
        for on, sizes in hidden_sizes.items()
        for hidden in sizes
    ]
    labels = {"titans momentum=false": "Plain"}
    outcome, plots = Outcome(results, about=ReportMetadata(labels=labels)), draw_figures(results, labels)
    assert all(expected <= {*table.header, *(row[1] for row in table.rows)} for table in outcome.tables())
    assert expected <= {row["label"] for row in outcome.summary}
    assert all(set(get_colours(plots[name], "Plain")) == expected for name in ("score", "state", "learning"))


@given(st.permutations(["hidden=8", "lr=0.1", "lengths=[2, 4]", "mixer.depth=2"]), st.permutations(range(4)))
def test_label_matches_its_settings_in_any_order(settings, indexes):
    name = " ".join(["lstm", *(settings[index] for index in indexes[:2])])
    other_settings = [setting for index, setting in enumerate(settings) if index not in indexes[:2]]
    text = f"lstm {' '.join(settings)} on copy; lstm hidden=80 lr=0.15."
    assert apply_labels(text, {name: "Ours"}) == f"Ours {' '.join(other_settings)} on copy; lstm hidden=80 lr=0.15."


def test_two_networks_that_are_tested_with_the_same_slots_have_different_names(make_result):
    results = [make_result({5: 0.6}, settings={"model.slots": slots}) for slots in (4, 8)]
    for result in results:
        result.scores += replace_scores(make_result({5: 0.7}), changes={"model.slots": 32}).scores
    assert len(set(get_column(find_table(Outcome(results), "Longest"), "model"))) == 4


def test_figures_and_tables_give_the_unit_of_length():
    overrides = {"task": "mqar", "eval.lengths": [2, 4], "train.steps": 1, "train.compile": False}
    (result,) = rnnbench.run(TINY_SPEC, overrides, out="out").results
    configs = [result.settings | {"model.hidden": hidden} for hidden in (4, 8)]
    results = [result.model_copy(update={"seed": seed, "settings": config}) for config in configs for seed in (0, 1)]
    outcome = Outcome([replace_scores(result, solved=True) for result in results])
    plots = draw_figures(outcome.results)
    assert all("pairs" in plots[name].figure.axes[0].get_xlabel() for name in ("score", "solved", "cost"))
    assert "pairs" in plots["capacity"].figure.axes[0].get_ylabel()
    assert all("pairs" in str(table.notes) for table in outcome.tables()[1:])


@pytest.mark.parametrize("hidden_sizes", [[8], [8, 32]])
def test_heuristic_baseline_is_shown_beside_the_scores(make_result, hidden_sizes):
    results = [
        replace_scores(
            make_result({2: 0.3, 5: 0.3}, settings={"model.hidden": size}), heuristic_baseline=0.26, state_bytes=size
        )
        for size in hidden_sizes
    ]
    outcome, plots = Outcome(results), draw_figures(results)
    assert get_column(outcome.tables()[-2], "heuristic baseline") == ["0.2600"] * 2
    assert {row["heuristic_baseline"] for row in outcome.summary} == {0.26}
    for name in {"score", "state"} & plots.keys():
        assert "heuristic baseline" in get_legend_handles(plots[name].figure)
        assert [0.26, 0.26] in [list(line.get_ydata()) for line in plots[name].figure.axes[0].lines]


def test_evaluation_error_is_reported_and_other_lengths_are_scored(make_result):
    results = [add_test_error(make_result({2: 1, 5: 1}), 64)]
    outcome = Outcome(results)
    assert get_column(outcome.tables()[0], "accuracy") == ["1.0000", "1.0000", "not tested"]
    assert find_table(outcome, "could not be tested").rows == [
        ["lstm", "64", "1 of 1", "IndexError: index out of range"]
    ]
    assert find_table(outcome, "Longest").rows[0][2:4] == ["≥ 5", "error"]
    assert [(row["mean"], bool(row["error"])) for row in outcome.summary] == [(1, False), (1, False), (None, True)]
    assert "lstm at length 64" in draw_score_plot(results).caption


def test_untested_seed_is_excluded_from_the_mean(make_result):
    results = [add_test_error(make_result({2: 1}), 5), make_result({2: 1, 5: 0.75}, seed=1)]
    results.append(add_test_error(make_result({2: 1}, settings={"train.lr": 1}), 5))
    assert find_table(Outcome(results), "at each length").rows[1][1:3] == ["0.7500 0/2 (1 not tested)", "1 not tested"]


def test_test_with_another_task_option_has_that_option_in_its_title(make_result):
    result = make_result({5: 1}, settings={"task.vocab": 2})
    result.scores += replace_scores(make_result({5: 0.6}), changes={"task.vocab": 3}).scores
    assert get_column(find_table(Outcome([result]), "Longest"), "task") == ["reverse vocab=2", "reverse vocab=3"]


def test_task_matrix_reports_the_untested_length(make_result):
    results = [make_result({5: 1, 64: 0.6}), add_test_error(make_result({5: 1}, settings={"train.lr": 1}), 64)]
    table = find_table(Outcome([*results, make_result({5: 1}, settings={"task": "sort"})]), "Every task")
    assert "not tested at 64" in str(table.rows)


def test_label_for_one_training_length_applies_in_tables_and_figures(make_result):
    results = [make_result({2: 1, 5: 0.6}, settings={"train.lengths": lengths}) for lengths in ("1..2", "1..3")]
    labels = {"lstm lengths=1..2": "Short"}
    assert "Short" in get_column(find_table(Outcome(results, about=ReportMetadata(labels=labels)), "Longest"), "model")
    assert get_colours(draw_score_plot(results, labels), "Short")


def test_table_call_count_is_linear_in_the_trial_count(make_result):
    def count_calls(config_count):
        settings = [{"task": f"task{index % 2}", "train.lr": index} for index in range(config_count)]
        outcome = Outcome([make_result({5: 0.6}, settings=config) for config in settings])
        with cProfile.Profile() as profile:
            assert outcome.tables() and outcome.summary
        return pstats.Stats(profile).total_calls

    assert count_calls(80) < 4.2 * count_calls(20)
