"""Resolve a spec's grid into configurations, and validate each against its task and this machine."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from rnnbench.errors import InputError, Refused, TooLarge
from rnnbench.execution.devices import is_device_available, use_torch_settings
from rnnbench.execution.memory import MIN_WEIGHT_COPIES, get_memory_limit, is_out_of_memory
from rnnbench.formatting import format_bytes
from rnnbench.network import Network
from rnnbench.origins import Origin
from rnnbench.spec.assignments import apply_assignments
from rnnbench.spec.budget import find_inherited_size_error
from rnnbench.spec.grid import GridPoint, Override, expand_grid
from rnnbench.spec.lengths import MAX_LENGTH
from rnnbench.spec.messages import make_spec_error
from rnnbench.spec.resolve import Resolver
from rnnbench.spec.setup import Setup
from rnnbench.spec.source import Source
from rnnbench.training.memory_estimate import estimate_memory


@dataclass(frozen=True)
class ResolvedConfig:
    """A configuration with its grid point, which maps each error to a line of the spec."""

    setup: Setup
    point: GridPoint
    origin: Origin

    def build_error(self, key: str, message: str) -> InputError:
        return make_spec_error(apply_assignments(self.point.assignments), key.split("."), message, self.origin)

    @contextmanager
    def attribute_errors_to(self, key: str) -> Iterator[None]:
        try:
            yield
        except (InputError, OSError) as error:
            raise self.build_error(key, str(error)) from None

    def build_network(self, copies: int = 1) -> Network:
        """Return the network. Raise `InputError` if an option is invalid, or `copies` of the weights exceed memory."""
        setup, train, task = self.setup, self.setup.train, self.setup.task.build()
        task_name, metric = setup.task.name, task.metric
        if task.streams and len(train.lengths) > 1:
            raise self.build_error("train.lengths", f"{task_name} needs one window length, got {len(train.lengths)}.")
        for key, goal in (("eval.solved", setup.eval.solved), ("train.validate.goal", train.validation.goal)):
            if goal is not None and metric.perfect is not None and not metric.reaches_score(metric.perfect, goal):
                raise self.build_error(key, f"the optimal {metric.name} is {metric.perfect:g}. Write 95% as 0.95.")
        lengths = {"train": train.lengths, "train.validate": train.validation.lengths, "eval": setup.eval.lengths}
        for section, section_lengths in lengths.items():
            for length in section_lengths or ():
                if reason := task.refusal(length):
                    raise self.build_error(f"{section}.lengths", f"{task_name} cannot have length {length}: {reason}.")
        if reason := find_inherited_size_error(setup.model):
            raise self.build_error("model.hidden", reason)
        try:
            return setup.build_network(task=task, copies=copies)
        except Refused as error:
            message = f"{setup.model.name} cannot do {task_name}: {error}."
            raise Refused(str(self.build_error("model", message))) from None
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            limit = format_bytes(get_memory_limit())
            message = f"its weights need more memory than this machine's {limit}. Reduce its size."
            raise self.build_error("model", message) from None

    def estimate_footprint(self, network: Network, training: bool) -> float | None:
        """Return a lower bound on memory, in bytes. Return None for a plug-in, which could crash this process."""
        if self.setup.collect_sources():
            return None
        try:
            with use_torch_settings():
                return estimate_memory(network, self.setup, training)
        except TooLarge as error:
            raise self.build_error(error.key, str(error)) from None

    def validate_environment(self, local: bool = True) -> None:
        """Raise `InputError` if two plug-in files share a name or, if `local`, `train.device` is unavailable."""
        device, sources = self.setup.train.device, self.setup.collect_sources()
        if local and not is_device_available(device):
            raise self.build_error("train.device", f"this machine has no usable {device} device. Use 'auto' or 'cpu'.")
        for plugin in self.setup.list_plugins():
            for name, source in plugin.sources.items():
                if sources[name] != source:
                    raise self.build_error("model", f"two different plug-in files are named {name}. Rename one.")


def resolve_configs(
    source: Source, overrides: Sequence[Override], widths: Mapping[Path, int] | None = None
) -> list[ResolvedConfig]:
    """Return a configuration for each grid point. `widths` gives the dimensions of missing word vector files."""
    resolver = Resolver(source.origin, widths)
    with use_torch_settings():
        grid = expand_grid(source.tree, source.origin, overrides)
        configs = [ResolvedConfig(resolver.resolve(point.assignments), point, source.origin) for point in grid]
    resolver.reject_unused_options()
    max_length = max(config.setup.train.lengths[-1] for config in configs)
    return [config if config.setup.eval.lengths else _add_eval_lengths(config, max_length) for config in configs]


def _add_eval_lengths(config: ResolvedConfig, max_train_length: int) -> ResolvedConfig:
    """Return `config` with `eval.lengths` at those of 1, 2, 4 and 8 times `max_train_length` that the task accepts."""
    setup, task = config.setup, config.setup.task.build()
    multiples = (factor * max_train_length for factor in (1, 2, 4, 8))
    lengths = tuple(length for length in multiples if length <= MAX_LENGTH and not task.refusal(length))
    options = setup.eval.model_copy(update={"lengths": lengths or setup.train.lengths[-1:]})
    return replace(config, setup=replace(setup, eval=options))


def iter_runnable_configs(
    configs: Sequence[ResolvedConfig], skip_reasons: list[str], local: bool = True
) -> Iterator[tuple[ResolvedConfig, Network]]:
    """Yield each configuration whose model supports its task, with its network. Append the others to `skip_reasons`."""
    has_runnable = False
    for config in configs:
        try:
            with use_torch_settings():
                network = config.build_network(MIN_WEIGHT_COPIES if local else 1)
        except Refused as reason:
            if str(reason) not in skip_reasons:
                skip_reasons.append(str(reason))
        else:
            has_runnable = True
            yield config, network
    if not has_runnable:
        raise InputError("\n".join(skip_reasons) + " Choose another model or task.")
