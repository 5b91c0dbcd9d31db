"""Aggregation over seeds, selection on validation, and equal protocols in the bundled experiments."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import rnnbench
from rnnbench.models.ntm import NTM
from rnnbench.plugins import registry
from rnnbench.report import figures, memory_figures
from rnnbench.report.compare import Outcome
from rnnbench.report.drawing import create_plots
from rnnbench.report.pooling import pool_seeds
from rnnbench.report.style import LineStyles
from rnnbench.runner.configs import resolve_configs
from rnnbench.spec.settings import flatten_keys, group_by_key
from rnnbench.spec.source import open_spec
from tests.helpers import (
    TINY_SPEC,
    find_table,
    get_legend_handles,
    list_trials,
    read_rows,
    run_cli,
    update_stored_result,
)

VARIED_OPTIONS = {"gradients": {"clip"}}
"""The training options that an experiment varies on purpose, for only some of its models."""
UNEQUAL_TEST_LENGTHS = {"growing-memory"}
"""Experiments whose slower models are tested at fewer lengths."""


@pytest.mark.parametrize("name", sorted(registry.list_experiments()))
def test_models_of_a_bundled_experiment_share_train_and_eval_settings(name):
    specs = [config.setup.dump_spec() for config in resolve_configs(open_spec(name), [])]

    def get_protocol(spec):
        train = {key: value for key, value in spec["train"].items() if key not in VARIED_OPTIONS.get(name, ())}
        test = spec["eval"] | ({"lengths": None} if name in UNEQUAL_TEST_LENGTHS else {})
        return frozenset((key, str(value)) for key, value in flatten_keys({"train": train, "eval": test}).items())

    for task_specs in group_by_key(specs, lambda spec: spec["task"]):
        first, *others = (
            {get_protocol(spec) for spec in model_specs}
            for model_specs in group_by_key(task_specs, lambda spec: spec["model"])
        )
        assert all(other == first for other in others)


def test_best_over_lists_only_selected_trials_and_breaks_ties_by_validation_loss():
    rnnbench.sweep(TINY_SPEC, {"train.lr": [0.1, 0.2, 0.3]}, out="c")
    assert all(result.validation_loss > 0 for result in rnnbench.compare("c").results)
    for trial, (score, loss) in zip(list_trials("c"), [(1, 0.5), (1, 0.4), (0.9, 0.1)], strict=True):
        update_stored_result(trial, validation=score, validation_loss=loss)
    run_cli("compare", "c", "--best-over", "train.lr", "--out", "d")
    assert {row["trial"] for row in read_rows("d/results.csv")} == {list_trials("c")[1].name}

    update_stored_result(list_trials("c")[0], validation_loss=None)
    assert "Tied on validation" in run_cli("compare", "c", "--best-over", "train.lr").stderr
    assert len({row["trial"] for row in read_rows("c/results.csv")}) == 3
    stderr = run_cli("compare", "c", "--best-over", "train.batch").stderr
    assert "No selection for" in stderr and "Selected" not in stderr


def test_seeds_with_different_sample_counts_are_not_pooled():
    full_rows = rnnbench.run(TINY_SPEC, {"seeds": [1, 2]}, out="out").rows
    rnnbench.run(TINY_SPEC, {"seeds": [0], "eval.samples": 2}, out="out")
    outcome = rnnbench.compare("out")
    at_5 = {row["samples"]: row for row in outcome.summary if row["length"] == 5}
    assert {samples: row["seeds"] for samples, row in at_5.items()} == {8: 2, 2: 1}
    assert at_5[8]["mean"] == pytest.approx(np.mean([row["accuracy"] for row in full_rows if row["length"] == 5]))
    assert find_table(outcome, "at each length").header[1:3] == ["lstm", "lstm, tested with samples=2"]


@given(st.lists(st.tuples(st.floats(0, 1), st.sampled_from([2, 8, 32])), min_size=1, max_size=6))
def test_summary_aggregates_each_score_once_by_sample_count(make_result, seeds):
    summary = Outcome([make_result({5: value}, seed, samples) for seed, (value, samples) in enumerate(seeds)]).summary
    assert sum(row["seeds"] for row in summary) == len(seeds)
    for row in summary:
        values = [value for value, samples in seeds if samples == row["samples"]]
        assert row["mean"] == pytest.approx(np.mean(values))
        assert row["std"] == (pytest.approx(np.std(values, ddof=1), abs=1e-9) if len(values) > 1 else None)


def test_plus_or_minus_is_the_sample_standard_deviation(make_result):
    results = [make_result({5: value}, seed) for seed, value in enumerate([0.6, 0.6, 0.9])]
    table = find_table(Outcome([*results, make_result({5: 0.7}, settings={"train.lr": 1})]), "at each length")
    assert table.rows[0][1:3] == ["0.7000 ±.1732 0/3", "0.7000 0/1"]
    assert "standard deviation" in table.notes[0]


def test_partly_tested_length_shows_its_seed_count(make_result):
    table, *_ = Outcome([make_result({5: 0.6, 9: 0.6}), make_result({5: 0.7}, seed=1)]).tables()
    assert [row[table.header.index("seeds")] for row in table.rows] == ["2", "1"]


def test_exposure_is_the_maximum_over_seeds(make_result):
    (row,) = Outcome([make_result({2: 0.6}, admitted=1), make_result({2: 0.6}, seed=1, admitted=3)]).summary
    assert row["exposure"] == "trained"


def test_task_matrix_uses_shared_lengths_and_requires_beating_the_baseline(make_result):
    results = [make_result({5: 0.8, 9: 0.6}), make_result({5: 0.8}, settings={"train.lr": 1})]
    at_baseline = make_result({5: 0.995}, baseline=0.995, settings={"task": "sort"})
    cells = [
        cell for row in find_table(Outcome([*results, at_baseline]), "Every task").rows for cell in row[1:] if cell
    ]
    assert cells == ["mean 0.8000\nbest 0.8000\n0 of 1"] * 2 + ["mean 0.9950\nbest 0.9950\n0 of 1"]


def test_figure_footnote_lists_omitted_configs(make_result):
    results = [make_result({2: 1, 5: 0.6}, settings={"model.hidden": n}, validation=1 / n) for n in range(1, 17)]
    groups = pool_seeds([*results, make_result({}, settings={"model.hidden": 17}, status="failed")])
    for create_plot in (figures.plot_scores, figures.plot_learning_curves, memory_figures.plot_capacity):
        plot = create_plot(groups, LineStyles())
        note = "Not shown: lstm hidden=15; lstm hidden=16; lstm hidden=17."
        assert note in plot.caption and [text.get_text() for text in plot.figure.texts] == [note]


def test_config_has_one_colour_in_every_figure(make_result):
    configs = [{"model.hidden": hidden, "task": task} for task in ("reverse", "copy") for hidden in (4, 8)]
    plots = create_plots(pool_seeds([make_result({2: 1, 5: 0.6}, settings=config) for config in configs]))
    colours = {
        (text.partition(" on ")[0], handle.get_color())
        for name in ("score", "capacity", "cost")
        for text, handle in get_legend_handles(plots[name].figure).items()
        if text.startswith("lstm")
    }
    assert len(colours) == len(dict(colours)) == len({colour for _, colour in colours}) == 2
    assert LineStyles()("ntm") == LineStyles(pool_seeds([make_result({2: 1})]))("ntm")


def test_validated_lengths_have_a_legend_entry_if_only_one_config_has_them(make_result):
    plain = make_result({2: 1, 5: 0.6})
    train = plain.spec["train"] | {"validate": {"lengths": [5]}}
    wider = make_result({2: 1, 5: 0.6}, settings={"train.validate.lengths": [5]}, spec=plain.spec | {"train": train})
    figure = figures.plot_scores(pool_seeds([plain, wider]), LineStyles()).figure
    assert {"trained lengths", "validated lengths", "unseen lengths"} <= get_legend_handles(figure).keys()


def test_original_ntm_follows_the_papers_equations():
    torch.manual_seed(0)
    cell = NTM(3, NTM.Options(original=True, slots=5, width=4)).double()
    assert not cell.to_heads.bias.any()
    state = cell.initial_state(1, 5, torch.Generator())
    state = state._replace(memory=torch.randn(1, 4, 5).double(), weights=torch.rand(1, 2, 5).double().softmax(-1))
    output, next_state = cell(torch.randn(1, 3).double(), state)

    memory, heads = state.memory[0].T, cell.split_heads(cell.to_heads(output[:, :-4]))
    for index in range(2):
        head = {name: value[0, index] for name, value in heads.items()}
        content = (head["strength"].exp().log1p() * torch.cosine_similarity(head["key"][None], memory)).softmax(0)
        gated = head["gate"].sigmoid() * content + (1 - head["gate"].sigmoid()) * state.weights[0, index]
        shifted = sum(
            weight * gated.roll(offset) for weight, offset in zip(head["shift"].softmax(0), (-1, 0, 1), strict=True)
        )
        sharpened = shifted ** (1 + head["sharpness"].exp().log1p())
        torch.testing.assert_close(next_state.weights[0, index], sharpened / sharpened.sum())
    torch.testing.assert_close(
        next_state.read[0], next_state.weights[0, 0] @ memory
    )  # the memory before this step's write

    content_only = NTM(3, NTM.Options(original=True, addressing="content"))
    assert len(content_only.initial_state(1, 5, torch.Generator()).memory.unique()) == 1


def test_tables_show_the_budget_deviation(make_result):
    outcome = Outcome([make_result({5: 0.6}, parameters=950, budget=1000)])
    assert "950 parameters (-5.0% from 1,000)" in outcome.tables()[0].title
    assert outcome.rows[0]["budget"] == outcome.summary[0]["budget"] == 1000


def test_panel_title_omits_training_lengths_for_a_file_only_task():
    outcome = rnnbench.run(
        TINY_SPEC | {"variants": {"generated": {"task": "reverse"}, "from file": {"task": "definitions"}}}
    )
    titles = sorted(panel.title for panel in figures.build_panels(pool_seeds(outcome.results)))
    assert titles[0] == "definitions" and titles[1].startswith("reverse, trained on length")
