"""The capacity figure's labels, seed ranges and axis limits."""

from itertools import combinations

from rnnbench.report.memory_figures import plot_capacity
from rnnbench.report.pooling import pool_seeds
from rnnbench.report.style import LineStyles
from tests.helpers import replace_scores

LENGTHS = [1, 8, 16, 32, 64, 4096]


def draw_capacity(make_result, seed_lengths_by_hidden):
    results = [
        replace_scores(
            make_result({n: float(n <= longest) for n in LENGTHS}, seed, settings={"model.hidden": hidden}),
            state_bytes=8 * hidden,
        )
        for hidden, seed_lengths in seed_lengths_by_hidden.items()
        for seed, longest in enumerate(seed_lengths)
    ]
    (axes,) = plot_capacity(pool_seeds(results), LineStyles()).figure.axes
    return axes


def test_markers_are_labelled_and_axes_fit_the_solved_lengths(make_result):
    axes = draw_capacity(make_result, {40: [8, 16, 32], 41: [16, 16, 16], 400: [64, 64, 64]})
    labels = {text.get_text(): text.xy for text in axes.texts}
    assert labels == {"hidden=40": (320, 16), "hidden=41": (328, 16), "hidden=400": (3200, 64)}
    assert not any(a.overlaps(b) for a, b in combinations((text.get_window_extent() for text in axes.texts), 2))
    assert [collection.get_segments()[0].tolist() for collection in axes.collections] == [[[320, 8], [320, 32]]]
    assert 4 < axes.get_ylim()[0] < 8 and 64 < axes.get_ylim()[1] < 128
    assert "none" not in [label.get_text() for label in axes.get_yticklabels()]


def test_a_seed_that_solves_nothing_has_its_own_tick(make_result):
    axes = draw_capacity(make_result, {4: [0, 16, 16], 8: [32, 32, 32]})
    assert [label.get_text() for label in axes.get_yticklabels()] == ["none", "16", "32"]
