"""The notes that precede a run: ignored options, new weights, word vector coverage, and unplanned trials."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from rnnbench.data.task import Task
from rnnbench.formatting import format_value, pluralize
from rnnbench.network import Network
from rnnbench.plugins.loading import Function
from rnnbench.runner.configs import ResolvedConfig
from rnnbench.spec.architecture import format_architecture
from rnnbench.spec.assignments import PARTS, apply_assignments
from rnnbench.spec.optimizer import KEYWORDS, list_keywords
from rnnbench.spec.settings import NEW_WEIGHTS, find_differing_keys, flatten_keys, group_by_key
from rnnbench.store.result import TrialPlan
from rnnbench.training.parameter_groups import build_parameter_groups


def describe_dropped_options(config: ResolvedConfig) -> Iterator[str]:
    """Yield a note for each model or task option of the spec that an override of the entire section discards."""
    assignments = config.point.assignments
    for section in PARTS:
        replacements = [assignment for assignment in assignments if assignment.key == section]
        # Only an override lacks a line number. The spec's own axes and variants get no note.
        if len(replacements) < 2 or replacements[-1].path[0].origin.line or not isinstance(replacements[0].value, dict):
            continue
        explicit, resolved = apply_assignments(assignments)[replacements[0].path[0]], config.setup.dump_spec()[section]
        for key, value in replacements[0].value.items():
            is_unset = key != "name" and not (isinstance(explicit, dict) and key in explicit)
            if is_unset and isinstance(value, str) and key in resolved and format_value(resolved[key]) != value:
                yield (
                    f"The override replaces the spec's entire {section} section, so '{key}: {value}' is not used. "
                    f"To keep it, add {section}.{key}={value}."
                )


def describe_ignored_options(config: ResolvedConfig, task: Task) -> Iterator[str]:
    """Yield notes on the options that `config` sets explicitly and that its `task`, model or optimizer ignores."""
    model, train, reasons = config.setup.model, config.setup.train, task.ignored()
    explicit = flatten_keys({str(key): value for key, value in apply_assignments(config.point.assignments).items()})
    if len(train.lengths) == 1:
        reasons = {"train.curriculum": "there is only one training length"} | reasons
    for keys in group_by_key((key for key in reasons if key in explicit), reasons.get):
        verb = "has" if len(keys) == 1 else "have"
        yield f"{', '.join(keys)} {verb} no effect on {config.setup.task.name}: {reasons[keys[0]]}."
    slot_keys = [f"{path}.{option}" for path, part in model.places("model") if (option := part.slot_option())]
    if config.setup.eval.slots and slot_keys and not model.slot_option():
        yield f"eval.slots has no effect on {model.name}, which has no slots of its own. Give eval {slot_keys[0]}=A,B."
    if isinstance(train.optimizer, Function):
        accepted = list_keywords(train.optimizer)
        if unused := [f"train.{key}" for key in KEYWORDS if key in train.model_fields_set and key not in accepted]:
            yield f"{train.optimizer.name} has no parameter for {' or '.join(unused)}, so the value is ignored."


def describe_new_weights(config: ResolvedConfig, network: Network, planned: TrialPlan) -> Iterator[str]:
    """Yield notes on the weights that `train.init_from` does not load, and on those of them that are frozen."""
    if not (new_names := planned.settings.get(NEW_WEIGHTS)):
        return
    yield (
        f"{format_architecture(planned.spec['model'])} on {planned.task} has other inputs or targets than "
        f"train.init_from, so these weights start anew: {', '.join(new_names)}. All others are loaded."
    )
    groups = build_parameter_groups(network, config.setup.train)
    frozen = {parameter for group in groups if not group["lr"] for parameter in group["params"]}
    if names := [name for name, parameter in network.named_parameters() if name in new_names and parameter in frozen]:
        yield (
            f"New weights with a rate of 0 keep their initial values: {', '.join(names)}. To train them, match them "
            "in an earlier entry of train.parameter_groups."
        )


def describe_vector_coverage(network: Network) -> Iterator[str]:
    """Yield a note on the vocabulary coverage of the `model.embedding` file. Raise `InputError` if it is invalid."""
    if vectors := network.load_word_vectors():
        total, missing = network.task.inputs.size, network.task.inputs.spell((~vectors.found).nonzero().flatten())
        note = f"{network.options.embedding} has vectors for {total - len(missing):,} of the task's {total:,} words"
        note += f", {vectors.other_case:,} of them in another case." if vectors.other_case else "."
        yield note + (f" The rest start at random, such as {', '.join(map(repr, missing[:5]))}." if missing else "")


def describe_unplanned_trials(
    directory: Path, unplanned: Sequence[TrialPlan], planned: Sequence[TrialPlan]
) -> Iterator[str]:
    """Yield a note on the `unplanned` trials in `directory`, with the keys that distinguish them from `planned`."""
    if unplanned:
        swept_keys = find_differing_keys([trial.settings for trial in planned])
        differing_keys = find_differing_keys([trial.settings for trial in (*planned, *unplanned)])
        keys = [key for key in differing_keys if key not in swept_keys]
        difference = f", with another {' or '.join(keys[:4])}" if keys else ""
        yield (
            f"{directory} also holds {pluralize(len(unplanned), 'other trial')}{difference}. "
            "The report includes them, and 'compare --where KEY=VALUE' selects among them."
        )
