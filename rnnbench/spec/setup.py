"""A configuration: one point of a spec's grid, validated and with every default filled in."""

from dataclasses import dataclass, replace
from typing import Any

import torch

from rnnbench.data.streams import seed_global_generators
from rnnbench.data.task import Task
from rnnbench.execution.memory import MemoryLimit, get_memory_limit
from rnnbench.network import Network
from rnnbench.network_options import NetworkOptions
from rnnbench.parts import Part
from rnnbench.plugins.loading import Function
from rnnbench.spec.schema import Eval, Experiment, Train

BUDGETS = ("parameters", "state_bytes")
"""The keys that determine `hidden`, which replaces them in a resolved spec."""


def seed_construction(seed: int) -> None:
    """Seed the global generators for the constructor of a task or a model."""
    seed_global_generators(torch.device("cpu"), seed, "weights")


@dataclass(frozen=True)
class Setup:
    model: Part
    network_options: NetworkOptions
    task: Part
    train: Train
    eval: Eval
    experiment: Experiment
    tunes_lr: bool = False
    """Whether the spec says `lr: tune`. `train.lr` is then a placeholder, for what is built before the search."""

    def build_task(self, seed: int) -> Task:
        """Build the task of the trial with this `seed`. Its constructor may draw from the global generators."""
        seed_construction(seed)
        task: Task = self.task.build()
        return task

    def build_network(self, seed: int = 0, task: Task | None = None, copies: int = 1) -> Network:
        """Return a network on the CPU whose initial weights depend only on `seed`.

        Raise MemoryError as soon as `copies` copies of its weights would exceed the memory limit.
        """
        task = task or self.build_task(seed)
        seed_construction(seed)
        with MemoryLimit(get_memory_limit() / copies):
            network = Network(self.model, task, self.network_options)
        network.initialize_lazy_modules(self.train.lengths[0])
        return network

    def list_resized_configs(self) -> list[tuple[str, int, "Setup"]]:
        """Return the option key, the slot count and the resized configuration for each of `eval.slots`, ascending."""
        if (option := self.model.slot_option()) is None:
            return []
        return [
            (f"model.{option}", slots, replace(self, model=self.model.changed(**{option: slots})))
            for slots in self.eval.slots or ()
        ]

    def dump_spec(self, mode: str = "json", exclude_defaults: bool = False) -> dict[str, Any]:
        """Return the spec sections that reproduce this configuration. The parameters are those of `model_dump`."""
        dump_options: dict[str, Any] = {"mode": mode, "exclude_defaults": exclude_defaults}
        model = self.model.write(**dump_options)
        network_options = self.network_options.model_dump(exclude=set(BUDGETS), **dump_options)
        return {
            "model": model | {key: value for key, value in network_options.items() if key not in model},
            "task": self.task.write(**dump_options),
            "train": self.train.model_dump(by_alias=True, **dump_options),
            "eval": self.eval.model_dump(**dump_options),
        }

    def collect_sources(self) -> dict[str, bytes]:
        """Return the contents of the plug-ins' files, by relative path."""
        return {name: data for plugin in self.list_plugins() for name, data in plugin.sources.items()}

    def list_plugins(self) -> list[Part | Function]:
        functions = [value for _, value in self.train if isinstance(value, Function)]
        return [*(part for part in self.list_parts() if part.sources), *functions]

    def list_parts(self) -> list[Part]:
        return [*self.model.walk(), *self.task.walk()]
