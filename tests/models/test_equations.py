"""Each model against a naive loop over its paper's equations, one example and one slot at a time."""

import math
from functools import reduce

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

from rnnbench import Batch, Steps
from rnnbench.data import trees
from rnnbench.data.streams import stream
from rnnbench.execution.eager import Inputs, run_eager_loop
from rnnbench.models import history
from rnnbench.models.fold import fold
from rnnbench.parts import MODELS
from rnnbench.training.objective import compute_advantages
from tests.helpers import (
    INPUT_SIZE,
    STEP_COUNT,
    assert_matches_equations,
    build_double_cell,
    draw_inputs,
    run_cell,
    run_controller,
)


def address_by_content(key, strength, memory):
    cosines = [key @ slot / ((key @ key + 1e-12) * (slot @ slot + 1e-12)).sqrt() for slot in memory]
    return (strength * torch.stack(cosines)).softmax(0)


def build_torch_layer(cls, cell, inputs=INPUT_SIZE, **options):
    reference = cls(inputs, cell.outputs, len(cell.layers), batch_first=True, **options).double()
    for index, layer in enumerate(cell.layers):
        for name, linear in (("ih", layer.from_input), ("hh", layer.from_state)):
            setattr(reference, f"weight_{name}_l{index}", linear.weight)
            setattr(reference, f"bias_{name}_l{index}", linear.bias)
    return reference


@pytest.mark.parametrize(("name", "cls"), [("rnn", nn.RNN), ("lstm", nn.LSTM), ("gru", nn.GRU)])
def test_eager_and_fused_cells_match_torch(name, cls):
    cell, x = build_double_cell(name=name, hidden=5, layers=2), draw_inputs()
    expected = build_torch_layer(cls, cell)(x)[0]
    looped = run_eager_loop(cell, Inputs(x), cell.initial_state(2, STEP_COUNT, None))
    torch.testing.assert_close(looped.features, expected)
    torch.testing.assert_close(cell.fused(x, cell.initial_state(2, STEP_COUNT, None)), (expected, looped.state))


@pytest.mark.parametrize(("name", "f"), [("sigmoid", torch.sigmoid), ("relu", F.relu), ("linear", lambda z: z)])
def test_rnn_activations_match_equations(name, f):
    cell = build_double_cell(name="rnn", hidden=4, activation=name)

    def run_reference(_, xs):
        h, layer = torch.zeros(4).double(), cell.layers[0]
        for x in xs:
            yield (h := f(layer.from_state(h) + layer.from_input(x)))

    assert_matches_equations(cell, run_reference)


def test_init_scale_sets_all_singular_values():
    cell = MODELS.read_part({"name": "rnn", "init_scale": 1.7}).build(2)
    torch.testing.assert_close(torch.linalg.svdvals(cell.layers[0].from_state.weight), torch.full((64,), 1.7))


@pytest.mark.parametrize("addressing", ["both", "content", "location"])
def test_ntm_matches_equations(addressing):
    slots, width = 5, 4
    cell = build_double_cell(
        name="ntm", hidden=6, slots=slots, width=width, read_heads=2, write_heads=2, addressing=addressing
    )

    def run_reference(row, xs):
        memory, read = [torch.full((width,), 1e-6).double()] * slots, torch.zeros(2 * width).double()
        if addressing == "content":
            memory = list(cell.initial_state(2, STEP_COUNT, stream("model")).memory[row].T)
        heads = [torch.eye(slots).double()[0]] * 4
        for x in xs:
            h = run_controller(cell, read, x)
            for index, interface in enumerate(cell.to_heads(h).chunk(4)):
                w = heads[index]
                if addressing != "location":
                    matched, interface = (
                        address_by_content(interface[:width], F.softplus(interface[width]), memory),
                        interface[width + 1 :],
                    )
                    gate = interface[-1].sigmoid() if addressing == "both" else 1
                    w = gate * matched + (1 - gate) * w
                if addressing != "content":
                    shift = interface[:3].softmax(0)
                    w = torch.stack([sum(w[(i - d) % slots] * shift[d + 1] for d in (-1, 0, 1)) for i in range(slots)])
                    w = (w + 1e-12) ** (1.5 + F.softplus(interface[3]))
                    w = w / w.sum()
                heads[index] = w
            erase, add = cell.to_writes(h).view(2, width, 2)
            for k in range(2):
                memory = [slot * (1 - w * erase[:, k].sigmoid()) for slot, w in zip(memory, heads[2 + k], strict=True)]
            for k in range(2):
                memory = [slot + w * add[:, k].tanh() for slot, w in zip(memory, heads[2 + k], strict=True)]
            read = torch.cat([sum(w * slot for w, slot in zip(heads[k], memory, strict=True)) for k in range(2)])
            yield torch.cat([h, read])

    assert_matches_equations(cell, run_reference)


