"""Convert a network's `state_dict` to the checkpoint format, and load it from that format.

A dense parameter or buffer that has its shape from construction is stored as a tensor, and loads only into a network
with that shape. Every other entry is serialized: extra state, sparse tensors, and buffers that the model creates or
resizes as it runs.
"""

import io
import pickle
import sys
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rnnbench.errors import InputError
from rnnbench.network import Network
from rnnbench.plugins.user_code import MODULE_PREFIX
from rnnbench.store.checkpoint import Weights

NUMPY_GLOBALS: list[Any] = [
    np.ndarray,
    np.dtype,
    np.empty(0).__reduce__()[0],  # the functions that pickle rebuilds an array and a scalar with
    np.float64().__reduce__()[0],
    *{type(np.dtype(code)) for code in np.typecodes["All"] if code not in "OV"},
]


def copy_weights(network: Network) -> Weights:
    """Return a CPU copy of the `state_dict`. Raises InputError if `load_weights` could not restore it."""
    state_dict, weights = network.state_dict(keep_vars=True), Weights()
    for name, value in state_dict.items():
        shape = network.initial_shapes.get(name)
        if isinstance(value, nn.Parameter) and shape is None:
            if not any(value is state_dict.get(initial_name) for initial_name in network.initial_shapes):
                raise InputError(
                    f"{network.part.name} creates the parameter {name} at run time, so the optimiser and the parameter "
                    "count would omit it. Create it in __init__, or use a lazy module such as nn.LazyLinear."
                )
        elif isinstance(value, Tensor) and value.layout == torch.strided and value.shape == shape:
            weights[name] = value.detach().to("cpu", copy=True)
        else:
            weights[name] = _serialize(network, name, value.detach() if isinstance(value, Tensor) else value)
    return weights


def find_changed_weights(previous: Weights, current: Weights) -> Weights:
    """Return the entries of `previous` that differ in `current`."""

    def is_equal(first: object, second: object) -> bool:
        if isinstance(first, Tensor) and isinstance(second, Tensor):
            return torch.equal(first, second)
        return isinstance(first, bytes) and isinstance(second, bytes) and first == second

    return {name: value for name, value in previous.items() if not is_equal(value, current.get(name))}


def load_weights(network: Network, weights: Weights, source: object) -> Network:
    """Load `weights` into `network`, whose parameters keep their identity. `source` names them in an error message."""
    current_entries, state_dict = network.state_dict(keep_vars=True), {}
    buffer_names = {name for name, _ in network.named_buffers(remove_duplicate=False) if name in current_entries}
    for name, stored in weights.items():
        value = state_dict[name] = _deserialize(network, name, stored) if isinstance(stored, bytes) else stored
        if isinstance(value, Tensor) and (name in buffer_names or name not in current_entries):
            was_resized = name in buffer_names and current_entries[name].shape != network.initial_shapes.get(name)
            # A sparse buffer is always serialized, so its shape is still the one from construction.
            fits = value.layout == torch.strided or value.shape == network.initial_shapes.get(name, value.shape)
            if fits and (isinstance(stored, bytes) or was_resized):
                _replace_buffer(network, name, value)
    current_entries = network.state_dict(keep_vars=True)
    # An entry that this network created as it ran, such as a second name for a parameter, need not be stored.
    for name in [*(name for name in current_entries if name in network.initial_shapes), *state_dict]:
        stored_shape, expected_shape = (_describe_shape(entries, name) for entries in (state_dict, current_entries))
        is_resizable = isinstance(weights.get(name), bytes) and name not in network.initial_shapes
        if stored_shape != expected_shape and not (is_resizable and name in current_entries):
            raise InputError(
                f"the weights of {source} do not fit this model and task: {name} is {stored_shape} in the checkpoint "
                f"and {expected_shape} in the network. Change only options that no weight depends on."
            )
    network.load_state_dict(state_dict, strict=False)
    return network


def _describe_shape(entries: dict[str, Any], name: str) -> str:
    if name not in entries:
        return "absent"
    return str(tuple(entries[name].shape)) if isinstance(entries[name], Tensor) else "not a tensor"


def _replace_buffer(network: Network, name: str, value: Tensor) -> None:
    module_name, _, attribute = name.rpartition(".")
    with suppress(AttributeError, KeyError):  # no such module, or the attribute is no buffer: reported as a mismatch
        network.get_submodule(module_name).register_buffer(attribute, value.to(network.device, copy=True))


def _serialize(network: Network, name: str, value: Any) -> bytes:
    try:
        torch.save(value, buffer := io.BytesIO())
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise _make_unstorable_error(name, str(error)) from None
    _deserialize(network, name, buffer.getvalue())  # fail at the first checkpoint, not after training
    return buffer.getvalue()


def _deserialize(network: Network, name: str, data: bytes) -> Any:
    """Load with `weights_only`, allowing also NumPy values and the classes that the model's plug-in files define."""
    module_names = {cls.__module__ for module in network.modules() for cls in type(module).__mro__}
    plugin_classes = {
        value.__qualname__: value
        for module_name in module_names
        if module_name.startswith(MODULE_PREFIX)
        for value in vars(sys.modules[module_name]).values()
        if isinstance(value, type) and value.__module__ == module_name
    }
    global_names: list[str] = []
    try:
        global_names = torch.serialization.get_unsafe_globals_in_checkpoint(io.BytesIO(data))
        # A plug-in's module name depends on its path, which changes when a trial is moved.
        allowed_classes = [
            (plugin_classes[class_name], global_name)
            for global_name in global_names
            if global_name.startswith(MODULE_PREFIX) and (class_name := global_name.partition(".")[2]) in plugin_classes
        ]
        with torch.serialization.safe_globals([*NUMPY_GLOBALS, *allowed_classes]):
            return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError):
        raise _make_unstorable_error(name, f"it holds {', '.join(sorted(global_names)) or 'unreadable data'}") from None


def _make_unstorable_error(name: str, reason: str) -> InputError:
    return InputError(
        f"the state_dict entry {name} cannot be loaded without running arbitrary code: {reason}. Use tensors, NumPy "
        "arrays, numbers, text, lists, tuples, sets, dicts, or a dataclass of the model's own file."
    )
