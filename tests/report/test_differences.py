"""`compare --against` and `--mean-over`."""

import math
from itertools import combinations
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import rnnbench
from rnnbench.report.compare import Outcome
from rnnbench.report.permutation import compute_margins, count_required_seeds
from rnnbench.store.result import ReportMetadata
from tests.helpers import find_table, make_blocks_result, read_rows, run_cli


def is_any_significant(first, second, alpha):
    margins = compute_margins(first.tolist(), second.tolist(), alpha)
    return margins is not None and bool((abs(first.mean(1) - second.mean(1)) > margins).any())


def make_seeds(make_result, mixer, accuracies, settings=None, **fields):
    """Return a result of `mixer` for each of `accuracies`, which it has at length 5. It solves length 2."""
    return [
        make_blocks_result(make_result, mixer, {2: 1, 5: accuracy}, settings, seed=seed, **fields)
        for seed, accuracy in enumerate(accuracies)
    ]


@pytest.mark.parametrize(("seed_count", "bimodal"), [(3, True), (4, True), (4, False)])
def test_at_most_alpha_of_all_equally_likely_splits_are_significant(seed_count, bimodal):
    """With no true difference each split of the seeds is equally likely, so this is the exact false-positive rate."""
    generator, indexes = np.random.default_rng(0), range(2 * seed_count)
    scores = generator.normal(0.7, 0.01, (3, 2 * seed_count)) + bimodal * 0.25 * (np.array(indexes) % 2)
    splits = [list(split) for split in combinations(indexes, seed_count)]
    significant = [is_any_significant(scores[:, split], np.delete(scores, split, 1), 0.05) for split in splits]
    assert np.mean(significant) <= 0.05 and any(significant) == (seed_count > 3)


@given(st.lists(st.integers(0, 8), min_size=10, max_size=10), st.integers(0, 6), st.integers(4, 5))
def test_significance_at_one_length_matches_scipys_p_value(scores, shift, first_count):
    first, second = np.array([scores[:first_count]]) + shift, np.array([scores[first_count:]])
    test = stats.permutation_test(
        (first[0], second[0]), lambda x, y, axis: abs(x.mean(axis) - y.mean(axis)), alternative="greater"
    )
    assert is_any_significant(first / 16, second / 16, 0.05) == (test.pvalue <= 0.05)


@pytest.mark.parametrize(("pair_count", "expected"), [(1, 4), (2, 5), (6, 5), (7, 6), (23, 6), (24, 7)])
def test_required_seeds_are_the_fewest_that_can_show_a_difference(pair_count, expected):
    alpha = 0.05 / pair_count
    assert count_required_seeds(alpha) == expected
    for count in (expected - 1, expected):
        assert is_any_significant(np.ones((1, count)), np.zeros((1, count)), alpha) == (count == expected)


def test_all_or_nothing_difference_has_an_interval_of_positive_width(make_result):
    results = make_seeds(make_result, "gla", [0.5] * 10) + make_seeds(make_result, "kda", [1] * 9 + [0.5])
    solved, unsolved = Outcome(results, against="gla").differences
    assert (solved["difference"], solved["significant"]) == (0, False)
    assert 0 < unsolved["low"] < unsolved["difference"] == pytest.approx(0.45) and unsolved["significant"]


def test_too_few_seeds_are_reported_with_the_number_needed(make_result):
    results = [
        r
        for mixer, score in {"gla": 0.5, "kda": 1, "lru": 1}.items()
        for r in make_seeds(make_result, mixer, [score] * 4)
    ]
    outcome = Outcome(results, against="gla")
    assert {(r["significant"], r["low"], r["high"], r["seeds_needed"]) for r in outcome.differences} == {
        (False, -1, 1, 5)
    }
    assert "each needs at least 5 seeds" in " ".join(find_table(outcome, "difference in").notes)
    assert Outcome(results[:8], against="gla").differences[1]["significant"]


def test_each_configuration_is_compared_with_the_reference_of_its_protocol(make_result):
    results = [
        result
        for mixer, steps, score in [("gla", 10, 0.5), ("gla", 20, 0.6), ("kda", 10, 0.7), ("kda", 20, 1)]
        for result in make_seeds(make_result, mixer, [score], {"train.steps": steps})
    ]

    def list_differences(name, **options):
        return [round(row["difference"], 6) for row in Outcome(results, against=name, **options).differences[1::2]]

    assert list_differences("gla") == list_differences("GLA", about=ReportMetadata(labels={"gla": "GLA"})) == [0.2, 0.4]
    assert list_differences("gla steps=20") == [-0.1, 0.1, 0.4]
    results += make_seeds(make_result, "lru", [1], {"train.steps": 30})
    for name, message in [
        ("gla", "equally near"),
        ("glaa", "no scored configuration"),
        ("blocks", "no other configuration"),
    ]:
        with pytest.raises(rnnbench.InputError, match=message):
            list_differences(name)


def test_score_that_is_not_finite_is_never_significant(make_result):
    results = make_seeds(make_result, "gla", [1] * 5) + make_seeds(make_result, "kda", [0.5] * 5)
    results[-1].scores[1].values["accuracy"] = None
    row = Outcome(results, against="gla").differences[1]
    assert row["difference"] == -math.inf and not row["significant"]


def test_mean_over_a_range_uses_the_shared_lengths(make_result):
    results = [make_result({2: 1, 5: 0.8, 9: 0.6, 12: 0}), make_result({2: 1, 5: 0.6, 9: 0.4, 12: 0}, seed=1)]
    results.append(make_result({2: 1, 5: 1, 9: 0.9}, settings={"train.lr": 1}, variant="fast"))
    outcome = Outcome(results, against="fast", mean_over="3..20")
    row = outcome.summary[0]
    assert [row["range_mean"], row["range_best"]] == pytest.approx([0.6, 0.7])
    assert find_table(outcome, "mean accuracy over lengths 5, 9").rows[0][:3] == ["lstm", "2", "0.6000"]
    assert [(row["length"], round(row["difference"], 6)) for row in outcome.differences] == [("3..20", -0.35)]
    with pytest.raises(rnnbench.InputError, match="tested lengths are: 2, 5, 9, 12"):
        Outcome(results, mean_over="100..200").tables()


def test_command_writes_differences_to_the_csv_the_terminal_and_the_report(make_result, monkeypatch):
    monkeypatch.setattr("rnnbench.report.drawing.create_plots", lambda *_: {})
    results = make_seeds(make_result, "gla", [0.5, 0.52, 0.48, 0.5]) + make_seeds(make_result, "kda", [1] * 4)
    for index, result in enumerate(results):
        result.model_copy(update={"identity": f"{index:012}"}).save(Path("out", f"trial-{index:012}"))
    assert run_cli("compare", "out", "--against", "lstm").exit_code == 2 and not Path("out/results.csv").exists()
    stdout = run_cli("compare", "out", "--against", "gla").stdout
    rows = read_rows("out/differences.csv")
    assert [(row["label"], row["length"], row["difference"], row["significant"]) for row in rows] == [
        ("kda", "2", "0.0", "False"),
        ("kda", "5", "0.5", "True"),
    ]
    page = Path("out/report.html").read_text()
    assert all("difference in accuracy from gla" in text and "+0.5000" in text for text in (stdout, page))
    assert "rnnbench compare . --against gla" in page
    run_cli("compare", "out")
    assert not Path("out/differences.csv").exists()
    Path("out/differences.csv").write_text("mine")
    assert "not written by rnnbench" in run_cli("compare", "out", "--against", "gla").stderr
