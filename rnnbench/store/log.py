"""A trial's training log: `metrics.jsonl`, and a subsample in TensorBoard event files."""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import yaml
from tensorboard.plugins.text.summary_v2 import text_pb

from rnnbench.store.events import EventFile, build_event_file_name
from rnnbench.store.files import METRICS
from rnnbench.store.result import TrialPlan

if TYPE_CHECKING:
    from torch.utils.tensorboard import SummaryWriter

PLOT_EVERY = 10
MAX_FULLY_LOGGED_STEP = 10_000


def is_logged(step: int) -> bool:
    """Return whether `step` is logged: up to `MAX_FULLY_LOGGED_STEP`, or with at most 3 significant digits."""
    return step <= MAX_FULLY_LOGGED_STEP or not any(map(int, str(step)[3:]))


def open_summary_writer(directory: Path) -> "SummaryWriter":
    """Return a TensorBoard writer for plots, after removing the event files and embeddings in `directory`."""
    from torch.utils.tensorboard import SummaryWriter

    for path in directory.glob("events.out.tfevents.*"):
        path.unlink()
    (directory / "projector_config.pbtxt").unlink(missing_ok=True)
    # `add_embedding` prints a warning if its directory exists.
    for tensors in list(directory.glob("00000/*/tensors.tsv")):
        tensors.unlink()
        tensors.with_name("metadata.tsv").unlink(missing_ok=True)
        with suppress(OSError):
            tensors.parent.rmdir()
    return SummaryWriter(str(directory), purge_step=0)


class Log:
    def __init__(self, directory: Path, plan: TrialPlan, resumed_step: int | None, checkpointed_bytes: int) -> None:
        """Truncate the log to `checkpointed_bytes`, since the steps after `resumed_step` will be logged again."""
        self._file = (directory / METRICS).open("a+b")
        self.has_gap = self._file.tell() < checkpointed_bytes
        if self.has_gap:  # its last line may be incomplete
            checkpointed_bytes = (directory / METRICS).read_bytes().rfind(b"\n") + 1
        self._file.truncate(checkpointed_bytes)
        self._file.seek(0, 2)
        self._events = EventFile(directory / build_event_file_name(), 0 if resumed_step is None else resumed_step + 1)
        if resumed_step is None:
            spec = yaml.safe_dump(plan.spec, sort_keys=False, allow_unicode=True)
            block = "".join(f"    {line}\n" for line in spec.splitlines())
            self._events.write_event(summary=text_pb("spec/text_summary", block), step=0)

    def write(self, step: int, values: dict[str, float], plot: bool = True) -> None:
        self._file.write(json.dumps({"step": step} | values).encode() + b"\n")
        if plot:
            self._events.add_scalars(values, step)
            self._events.flush()

    def copy_from(self, directory: Path, last_validation: int) -> None:
        """Append the log of the trial in `directory`, without validations after step `last_validation`."""
        with suppress(FileNotFoundError, json.JSONDecodeError), (directory / METRICS).open("rb") as lines:
            for values in map(json.loads, lines):
                step, validation = values.pop("step"), "validate/loss" in values
                if not validation or step <= last_validation:
                    self.write(step, values, validation or step == 1 or step % PLOT_EVERY == 0)

    def flush(self) -> int:
        """Sync the log to disk, and return its size in bytes."""
        self._events.flush()
        self._file.flush()
        os.fsync(self._file.fileno())  # the lines must be durable before a checkpoint refers to them
        return self._file.tell()

    def close(self) -> None:
        with self._file:
            self._events.close()
