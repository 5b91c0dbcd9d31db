"""Pair a model with a task, train it, and see how its memory scales.

The public names load on first use, so that `rnnbench --help` does not import torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rnnbench.api.public import *  # noqa: F403

_LIGHT_MODULES = {"RNN": "layer.rnn", "Cell": "cell", "Options": "options", "InputError": "errors"}
"""The modules of the names that a user of the layer needs. They load none of the runner, the plots or the CLI."""


def __getattr__(name: str) -> Any:
    # `from rnnbench import registry` calls this before it looks for a submodule.
    from importlib.util import find_spec

    if name == "__version__":
        return import_module("importlib.metadata").version(__name__)
    if (name.startswith("__") and name != "__all__") or find_spec(f"{__name__}.{name}"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_LIGHT_MODULES.get(name, 'api.public')}"), name)
