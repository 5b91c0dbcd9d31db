"""How well the mixers train. Run `python -m benchmarks.mixer_training TABLE [MIXER ...]`.

induction    each recent mixer with its defaults
peers        each mixer beside its third-party layer, on `mqar`. It needs `make peers`, and PYTHONPATH=.peers.
departures   the effect on `mqar` of each default that follows the authors, and of each departure from them
"""

import sys
from pathlib import Path
from statistics import mean
from tempfile import TemporaryDirectory

import yaml

from benchmarks.peer_layers import BUILDERS
from rnnbench.api.experiments import plan_run, run_plan
from rnnbench.models.convolution import ConvOptions
from rnnbench.parts import MODELS

LEARNING_RATES = (3e-3, 1e-2, 3e-2)
TUNING_SEED, REPORTED_SEEDS = 0, (101, 102, 103, 104, 105)
MQAR = {
    "task": {"name": "mqar", "keys": 16, "values": 8, "spacing": 1},
    "train": {
        "lengths": "2..8",
        "steps": 500,
        "batch": 32,
        "warmup": 20,
        "schedule": "cosine",
        "validate": {"every": 100, "samples": 128, "hold": 1, "lengths": 8},
    },
    "eval": {"lengths": 8, "samples": 256},
}
INDUCTION_MODELS = {
    **{name: name for name in ("gated_deltanet", "kda", "mamba3", "titans", "mesanet", "rglru", "m2rnn")},
    # These two have no convolution. That of `blocks`, or a second layer, relates a token to the marker before it.
    "mamba3_in_blocks": {"name": "blocks", "mixer": "mamba3"},
    "forgetting_attention_in_blocks": {"name": "blocks", "mixer": {"name": "self_attention", "forget_gate": True}},
    "mamba3_without_convolution": {"name": "blocks", "mixer": "mamba3", "layers": 2, "conv": 0},
}
DEPARTURES = {
    "mamba": ["conv: 0"],
    "mamba2": ["state_size: 16", "state_size: 16, conv: 0", "state_size: 16, conv: 0, heads: 4"],
    "mamba3": ["state_size: 16"],
    "gla": ["heads: 4"],
    "deltanet": ["conv: 0", "heads: 4"],
    "mlstm": ["heads: 4"],
    "rwkv7": ["heads: 4", "orthogonal: false"],
    "titans": ["expand: 4"],
    "m2rnn": ["state_size: 64"],
    "self_attention": ["heads: 1"],
}
"""By mixer, the options to compare with its defaults."""


def train_seeds(spec, seeds):
    """Return the rows of `results.csv` for `spec` on `seeds`."""
    with TemporaryDirectory() as output_directory:
        return run_plan(plan_run(spec | {"seeds": list(seeds)}, out=output_directory), report=False).rows


def score_on_mqar(mixer, learning_rate, seeds, conv=4):
    """Return the test accuracy for each of `seeds`, with `mixer` in one block of width 32. A failed trial scores 0."""
    model = {"name": "blocks", "layers": 1, "hidden": 32, "conv": conv, "mixer": mixer}
    rows = train_seeds(MQAR | {"model": model, "train": MQAR["train"] | {"lr": learning_rate}}, seeds)
    return [row.get("accuracy") or 0 for row in rows]


def print_row(*cells, scores):
    print(
        "|",
        " | ".join([*map(str, cells), ", ".join(f"{score:.2f}" for score in scores), f"{mean(scores):.2f}"]),
        "|",
        flush=True,
    )


def report_induction(name):
    spec = {"model": INDUCTION_MODELS[name], "task": "induction", "eval": {"lengths": 64}}
    rows = train_seeds(spec, REPORTED_SEEDS[:3])
    print_row(name, ", ".join(str(row["steps"]) for row in rows), scores=[row.get("accuracy") or 0 for row in rows])


def report_peers(name):
    peer = {"name": f"{Path(__file__).with_name('peer_layers.py')}:PeerLayer", "counterpart": name}
    # Where the built-in mixer contains the convolution, so does its peer.
    peer_conv = 0 if isinstance(MODELS.read_part(name).options, ConvOptions) else 4
    for side, mixer, conv in (("built-in", name, 4), ("third-party", peer, peer_conv)):
        learning_rate = max(LEARNING_RATES, key=lambda rate: score_on_mqar(mixer, rate, [TUNING_SEED], conv))
        print_row(name, side, learning_rate, scores=score_on_mqar(mixer, learning_rate, REPORTED_SEEDS, conv))


def report_departures(name):
    for options in ["", *DEPARTURES[name]]:
        mixer = {"name": name} | yaml.safe_load(f"{{{options}}}")
        print_row(name, options or "defaults", scores=score_on_mqar(mixer, 1e-2, REPORTED_SEEDS[:3]))


TABLES = {
    "induction": (report_induction, INDUCTION_MODELS, ["updates"]),
    "peers": (report_peers, BUILDERS, ["layer", "learning rate"]),
    "departures": (report_departures, DEPARTURES, ["options"]),
}

if __name__ == "__main__":
    if len(sys.argv) < 2 or sys.argv[1] not in TABLES:
        sys.exit(__doc__)
    report, mixer_names, columns = TABLES[sys.argv[1]]
    header = ["mixer", *columns, "accuracy by seed", "mean"]
    print("|", " | ".join(header), "|\n|" + " --- |" * len(header))
    for mixer_name in sys.argv[2:] or mixer_names:
        report(mixer_name)
