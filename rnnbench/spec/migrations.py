"""Migrations for results and specs stored by earlier releases. Per-class changes are in `earlier_options`.

Reports read results through this module and must not import PyTorch, so the functions that need it import it.
"""

from __future__ import annotations

import random
from base64 import b64encode
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rnnbench.errors import InputError
from rnnbench.spec.settings import INIT_FROM, hash_json

if TYPE_CHECKING:
    from rnnbench.data.task import Task
    from rnnbench.parts import Part
    from rnnbench.spec.setup import Setup
    from rnnbench.store.result import Result

UNBOUNDED_WINDOW = 10**9
EARLIER_LENGTH_UNITS = {"associative_recall": "items", "mqar": "key-value pairs", "recall": "key-value pairs"}
"""By task, the `length_unit` of results from releases up to 0.3.0, which did not store one."""


def find_corrections(setup: Setup, task: Task) -> dict[str, int]:
    """Return a setting for each bug fix that affects `setup` although no class's revision records it.

    The settings enter the trial hash, so results from before a fix are not reused.
    """
    train, inner_parts = setup.train, list(setup.model.walk())[1:]
    is_affected = {
        "train.weight_decay.revision": train.weight_decay > 0,
        "train.optimizer.revision": train.optimizer == "muon" and train.steps != 0,
        "train.init_from.revision": train.init_from is not None and train.steps != 0,
        "model.controller.nested_revision": _has_nested_hook(setup.model, task.streams),
        "model.encoder.bonus_revision": bool(task.extra_inputs) and any(map(_may_return_bonus, inner_parts)),
        "model.state_revision": _may_carry_dataclass(setup.model, task.streams),
    }
    return {key: 2 for key, applies in (is_affected | _probe_plugins(setup)).items() if applies}


def _is_cell(part: Part) -> bool:
    from rnnbench.cell import Cell

    return issubclass(part.kind, Cell)


def _overrides_hook(cell: Part, hook: str) -> bool:
    from rnnbench.cell import Cell

    return getattr(cell.kind, hook) is not getattr(Cell, hook)


def _has_nested_hook(model: Part, streams: bool) -> bool:
    """Return whether a cell nested in another cell of `model` has a hook that 0.2.0 did not call."""

    def is_affected(outer: Part, inner: Part) -> bool:
        hooks = ("state_size", "log_prob")
        if outer.sources and any(_overrides_hook(inner, hook) and not _overrides_hook(outer, hook) for hook in hooks):
            return True
        if inner.name == "attention":  # its `start` only delegates, and a window already bounds its history
            return streams and not dict(inner.options)["window"]
        return _overrides_hook(inner, "start") or (streams and _overrides_hook(inner, "carry"))

    cells = filter(_is_cell, model.walk())
    return any(is_affected(outer, inner) for outer in cells for inner in filter(_is_cell, list(outer.walk())[1:]))


def _may_carry_dataclass(model: Part, streams: bool) -> bool:
    return streams and any(b"dataclass" in source for part in model.walk() for source in part.sources.values())


def _may_return_bonus(part: Part) -> bool:
    if part.sources:
        return not _is_cell(part)
    return part.name == "recursive" and dict(part.options)["tree"] == "learned" and dict(part.options)["entropy"] > 0


def _probe_plugins(setup: Setup) -> dict[str, bool]:
    """Build the plug-ins of `setup`, and return whether each fix since 0.3.0 affects them, by its setting's key."""
    import numpy as np
    import torch

    from rnnbench.execution.devices import use_torch_settings
    from rnnbench.spec.optimizer import list_keywords
    from rnnbench.spec.setup import seed_construction

    def sample_generators() -> tuple[float, float, float]:
        return random.random(), np.random.random(), torch.rand((), dtype=torch.float64).item()

    if not setup.list_plugins():
        return {}
    is_affected = {}
    with use_torch_settings(), suppress(Exception):  # the trial reports an exception in a plug-in's code
        seed_construction(0)
        first_samples = sample_generators()
        task = setup.build_task(0)
        is_affected["task.seeding_revision"] = sample_generators() != first_samples
        network = setup.build_network(0, task)
        is_affected["model.seeding_revision"] = sample_generators()[:2] != first_samples[:2]  # 0.3.0 seeded torch's
        if not isinstance(factory := setup.train.optimizer, str):
            optimizer = factory.function(network, **{key: getattr(setup.train, key) for key in list_keywords(factory)})
            is_affected["train.optimizer.modes_revision"] = hasattr(optimizer, "train") and hasattr(optimizer, "eval")
    return is_affected


