"""A configuration's name, colour and marker do not depend on later commands or on `--where`."""

from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import rnnbench
from rnnbench.api.experiments import plan_sweep
from rnnbench.plugins import registry
from rnnbench.report.palette import FIXED_STYLE_INDEXES
from rnnbench.report.pooling import NamingContext, pool_seeds
from rnnbench.report.style import LineStyles
from tests.helpers import TINY_SPEC, make_blocks_result

CONFIGS = st.tuples(st.sampled_from(["gla", "kda", "my.py:Cell"]), st.sampled_from([4, 8, 16]), st.sampled_from([1, 2]))


def list_appearances(groups):
    """Return the label, colour and marker of each of `groups`, by the identity of its first trial."""
    styles = LineStyles(groups)
    return {
        g.first.identity: (g.label, styles(g.legend_name)["color"], styles(g.legend_name)["marker"]) for g in groups
    }


@given(st.dictionaries(CONFIGS, st.integers(1, 3), min_size=1), st.integers(1, 2))
def test_later_commands_and_selections_change_no_appearance(make_result, command_indexes, last_index):
    results, commands = [], {}
    for config, command_index in command_indexes.items():
        settings = {"model.hidden": config[1], "train.steps": config[2]}
        results.append(make_blocks_result(make_result, config[0], {5: 1}, settings, identity=str(config)))
        commands[str(config)] = command_index, []
    context = NamingContext(results, commands)
    final = list_appearances(pool_seeds(results, context))
    earlier = [result for result in results if commands[result.identity][0] <= last_index]
    assert list_appearances(pool_seeds(earlier, NamingContext(earlier, commands))).items() <= final.items()
    assert list_appearances(pool_seeds(results[::2], context)).items() <= final.items()
    assert (
        len({name for name, *_ in final.values()}) == len({tuple(style) for _, *style in final.values()}) == len(final)
    )


def test_built_in_models_have_distinct_styles_in_any_directory(make_result):
    assert FIXED_STYLE_INDEXES.keys() <= registry.MODELS.keys()
    results = [make_blocks_result(make_result, name, {5: 1}, identity=name) for name in FIXED_STYLE_INDEXES]
    together = list_appearances(pool_seeds(results))
    assert all(list_appearances(pool_seeds([result])).items() <= together.items() for result in results)
    assert len({tuple(style) for _, *style in together.values()}) == len(results)


@pytest.mark.parametrize(
    ("first_overrides", "expected"),
    [({}, ["lstm", "lstm steps=1"]), ({"train.steps": 0}, ["lstm steps=0", "lstm steps=1"])],
)
def test_later_run_renames_a_configuration_only_by_a_key_of_its_own_overrides(first_overrides, expected):
    spec = TINY_SPEC | {"train": TINY_SPEC["train"] | {"steps": 0}}
    rnnbench.run(spec, first_overrides, out="out")
    assert rnnbench.run(spec, {"train.steps": 1}, out="out").summary[0]["label"] == expected[1]
    assert [group.label for group in rnnbench.compare("out").groups] == expected
    assert [group.label for group in rnnbench.compare("out", where="train.steps=1").groups] == expected[1:]


def test_blocks_are_named_for_their_mixer_and_found_under_an_earlier_directory_name():
    spec, axes = TINY_SPEC | {"model": {"name": "blocks", "layers": 1, "hidden": 4}}, {"model.mixer": ["gru", "mingru"]}
    trial = Path("out", rnnbench.run(spec, {"model.mixer": "gru"}, out="out").results[0].trial)
    assert trial.name.startswith("gru-reverse-seed0-")
    earlier = trial.rename(trial.with_name(trial.name.replace("gru-reverse", "blocks-reverse-mixer_gru")))
    first, second = plan_sweep(spec, axes, out="out").build_table().rows
    assert first[:3] == [earlier.name, "done", "gru on reverse"] and second[0].startswith("mingru-reverse-seed0-")
