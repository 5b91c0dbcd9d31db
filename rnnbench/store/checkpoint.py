"""`checkpoint.pt`: tensors and plain values, sufficient to resume training exactly."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import field
from pathlib import Path
from typing import Any
from zipfile import BadZipFile, ZipFile

import torch
from pydantic import ConfigDict
from pydantic.dataclasses import dataclass
from torch import Tensor

from rnnbench.compiler.torch_internals import pytree
from rnnbench.errors import InputError
from rnnbench.execution.memory import is_out_of_memory
from rnnbench.store.files import CHECKPOINT, write_atomically
from rnnbench.store.result import FORMAT, Admission, check_format

RETRAIN_ADVICE = "To retrain it, delete that trial's directory and run its spec."
Weights = dict[str, Tensor | bytes]
"""A `state_dict` in which each entry that is not a tensor is serialized."""


@dataclass(config=ConfigDict(arbitrary_types_allowed=True, extra="forbid"))
class Checkpoint:
    device: str
    threads: int
    compile_from: int | None = None
    compiled: bool = False
    audit_failed: bool = False
    """Whether compiled code has differed from the eager loop. The trial then trains and tests eagerly."""
    vocabulary: int | None = None
    space_digests: dict[str, int] = field(default_factory=dict)
    """`Network.hash_spaces`. Without them, a transfer to another task treats both spaces as changed."""
    step: int = 0
    seconds: float = 0.0
    update_seconds: float = 0.0
    """The part of `seconds` spent in updates, which processed `tokens` time steps, excluding padding."""
    tokens: int = 0
    admissions: list[Admission] = field(default_factory=list)
    newest_error: float = 1.0
    """The adaptive curriculum's running error on its newest lengths, relative to the baseline's."""
    finished: bool = False
    weights: Weights = field(default_factory=dict)
    optimizer: dict[str, Any] = field(default_factory=dict)
    carried: list[Tensor] | None = None
    """The state that the next window starts from, in truncated backpropagation through time."""
    best_weights: Weights = field(default_factory=dict)
    best_step: int = 0
    best_score: float | None = None
    best_loss: float = 0.0
    held: int = 0
    """Consecutive validations that reached the goal."""
    stale: int = 0
    """Validations since the best one."""
    curve: list[tuple[int, float, float]] = field(default_factory=list)
    log_bytes: int = 0
    """The size of `metrics.jsonl` at `step`."""
    before_validation: dict[str, Any] | None = None
    """The previous values of the fields that an unscheduled final validation changed."""
    continued_from: int | None = None
    """The step at which it continued from a trial with fewer `train.steps`."""
    reads_progress: bool | None = None
    """Whether the model has read `Steps.progress`. None if some updates were not observed."""
    format: int = FORMAT

    def save(self, directory: Path) -> None:
        buffer = io.BytesIO()
        torch.save(vars(self), buffer)
        write_atomically(directory / CHECKPOINT, buffer.getvalue())

    @classmethod
    def load(cls, directory: Path) -> "Checkpoint":
        path = directory / CHECKPOINT
        if not path.is_file():
            raise InputError(f"{directory} has no {CHECKPOINT}. {RETRAIN_ADVICE}")
        data = io.BytesIO(path.read_bytes())
        with _raise_as_input_error(f"{path} is truncated or corrupt. {RETRAIN_ADVICE}"), ZipFile(data) as archive:
            if archive.testzip():  # torch.load skips the checksums
                raise BadZipFile
        with _raise_as_input_error(
            f"{path} holds something other than a checkpoint's tensors and plain values. {RETRAIN_ADVICE}"
        ):
            data.seek(0)
            stored = torch.load(data, map_location="cpu", weights_only=True)
            check_format(stored["format"], path)
            if list_unstorable_types(stored):
                raise TypeError
            return cls(**stored)


def list_unstorable_types(tree: Any) -> list[str]:
    """Return the type names of the leaves of `tree` that a checkpoint cannot store."""
    non_tensors = (leaf for leaf in pytree.tree_leaves(tree) if not isinstance(leaf, Tensor))
    return [type(leaf).__name__ for leaf in non_tensors if type(leaf) not in (bool, int, float, str, bytes, type(None))]


@contextmanager
def _raise_as_input_error(message: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a foreign file can fail in any of the readers under torch.load
        if isinstance(error, InputError) or is_out_of_memory(error):
            raise
        raise InputError(message) from None
