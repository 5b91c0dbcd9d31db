"""The distributions, options and scores of the state-tracking and recall tasks. Their answers are in test_tasks.py."""

import hashlib
from collections import Counter
from itertools import accumulate

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sympy.combinatorics import AlternatingGroup, Permutation, SymmetricGroup

import rnnbench
from rnnbench.data.streams import stream
from rnnbench.evaluation.accumulator import MetricAccumulator
from rnnbench.parts import TASKS
from tests.helpers import run_cli

ZOOLOGY = {"distinct_values": True, "power": 0.01, "filler": "random"}


def build_task(name, **options):
    return TASKS.read_part({"name": name} | options).build()


@pytest.mark.parametrize("name", ["S3", "S4", "A5", "S5"])
def test_permutation_groups_match_sympy(name):
    group = {"S": SymmetricGroup, "A": AlternatingGroup}[name[0]](int(name[1]))
    members = {"".join(map(str, member.array_form)): member for member in group.elements}
    assert set(build_task("word_problem", group=name).inputs.names) == set(members)
    for transpositions in {False, name != "A5"}:
        (example,) = rnnbench.sample(
            "word_problem", {"group": name, "transpositions": transpositions}, length=201, count=1
        )
        read = [members[word] for word in example["input"]]
        assert [members[word] for word in example["target"]] == list(accumulate(read, Permutation.rmul))
        if transpositions:
            assert set(read) == {member for member in group.elements if len(member.support()) == 2}


@settings(max_examples=20)
@given(order=st.integers(2, 60), length=st.integers(1, 70))
def test_cyclic_group_is_modular_addition(order, length):
    for example in rnnbench.sample("word_problem", {"group": f"z{order}"}, length=length):
        assert example["target"] == [str(total % order) for total in accumulate(map(int, example["input"]))]


@pytest.mark.parametrize(("length", "wrong_from", "expected"), [(100, 90, 0), (100, 95, 0.5), (100, 100, 1), (5, 4, 0)])
def test_word_problem_metric_uses_last_tenth(length, wrong_from, expected):
    task = build_task("word_problem")
    batch = task.draw(3, length, stream(0))
    answers = (batch.targets + (torch.arange(length) >= wrong_from)) % 6
    means = MetricAccumulator(task).add(task.targets.encode(answers), batch).compute_means()
    assert (means[task.metric.name], means["accuracy"]) == (expected, wrong_from / length)


def test_flip_flop_instruction_frequencies_match_paper():
    task = build_task("flip_flop")
    for ignore, tested in [(0.8, task), (0.98, task.relatives()["sparse"]), (0.1, task.relatives()["dense"])]:
        counts = Counter(
            word for example in tested.spell(tested.draw(200, 504, stream(0))) for word in example["input"][2:-2:2]
        )
        fractions = {word: count / counts.total() for word, count in counts.items()}
        assert fractions == pytest.approx({"i": ignore, "w": (1 - ignore) / 2, "r": (1 - ignore) / 2}, rel=0.12)


def test_induction_marker_position_is_uniform():
    positions = Counter(example["input"].index("*") for example in rnnbench.sample("induction", length=6, count=4000))
    assert positions == pytest.approx(dict.fromkeys(range(4), 1000), rel=0.1)


@pytest.mark.parametrize("name", ["word_problem", "flip_flop", "induction"])
def test_draw_supports_million_steps(name):
    batch = build_task(name).draw(1, 1_000_000, stream(0))
    assert batch.inputs.shape == batch.targets.shape == (1, 1_000_000)


@settings(max_examples=20)
@given(pairs=st.integers(1, 8), spacing=st.integers(2, 9), keys=st.sampled_from([8, 12, 4095]), seed=st.integers(0, 99))
def test_zoology_mqar_matches_definition(pairs, spacing, keys, seed):
    task = build_task("mqar", keys=keys, values=keys + 1, spacing=spacing, **ZOOLOGY)
    batch = task.draw(8, pairs, stream(seed))
    for example, scored in zip(task.spell(batch), batch.scored, strict=True):
        inputs = example["input"]
        known = dict(zip(inputs[: 2 * pairs : 2], inputs[1 : 2 * pairs : 2], strict=True))
        positions = [position for position in range(2 * pairs, len(inputs)) if inputs[position] in known]
        assert len(set(known.values())) == pairs and "_" not in inputs
        assert sorted(inputs[position] for position in positions) == sorted(known)  # so no filler is a key in use
        assert positions == scored.nonzero().flatten().tolist() and not any(position % 2 for position in positions)
        assert example["target"] == [known[inputs[position]] for position in positions]


def test_zoology_gaps_match_numpy_choice_and_filler_is_uniform():
    task = build_task("mqar", keys=4, values=4, spacing=6, **ZOOLOGY)
    inputs = task.draw(6000, 2, stream(0)).inputs
    weights, random = np.arange(1, 7) ** -0.99, np.random.default_rng(0)
    expected = np.array([random.choice(6, 2, replace=False, p=weights / weights.sum()) for _ in range(6000)])
    for pair in range(2):
        actual = (inputs[:, 4::2] == inputs[:, 2 * pair, None]).sum(0)
        assert actual.tolist() == pytest.approx(np.bincount(expected[:, pair]).tolist(), abs=150)
    filler = inputs[:, 5::2].flatten().bincount()
    assert filler.tolist() == pytest.approx([6000] * 4 + [3000] * 4, rel=0.06)  # each key is in use half the time


def test_default_mqar_examples_match_stored_digest():
    inputs = build_task("mqar").draw(16, 8, stream(0)).inputs
    assert hashlib.sha256(str(inputs.tolist()).encode()).hexdigest()[:16] == "5d60854265214d27"


@pytest.mark.parametrize(
    ("task", "text", "reason"),
    [
        ({"name": "flip_flop"}, "w 1 1 r", "must alternate"),
        ({"name": "flip_flop"}, "i 1 r", "begin with a write"),
        ({"name": "flip_flop"}, "w", "contain a read"),
        ({"name": "flip_flop"}, "w 1 r 0", "last one written"),
        ({"name": "induction"}, "*", "one marker"),
        ({"name": "induction"}, "3 * *", "one marker"),
        ({"name": "induction"}, "* 3 * 4", "one marker"),
        ({"name": "mqar", "filler": "random"}, "k1 2 k1", "4 steps"),
    ],
)
def test_malformed_inputs_raise_value_error(task, text, reason):
    with pytest.raises(ValueError, match=reason):
        build_task(**task).read(text)


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ("word_problem group=Z61", "Z2 to Z60"),
        ("word_problem group=A5 transpositions=true", "S4 or S5, got A5"),
        ("mqar power=0.01 spacing=1", "at least 2"),
        ("mqar distinct_values=true --length 17", "task.values"),
        ("induction --length 2", "minimum length is 3"),
        ("flip_flop --length 2", "minimum length is 3"),
    ],
)
def test_invalid_options_and_lengths_are_rejected(arguments, reason):
    result = run_cli("sample", *arguments.split())
    assert result.exit_code == 2 and reason in result.stderr