@pytest.mark.parametrize("name", ["ntm", "memory", "dnc", "stack", "tape"])
def test_no_weight_depends_on_the_slot_count(name):
    torch.testing.assert_close(
        build_double_cell(name=name, slots=3).state_dict(), build_double_cell(name=name, slots=300).state_dict()
    )


@pytest.mark.parametrize("score", ["dot", "additive"])
@pytest.mark.parametrize("window", [None, 2])
def test_attention_matches_equations(score, window):
    cell = build_double_cell(name="attention", hidden=4, key=3, score=score, window=window)
    lstm, (V, W) = build_torch_layer(nn.LSTM, cell.controller), cell.from_state.weight.chunk(2)

    def run_reference(_, xs):
        past = [(torch.zeros(4).double(), torch.zeros(4).double())]
        for x in xs:
            visible, query = past[-(window or STEP_COUNT) :], cell.from_input(x) + V @ past[-1][0]
            scores = [query @ W @ h if score == "dot" else cell.vote(torch.tanh(query + W @ h))[0] for h, _ in visible]
            weights = torch.stack(scores).softmax(0)
            mixed = [sum(p * state[part] for p, state in zip(weights, visible, strict=True))[None] for part in (0, 1)]
            h, c = lstm(x[None], tuple(mixed))[1]
            past.append((h[0], c[0]))
            yield h[0]

    assert_matches_equations(cell, run_reference)


def test_history_equals_cat_and_shares_storage():
    rows = torch.randn(9, 2, 3)
    histories = [history.begin(rows[0], room=8)]
    for row in rows[1:]:
        histories.append(history.append(histories[-1], row))
    assert all(torch.equal(view, rows[: i + 1].transpose(0, 1)) for i, view in enumerate(histories))
    assert len({view.untyped_storage().data_ptr() for view in histories}) == 1


@pytest.mark.parametrize("codes", [True, False])
@pytest.mark.parametrize(("addressing", "write"), [("soft", "overwrite"), ("soft", "add"), ("hard", "overwrite")])
def test_memory_matches_equations(codes, addressing, write):
    options = {"slot_codes": codes, "addressing": addressing, "write": write, "read_heads": 2, "write_heads": 2}
    cell = build_double_cell(name="memory", hidden=6, slots=5, width=4, key=3, **options).eval()
    first = cell.initial_state(2, STEP_COUNT, stream("model"))

    def run_reference(row, xs):
        memory, read = list(first.memory[row].T), torch.zeros(8).double()
        for x in xs:
            s, heads = run_controller(cell, read, x), []
            for q, K in zip(cell.query(s).chunk(4), cell.key, strict=True):
                keys = [K @ torch.cat([slot, code]) for slot, code in zip(memory, first.codes[row].T, strict=True)]
                p = torch.stack([q @ key for key in keys]).softmax(0)
                heads.append(p if addressing == "soft" else (p == p.max()).double())
            read = torch.cat([sum(p * slot for p, slot in zip(head, memory, strict=True)) for head in heads[:2]])
            written = cell.content(s).tanh().view(4, 2).T
            memory = [
                sum(
                    (1 - p[j] * (write == "overwrite")) * slot + p[j] * w
                    for p, w in zip(heads[2:], written, strict=True)
                )
                / 2
                for j, slot in enumerate(memory)
            ]
            yield torch.cat([s, read])

    assert_matches_equations(cell, run_reference)


