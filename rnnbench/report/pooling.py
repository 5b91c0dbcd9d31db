"""Pool trials into one `Group` per configuration and evaluation."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from rnnbench.formatting import format_value
from rnnbench.report.aggregates import SAMPLES, Group
from rnnbench.report.naming import assign_names, assign_task_titles
from rnnbench.report.palette import assign_styles
from rnnbench.spec.settings import CODE, group_by_key
from rnnbench.store.result import FILE, Result, get_length_key


class NamingContext(NamedTuple):
    """The trials among which a selection is named, so that selecting changes no name, colour or marker."""

    results: Sequence[Result] = ()
    commands: Mapping[str, tuple[int, list[str]]] = {}
    """The output of `index_commands`."""


def _build_sort_key(group: Group) -> list[tuple[str, float, str]]:
    """Return a key that sorts by architecture and then by each setting, with numbers and ranges in numeric order."""
    sort_key: list[tuple[str, float, str]] = [("", 0, group.architecture)]
    for key in sorted(group.settings, key=lambda key: key not in ("model", "task")):
        text = format_value(value := group.settings[key])
        if isinstance(value, int | float):
            sort_key.append((key, value, ""))
        else:  # 1..8 before 1..16, and v9 before v10
            sort_key.append((key, len(text) if ".." in text or key == CODE else 0, text))
    return sort_key


def _list_plugins(result: Result) -> list[str]:
    return sorted({value for value in map(str, result.settings.values()) if re.fullmatch(r".+:\w+", value)})


def _assign_version_labels(results: Sequence[Result]) -> dict[str, str]:
    """Return `v1`, `v2`, … by code digest, in order of first use, for the plug-ins edited between `results`."""
    versions: dict[str, str] = {}
    chronological = sorted((result for result in results if CODE in result.settings), key=lambda result: result.began)
    for plugin_results in group_by_key(chronological, _list_plugins):
        if len(digests := dict.fromkeys(result.settings[CODE] for result in plugin_results)) > 1:
            versions |= {digest: f"v{index}" for index, digest in enumerate(digests, 1)}
    return versions


def _split_by_sample_count(group: Group) -> list[Group]:
    """Return one group per value of `eval.samples`, the most frequent first, so that no mean mixes sample counts."""
    if all(len({score.samples for score in point.scores}) == 1 for point in group.points):
        return [group]
    frequencies = Counter(score.samples for point in group.points for score in point.scores)
    sample_counts = sorted(frequencies, key=lambda count: (frequencies[count], count), reverse=True)
    groups = []
    for count in sample_counts:
        seed_scores = [
            [score for score in scores if (sample_counts[0] if score.length == FILE else score.samples) == count]
            for scores in group.seed_scores
        ]
        changes = group.changes if count == sample_counts[0] else group.changes | {SAMPLES: count}
        groups.append(replace(group, changes=changes, seed_scores=list(filter(None, seed_scores)), samples=count))
    return groups


def _build_named_configs(results: Sequence[Result], context: NamingContext) -> list[Group]:
    """Return a sorted group for each configuration in `results`, named among those of `context`."""
    identities, selected_ids = {result.identity for result in results}, set(map(id, results))
    all_results = [*results, *(result for result in context.results if result.identity not in identities)]
    versions, configs = _assign_version_labels(all_results), []
    for seeds in group_by_key(all_results, lambda result: result.settings):
        index, keys = min(context.commands.get(result.identity, (0, [])) for result in seeds)
        version = versions.get(seeds[0].settings.get(CODE, ""))
        configs.append(Group(seeds, {}, version=version, command_index=index, overridden_keys=keys))
    configs.sort(key=_build_sort_key)
    assign_names(configs)
    assign_styles(configs)
    selected = (replace(config, results=[r for r in config.results if id(r) in selected_ids]) for config in configs)
    return [config for config in selected if config.results]


def pool_seeds(results: Sequence[Result], context: NamingContext | None = None) -> list[Group]:
    """Return the sorted, named groups of `results`. Trials are seeds of one group only if all settings are equal."""
    groups = []
    for config in _build_named_configs(results, context or NamingContext()):
        seeds = sorted(config.results, key=lambda result: result.seed)
        done = (result for result in seeds if result.status == "done")
        valid_scores = [sorted((s for s in result.scores if not s.error), key=get_length_key) for result in done]
        all_scores = (score for result in seeds for score in result.scores)
        change_sets = [scores[0].changes for scores in group_by_key(all_scores, lambda score: score.changes)]
        for changes in sorted(change_sets, key=lambda changes: (len(changes), len(str(changes)), str(changes))) or [{}]:
            # Each seed's length search tests different lengths, so a mean there would have survivorship bias.
            seed_scores = [[s for s in scores if s.changes == changes and not s.searched] for scores in valid_scores]
            group = replace(config, results=seeds, changes=changes, seed_scores=list(filter(None, seed_scores)))
            groups += _split_by_sample_count(group)
    assign_task_titles(groups)
    return groups
