"""Name configurations and tasks by the settings that distinguish them, and format the other text about a group."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import cache

from rnnbench.report.aggregates import Group, split_by_task
from rnnbench.spec.settings import CODE, build_labels, find_differing_keys, format_settings, group_by_key
from rnnbench.store.result import Result

KeyFilter = Callable[[Group, str], bool]
LENGTH_KEYS = ("train.lengths", "train.validate.lengths")
IMPROVING = "still improving"
IMPROVING_NOTE = (
    "Still improving: seeds whose validation score was rising when training ended. "
    "Their scores may not be the model's limit."
)
DEFAULT_LENGTH_UNIT = Result.model_fields["length_unit"].default


def _add_settings(name: str, groups: Sequence[Group], skips: KeyFilter) -> list[str]:
    """Return `name` for each of `groups`, with the settings that distinguish it from the others."""
    settings = [
        # A mixer's options are abbreviated like the model's.
        {k.replace("model.mixer.", "mixer."): v for k, v in group.settings.items() if not skips(group, k)}
        for group in groups
    ]
    return build_labels([name] * len(groups), settings)


def _add_stable_settings(name: str, groups: Sequence[Group], skips: KeyFilter) -> list[str]:
    """Like `_add_settings`, but distinguish each group only from those of its own command and of earlier ones.

    A group is distinguished from all if they vary one of its `overridden_keys`, as a shell loop over a key does.
    """
    settings = [{key: value for key, value in group.settings.items() if not skips(group, key)} for group in groups]
    varying_keys, last_index = set(find_differing_keys(settings)), max(group.command_index for group in groups)

    @cache
    def name_groups_up_to(command_index: int) -> dict[int, str]:
        earlier = [group for group in groups if group.command_index <= command_index]
        return dict(zip(map(id, earlier), _add_settings(name, earlier, skips), strict=True))

    return [
        name_groups_up_to(last_index if varying_keys & {CODE, *g.overridden_keys} else g.command_index)[id(g)]
        for g in groups
    ]


def _extend_names(names: Sequence[str], groups: Sequence[Group], skips: KeyFilter) -> list[str]:
    """Disambiguate duplicate `names` with the settings of their `groups`, except keys for which `skips` is true."""
    extended_names = list(names)
    # A duplicate remains after the first pass if only the earlier group has a key, such as `train.init_from`.
    for add_settings in (_add_stable_settings, _add_settings):
        for indexes in group_by_key(range(len(names)), extended_names.__getitem__):
            if len(indexes) > 1:
                new_names = add_settings(extended_names[indexes[0]], [groups[index] for index in indexes], skips)
                for index, name in zip(indexes, new_names, strict=True):
                    extended_names[index] = name
    return extended_names


def _is_secondary_key(group: Group, key: str) -> bool:
    """Return whether `key` is a training length, or a `hidden` that a budget derived from the other settings."""
    return key in LENGTH_KEYS or (key == "model.hidden" and bool(group.first.budget or group.first.state_budget))


def assign_names(groups: Sequence[Group]) -> None:
    """Name all `groups` once. Names derived from a subset would differ between tables and figures."""
    bare_models = {group.first.model for group in groups if group.architecture == group.first.model}
    for task_groups in split_by_task(groups):
        variants = [next(filter(None, (result.variant for result in group.results)), None) for group in task_groups]
        for group, variant in zip(task_groups, variants, strict=True):
            earlier = (
                [v for g, v in zip(task_groups, variants, strict=True) if g.command_index <= group.command_index]
                if variant
                else []
            )
            use_variant = len(set(earlier)) > 1 or len(earlier) == 1
            is_wrapped = group.architecture in bare_models - {group.first.model}
            default_name = f"{group.architecture} in {group.first.model}" if is_wrapped else group.architecture
            group.name = variant if variant and use_variant else default_name
        names = _extend_names([group.name for group in task_groups], task_groups, _is_secondary_key)
        names = _extend_names(names, task_groups, lambda _, key: key in LENGTH_KEYS)
        for panel in group_by_key(zip(names, task_groups, strict=True), lambda pair: pair[1].settings["train.lengths"]):
            panel_names, panel_groups = zip(*panel, strict=True)
            legend_names = _extend_names(panel_names, panel_groups, lambda *_: False)
            for group, name in zip(panel_groups, legend_names, strict=True):
                group.legend_name = name
        names = _extend_names([group.legend_name for group in task_groups], task_groups, lambda *_: False)
        for group, name in zip(task_groups, names, strict=True):
            group.trained_name = name
    names = _extend_names([group.trained_name for group in groups], groups, lambda group, key: key not in group.task)
    for group, name in zip(groups, names, strict=True):
        group.trained_label = name


def assign_task_titles(groups: Sequence[Group]) -> None:
    """Title each group's task by the options that distinguish it, including those that a re-evaluation changed."""
    tasks = [task_groups[0].task for task_groups in split_by_task(groups)]
    keys = list(dict.fromkeys(["task", *find_differing_keys(tasks)]))
    for group in groups:
        group.task_title = " ".join(format_settings(group.task, keys))


def format_missing_seeds(missing_seeds: Counter[str]) -> str:
    """Return text such as `1 failed, 2 unfinished`, or an empty string."""
    return ", ".join(f"{count} {cause}" for cause, count in sorted(missing_seeds.items()))


def format_improving_seeds(group: Group) -> str:
    """Return text such as `2 of 3`, or an empty string if no seed was still improving."""
    return f"{group.improving_count} of {len(group.finished_results)}" if group.improving_count else ""


def list_improving_notes(groups: Iterable[Group]) -> list[str]:
    return [IMPROVING_NOTE] if any(group.improving_count for group in groups) else []


def format_length_unit(group: Group) -> str:
    """Return a suffix such as ` (key-value pairs)`, or an empty string for `DEFAULT_LENGTH_UNIT`."""
    return "" if group.first.length_unit == DEFAULT_LENGTH_UNIT else f" ({group.first.length_unit})"