@pytest.mark.parametrize("estimator", ["straight_through", "reinforce"])
def test_hard_addressing_samples_from_the_softmax(estimator):
    cell = build_double_cell(name="memory", slots=3, addressing="hard", estimator=estimator)
    state = cell.initial_state(20_000, 1, stream(0))
    scores = torch.tensor([0.5, 0.3, 0.2]).log().expand(20_000, 2, 3)
    chosen = cell.choose(scores, cell.noise(state, stream(1)).view(-1, 2, 3))
    assert set(chosen.unique().tolist()) == {0, 1}
    torch.testing.assert_close(chosen.mean((0, 1)), torch.tensor([0.5, 0.3, 0.2]), atol=0.01, rtol=0)


def test_dnc_matches_equations():
    slots, width, heads = 4, 3, 2
    cell = build_double_cell(name="dnc", hidden=6, slots=slots, width=width, read_heads=heads)

    def run_reference(_, xs):
        zeros = lambda *shape: torch.zeros(shape).double()  # noqa: E731
        M, L, u, p, w = zeros(slots, width) + 1e-6, zeros(slots, slots), zeros(slots), zeros(slots), zeros(slots)
        reads, r = [zeros(slots)] * heads, zeros(heads * width)
        for x in xs:
            h = run_controller(cell, r, x)
            keys, betas, modes, free, key, beta, erase, v, g_a, g_w = cell.interface(h).split([*cell.fields.values()])
            u = (u + w.detach() - u * w.detach()) * math.prod(1 - free[i].sigmoid() * reads[i] for i in range(heads))
            used, a, product = 1e-6 + (1 - 1e-6) * u, [None] * slots, 1
            for slot in sorted(range(slots), key=lambda j: used[j].item()):
                a[slot], product = (1 - used[slot]) * product, product * used[slot]
            c = address_by_content(key, 1 + F.softplus(beta), M)
            w = g_w.sigmoid() * (g_a.sigmoid() * torch.stack(a) + (1 - g_a.sigmoid()) * c)
            M = M * (1 - w.outer(erase.sigmoid())) + w.outer(v)
            links = [((1 - w[i] - w[j]) * L[i, j] + w[i] * p[j]) * (i != j) for i in range(slots) for j in range(slots)]
            L, p = torch.stack(links).view(slots, slots), (1 - w.sum()) * p + w
            for i in range(heads):
                pi, c = (
                    modes.view(heads, 3)[i].softmax(0),
                    address_by_content(keys.view(heads, -1)[i], 1 + F.softplus(betas[i]), M),
                )
                reads[i] = pi[0] * (L.T @ reads[i]) + pi[1] * c + pi[2] * (L @ reads[i])
            r = torch.cat([M.T @ weights for weights in reads])
            yield torch.cat([h, r])

    assert_matches_equations(cell, run_reference)


def test_stack_matches_equations():
    cell = build_double_cell(name="stack", controller="feedforward", hidden=5, slots=3, width=2)

    def run_reference(_, xs):
        empty = torch.zeros(2).double()
        stack = [empty] * 3
        for x in xs:
            h = run_controller(cell, top := stack[0], x)
            (push, pop, wait), value = cell.act(h)[:3].softmax(0), cell.act(h)[3:].tanh()
            candidates = zip([value, *stack[:-1]], [*stack[1:], empty], stack, strict=True)
            stack = [push * pushed + pop * popped + wait * unchanged for pushed, popped, unchanged in candidates]
            yield torch.cat([h, top])

    assert_matches_equations(cell, run_reference)


def test_tape_matches_equations():
    cell = build_double_cell(name="tape", controller="feedforward", hidden=5, slots=9, width=2)

    def run_reference(_, xs):
        tape = [torch.zeros(2).double()] * 9
        for x in xs:
            h = run_controller(cell, read := tape[0], x)
            tape, moves = [cell.write(h).tanh(), *tape[1:]], cell.move(h).softmax(0)
            tape = [sum(p * tape[(j + d) % 9] for p, d in zip(moves, (0, 1, -1, 4, -4), strict=True)) for j in range(9)]
            yield torch.cat([h, read])

    assert_matches_equations(cell, run_reference)


