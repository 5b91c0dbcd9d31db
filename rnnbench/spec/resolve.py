"""Validate the points of a grid, and fill in their defaults: the spec's, then the task's, then the model's.

For `lr` alone, the model's default comes before the task's.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from rnnbench.errors import InputError
from rnnbench.network_options import NetworkOptions
from rnnbench.options import Options
from rnnbench.origins import Origin, Text
from rnnbench.parts import MODELS, TASKS, Part, Registry
from rnnbench.spec.assignments import PARTS, Assignment, apply_assignments, flatten_tree, nest_keys
from rnnbench.spec.budget import fit_budget
from rnnbench.spec.messages import SpecError, convert_validation_error, format_unknown_key, locate_key, make_spec_error
from rnnbench.spec.schema import INITIAL_RATE, Eval, Experiment, Train, Validation, fit_default_ramps
from rnnbench.spec.settings import TUNE
from rnnbench.spec.setup import BUDGETS, Setup
from rnnbench.spec.text import build_tree

SECTIONS = ["model", "task", "train", "eval"]
SECTION_KEYS = {
    "": [*SECTIONS, *Experiment.key_names(), "sweep", "variants"],
    "train": list(Train.key_names()),
    "train.validate": list(Validation.key_names()),
    "eval": list(Eval.key_names()),
}
MAX_ERRORS = 10
Validated = TypeVar("Validated")


class Resolver:
    """Resolves the grid points of one command.

    A separately assigned option, such as `model.slots=16`, is skipped for the models that lack it. It is an error
    only if every model lacks it. `widths` are the embedding widths of word vector files that have been removed.
    """

    def __init__(self, origin: Origin, widths: Mapping[Path, int] | None = None) -> None:
        self.origin, self.widths = origin, widths or {}
        self._used: set[tuple[str, Origin]] = set()
        self._skipped: dict[tuple[str, Origin], SpecError] = {}

    def resolve(self, assignments: Sequence[Assignment]) -> Setup:
        remaining = list(assignments)
        while True:
            try:
                setup = _SpecReader(remaining, self.origin).read_setup(self.widths)
            except SpecError as error:
                skippable = _find_assignment(remaining, error.unknown_key)
                if skippable is None or skippable.path[0] not in PARTS:
                    raise self._collect_unknown_keys(error, remaining) from None
                self._skipped.setdefault(_get_assignment_id(skippable), error)
                remaining = [item for item in remaining if item is not skippable]
            else:
                self._used.update(map(_get_assignment_id, remaining))
                return setup

    def _collect_unknown_keys(self, first_error: SpecError, assignments: Sequence[Assignment]) -> InputError:
        """Return an error that lists `first_error` and up to `MAX_ERRORS` unknown keys of `assignments`."""
        errors = [first_error]
        while (key := errors[-1].unknown_key) is not None and len(errors) < MAX_ERRORS:
            assignments = [
                item._replace(value=_remove_key(item.value, key))
                for item in assignments
                if not any(name is key for name in item.path)
            ]
            try:
                _SpecReader(assignments, self.origin).read_setup(self.widths)
            except SpecError as error:
                if error.unknown_key is not None:
                    errors.append(error)
                    continue
            break
        return InputError("\n".join(map(str, sorted(errors, key=lambda error: error.line))))

    def reject_unused_options(self) -> None:
        for assignment_id, error in self._skipped.items():
            if assignment_id not in self._used:
                raise error


def _read_recipe(part: Part) -> list[Assignment]:
    return list(flatten_tree(nest_keys(build_tree({"train": part.kind.recipe}, Origin(part.name)))))


def _remove_key(value: Any, key: Text) -> Any:
    return {k: _remove_key(v, key) for k, v in value.items() if k is not key} if isinstance(value, dict) else value


def _get_assignment_id(assignment: Assignment) -> tuple[str, Origin]:
    return assignment.key, assignment.path[-1].origin


def _find_assignment(assignments: Sequence[Assignment], key: Text | None) -> Assignment | None:
    """Return the first of `assignments` that contains `key` (by identity) below its section, or None."""
    return next((item for item in assignments if any(name is key for name in item.path[1:])), None)


def read_part(part_registry: Registry, assignments: Sequence[Assignment], origin: Origin) -> Part:
    """Return the model or task of `assignments`, for commands that need no complete spec."""
    return _SpecReader(assignments, origin).read_part(part_registry)


def read_setup(spec: dict[str, Any], origin: Origin) -> Setup:
    """Return the configuration of `spec`, which is already resolved."""
    return _SpecReader(list(flatten_tree(build_tree(spec, origin))), origin).read_setup({})


class _SpecReader:
    def __init__(self, assignments: Sequence[Assignment], origin: Origin) -> None:
        self.assignments, self.origin = assignments, origin
        self.tree: dict[Any, Any] = apply_assignments(assignments)

    def read_setup(self, widths: Mapping[Path, int]) -> Setup:
        for key in self.tree:
            if key not in SECTION_KEYS[""]:
                raise SpecError(
                    key.origin, [key], format_unknown_key(key, SECTION_KEYS[""], self.list_section_keys()), key
                )
            if key in ("sweep", "variants"):
                raise SpecError(key.origin, [key], f"'{key}' is allowed only at the top level, with keys under it.")
        model, task = self.read_part(MODELS), self.read_part(TASKS)
        shared_options = {key: value for key, value in self.get_section("model").items() if self.is_network_option(key)}
        network_options = self.validate_section(NetworkOptions.model_validate, shared_options, "model")

        recipes = [_read_recipe(model), _read_recipe(task)]
        explicit = [item._replace(is_default=False) for item in self.assignments if item.path[0] == "train"]
        model_lr = [item for item in recipes[0] if item.key == "train.lr"]
        self.tree |= apply_assignments([*recipes[0], *recipes[1], *model_lr, *explicit])
        train = self.validate_section(Train.model_validate, self.tree.get("train", {}), "train")
        train = self._select_training_budget(train, explicit)
        train = fit_default_ramps(train, [model.kind.recipe, task.kind.recipe], {item.key for item in explicit})
        validation = train.validation.model_copy(update={"lengths": train.list_validation_lengths()})
        setup = Setup(
            model,
            self._resolve_embedding_width(network_options, widths),
            task,
            train.model_copy(update={"validation": validation, "lr": INITIAL_RATE if train.lr == TUNE else train.lr}),
            self.validate_section(Eval.model_validate, self.tree.get("eval", {}), "eval"),
            self.validate_section(Experiment.model_validate, {k: v for k, v in self.tree.items() if k not in SECTIONS}),
            tunes_lr=train.lr == TUNE,
        )
        return self._apply_budget(setup)

    def _select_training_budget(self, train: Train, explicit: Sequence[Assignment]) -> Train:
        """Return `train` without the one of `steps` and `tokens` that has lower precedence: default, spec, override."""
        precedences = {item.key: 1 if item.path[-1].origin.source == self.origin.source else 2 for item in explicit}
        steps, tokens = precedences.get("train.steps", 0), precedences.get("train.tokens", 0)
        if train.steps is None or train.tokens is None or steps == tokens > 0:
            return train
        return train.model_copy(update={"tokens" if steps > tokens else "steps": None})

    def _resolve_embedding_width(self, options: NetworkOptions, widths: Mapping[Path, int]) -> NetworkOptions:
        try:
            width = (widths.get(path) or options.get_embedding_width()) if (path := options.vector_file) else None
        except InputError as error:
            raise make_spec_error(self.tree, ["model", "embedding"], str(error), self.origin) from None
        return options.model_copy(update={"embedding_width": width})

    def _apply_budget(self, setup: Setup) -> Setup:
        budgets = [key for key in BUDGETS if getattr(setup.network_options, key)]
        if len(budgets) > 1:
            message = f"conflicts with '{budgets[0]}': both determine 'hidden'. Remove one budget, or set it to null."
            raise make_spec_error(self.tree, ["model", budgets[1]], message, self.origin)
        if budgets and self.overrides_hidden(budgets[0]):
            return replace(setup, model=self.validate_section(fit_budget, setup, "model", budgets[0]))
        return replace(setup, network_options=setup.network_options.model_copy(update=dict.fromkeys(BUDGETS)))

    def read_part(self, part_registry: Registry) -> Part:
        noun = part_registry.noun
        if noun not in self.tree:
            names = ", ".join(part_registry.builtins)
            raise SpecError(self.origin, [noun], f"missing. Add a line '{noun}: NAME', with one of: {names}.")
        value = self.tree[noun]
        if part_registry is MODELS and isinstance(value, dict):
            value = {key: item for key, item in value.items() if not self.is_network_option(key)}
        return self.validate_section(part_registry.read_part, value, noun)

    def get_section(self, noun: str) -> dict[Any, Any]:
        value = self.tree.get(noun)
        return value if isinstance(value, dict) else {"name": value}

    def find_options_class(self, part_registry: Registry) -> type[Options]:
        """Return the options class of the part, or the base class if its name is invalid."""
        name = self.get_section(part_registry.noun).get("name")
        with suppress(ValueError):
            return part_registry.find(name)[1].Options if isinstance(name, str) else Options
        return Options

    def is_network_option(self, key: str) -> bool:
        return key in NetworkOptions.key_names() and key not in self.find_options_class(MODELS).key_names()

    def list_section_keys(self) -> dict[str, list[str]]:
        model = ["name", *self.find_options_class(MODELS).key_names(), *NetworkOptions.key_names()]
        return SECTION_KEYS | {"model": model, "task": ["name", *self.find_options_class(TASKS).key_names()]}

    def validate_section(self, validate: Callable[[Any], Validated], value: Any, *section: str) -> Validated:
        try:
            return validate(value)
        except ValueError as error:
            raise convert_validation_error(error, self.tree, section, self.origin, self.list_section_keys()) from None

    def overrides_hidden(self, option: str) -> bool:
        """Return whether the budget `option` was assigned after `hidden`. Raise SpecError on equal precedence."""
        if "hidden" not in self.get_section("model"):
            return True
        hidden, budget = (self.get_precedence(key) for key in ("hidden", option))
        if hidden == budget:
            raise make_spec_error(
                self.tree, ["model", option], "determines 'hidden', so set only one of the two.", self.origin
            )
        return budget > hidden

    def get_precedence(self, option: str) -> int:
        key = locate_key(self.tree, ["model", option], self.origin)[1][-1]
        if (assignment := _find_assignment(self.assignments, key)) is None:
            return -1
        return -2 if assignment.is_default else next(i for i, item in enumerate(self.assignments) if item is assignment)
