"""Write TensorBoard event files, without PyTorch and without a background thread."""

import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from uuid import uuid4

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter


def build_event_file_name(suffix: str = "") -> str:
    """Return a name that sorts after the earlier ones, which is the order in which TensorBoard reads them."""
    return f"events.out.tfevents.{time.time():.6f}.{suffix or uuid4().hex[:8]}"


class EventFile:
    """A synchronous `SummaryWriter`. TensorBoard discards the older events of the run from `first_step` on."""

    def __init__(self, path: Path, first_step: int = 0) -> None:
        file = path.open("wb")
        self._records = RecordWriter(file)
        self.flush, self.close = file.flush, file.close
        self.write_event(file_version="brain.Event:2")
        self.write_event(step=first_step, session_log=SessionLog(status=SessionLog.START))

    def write_event(self, **fields: Any) -> None:
        self._records.write(Event(wall_time=time.time(), **fields).SerializeToString())

    def add_scalars(self, values: Mapping[str, float], step: int) -> None:
        scalars = [Summary.Value(tag=tag, simple_value=value) for tag, value in values.items()]
        self.write_event(summary=Summary(value=scalars), step=step)

    def add_image(self, tag: str, png: bytes) -> None:
        width, height = int.from_bytes(png[16:20]), int.from_bytes(png[20:24])  # in the IHDR chunk
        image = Summary.Image(width=width, height=height, colorspace=4, encoded_image_string=png)
        self.write_event(summary=Summary(value=[Summary.Value(tag=tag, image=image)]), step=0)

    def add_hparams(self, values: Mapping[str, str | float], group_name: str) -> None:
        """Make this run a session of the HParams table. Sessions with equal `group_name` share a row.

        PyTorch's `add_hparams` also writes a schema, with which TensorBoard would show only one experiment's columns.
        """
        from tensorboard.plugins.hparams.summary_v2 import hparams_pb  # a trial does not need it

        self.write_event(summary=hparams_pb(values, trial_id=group_name), step=0)
