"""The scorecard's task suite, as the spec of one mixer's trials."""

from collections.abc import Sequence
from copy import deepcopy
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from rnnbench.origins import Origin, Text
from rnnbench.runner.configs import resolve_configs
from rnnbench.scorecards.mixers import RECALL_LENGTHS, list_recipe_overrides
from rnnbench.spec.assignments import read_override
from rnnbench.spec.budget import find_nearest_width
from rnnbench.spec.grid import Override
from rnnbench.spec.revisions import build_code_settings
from rnnbench.spec.settings import REVISION, hash_json
from rnnbench.spec.source import Source, open_spec

VERSION = 2
SPEC = Path(__file__).with_name("battery.yaml")
SEEDS, QUICK_SEEDS = (0, 1, 2), (0,)
MAX_BUDGET = 1000
SIZED_TASK, SMALLER_SIZES = "recall", {"recall-half": 2, "recall-quarter": 4}
"""The task that also runs in narrower networks, and the divisor of the width for each of those variants."""
UNITS = {"recall": "pairs", "overwrite": "writes", "copy": "tokens", "reverse": "symbols"}
"""The unit of each task's length, if that is not steps."""
_parse_yaml = cache(yaml.safe_load)


def read_suite_tree(name: str | None = None) -> Any:
    """Return the suite's spec, with the training lengths of the mixer `name`."""
    tree = _parse_yaml(SPEC.read_bytes())
    if name in RECALL_LENGTHS:
        tree = deepcopy(tree)
        tree["variants"]["recall"]["train"]["lengths"] = RECALL_LENGTHS[name]
    return tree


def list_tasks() -> list[str]:
    return list(read_suite_tree()["variants"])


def get_unit(task: str) -> str:
    return UNITS.get(task, "steps")


def get_cap(task: str) -> int:
    return int(read_suite_tree()["variants"][task]["eval"]["up_to"])


def build_overrides(name: str, options: Sequence[Override] = ()) -> list[Override]:
    """Return the overrides that put the mixer `name`, with its `options`, into the suite's block."""
    origin = Origin(f"argument '{name}'")
    path = (Text("model", origin), Text("mixer", origin))
    mixer_options = [((*path, *option_path), values) for option_path, values in options]
    return [(path, [Text(name, origin)]), *map(read_override, list_recipe_overrides(name)), *mixer_options]


class TaskSuite(NamedTuple):
    seeds: tuple[int, ...] = SEEDS
    budget: float = 1
    """The factor by which every task's `train.tokens` and `train.steps` are multiplied."""
    has_sizes: bool = True
    """Whether `SIZED_TASK` also runs at `SMALLER_SIZES`."""

    @property
    def is_quick(self) -> bool:
        return self.seeds == QUICK_SEEDS

    def build_source(self, mixer_name: str, overrides: Sequence[Override]) -> Source:
        """Return the suite's spec, at the widths nearest to its own that the mixer in `overrides` accepts."""
        tree = read_suite_tree(mixer_name)
        setup, width = resolve_configs(open_spec(tree), overrides)[0].setup, tree["model"]["hidden"]
        variants = {name: self._scale_budget(variant) for name, variant in tree["variants"].items()}
        widths = [find_nearest_width(setup, width) or width]
        for name, divisor in SMALLER_SIZES.items() if self.has_sizes and SIZED_TASK in variants else ():
            if (smaller_width := find_nearest_width(setup, width // divisor)) and smaller_width not in widths:
                variants[name] = variants[SIZED_TASK] | {"model.hidden": smaller_width}
                widths.append(smaller_width)
        model = tree["model"] | {"hidden": widths[0]}
        return open_spec(tree | {"model": model, "seeds": list(self.seeds), "variants": variants})

    def _scale_budget(self, variant: dict[str, Any]) -> dict[str, Any]:
        limits = {key: max(1, round(self.budget * variant["train"][key])) for key in ("tokens", "steps")}
        return variant | {"train": variant["train"] | limits}


def compute_fingerprint(mixer: str) -> str:
    """Return a digest of the suite, and of the revisions of every component that the built-in `mixer` runs with."""
    name, *options = mixer.split()
    tree, overrides = read_suite_tree(name), build_overrides(name, [*map(read_override, options)])
    setups = [config.setup for config in resolve_configs(open_spec(tree), overrides)]
    code = [build_code_settings(setup, setup.task.build()) for setup in setups]
    revisions = [{key: value for key, value in settings.items() if key.endswith(REVISION)} for settings in code]
    return hash_json([tree | {"description": None}, list_recipe_overrides(name) or None, revisions])
