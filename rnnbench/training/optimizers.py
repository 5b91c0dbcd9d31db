"""The optimisers. All their arithmetic is PyTorch's, except Muon's."""

import math
from typing import Any

import torch
from torch import Tensor, optim
from torch.optim.adam import adam
from torch.optim.rmsprop import rmsprop
from torch.optim.sgd import sgd

from rnnbench.errors import InputError
from rnnbench.network import Network
from rnnbench.plugins.loading import Function
from rnnbench.spec.optimizer import list_keywords
from rnnbench.spec.schema import Train
from rnnbench.training.parameter_groups import Group, build_parameter_groups, find_hidden_matrices, find_weight_matrices

EPS = 1e-8
NEWTON_SCHULZ_COEFFICIENTS, NEWTON_SCHULZ_STEPS, MIN_NORM = (3.4445, -4.7750, 2.0315), 5, 1e-7
"""The defaults of `torch.optim.Muon`."""


def orthogonalize_matrices(matrices: Tensor) -> Tensor:
    """Move the singular values of each matrix in (..., rows, columns) towards 1 by Newton-Schulz iteration.

    The iteration runs in the dtype of `matrices`. `torch.optim.Muon` casts to bfloat16, which many CPUs only emulate.
    """
    if matrices.shape[-2] > matrices.shape[-1]:  # the Gram matrix of the shorter side is the smaller
        return orthogonalize_matrices(matrices.mT).mT
    a, b, c = NEWTON_SCHULZ_COEFFICIENTS
    x: Tensor = matrices / torch.linalg.matrix_norm(matrices, keepdim=True).clamp(min=MIN_NORM)
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = x @ x.mT
        x = a * x + (b * gram + c * gram @ gram) @ x
    return x


class FunctionalOptimizer:
    """Adam, AdamW, RMSprop or SGD through `torch.optim`'s functions, or Muon, with the `state_dict` of its classes.

    The classes import `torch._dynamo`, which takes most of a second, and wrap each step in more Python than it needs.
    """

    def __init__(self, name: str, groups: list[Group], train: Train) -> None:
        self.name, self.param_groups, self.train = name, groups, train
        self.parameters: list[Tensor] = [parameter for group in groups for parameter in group["params"]]
        self.is_real = all(parameter.is_floating_point() for parameter in self.parameters)
        self.fused = self.is_real and name.startswith("adam")  # that kernel takes no complex numbers
        self.state: dict[int, dict[str, Any]] = {}
        """By the parameter's index across all groups. An entry is created at the parameter's first gradient."""

    def _create_state(self, parameter: Tensor) -> dict[str, Any]:
        if self.name == "sgd":
            return {"momentum_buffer": None}
        if self.name == "muon":
            return {"momentum_buffer": torch.zeros_like(parameter)}
        moments = ["exp_avg", "exp_avg_sq"]
        if self.name == "rmsprop":
            moments = ["square_avg", "momentum_buffer"] if self.train.momentum else ["square_avg"]
        step = torch.zeros((), dtype=torch.float32, device=parameter.device if self.fused else "cpu")
        return {"step": step} | {name: torch.zeros_like(parameter) for name in moments}

    @torch.no_grad()
    def step(self) -> None:
        first_index = 0
        for group in self.param_groups:
            params, grads, states = [], [], []
            for index, parameter in enumerate(group["params"], first_index):
                if (grad := parameter.grad) is not None:
                    if index not in self.state:
                        self.state[index] = self._create_state(parameter)
                    params.append(parameter)
                    grads.append(grad)
                    states.append(self.state[index])
            first_index += len(group["params"])
            if params:
                self._update_group(group, params, grads, states)

    def _update_group(
        self, group: Group, params: list[Tensor], grads: list[Tensor], states: list[dict[str, Any]]
    ) -> None:
        def list_state(name: str) -> list[Any]:
            return [state[name] for state in states] if name in states[0] else []

        momentum, smoothing = self.train.momentum, self.train.smoothing
        if self.name == "muon":
            for parameter, grad, buffer in zip(params, grads, list_state("momentum_buffer"), strict=True):
                nesterov_update = grad.lerp(buffer.lerp_(grad, 1 - momentum), momentum)
                scale = 0.2 * math.sqrt(max(parameter.shape[-2:]))  # `adjust_lr_fn="match_rms_adamw"` in PyTorch
                parameter.mul_(1 - group["lr"] * group["weight_decay"])
                parameter.sub_(orthogonalize_matrices(nesterov_update), alpha=group["lr"] * scale)
            return
        options = {"lr": group["lr"], "weight_decay": group["weight_decay"], "maximize": False}
        if self.name == "sgd":
            buffers, sparse = list_state("momentum_buffer"), any(grad.is_sparse for grad in grads)
            sgd(params, grads, buffers, sparse, momentum=momentum, dampening=0, nesterov=False, **options)
            for state, buffer in zip(states, buffers, strict=False):
                state["momentum_buffer"] = buffer
            return
        options |= {"eps": EPS, "has_complex": not self.is_real}
        if self.name == "rmsprop":
            options |= {"alpha": smoothing, "momentum": momentum, "centered": False}
            rmsprop(
                params,
                grads,
                list_state("square_avg"),
                [],
                list_state("momentum_buffer"),
                list_state("step"),
                **options,
            )
        else:
            options |= {"beta1": momentum, "beta2": smoothing, "decoupled_weight_decay": self.name == "adamw"}
            options |= {"amsgrad": False, "fused": self.fused}
            adam(params, grads, list_state("exp_avg"), list_state("exp_avg_sq"), [], list_state("step"), **options)

    def state_dict(self) -> dict[str, Any]:
        indices = iter(range(len(self.parameters)))
        groups = [group | {"params": [next(indices) for _ in group["params"]]} for group in self.param_groups]
        return {"state": self.state, "param_groups": groups}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        for index, state in state_dict["state"].items():
            device = self.parameters[index].device
            if index in self.state:  # its tensors may be views of flat buffers
                for name, value in state.items():
                    self.state[index][name].copy_(value)
                continue
            self.state[index] = {
                name: value if value is None or (name == "step" and not self.fused) else value.to(device)
                for name, value in state.items()
            }


