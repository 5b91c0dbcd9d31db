"""Tables and figures with many configurations, long lengths, and scores near chance."""

from itertools import combinations, pairwise

import pytest

from rnnbench.cli.output import print_tables
from rnnbench.report import figures, memory_figures
from rnnbench.report.axes import set_length_axis
from rnnbench.report.compare import Outcome
from rnnbench.report.costs import collect_test_costs
from rnnbench.report.html_page import render_page
from rnnbench.report.layout import create_grid
from rnnbench.report.pooling import pool_seeds
from rnnbench.report.state_figure import plot_score_by_state
from rnnbench.report.style import LineStyles, use_style
from rnnbench.store.tuning import Candidate, Tuning
from tests.helpers import find_table, get_legend_handles, replace_scores


def make_sweep(make_result, models=12, tasks=2):
    results = []
    for task in range(tasks):
        for model in range(models):
            names = {"model": f"model_{model:03}", "task": f"task_{task}"}
            result = make_result({2: 1, 5: 0.6}, baseline=0.25 * task, settings=names, train_seconds_per_token=1e-5)
            result.spec = result.spec | {key: {"name": name} for key, name in names.items()}
            results.append(replace_scores(result, state_bytes=64 << model, seconds_per_token=1e-6))
    return results


@pytest.mark.parametrize("width", [None, 3.25, 6.75])
@pytest.mark.parametrize("lengths", [[32, 256, 2048, 16384, 131072, 10**6], [*range(30, 40), 10**6], [4, 8, 16, 32]])
def test_length_tick_labels_do_not_overlap(width, lengths):
    with use_style(width):
        figure, (axes, _) = create_grid(2)
        axes.plot(lengths, lengths)
        set_length_axis(axes, lengths, "length")
        figure.draw_without_rendering()
        boxes = [label.get_window_extent() for label in axes.get_xticklabels()]
    assert len(boxes) >= 4 and all(left.x1 < right.x0 for left, right in pairwise(boxes))


@pytest.mark.parametrize("width", [None, 3.25])
def test_layout_keeps_axes_legend_and_footnote_inside_the_figure_and_disjoint(make_result, width):
    with use_style(width):
        figure = figures.plot_scores(pool_seeds(make_sweep(make_result, models=15)), LineStyles()).figure
        figure.draw_without_rendering()
        boxes = [artist.get_tightbbox() for artist in [*figure.axes, *figure.legends, *figure.texts]]
    assert len(boxes) == 4 and width in (None, figure.get_figwidth())
    assert all(figure.bbox.contains(*box.min) and figure.bbox.contains(*box.max) for box in boxes)
    assert not any(first.overlaps(second) for first, second in combinations(boxes, 2))


def test_twelve_models_are_drawn_and_an_omitted_task_is_listed_once(make_result):
    groups = pool_seeds(make_sweep(make_result, tasks=figures.MAX_PANELS + 1))
    panels, omitted = figures.select_panels(groups, lambda group: True)
    assert {len(panel.lines) for panel in panels} == {12} and omitted == ["all on task_6"]
    costs = collect_test_costs(figures.list_lines(groups))
    plot = memory_figures.plot_costs(costs, LineStyles(), groups, profiled=False)
    assert [text.partition(" on ")[2] for text in get_legend_handles(plot.figure)] == ["task_0"] * 12
    assert [axes.get_legend() is None for axes in plot.figure.axes] == [False, True]  # test times have no exponent


def test_task_matrix_has_baselines_and_the_cost_table_fits_80_columns(make_result, monkeypatch, capsys):
    outcome = Outcome(make_sweep(make_result))
    assert [row[0].split()[-1] for row in find_table(outcome, "Every task").rows] == ["0.0000", "0.2500"]
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "80")
    print_tables([find_table(outcome, "Longest")])
    assert capsys.readouterr().out.count("model_000") == 2


def test_state_figure_uses_the_longest_training_length_despite_an_early_checkpoint(make_result):
    early = make_result({1: 1, 3: 1, 5: 0}, settings={"model.hidden": 1}, admitted=2)
    plot = plot_score_by_state(
        pool_seeds([make_result({1: 1, 3: 1, 5: 0}), replace_scores(early, state_bytes=8)]), LineStyles()
    )
    assert plot.figure.axes[0].get_title().endswith("tested at 3")


def test_slots_figure_supports_mixer_slots(make_result):
    result = make_result({5: 0.5}, settings={"model.mixer.slots": 4})
    for slots in (2, 8):
        result.scores += replace_scores(make_result({5: slots / 10}), changes={"model.mixer.slots": slots}).scores
    (axes,) = memory_figures.plot_score_by_slots(pool_seeds([result])).figure.axes
    assert [label.get_text() for label in axes.get_yticklabels()] == ["2", "4", "8"]
    assert axes.collections[0].get_array().flatten().tolist() == [0.2, 0.5, 0.8]


@pytest.mark.parametrize(
    ("samples", "baseline", "expected"),
    [(8, 0.5, "inside (luck?)"), (8, 0.125, "inside (luck?)"), (512, 0.5, "inside")],
)
def test_selected_rate_is_flagged_if_within_sampling_noise(make_result, samples, baseline, expected):
    rungs = [
        Candidate(lr=lr, score=score, loss=0.7, baseline=baseline)
        for lr, score in {3e-3: 0.5, 1e-2: 0.75, 3e-2: 0.5}.items()
    ]
    result = make_result({5: 0.5}, tuning=Tuning(lr=1e-2, ending="inside", seed=9, rungs=rungs))
    result.spec = result.spec | {"train": result.spec["train"] | {"validate": {"lengths": 3, "samples": samples}}}
    assert find_table(Outcome([result]), "Tuned").rows[0][-1] == expected


def test_wide_html_table_is_split_by_columns(make_result):
    page = render_page({}, tables=[find_table(Outcome(make_sweep(make_result)), "Every task")])
    assert page.count("<table>") == 2 and all(page.count(f">model_{index:03}<") == 1 for index in range(12))
