"""Each task against a naive reference implementation, on the examples as `sample` prints them."""

import json
import math
import re
from collections import Counter
from itertools import accumulate, groupby, pairwise, zip_longest

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from rnnbench.tasks import next_word

import rnnbench
from rnnbench.data.streams import stream
from rnnbench.evaluation.scoring import iter_examples, score_baseline
from rnnbench.parts import TASKS
from rnnbench.plugins import registry
from tests.helpers import run_cli


def compute_blind_baseline(name, length, samples):
    task = TASKS.read_part(name).build()
    return score_baseline(task, 0, length, iter_examples(task, 0, "test", length, samples))


def evaluate_arithmetic(text):
    """Return `text` modulo 5 by `eval`, innermost bracket first, because Python's parser limits nesting."""
    while inner := re.search(r"\([^()]*\)", text):
        text = text.replace(inner[0], str(eval(inner[0]) % 5))
    return eval(text) % 5


def solve_stack_manipulation(text):
    stack = []
    for symbol in text:
        stack = stack[:-1] if symbol == "p" else [*stack, {"a": "0", "b": "1"}.get(symbol, symbol)]
    return "".join(reversed(stack)) + "."


def solve_equation(text):
    left, right = text.split("=")
    (digit,) = [digit for digit in "01234" if evaluate_arithmetic(left.replace("x", digit)) == int(right)]
    return digit