@pytest.mark.parametrize("shape", ["balanced", "left", "right"])
@pytest.mark.parametrize("leaves", [1, 2, 5, 7])
def test_recursive_matches_equations(shape, leaves):
    model, x = build_double_cell(name="recursive", hidden=4, tree=shape), draw_inputs()
    nodes = list(model.leaf(x[1, :leaves]))
    while len(nodes) > 1:
        starts = {"balanced": range(0, len(nodes) - 1, 2), "left": [0], "right": [len(nodes) - 2]}[shape]
        for start in reversed(starts):
            nodes[start : start + 2] = [model.composite(torch.cat(nodes[start : start + 2])[None])[0]]
    torch.testing.assert_close(run_cell(model, x, input_length=leaves).features[1, -1], nodes[0])


@given(st.lists(st.integers(1, 30), min_size=1, max_size=5), st.integers(0, 1000))
def test_fold_preserves_leaf_order(sizes, seed):
    """Matrix products are associative but not commutative, so every tree must give the product in order."""
    generator = stream(seed)
    leaves = torch.randn(sum(sizes), 2, 2, dtype=torch.float64, generator=generator)
    forest = [trees.random_tree(size, generator) for size in sizes]
    roots = fold(leaves.flatten(1), forest, lambda x: (x[:, :4].view(-1, 2, 2) @ x[:, 4:].view(-1, 2, 2)).flatten(1))
    for root, tree_leaves in zip(roots, leaves.split(sizes), strict=True):
        torch.testing.assert_close(root.view(2, 2), torch.linalg.multi_dot([torch.eye(2).double(), *tree_leaves]))


@pytest.mark.parametrize(
    ("shape", "leaves", "calls"), [("balanced", 1024, 10), ("balanced", 9, 4), ("left", 3000, 2999)]
)
def test_fold_calls_merge_once_per_height(shape, leaves, calls):
    merge_calls = []
    root = fold(
        torch.ones(leaves, 1), [trees.fixed_tree(shape, leaves)], lambda x: merge_calls.append(0) or x.sum(1, True)
    )
    assert (root.item(), len(merge_calls)) == (leaves, calls)


def test_bidirectional_matches_torch_on_padded_sequences():
    model, x, lengths = (
        build_double_cell(name="bidirectional", hidden=4, layers=2),
        draw_inputs(),
        torch.tensor([STEP_COUNT, 3]),
    )
    reference = nn.LSTM(INPUT_SIZE, 4, 2, batch_first=True, bidirectional=True).double()
    for suffix, direction in (("", model.forwards), ("_reverse", model.backwards)):
        for index, layer in enumerate(unrolled.cell.layers[0] for unrolled in direction):
            for name, linear in (("ih", layer.from_input), ("hh", layer.from_state)):
                setattr(reference, f"weight_{name}_l{index}{suffix}", linear.weight)
                setattr(reference, f"bias_{name}_l{index}{suffix}", linear.bias)
    packed, (last, _) = reference(nn.utils.rnn.pack_padded_sequence(x, lengths, batch_first=True))
    expected = nn.utils.rnn.pad_packed_sequence(packed, batch_first=True)[0]
    output = model(Steps(x, lengths, lengths, stream(0)))
    torch.testing.assert_close(output.features[0], expected[0])
    torch.testing.assert_close(output.features[1, :3], expected[1, :3])
    torch.testing.assert_close(output.summary, torch.cat([last[-2], last[-1]], dim=-1))


