"""Assign each configuration a colour and a marker that other trials do not change."""

from collections import Counter
from collections.abc import Collection, Sequence
from itertools import count

from rnnbench.report.aggregates import Group
from rnnbench.spec.settings import group_by_key

MODELS_BY_COLOUR = {
    # Okabe and Ito's palette
    "#0072B2": ["lstm", "m2rnn"],
    "#E69F00": ["attention", "mamba3"],
    "#009E73": ["ntm", "deltanet"],
    "#CC79A7": ["transformer", "self_attention", "encoder_decoder"],
    "#D55E00": ["rnn", "mamba2"],
    "#56B4E9": ["gru", "titans", "feedforward"],
    "#000000": ["memory", "gla", "bidirectional"],
    # Further colours, which other configurations take from the last to the first
    "#8C510A": ["mamba", "bag", "mesanet", "slstm"],
    "#332288": ["stack", "gated_deltanet", "recursive"],
    "#882255": ["dnc", "rwkv7", "lru"],
    "#999933": ["tape", "mlstm", "rglru"],
    "#9955EE": ["growing", "mingru", "kda"],
}
"""These models have the same colour and marker in every report. A model need not be listed."""
COLOURS = list(MODELS_BY_COLOUR)
MARKERS = "osD^vPX"
FIXED_STYLE_INDEXES = {
    name: cycle * len(COLOURS) + colour_index
    for colour_index, names in enumerate(MODELS_BY_COLOUR.values())
    for cycle, name in enumerate(names)
}


def get_colour(style_index: int) -> str:
    return COLOURS[style_index % len(COLOURS)]


def get_marker(style_index: int) -> str:
    return MARKERS[sum(divmod(style_index, len(COLOURS))) % len(MARKERS)]


def choose_style_index(model_name: str, used_indexes: Collection[int]) -> int:
    """Return the fixed index of `model_name` if it is free, and otherwise a free one of the least used colour."""
    if (fixed_index := FIXED_STYLE_INDEXES.get(model_name)) is not None and fixed_index not in used_indexes:
        return fixed_index
    use_counts = Counter(index % len(COLOURS) for index in used_indexes)
    colour_index = min(reversed(range(len(COLOURS))), key=use_counts.__getitem__)
    reserved = set(FIXED_STYLE_INDEXES.values())
    return next(i for i in count(colour_index, len(COLOURS)) if i not in used_indexes and i not in reserved)


def assign_styles(groups: Sequence[Group]) -> None:
    """Set each `style_index`, by legend name. Earlier commands choose first, so that later ones change nothing."""
    indexes: dict[str, int] = {}
    for command_groups in group_by_key(sorted(groups, key=lambda g: g.command_index), lambda g: g.command_index):
        # The fixed styles are taken first, so that the others avoid their colours.
        for group in command_groups:
            fixed_index = FIXED_STYLE_INDEXES.get(group.architecture)
            if fixed_index is not None and fixed_index not in indexes.values():
                indexes.setdefault(group.legend_name, fixed_index)
        for group in command_groups:
            if group.legend_name not in indexes:
                indexes[group.legend_name] = choose_style_index(group.architecture, set(indexes.values()))
            group.style_index = indexes[group.legend_name]
