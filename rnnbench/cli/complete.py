"""Shell completion for each argument. This module does not import torch, so that completion is fast."""

from glob import escape, glob
from pathlib import Path

from rnnbench.plugins import registry


def list_experiments() -> list[str]:
    return list(registry.list_experiments())


def list_models() -> list[str]:
    return list(registry.MODELS)


def list_tasks() -> list[str]:
    return list(registry.TASKS)


def list_parts() -> list[str]:
    return [*registry.MODELS, *registry.TASKS]


def list_names() -> list[str]:
    return list(dict.fromkeys([*list_parts(), *list_experiments(), "spec", "model", "train", "eval"]))


def list_specs(incomplete: str) -> list[str]:
    """Return the bundled experiments and files that start with `incomplete`. Any match disables shell completion."""
    bundled = [name for name in list_experiments() if name.startswith(incomplete)]
    paths = glob(f"{escape(incomplete)}*") if bundled else []  # noqa: PTH207 - pathlib would drop a leading ./
    return bundled + sorted(path for path in paths if Path(path).suffix in (".yaml", ".yml") or Path(path).is_dir())


def list_override_keys() -> list[str]:
    """Return the keys that every spec has, and the size options that most models have."""
    from rnnbench.spec.schema import Eval, Train

    keys = ["model", "task", "seeds", *(f"model.{key}" for key in ("hidden", "layers", "slots", "width", "controller"))]
    return [*keys, *Train.dotted_fields("train."), *Eval.dotted_fields("eval.")]
