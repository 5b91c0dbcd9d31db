"""The built-in mixers of the scorecard, by family. Each is written as the command's arguments."""

from rnnbench.plugins import registry

NON_MIXERS = {"blocks", "transformer", "bidirectional", "encoder_decoder", "recursive", "bag"}
"""Complete networks, and models that have no causal output at every step."""
VARIANT_LABELS = {
    "self_attention forget_gate=true": "forgetting attention",
    "gla decay=fixed": "gla, fixed decay",
    "gla decay=none": "gla, no decay",
    "deltanet negative_eigenvalues=true": "deltanet, negative",
    "deltanet negative_eigenvalues=true reflections=2": "deltaproduct",
}
"""The variants that the published orderings need, with their names in figures."""
FAMILIES = {
    "attention": ("self_attention", "attention"),
    "external memory": ("ntm", "memory", "dnc", "growing", "stack", "tape"),
    "test-time training": ("titans", "mesanet"),
    "delta rule": ("deltanet", "gated_deltanet", "kda", "rwkv7"),
    "linear attention": ("gla", "mlstm"),
    "state space": ("mamba2", "mamba", "mamba3"),
    "linear vector": ("mingru", "lru", "rglru"),
    "nonlinear": ("lstm", "gru", "rnn", "slstm", "m2rnn"),
}
"""The first mixer of each family represents it at all sizes."""
OTHER_FAMILY = "other"
_MUON_RECIPE = "mixer.controller.name=rnn mixer.hidden=64 model.conv=0 train.optimizer=muon train.weight_decay=0.1"
RECIPES = {
    "memory": f"{_MUON_RECIPE} mixer.controller.init_scale=0.5 mixer.slots=32 mixer.key=32 mixer.read_heads=2",
    "attention": _MUON_RECIPE,
    "growing": "mixer.key=32 mixer.slot_cost=0 mixer.mismatch_cost=0 mixer.search=exhaustive",
    "dnc": "mixer.slots=32",
}
"""The overrides of the mixers whose defaults fail in the suite's block or, for `dnc`, are too slow."""
RECALL_LENGTHS = {"memory": "6..64", "attention": "6..64"}
"""With only two pairs, these mixers stay at guessing one of the two values."""


def list_recipe_overrides(name: str) -> list[str]:
    return [f"model.{item}" if item.startswith("mixer.") else item for item in RECIPES.get(name, "").split()]


def list_mixers() -> list[str]:
    """Return all built-in mixers and variants, grouped by family."""
    names = dict.fromkeys([*(name for members in FAMILIES.values() for name in members), *registry.MODELS])
    mixers = [name for name in names if name not in NON_MIXERS]
    return [mixer for name in mixers for mixer in (name, *VARIANT_LABELS) if mixer.split()[0] == name]


def get_family(mixer: str) -> str:
    return next((family for family, members in FAMILIES.items() if mixer.split()[0] in members), OTHER_FAMILY)


def is_representative(mixer: str) -> bool:
    return any(mixer == members[0] for members in FAMILIES.values())
