"""Training on the label of every node of a treebank's trees, or on every phrase."""

import random
from collections import Counter
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from rnnbench.tasks.labelled import to_batch
from rnnbench.tasks.penn import read_tree
from torch.nn import functional as F

from rnnbench import InputError
from rnnbench.data.streams import stream
from rnnbench.data.trees import spans
from rnnbench.evaluation.scoring import score_network
from rnnbench.network import Network
from rnnbench.parts import MODELS, TASKS
from rnnbench.training.objective import compute_objective
from tests.helpers import ROOT, read_rows, run_cli, write_spec
from tests.training_seeds import parametrize_seed

TREE_LSTM = {"name": "recursive", "tree": "given", "composite": "tree_lstm", "hidden": 3}


def sample_tree(draw, depth=3):
    """Return a word, or a label with one to three children, of at most `depth` levels."""
    if depth == 0 or (depth < 3 and draw.random() < 0.3):
        return draw.choice("abcdef")
    return (draw.choice("012"), *(sample_tree(draw, depth - 1) for _ in range(draw.randint(1, 3))))


def format_tree(tree):
    return tree if isinstance(tree, str) else f"({' '.join(map(format_tree, tree))})"


def build_task(lines, **options):
    Path("train.txt").write_text("\n".join(lines))
    return TASKS.read_part({"name": "trees", "path": "train.txt", "train_on": "nodes"} | options).build()


def sample_forest(count=40):
    draw = random.Random(0)
    return [sample_tree(draw) for _ in range(count)]


def map_phrase_labels(example):
    covered = spans(example.tree)
    return {" ".join(example.tokens[slice(*covered[node])]): label for node, label in example.node_labels.items()}


def run_recursive_tree_lstm(network, tree, labelled):
    """Return the (h, c) of a binary Tree-LSTM on `tree`, and append each node's logits and label to `labelled`."""
    model = network.model
    if isinstance(tree, str):
        word = F.one_hot(torch.tensor(network.task.inputs.index[tree]), network.channels)
        return model.leaf(word.float()).chunk(2)
    label, first, *rest = tree
    while not rest and not isinstance(first, str):  # a chain's inner labels are dropped
        _, first, *rest = first
    h, c = run_recursive_tree_lstm(network, first, labelled)
    for child in rest:
        right_h, right_c = run_recursive_tree_lstm(network, child, labelled)
        i, f_left, f_right, o, u = model.composite.gates(torch.cat([h, right_h])).chunk(5)
        c = i.sigmoid() * u.tanh() + (f_left + 1).sigmoid() * c + (f_right + 1).sigmoid() * right_c
        h = o.sigmoid() * c.tanh()
    labelled.append((network.readout(torch.cat([h, c])), network.task.targets.index[label]))
    return h, c


@pytest.fixture
def network():
    torch.manual_seed(0)
    return Network(MODELS.read_part(TREE_LSTM), build_task(map(format_tree, sample_forest())))


def test_loss_gradient_and_scores_match_recursive_reference(network):
    @given(st.integers(0, 10**6), st.integers(1, 4))
    def check_random_forest(seed, count):
        draw, task, labelled, roots = random.Random(seed), network.task, [], []
        trees = [sample_tree(draw) for _ in range(count)]
        for tree in trees:
            run_recursive_tree_lstm(network, tree, labelled)
            roots.append(labelled[-1])
        batch = to_batch([read_tree(format_tree(tree), with_nodes=True) for tree in trees], task.inputs, task.targets)
        expected = torch.stack([-logits.log_softmax(0)[label] for logits, label in labelled]).mean()
        total, weight = compute_objective(network, batch, stream(0)).total, network.model.leaf.weight
        torch.testing.assert_close(*((loss, *torch.autograd.grad(loss, weight)) for loss in (total, expected)))
        scores = score_network(network, [batch], (0,)).values
        for name, pairs in (("accuracy", roots), ("node_accuracy", labelled)):
            assert scores[name] == pytest.approx(sum(int(x.argmax()) == label for x, label in pairs) / len(pairs))

    check_random_forest()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("(1 (2 (3 a)) b (NOT-BAD c))", {"a": "2", "c": "NOT-BAD", "a b c": "1"}),
        ("(ROOT (S-1 (NP-SBJ (-NONE- *)) (VP-2 (V go) (X (-NONE- *)))) (. .))", {"go": "S", ".": ".", "go .": "S"}),
        ("( (S (-NONE- (X *)) a (NP-OBJ b c)))", {"b c": "NP", "a b c": "S"}),
    ],
)
def test_bracket_labels_map_to_nodes(text, expected):
    assert map_phrase_labels(read_tree(text, with_nodes=True)) == expected