class MuonWithAdamW:
    """Muon for hidden matrices, scaled to the size of AdamW's updates so that one learning rate serves both."""

    def __init__(self, network: Network, train: Train) -> None:
        groups, matrices = build_parameter_groups(network, train), find_hidden_matrices(network)
        if not find_weight_matrices(network):
            raise InputError("train.optimizer=muon is for hidden weight matrices, and this model has none. Use adamw.")

        def select_groups(for_muon: bool) -> list[Group]:
            subsets = [
                group | {"params": [p for p in group["params"] if (p in matrices) == for_muon]} for group in groups
            ]
            return [group for group in subsets if group["params"]]

        self.parts = {
            name: FunctionalOptimizer(name, select_groups(name == "muon"), train) for name in ("muon", "adamw")
        }

    @property
    def param_groups(self) -> list[Group]:
        return [group for part in self.parts.values() for group in part.param_groups]

    def step(self) -> None:
        for part in self.parts.values():
            part.step()

    def state_dict(self) -> dict[str, Any]:
        return {name: part.state_dict() for name, part in self.parts.items()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        for name, part in self.parts.items():
            part.load_state_dict(state_dict[name])


def make_optimizer(network: Network, train: Train) -> optim.Optimizer | FunctionalOptimizer | MuonWithAdamW:
    if isinstance(choice := train.optimizer, Function):
        optimizer = choice.function(network, **{key: getattr(train, key) for key in list_keywords(choice)})
        if not isinstance(optimizer, optim.Optimizer) or not all("lr" in group for group in optimizer.param_groups):
            raise InputError(
                f"{choice.name} must return a torch.optim.Optimizer with an lr, not a {type(optimizer).__name__}."
            )
        return optimizer
    if train.optimizer == "muon":
        return MuonWithAdamW(network, train)
    return FunctionalOptimizer(choice, build_parameter_groups(network, train), train)
