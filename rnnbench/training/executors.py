"""Choose the executor and the thread count that a trial's options ask for."""

from contextlib import suppress

import torch

from rnnbench.cell import Cell, Stages
from rnnbench.compiler.torch_internals import has_gradient_hook
from rnnbench.execution.attributes import preserve_attributes, snapshot_side_effects
from rnnbench.execution.compiled import CompilingExecutor, NoteCallback, is_cuda_emulated
from rnnbench.execution.devices import set_thread_count
from rnnbench.execution.eager import Executor, find_forward_hook
from rnnbench.network import Network
from rnnbench.spec.schema import Train

MIN_UPDATES, MIN_TOTAL_STEPS = 100, 1000
"""Training amortizes compilation from this many updates, or this many time steps at the longest length."""
MAX_COMPILED_UPDATE_WEIGHTS = 2**18
"""Beyond this weight count, matrix products over all time steps are faster than one compiled pass."""


def should_compile(train: Train) -> bool:
    if train.compile != "auto":
        return train.compile
    step_count = train.estimate_steps()
    return step_count >= MIN_UPDATES or step_count * train.lengths[-1] >= MIN_TOTAL_STEPS


def build_executor(train: Train, compiles: bool | None = None, note: NoteCallback = lambda message: None) -> Executor:
    """Return the executor for `train`. Under `compile: auto`, `compiles` is the choice that a trial has stored."""
    if train.compile is False:
        return Executor()
    always = should_compile(train) if compiles is None or train.compile is True else compiles
    return CompilingExecutor(always, train.threads, note, allows_cuda=train.compile is True)


def set_executor(
    network: Network, train: Train, compiles: bool | None = None, note: NoteCallback = lambda message: None
) -> None:
    """Give `network` its executor, and set PyTorch's thread count. The caller must restore the latter."""
    executor = network.executor = build_executor(train, compiles, note)
    # The compiled loop's results do not depend on its thread count, whereas those of PyTorch's operators do.
    always = isinstance(executor, CompilingExecutor) and executor.always
    has_compiled_cell = any(
        cell.gains_by_compiling and not cell.fused_is_faster(train.batch) for cell in network.list_cells()
    )
    set_thread_count(1 if always and has_compiled_cell else train.threads)


def find_compilable_stages(network: Network, batch_size: int) -> Stages | None:
    """Return the stages of the model of `network`, if one compiled pass can take its updates, and is faster."""
    model, executor, parameters = network.model, network.executor, list(network.parameters())
    # A subclass may change `forward`, so it does not inherit the stages.
    if "get_stages" not in vars(type(model)) or not (isinstance(executor, CompilingExecutor) and executor.always):
        return None
    if is_cuda_emulated():  # the compiled update has only a CPU back end
        return None
    if not all(p.is_cpu and p.layout == torch.strided and p.dtype in (torch.float32, torch.cfloat) for p in parameters):
        return None
    if sum(parameter.numel() for parameter in parameters) > MAX_COMPILED_UPDATE_WEIGHTS or model.samples > 1:
        return None
    if not all(cell.gains_by_compiling and not cell.fused_is_faster(batch_size) for cell in network.list_cells()):
        return None
    stages: Stages | None = model.get_stages()  # type: ignore[operator]
    if (
        not stages
        or network.task.has_node_targets
        or find_forward_hook(network)
        or any(map(has_gradient_hook, parameters))
    ):
        return None
    is_plugin = any(part.sources for part in network.part.walk())
    return None if is_plugin and _may_mutate_at_start(stages.cell) else stages


def _may_mutate_at_start(cell: Cell) -> bool:
    """Return whether starting a sequence may change the attributes of `cell`, which a recorded pass would not see."""
    with suppress(Exception), torch.random.fork_rng(devices=[]), preserve_attributes(cell):
        snapshot = snapshot_side_effects(cell)
        for batch_size, length in ((2, 3), (3, 50)):
            cell.initial_state(batch_size, length, torch.Generator())
            if snapshot_side_effects(cell) != snapshot:
                return True
        return cell.defines("start")
    return True
