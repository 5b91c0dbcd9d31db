"""Each built-in model reaches a score goal on a small task. `RECIPES` maps a model to its overrides and goal."""

import pytest
import torch

import rnnbench
from rnnbench.data.streams import stream
from rnnbench.network import Network
from rnnbench.parts import MODELS
from rnnbench.plugins import registry
from rnnbench.training.objective import compute_objective
from tests.training_seeds import parametrize_seed

REVERSE = "task=reverse train.lengths=1..4 eval.lengths=4"
RECALL = "task={name:recall,keys:6,values:4} train.lengths=3 eval.lengths=3"
RECIPES = {
    "rnn": (REVERSE, 0.99),
    "lstm": (REVERSE, 0.99),
    "gru": (REVERSE, 0.99),
    # With dot-product scores, accuracy stays just below the goal for thousands of updates on some seeds.
    "attention": (f"{REVERSE} model.hidden=32 model.score=additive", 0.99),
    "encoder_decoder": (REVERSE, 0.99),
    "transformer": (f"{REVERSE} model.hidden=32 train.lr=5e-3", 0.99),
    "self_attention": ("task=lookahead train.lengths=2 eval.lengths=2", 0.99),
    "blocks": (
        "task=parity model.hidden=16 model.mixer.negative_eigenvalues=true eval.lengths=8 "
        "train.validate.every=50 train.validate.samples=1024",
        0.99,
    ),
    "ntm": ("task=copy train.batch=16 train.validate.lengths=32 train.validate.samples=128 eval.lengths=32", 0.99),
    "dnc": ("task=copy train.batch=16 train.lengths=1..5 eval.lengths=5", 0.99),
    "stack": ("task=reverse train.lengths=1..20 model.hidden=32 train.validate.lengths=30 eval.lengths=30", 0.99),
    "tape": ("task=reverse train.lengths=7..8 train.lr=5e-3 eval.lengths=8", 0.99),
    # With one read head, some seeds converge to a local optimum at an accuracy of 0.6 to 0.75.
    "memory": (f"{RECALL} model.read_heads=4 train.lr=5e-3 train.validate.goal=0.96", 0.9),
    "growing": (
        "task=mqar train.lengths=4 train.steps=250 train.batch=32 train.validate.every=250 eval.lengths=4",
        0.99,
    ),
    "bidirectional": ("task=lookahead train.validate.lengths=32 eval.lengths=32", 0.99),
    "feedforward": ("task=lookahead train.lengths=2 eval.lengths=2", 0.99),
    "recursive": (
        "task=listops train.lengths=4 eval.lengths=4 model.composite=gated model.hidden=48 "
        "train.validate.every=50 train.validate.samples=1024 train.validate.goal=0.96 train.validate.hold=1",
        0.9,
    ),
    "bag": ("task=cycle_navigation train.lengths=2 eval.lengths=2", 0.99),
    **dict.fromkeys(
        ("mingru", "lru", "mamba", "mamba2", "gla", "deltanet", "mlstm", "slstm", "rwkv7"),
        ("task=cycle_navigation model.hidden=32 train.lengths=2 eval.lengths=2", 0.99),
    ),
    **dict.fromkeys(
        ("gated_deltanet", "kda", "mamba3", "titans", "mesanet", "rglru", "m2rnn"),
        ("task=cycle_navigation model.hidden=32 train.lengths=2 eval.lengths=2 train.compile=false", 0.99),
    ),
}


def train_model(model, recipe, seed):
    """Early stopping ends training at the validation goal, so `train.steps` is only an upper bound."""
    overrides = ["train.steps=4000", "train.lr=1e-2", "train.validate.every=25", "train.validate.samples=256"]
    overrides += [override.replace(":", ": ") for override in recipe.split()]
    (row,) = rnnbench.run({"model": model, "seeds": [seed]}, overrides).rows
    return row


@parametrize_seed
@pytest.mark.parametrize("model", registry.MODELS)
@pytest.mark.integration
def test_learns(model, seed):
    recipe, goal = RECIPES[model]
    assert train_model(model, recipe, seed)["accuracy"] >= goal


@parametrize_seed
def test_a_unidirectional_model_does_not_beat_the_lookahead_baseline(seed):
    row = train_model(
        "lstm", "task=lookahead eval.lengths=16 train.steps=300 train.validate.every=100 eval.samples=2048", seed
    )
    assert row["accuracy"] < row["baseline"] + 0.03 < 0.4


@parametrize_seed
@pytest.mark.integration
def test_a_recursive_network_generalizes_min_to_length_1024(seed):
    recipe = "task=min train.steps=3000 train.validate.every=100 eval.lengths=1024 eval.samples=32"
    assert train_model("recursive", recipe, seed)["mae"] < 0.05


@parametrize_seed
def test_an_elman_network_approaches_the_perplexity_lower_bound(seed):
    row = train_model(
        "rnn", "task=next_word train.steps=600 train.validate.every=200 eval.lengths=64 eval.samples=1024", seed
    )
    assert row["floor"] * 0.98 < row["perplexity"] < row["floor"] * 1.03


class Differences(rnnbench.Task):
    """a - (b - (c - (d - e)))"""

    inputs = targets = rnnbench.Reals()
    answers = "one"

    def draw(self, count, length, generator):
        numbers = torch.randn(count, length, generator=generator)
        return rnnbench.Batch(numbers, (numbers[:, ::2].sum(1) - numbers[:, 1::2].sum(1))[:, None])


@parametrize_seed
def test_the_parser_learns_its_trees_from_the_loss_alone(seed):
    """All but the parser is set by hand to subtract, so that only better trees can lower the loss."""
    torch.manual_seed(seed)
    task = Differences(None)
    network = Network(MODELS.read_part({"name": "recursive", "tree": "learned", "hidden": 1, "entropy": 0}), task)
    model = network.model
    model.composite = torch.nn.Linear(2, 1)
    for layer, weights in ((model.leaf, [1.0, 0.0]), (model.composite, [1.0, -1.0]), (network.readout, [1.0])):
        layer.load_state_dict({"weight": torch.tensor([weights]), "bias": torch.zeros(1)})
    optimizer = torch.optim.Adam(model.parser.parameters(), 1e-2)

    @torch.no_grad()
    def compute_loss(split, sample_trees=False):
        return compute_objective(
            network.train(sample_trees), task.draw(2048, 5, stream(seed, split)), stream("model")
        ).loss

    assert compute_loss("test", sample_trees=True) > 0.5  # an untrained parser's argmax may be right by chance
    for step in range(1, 601):
        optimizer.zero_grad()
        batch = task.draw(16, 5, stream(seed, step))
        compute_objective(network.train(), batch, stream(seed, step, "model")).total.backward()
        optimizer.step()
        if step % 20 == 0 and compute_loss("validate") < 0.005:
            break
    assert compute_loss("test") < 0.05