def test_phrase_accuracy_equals_node_accuracy(network):
    task = build_task(map(format_tree, sample_forest()), train_on="phrases")
    at_nodes = score_network(network, network.task.file("test", 1), (0,)).values
    assert score_network(network, task.file("test", 1), (0,)).values["accuracy"] == at_nodes["accuracy"]
    assert score_network(network, task.relatives()["node"].file("test", 1), (0,)).values["accuracy"] == pytest.approx(
        at_nodes["node_accuracy"]
    )
    task = build_task([f"({i % 2} (inner a b) w{i})" for i in range(40)], train_on="phrases")
    counts = Counter(
        (*example["input"], *example["target"]) for example in task.spell(task.training_batch(400, 1, 0, 1))
    )
    assert counts.keys() == {("a", "b", "inner"), ("a", "b", "<unk>", "0"), ("a", "b", "<unk>", "1")}
    assert 160 < counts["a", "b", "inner"] < 240


def test_node_labels_do_not_leak_held_out_labels():
    lines = [f"({i % 2} (1 (2 a) (2 b)) (0 w{i}))" for i in range(40)]
    Path("test.txt").write_text("(1 (2 a) (2 b))")
    Path("other.txt").write_text("(1 (2 a) (2 b))\n(1 (2 b) (2 a))")
    assert not any(
        "a b" in map_phrase_labels(example) for example in build_task(lines, test_file="test.txt").sets["train"]
    )
    assert [example.tokens for example in build_task(lines, retest_file="other.txt").sets["test"]] == [["b", "a"]]


def test_node_training_rejects_unsupported_data_and_models():
    with pytest.raises(InputError, match="only the roots have labels"):
        build_task([f"({i % 2} a w{i})" for i in range(40)])
    build_task(map(format_tree, sample_forest()))
    spec = {"task": {"name": "trees", "path": "train.txt", "train_on": "nodes"}, "train": {"steps": 2}}
    write_spec(spec, sweep={"model": ["lstm", "recursive"]})
    result = run_cli("run", "exp.yaml")
    assert result.exit_code == 2 and result.output.count("task.train_on=phrases") == 2
    assert run_cli("run", write_spec(spec, model="lstm"), "task.train_on=phrases", "--out", "out").exit_code == 0
    assert "node_accuracy" in read_rows("out/results.csv")[0]


@parametrize_seed
def test_sst_example_learns_leaf_labels(seed):
    """Every tree has a positive and a negative word, and the root label encodes only their order."""
    pairs = [(f"(4 good{i})", f"(0 bad{j})") for i in range(6) for j in range(6)]
    Path("train.txt").write_text("".join(f"(3 {good} {bad})\n(1 {bad} {good})\n" for good, bad in pairs))
    overrides = ["task.path=train.txt", f"seeds=[{seed}]", "train.steps=80", "train.lr=2e-2", "model.hidden=8"]
    assert run_cli("run", ROOT / "examples" / "sst.yaml", *overrides, "--out", "out").exit_code == 0
    (row,) = read_rows("out/results.csv")
    assert float(row["node_accuracy"]) == float(row["accuracy"]) == 1