def solve_missing_duplicate(text):
    text = text.rstrip("_")
    (bit,) = [bit for bit in "01" if text.replace("?", bit) == 2 * text.replace("?", bit)[: len(text) // 2]]
    return bit


def solve_binary_operation(text):
    left, right = (sum(int(bit) * 2**position for position, bit in enumerate(side)) for side in re.split("[+*]", text))
    assert left > 0 and right > 0
    return bin(left + right if "+" in text else left * right)[:1:-1] + "."


def solve_square_root(text):
    assert "1" in text
    root, bits = 0, math.ceil(len(text) / 2)
    for position in reversed(range(bits)):
        root += 2**position * ((root + 2**position) ** 2 <= int(text, 2))
    return format(root, f"0{bits}b")


CHOMSKY = {
    "even_pairs": lambda text: sum(a != b for a, b in pairwise(text)) % 2,
    "parity": lambda text: text.count("1") % 2,
    "cycle_navigation": lambda text: (text.count("2") - text.count("0")) % 5,
    "modular_arithmetic": evaluate_arithmetic,
    "stack_manipulation": solve_stack_manipulation,
    "reverse": lambda text: text[::-1],
    "bracket_arithmetic": evaluate_arithmetic,
    "solve_equation": solve_equation,
    "duplicate": lambda text: text + text,
    "missing_duplicate": solve_missing_duplicate,
    "odds_first": lambda text: text[1::2] + text[0::2],
    "binary_addition": solve_binary_operation,
    "binary_multiplication": solve_binary_operation,
    "square_root": solve_square_root,
    "bucket_sort": lambda text: "".join(sorted(text)),
}
FORMS = {
    "modular_arithmetic": r"\d([-+*]\d)*",
    "stack_manipulation": "[01]+[pab]+|[01]",
    "missing_duplicate": r"[01]*\?[01]*_?",
    "solve_equation": r"[^*x]*x[^*x]*=\d",
}


@pytest.mark.parametrize("name", CHOMSKY)
@settings(max_examples=15)
@given(length=st.integers(1, 12) | st.integers(13, 500) | st.just(500), seed=st.integers(0, 1000))
def test_chomsky_task_matches_reference(name, length, seed):
    task = TASKS.read_part(name).build()
    length = max(length, task.shortest)
    batch = task.draw(4, length, stream(seed))
    for example in task.spell(batch):
        text = "".join(example["input"])
        assert len(text) == length - (name == "modular_arithmetic" and length % 2 == 0)
        assert re.fullmatch(FORMS.get(name, ".*"), text)
        assert "".join(example["target"]) == str(CHOMSKY[name](text))
    steps = {"stack_manipulation": length + 1, "binary_addition": length + 1, "binary_multiplication": length}
    assert batch.targets.shape[1] == steps.get(name, batch.targets.shape[1])


def test_chomsky_tasks_match_published_cases(test_data):
    cases = [json.loads(line) for line in (test_data / "chomsky_cases.jsonl").read_text().splitlines()]
    assert len(cases) == 450 and {case["task"] for case in cases} == set(CHOMSKY)
    for case in cases:
        task = TASKS.read_part(case["task"]).build()
        batch = task.answer(torch.tensor([[task.inputs.names.index(symbol) for symbol in case["input"]]]))
        assert "".join(task.spell(batch)[0]["target"]) == case["target"], case


def test_brackets_follow_the_grammar_and_split_uniformly():
    shapes = Counter()
    for example in rnnbench.sample("bracket_arithmetic", length=7, count=3000):
        shapes[re.sub(r"(?<=[d)])[-+*]", "o", re.sub(r"\d", "d", "".join(example["input"])))] += 1
    assert shapes == pytest.approx({"(do(d))": 1000, "(-do-d)": 1000, "((d)od)": 1000}, rel=0.1)


def solve_recall(inputs):
    pairs = [step.split(":") for step in inputs]
    known = {key: value for key, value in pairs if value != "?"}
    assert len(known) == sum(value != "?" for _, value in pairs)
    return [known[key] for key, value in pairs if value == "?"]


def solve_mqar(inputs):
    pairs = sum(symbol.isdigit() for symbol in inputs)
    known = dict(zip(inputs[: 2 * pairs : 2], inputs[1 : 2 * pairs : 2], strict=True))
    queries = [symbol for symbol in inputs[2 * pairs :] if symbol != "_"]
    assert sorted(queries) == sorted(known) and len(known) == pairs
    return [known[key] for key in queries]


def solve_repeat_copy(inputs):
    *vectors, (*_, mark, tenths) = inputs
    assert mark == 1
    return [vector[:-1] for vector in vectors] * round(10 * tenths) + [[0] * (len(vectors[0]) - 2) + [1]]


def solve_associative_recall(inputs):
    *items, query = [
        [step[:-2] for step in run] for marked, run in groupby(inputs, lambda s: any(s[-2:])) if not marked
    ]
    assert items.count(query) == 1
    return items[items.index(query) + 1]


def solve_induction(inputs):
    assert inputs.count("*") == 2 and inputs[-1] == "*" != inputs[-2]
    return [inputs[inputs.index("*") + 1]]


def solve_flip_flop(inputs):
    assert re.fullmatch("w[01]([wri][01])*r[01]?", "".join(inputs))
    answers = []
    for instruction, bit in zip_longest(inputs[0::2], inputs[1::2]):
        if instruction == "w":
            stored = bit
        elif instruction == "r":
            assert bit in (stored, None)
            answers.append(stored)
    return answers


def solve_word_problem(inputs):
    return list(accumulate(inputs, lambda a, b: "".join(a[int(position)] for position in b)))


def solve_key_value(inputs):
    live, answers = {}, []
    for operation, key, *value in (step.split(":") for step in inputs):
        if operation == "get":
            answers += live.get(key, ["absent"])
        elif operation == "set":
            live[key] = value
        elif operation == "delete":
            live.pop(key, None)
    return answers


def solve_overwrite(inputs):
    writes, queries = inputs[: inputs.index("?")], inputs[inputs.index("?") + 1 :]
    latest = dict(zip(writes[0::2], writes[1::2], strict=True))
    assert len(set(queries)) == len(queries) and latest.keys() <= set(queries)
    return [latest[key] for key in queries if key in latest]


def solve_copy_tokens(inputs):
    tokens = inputs[1 : inputs.index("*", 1)]
    assert inputs == ["*", *tokens, "*", *tokens[:-1]]
    return tokens


MEMORY = {
    "overwrite": ({}, solve_overwrite),
    "copy_tokens": ({}, solve_copy_tokens),
    "key_value": ({}, solve_key_value),
    "induction": ({}, solve_induction),
    "flip_flop": ({}, solve_flip_flop),
    "word_problem": ({"group": "S5"}, solve_word_problem),
    "copy": ({}, lambda inputs: inputs),
    "min": ({}, lambda inputs: [min(inputs)]),
    "recall": ({"keys": 500, "queries": 3}, solve_recall),
    "mqar": ({"keys": 500}, solve_mqar),
    "lookahead": ({}, lambda inputs: [*inputs, ".", "."][2:]),
    "selective_copy": ({"symbols": 2}, lambda inputs: [symbol for symbol in inputs if symbol != "_"]),
    "adding": ({}, lambda inputs: pytest.approx([sum(number for number, mark in inputs if mark)], abs=1e-6)),
    "repeat_copy": ({}, solve_repeat_copy),
    "associative_recall": ({"bits": 2}, solve_associative_recall),
    "priority_sort": ({}, lambda inputs: [step[:-1] for step in sorted(inputs, key=lambda step: -step[-1])[:16]]),
}


@pytest.mark.parametrize("name", MEMORY)
@settings(max_examples=10)
@given(length=st.integers(2, 12) | st.just(500), seed=st.integers(0, 1000))
def test_memory_task_matches_reference(name, length, seed):
    options, definition = MEMORY[name]
    length = max(length, 3) if name in ("induction", "flip_flop") else length
    for example in rnnbench.sample(name, options, length=length, seed=seed):
        assert example["target"] == definition(example["input"])


@pytest.mark.parametrize("name", registry.TASKS)
def test_docstring_example_is_correct(name):
    def parse_word(word):
        if name in ("min", "adding") or "," in word:
            numbers = [json.loads(number) for number in word.split(",")]
            return numbers if "," in word else numbers[0]
        return list(map(int, word)) if name in ("copy", "repeat_copy", "associative_recall", "priority_sort") else word

    cls = TASKS.find(name)[1]
    inputs, targets = ([*map(parse_word, side.split())] for side in re.search("(.*) -> (.*)", cls.__doc__).groups())
    if name in CHOMSKY:
        assert "".join(targets) == str(CHOMSKY[name]("".join(inputs)))
    elif name in MEMORY:
        assert targets == MEMORY[name][1](inputs)
    elif name in ("listops", "trees", "definitions", "unsegmented", "translation", "sequences"):
        assert inputs and targets  # these tasks' definitions are in test_language.py and test_sequences.py
    else:
        assert cls.forecast and targets[:-1] == inputs[1:]


def test_sample_prints_json_and_rejects_invalid_arguments():
    lines = run_cli("sample", "copy", "bits=3", "--length", 2, "--count", 5, "--seed", 1, "--json").stdout.splitlines()
    assert [json.loads(line) for line in lines] == rnnbench.sample("copy", {"bits": 3}, length=2, count=5, seed=1)
    assert torch.tensor([json.loads(line)["target"] for line in lines]).shape == (5, 2, 3)
    for arguments, reason in [
        (["recall", "--length", 17], "task.keys"),
        (["solve_equation", "--length", 2], "minimum length is 3"),
        (["copy", "bits=0"], "greater than 0"),
        (["cpy"], "'copy'"),
    ]:
        result = run_cli("sample", *arguments)
        assert result.exit_code == 2 and reason in result.stderr


@pytest.mark.parametrize(
    ("name", "length", "expected"),
    [("copy", 16, 0.5), ("min", 2, 0.39), ("min", 1024, 0.39), ("recall", 6, 1 / 8), ("adding", 50, 1 / 3)],
)
def test_input_blind_baselines_match_expected_values(name, length, expected):
    assert compute_blind_baseline(name, length, 2048) == pytest.approx(expected, abs=0.02)


def test_baseline_is_fitted_per_step():
    assert compute_blind_baseline("bucket_sort", 100, 64) > 0.8


def test_min_is_not_predicted_by_mean_or_suffix():
    batch = TASKS.read_part("min").build().draw(1000, 1024, stream(0))
    for guess in (batch.inputs.mean(1), batch.inputs[:, -64:].amin(1)):
        assert (guess - batch.targets[:, 0]).abs().mean() > 0.5


def test_grammar_floor_matches_forward_algorithm():
    """The forward algorithm over (template, position), which is independent of the task's belief-state chain."""
    task = TASKS.read_part("next_word").build()
    states = [(template, position) for template in next_word.TEMPLATES for position in range(len(template))]
    members = [next_word.CLASSES[template[position]] for template, position in states]
    emits = torch.tensor([[(word in words) / len(words) for words in members] for word in task.inputs.names])
    first = torch.tensor([(position == 0) / 16 for _, position in states])
    transitions = torch.stack(
        [torch.eye(len(states))[i + 1] if p + 1 < len(t) else first for i, (t, p) in enumerate(states)]
    )
    batch = task.draw(4000, 64, stream(0))
    belief, losses = first * emits[batch.inputs[:, 0]], []
    for words in batch.targets.T:
        belief = (belief / belief.sum(1, keepdim=True)) @ transitions * emits[words]
        losses.append(-belief.sum(1).log().mean())
    assert (len(task.inputs.names), len(next_word.TEMPLATES)) == (29, 16)
    assert task.floor(64) == pytest.approx(torch.stack(losses).mean().exp().item(), rel=0.004)
    assert task.floor(2) == pytest.approx(torch.stack(losses[:2]).mean().exp().item(), rel=0.03)
    assert round(task.floor(20_000), 2) == 7.02


@pytest.mark.parametrize("length", [2, 5, 200])
def test_optimal_ngram_loss_matches_online_counting(length):
    task = TASKS.read_part("ngrams").build()
    batch = task.draw(5, length, stream(0))
    for row, actual in enumerate(task.compute_optimal_loss(batch).tolist()):
        bits, counts, nats = [batch.inputs[row, 0].item(), *batch.targets[row].tolist()], Counter(), 0
        for time in range(1, length + 1):
            context = tuple(bits[time - 5 : time]) if time >= 5 else time
            nats -= math.log((counts[context, bits[time]] + 0.5) / (counts[context, 0] + counts[context, 1] + 1))
            counts[context, bits[time]] += 1
        assert actual == pytest.approx(nats / length)
    assert 1.5 < task.floor(200) < 1.65  # the paper's optimal predictor has about 133 bits in 200
