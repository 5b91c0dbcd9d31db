"""Beam search over merges, against brute force and against a naive search that runs with autograd enabled."""

from itertools import pairwise

import pytest
import torch

import rnnbench
from rnnbench.data.streams import gumbel, stream
from rnnbench.model import Steps
from rnnbench.parts import MODELS
from tests.training_seeds import parametrize_seed


def build_model(composite="gated", beams=3, seed=0):
    torch.manual_seed(seed)
    options = {"name": "recursive", "tree": "beam", "hidden": 5, "parser": 4, "composite": composite, "beams": beams}
    model = MODELS.read_part(options).build(3).double()
    model.search.scorer[-1].weight.data *= 10  # so that the beams' weights differ
    return model


def make_steps(lengths, seed=0):
    x = torch.randn(len(lengths), max(lengths) + 1, 3, generator=stream(seed), dtype=torch.float64)
    return Steps(x.requires_grad_(), torch.tensor(lengths) + 1, torch.tensor(lengths), stream("noise"))


def make_initial_beam(model, x):
    """Return the beam for `x`: its log-probability, node vectors, and subtrees as nested pairs of leaf indices."""
    return x.new_zeros(()), list(model.search.norm(model.leaf(x))), list(range(len(x)))


def expand_beam(model, beam):
    log_prob, nodes, shapes = beam
    scores = [model.search.scorer(torch.cat([left[:4], right[:4]])) for left, right in pairwise(nodes)]
    for i, choice in enumerate(torch.cat(scores).log_softmax(0)):
        parent = model.composite(torch.cat(nodes[i : i + 2])[None])[0]
        yield (
            log_prob + choice,
            [*nodes[:i], parent, *nodes[i + 2 :]],
            [*shapes[:i], tuple(shapes[i : i + 2]), *shapes[i + 2 :]],
        )


def deduplicate_beams(beams, ranks):
    distinct = {}
    for index in sorted(range(len(beams)), key=lambda index: -ranks[index]):
        distinct.setdefault(tuple(beams[index][2]), beams[index])
    return list(distinct.values())


def to_nested_pairs(tree):
    shapes = list(range(len(tree.children) + 1))
    for left, right in tree.children:
        shapes.append((shapes[left], shapes[right]))
    return shapes[-1]


def assert_matches_beams(model, steps, last_beams):
    """Assert that `model` matches `last_beams` in roots, best trees and gradients, and in roots under `no_grad`."""
    output = model(steps)
    weights = [torch.stack([beam[0] for beam in beams]).softmax(0) for beams in last_beams]
    roots = torch.stack(
        [w @ torch.stack([b[1][0] for b in beams]) for w, beams in zip(weights, last_beams, strict=True)]
    )
    torch.testing.assert_close(output.features[:, -1], roots)
    best = [beams[w.argmax()][2][0] for w, beams in zip(weights, last_beams, strict=True)]
    assert [to_nested_pairs(tree) for tree in output.trees] == best
    assert output.serial_steps == steps.given.max() - 1

    sources, direction = [steps.x, *model.parameters()], torch.randn_like(roots)
    actual, expected = (
        torch.autograd.grad(values, sources, direction, materialize_grads=True)
        for values in (output.features[:, 0], roots)
    )
    torch.testing.assert_close(actual, expected)
    with torch.no_grad():
        torch.testing.assert_close(model(steps._replace(generator=stream("noise"))).features[:, 0], roots)


@pytest.mark.parametrize("lengths", [[1], [1, 1], [2], [3, 5, 1, 4, 2]])
def test_wide_beam_weights_each_tree_by_its_most_likely_merge_order(lengths):
    model, steps, last_beams = build_model(beams=30).eval(), make_steps(lengths), []
    for x, length in zip(steps.x, lengths, strict=True):
        orders = [make_initial_beam(model, x[:length])]
        for _ in range(length - 1):
            orders = [expanded for order in orders for expanded in expand_beam(model, order)]
        last_beams.append(deduplicate_beams(orders, [order[0] for order in orders]))
        assert len(last_beams[-1]) == [1, 1, 2, 5, 14][length - 1]  # the Catalan numbers
    assert_matches_beams(model, steps, last_beams)


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize(("composite", "count"), [("gated", 5), ("mlp", 2), ("tree_lstm", 3)])
def test_beam_search_matches_naive_search(composite, count, training):
    lengths = [9, 7, 7, 3, 2, 1]
    model, steps, generator = (
        build_model(composite, count, seed=count).train(training),
        make_steps(lengths),
        stream("noise"),
    )
    beams = [[make_initial_beam(model, x[:length])] for x, length in zip(steps.x, lengths, strict=True)]
    for merges in range(1, max(lengths)):
        noise = gumbel((sum(length > merges for length in lengths), count, max(lengths) - merges), generator)
        for row, draws in enumerate(noise if training else 0 * noise):
            expanded = [list(expand_beam(model, beam)) for beam in beams[row]]
            ranks = [beam[0] + draws[b, i] for b, children in enumerate(expanded) for i, beam in enumerate(children)]
            beams[row] = deduplicate_beams([beam for children in expanded for beam in children], ranks)[:count]
    assert_matches_beams(model, steps, beams)


def test_evaluation_cost_is_linear_in_length():
    model, rows = build_model(beams=4).eval(), []
    for module in (model.composite, model.search.scorer):
        module.register_forward_hook(lambda _, inputs, output: rows.append(len(output)))
    with torch.no_grad():
        (tree,) = model(make_steps([300])).trees
    assert len(tree.children) == 299
    assert sum(rows) <= 300 * (1 + 3 * 4) + 15 * len(rows)  # each call is rounded up to 16 rows


def test_nan_weights_propagate_without_exception():
    model = build_model()
    model.composite.norm.weight.data.fill_(torch.nan)
    assert model(make_steps([6, 3])).features.isnan().all()


@parametrize_seed
@pytest.mark.integration
def test_learns_listops(seed):
    validation = {"every": 50, "samples": 512, "goal": 0.9, "hold": 1}
    spec = {
        "model": {"name": "recursive", "tree": "beam", "composite": "gated", "hidden": 32, "beams": 3},
        "task": "listops",
        "train": {"lengths": 4, "steps": 2000, "lr": 1e-2, "validate": validation},
        "eval": {"lengths": 4},
        "seeds": [seed],
    }
    (row,) = rnnbench.run(spec).rows
    assert row["accuracy"] >= 0.8