def migrate_spec(spec: dict[str, Any], setup: Setup, settings: Mapping[str, Any]) -> dict[str, int]:
    """Update the stored `spec` in place, so that weights trained by 0.2.0 reproduce their scores.

    `setup` is the parsed `spec`, and `settings` are the trial's. Return the settings of fixes that no option undoes.
    """
    streams = setup.task.kind.streams
    changes_scores = {
        "model.controller.nested_revision": _has_nested_hook(setup.model, streams),
        "model.state_revision": _may_carry_dataclass(setup.model, streams),
    }
    if missing_fixes := {key: 2 for key, applies in changes_scores.items() if applies and key not in settings}:
        spec["model"] = _disable_nested_hooks(spec["model"], streams)
    return missing_fixes if any(part.sources for part in setup.model.walk()) else {}


def _disable_nested_hooks(model: dict[str, Any], streams: bool, is_nested: bool = False) -> dict[str, Any]:
    model = dict(model)
    for key, value in model.items():
        if isinstance(value, dict) and "name" in value:
            model[key] = _disable_nested_hooks(value, streams, key == "controller")
    if is_nested and model["name"] == "tape":
        return {"jumps": False} | model
    if is_nested and model["name"] == "attention" and streams and not model.get("window"):
        return model | {"window": UNBOUNDED_WINDOW}
    return model


def hash_with_hidden_files(path: Path) -> str:
    """Return the digest that 0.2.0 stored for the data at `path`, which included a directory's hidden files."""
    from rnnbench.spec.identity import hash_path

    if path.is_dir():
        return hash_json({entry.name: hash_with_hidden_files(entry) for entry in path.iterdir()})
    return hash_path(path)


def migrate_result(result: Result, directory: Path, read_result: Callable[[Path], Result]) -> None:
    """Update `result`, read from `directory`, in place. 0.2.0 set `solved` without the baseline, and no `parent`."""
    if "length_unit" not in result.model_fields_set:
        result.length_unit = EARLIER_LENGTH_UNITS.get(result.task, result.length_unit)
    for score in result.scores:
        if score.solved and (value := score.values.get(result.metric.name)) is not None:
            goal = value if score.goal is None else score.goal
            score.solved = result.metric.is_solved(value, goal, score.baseline, score.floor)
    if result.parent is None and INIT_FROM in result.settings:
        source = Path(result.spec["train"]["init_from"])
        # Both trials may have moved together, within one experiment directory or in sibling directories.
        for root in (source.parent, directory.parent, directory.parent.parent / source.parent.name):
            with suppress(InputError, OSError):
                result.parent = result.parent or read_result(root / source.name / "result.json").as_parent()


def is_figure_without_metadata(path: Path) -> bool:
    """Return whether adjacent files identify `path` as a figure of release 0.3.0 or earlier, which lacks metadata."""

    def read_if_file(path: Path) -> bytes:
        return path.read_bytes() if path.is_file() else b""

    directory = path.parent
    if directory.name == "pictures":
        if path.name == "gradients.png" and (directory.parent / "results.csv").is_file():  # no index lists the overlay
            return any(b'"file_digests"' not in file.read_bytes() for file in directory.parent.glob("*/result.json"))
        return f'"{path.name}":'.encode() in read_if_file(directory / "index.json")
    svg = read_if_file(directory / f"{path.stem.partition('-')[0]}.svg")
    is_earlier_svg = bool(svg) and b"generated by rnnbench" not in svg
    return is_earlier_svg and b64encode(svg) in read_if_file(directory.parent / "report.html")