@pytest.mark.parametrize("context", ["vector", "attention"])
def test_encoder_decoder_matches_equations(context):
    model, x = (
        build_double_cell(name="encoder_decoder", encoder="gru", decoder="gru", hidden=4, context=context),
        draw_inputs(),
    )
    states = build_torch_layer(nn.GRU, model.encoders[0].cell)(x[0, :4])[0]
    cell = model.decoders[0].cell
    decoder = build_torch_layer(nn.GRU, cell if context == "vector" else cell.controller, inputs=4 + INPUT_SIZE)
    h, read, expected = torch.zeros(1, 4).double(), states[-1], []
    for step in x[0, 4:]:
        h = decoder(torch.cat([read, step])[None], h)[1]
        if context == "attention":
            read = (states @ cell.query(h[0])).softmax(0) @ states
        expected.append(h[0] if context == "vector" else torch.cat([h[0], read]))
    torch.testing.assert_close(run_cell(model, x).features[0, 4:], torch.stack(expected))


@pytest.mark.parametrize("positions", ["rotary", "sinusoidal", "none"])
def test_transformer_matches_equations(positions):
    model = build_double_cell(name="transformer", hidden=8, heads=2, positions=positions)

    def rotate_vector(vector, t):
        angles = torch.tensor([t / 10_000 ** (i / 2) for i in range(2)], dtype=torch.float64)
        pairs = torch.complex(vector[:2], vector[2:]) * torch.exp(1j * angles)
        return torch.cat([pairs.real, pairs.imag]) if positions == "rotary" else vector

    def run_reference(_, xs):
        xs = list(model.embed(xs))
        for t in range(STEP_COUNT) if positions == "sinusoidal" else ():
            waves = [f(t / 10_000 ** (i / 4)) for f in (math.sin, math.cos) for i in range(4)]
            xs[t] = xs[t] + torch.tensor(waves, dtype=torch.float64)
        for block in model.blocks:
            q, k, v = torch.stack([block.project(x).view(3, 2, 4) for x in xs], dim=1)
            for t in range(STEP_COUNT):
                heads = []
                for h in range(2):
                    p = torch.stack(
                        [rotate_vector(q[t, h], t) @ rotate_vector(k[s, h], s) / 2 for s in range(t + 1)]
                    ).softmax(0)
                    heads.append(p @ v[: t + 1, h])
                xs[t] = xs[t] + block.join(torch.cat(heads))
                xs[t] = xs[t] + block.feedforward(xs[t])
        return map(model.norm, xs)

    assert_matches_equations(model, run_reference)


def test_tree_lstm_matches_equations():
    """Equations 9 to 14 of Tai et al. (2015) with two children, no input at inner nodes, and a forget bias of 1."""
    model, x = build_double_cell(name="recursive", hidden=4, tree="left", composite="tree_lstm"), draw_inputs()
    weights, biases = model.composite.gates.weight.split(4), model.composite.gates.bias.split(4)

    def merge_nodes(left, right):
        i, f_left, f_right, o, u = (
            U[:, :4] @ left[0] + U[:, 4:] @ right[0] + b for U, b in zip(weights, biases, strict=True)
        )
        c = i.sigmoid() * u.tanh() + (f_left + 1).sigmoid() * left[1] + (f_right + 1).sigmoid() * right[1]
        return o.sigmoid() * c.tanh(), c

    def run_reference(row, x):
        return [torch.cat(reduce(merge_nodes, (leaf.split(4) for leaf in model.leaf(x[:4]))))] * STEP_COUNT

    assert run_cell(model, x).features.shape[-1] == 8
    assert_matches_equations(model, run_reference)


@given(st.integers(2, 5), st.integers(1, 6), st.integers(0, 1000))
def test_reinforce_uses_leave_one_out_baseline(samples, examples, seed):
    """Up to a batch-wide scale, the advantage uses a leave-one-out baseline, so a per-example offset cancels."""
    difficulty = 100 * torch.rand(examples, 1, dtype=torch.float64, generator=stream(seed, "difficulty"))
    batch = Batch(torch.arange(examples), difficulty).repeated(samples)
    losses = batch.targets[:, 0] + torch.rand(samples * examples, dtype=torch.float64, generator=stream(seed))
    expected = torch.empty_like(losses)
    for row, example in enumerate(batch.inputs):
        others = [losses[other] for other in range(len(losses)) if other != row and batch.inputs[other] == example]
        expected[row] = losses[row] - sum(others) / len(others)
    torch.testing.assert_close(compute_advantages(losses, samples), expected / expected.std() / len(losses))
