"""Group parameters by learning rate and weight decay, and select those that Muon updates."""

import operator
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import nn

from rnnbench.data.spaces import Symbols
from rnnbench.errors import InputError
from rnnbench.network import Network
from rnnbench.spec.optimizer import ParameterGroup
from rnnbench.spec.schema import Train

Group = dict[str, Any]
MAX_LISTED_NAMES = 30


def has_weight_decay(module: nn.Module, name: str, parameter: nn.Parameter) -> bool:
    """Return whether `parameter` is a weight matrix: not a bias, a norm, a vector, or marked `_no_weight_decay`."""
    is_norm = isinstance(module, nn.LayerNorm | nn.RMSNorm)  # the only ones whose weights may have several dimensions
    is_bias = "bias" in name.split("_")
    return parameter.dim() > 1 and not (is_norm or is_bias or getattr(parameter, "_no_weight_decay", False))


def _find_decay_exempt(network: nn.Module) -> set[nn.Parameter]:
    return {
        parameter
        for module in network.modules()
        for name, parameter in module.named_parameters(recurse=False)
        if not has_weight_decay(module, name, parameter)
    }


def find_weight_matrices(network: Network) -> set[nn.Parameter]:
    """Return the model's real matrices and (heads, rows, columns) stacks of matrices.

    Embedding tables, convolution kernels, vectors and parameters marked `_no_muon` are excluded.
    """
    excluded = _find_decay_exempt(network)
    for module in network.modules():
        if isinstance(module, nn.Embedding | nn.EmbeddingBag | nn.Conv1d | nn.ConvTranspose1d):
            excluded.update(module.parameters())
    return {
        parameter
        for parameter in set(network.model.parameters()) - excluded
        if parameter.dim() in (2, 3) and min(parameter.shape[-2:]) > 1 and parameter.is_floating_point()
        if not getattr(parameter, "_no_muon", False)
    }


def _find_one_hot_projections(network: Network) -> set[nn.Parameter]:
    """Return the parameters that multiply one-hot input symbols, and so are embedding tables.

    They are those with exactly one dimension that changes when the model is built for twice as many input channels.
    """
    symbols = network.task.inputs
    if network.embedding or not isinstance(symbols, Symbols):
        return set()
    options = network.options.model_copy(update={"embedding": symbols.size + network.channels})
    try:
        with torch.random.fork_rng(devices=[]):
            wider_parameters = dict(Network(network.part, network.task, options).model.named_parameters())
    except Exception:  # a plug-in may accept only one input width, which then identifies its projections
        return {parameter for parameter in network.model.parameters() if parameter.shape.count(network.channels) == 1}
    return {
        parameter
        for name, parameter in network.model.named_parameters()
        if sum(map(operator.ne, parameter.shape, wider_parameters.get(name, parameter).shape)) == 1
    }


def find_hidden_matrices(network: Network) -> set[nn.Parameter]:
    """Return the parameters that Muon updates: the weight matrices, without the projections of one-hot inputs."""
    return find_weight_matrices(network) - _find_one_hot_projections(network)


def _match_groups(network: nn.Module, groups: tuple[ParameterGroup, ...]) -> dict[nn.Parameter, ParameterGroup]:
    """Return, for each matched parameter, the first of `groups` whose pattern matches one of its names."""
    parameters = dict(network.named_parameters(remove_duplicate=False))
    assignments: dict[nn.Parameter, ParameterGroup] = {}
    for group in groups:
        matches = {parameter for name, parameter in parameters.items() if fnmatchcase(name, group.match)}
        if not matches:
            names = ", ".join(list(parameters)[:MAX_LISTED_NAMES])
            names += " and more" if len(parameters) > MAX_LISTED_NAMES else ""
            raise InputError(f"'{group.match}' matches no parameter. * is a wildcard. The names are: {names}.")
        if matches <= assignments.keys():
            raise InputError(f"'{group.match}' matches only parameters of an earlier group. List this group first.")
        assignments = dict.fromkeys(matches, group) | assignments
    return assignments


def build_parameter_groups(network: nn.Module, train: Train) -> list[Group]:
    """Return the optimiser's groups, with unmatched parameters first. Checkpoints index parameters in this order."""
    matched, exempt = _match_groups(network, train.parameter_groups), _find_decay_exempt(network)
    default_lr = float(train.lr)
    members: dict[tuple[float, float], list[nn.Parameter]] = {
        (default_lr, train.weight_decay): [],
        (default_lr, 0.0): [],
    }
    for parameter in network.parameters():
        lr, weight_decay = default_lr, 0.0 if parameter in exempt else train.weight_decay
        if group := matched.get(parameter):
            lr = lr if group.lr is None else group.lr
            weight_decay = weight_decay if group.weight_decay is None else group.weight_decay
        members.setdefault((lr, weight_decay), []).append(parameter)
    return [
        {"params": parameters, "lr": lr, "weight_decay": decay}
        for (lr, decay), parameters in members.items()
        if parameters
    ]
