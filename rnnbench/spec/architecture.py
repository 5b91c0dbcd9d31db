"""The name under which a model is displayed: `blocks` is named for its mixers."""

from collections.abc import Mapping
from typing import Any

NAME_KEYS = ("model", "model.mixer", "model.mixers", "task")
"""The settings that a label such as `deltanet on parity` shows."""


def list_architecture_names(model: Mapping[str, Any]) -> list[str]:
    """Return the names of the mixers in the resolved `model` section, or the model's name if it has none."""
    mixers = model.get("mixers") or [model.get("mixer")]
    return [mixer["name"] for mixer in mixers if isinstance(mixer, dict)] or [model["name"]]


def format_architecture(model: Mapping[str, Any]) -> str:
    return "+".join(list_architecture_names(model))
