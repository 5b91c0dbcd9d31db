"""`train.init_from`: load a parent's weights, except the input and read-out layers that its task determined."""

from contextlib import suppress

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from rnnbench.cell import as_model
from rnnbench.model import Model
from rnnbench.network import Network
from rnnbench.store.checkpoint import Checkpoint
from rnnbench.training.weights import copy_weights, load_weights

EMBEDDING_WEIGHT = "embedding.weight"
READOUT_WEIGHTS = ("readout.weight", "readout.bias")


def _find_input_axes(network: Network) -> dict[str, list[int]]:
    """Return, by name, the model's tensors that depend on its input width, each with the axes that do."""
    wider_shapes = {}
    with suppress(Exception), torch.random.fork_rng(devices=[]):  # a plug-in may accept only some widths
        wider_model = as_model(network.part.build(2 * network.channels))
        for module in list(wider_model.modules()):
            if isinstance(module, Model):
                module.build_for(network.task.extra_inputs)
        tensors = wider_model.state_dict(prefix="model.", keep_vars=True).items()
        wider_shapes = {name: t.shape for name, t in tensors if isinstance(t, Tensor) and not is_lazy(t)}
    input_axes = {}
    for name, shape in network.initial_shapes.items():
        if name in wider_shapes:
            input_axes[name] = [axis for axis, size in enumerate(shape) if size != wider_shapes[name][axis]]
        elif name.startswith("model.") and shape[1:] == (network.channels,):
            input_axes[name] = [1]
    return {name: axes for name, axes in input_axes.items() if axes}


def find_new_weights(network: Network, parent: Checkpoint) -> list[str]:
    """Return the names of the entries of `network` that keep their initial values, and are not loaded from `parent`."""
    stored_shapes = {name: value.shape for name, value in parent.best_weights.items() if isinstance(value, Tensor)}
    shapes = {name: network.initial_shapes[name] for name in network.state_dict() if name in network.initial_shapes}
    mismatched = {name for name, shape in shapes.items() if stored_shapes.get(name, shape) != shape}
    if (EMBEDDING_WEIGHT in shapes) != (EMBEDDING_WEIGHT in stored_shapes):
        mismatched.add(EMBEDDING_WEIGHT)
    if not mismatched and parent.vocabulary in (None, network.hash_vocabulary()):
        return []
    changed = {name for name, digest in network.hash_spaces().items() if parent.space_digests.get(name) != digest}
    new_names = set(READOUT_WEIGHTS) if "targets" in changed or mismatched & set(READOUT_WEIGHTS) else set()
    if "inputs" in changed or EMBEDDING_WEIGHT in mismatched:
        new_names.add(EMBEDDING_WEIGHT)
    # A new embedding of the parent's width can learn to feed the parent's projection.
    has_new_channels = stored_shapes.get(EMBEDDING_WEIGHT, ())[1:] != shapes.get(EMBEDDING_WEIGHT, ())[1:]
    has_new_channels |= "inputs" in changed and not network.embedding
    has_new_channels |= "targets" in changed and network.options.feedback
    for name, axes in _find_input_axes(network).items():
        if name in shapes and len(stored_shapes.get(name, ())) == len(shapes[name]):
            resized_axes = {axis for axis, size in enumerate(shapes[name]) if size != stored_shapes[name][axis]}
            # Any other axis differs because the model does, which `load_weights` reports.
            if resized_axes <= set(axes) and (resized_axes or has_new_channels):
                new_names.add(name)
    if network.options.tied and new_names & {EMBEDDING_WEIGHT, *READOUT_WEIGHTS}:
        new_names |= {EMBEDDING_WEIGHT, *READOUT_WEIGHTS}
    return [name for name in shapes if name in new_names]


def load_parent_weights(network: Network, parent: Checkpoint, source: object, new_names: list[str]) -> None:
    """Load the best weights of `parent`, from the directory `source`, except the entries in `new_names`."""
    weights = dict(parent.best_weights)
    if new_names:
        if not network.embedding:
            weights.pop(EMBEDDING_WEIGHT, None)
        weights |= {name: value for name, value in copy_weights(network).items() if name in new_names}
    load_weights(network, weights, source)
