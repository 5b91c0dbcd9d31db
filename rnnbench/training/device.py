"""Select a trial's device. `auto` depends on the spec and the machine, never on a timing."""

from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from rnnbench.data.streams import stream
from rnnbench.execution.devices import get_worker_device, is_device_available, use_torch_settings
from rnnbench.network import Network
from rnnbench.spec.setup import Setup

MIN_GPU_PARAMETERS = 1_000_000
"""The minimum parameter count at which `auto` selects a GPU."""
PROBE_LENGTHS = (16, 17, 18, 126, 127, 128)
"""Three short and three long lengths, since a task may refuse some."""


def select_device(setup: Setup, worker_index: int = 0, earlier: str | None = None) -> torch.device:
    """Return the device for `setup`. Under `auto`, a resumed trial keeps its `earlier` device type if available."""
    device_type: str = setup.train.device
    if device_type == "auto" and earlier and is_device_available(earlier, worker_index):
        device_type = earlier
    elif device_type == "auto":
        device_type = (
            "cuda"
            if torch.cuda.device_count() and _benefits_from_gpu(setup) and is_device_available("cuda", worker_index)
            else "cpu"
        )
    return get_worker_device(device_type, worker_index)


def _benefits_from_gpu(setup: Setup) -> bool:
    with use_torch_settings():
        network = setup.build_network()
        lengths = [length for length in PROBE_LENGTHS if not network.task.refusal(length)] or setup.train.lengths[:1]
        if network.count_parameters() < MIN_GPU_PARAMETERS:
            return False
        counts = sorted(_count_steps_and_calls(network, length) for length in lengths)
    (min_steps, min_calls), (steps, calls) = counts[0], counts[-1]
    # A loop over time steps makes at least one more torch call for each additional step.
    return calls - min_calls < steps - min_steps


class _CallCounter(TorchFunctionMode):
    count = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += 1
        return func(*args, **kwargs or {})


def _count_steps_and_calls(network: Network, length: int) -> tuple[int, int]:
    steps = network.build_steps(network.task.draw(2, length, stream("probe", length)), stream("probe"))[0]
    counter = _CallCounter()
    with counter:
        network.model(steps)
    return steps.x.shape[1], counter.count
