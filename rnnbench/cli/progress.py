"""Progress of the running trials: live bars in a terminal, and periodic log lines otherwise."""

from collections.abc import Sequence
from datetime import timedelta
from time import monotonic
from typing import Any, Self

from rich import progress as bars
from rich.table import Column
from rich.text import Text

from rnnbench.cli.output import make_console
from rnnbench.formatting import escape_unprintable, format_score
from rnnbench.runner.watch import Watcher, format_progress
from rnnbench.store.result import Result
from rnnbench.training.monitor import Progress

LOG_INTERVAL_SECONDS = 10


def _format_duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds))).removeprefix("0:")


class ConsoleWatcher(Watcher):
    def __init__(self, is_training: bool = True) -> None:
        self.is_training = is_training
        self.console = make_console(stderr=True)
        self.bars = bars.Progress(
            bars.TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=True, max_width=30)),
            bars.BarColumn(bar_width=None),
            bars.TextColumn("{task.fields[status]}", markup=False),
            console=self.console,
            transient=True,
            refresh_per_second=4,
            expand=True,
            disable=not self.console.is_interactive,
        )
        self.printed_notes: set[str] = set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: Any) -> None:
        if not self.bars.disable:
            self.bars.stop()

    def show_note(self, message: str, style: str = "") -> None:
        self.console.print(Text(escape_unprintable(message), style=style), soft_wrap=not self.console.is_terminal)

    def on_start(self, planned_results: Sequence[Result]) -> None:
        self.planned_results = planned_results
        for task in self.bars.task_ids:  # each round of a learning-rate search has its own bars
            self.bars.remove_task(task)
        self.bar_ids: dict[int, bars.TaskID] = {}
        self.training_starts: dict[int, tuple[float, int]] = {}
        self.phases: dict[int, tuple[str, float]] = {}
        self.last_log_times: dict[int, float] = {}
        self.finished_indices: set[int] = set()
        count = len(planned_results)
        self.total_bar = self.bars.add_task("all trials", total=count, status=f"0 of {count}", visible=count > 1)
        self.bars.start()

    def on_progress(self, index: int, progress: Progress) -> None:
        if progress.note:
            if progress.note not in self.printed_notes:
                self.printed_notes.add(progress.note)
                self.show_note(progress.note)
            return
        if index in self.finished_indices:  # a cluster's reports can arrive after the result
            return
        now, planned = monotonic(), self.planned_results[index]
        if index not in self.phases or self.phases[index][0] != progress.phase:
            self.phases[index] = progress.phase, now
        fields = format_progress(planned, progress)
        if progress.phase == "training":
            start_time, first_step = self.training_starts.setdefault(index, (now, progress.step))
            if progress.step > first_step:
                remaining = (now - start_time) * (progress.steps - progress.step) / (progress.step - first_step)
                fields.append(f"{_format_duration(remaining)} remaining")
        elif (elapsed := now - self.phases[index][1]) >= 1:
            fields.append(f"{_format_duration(elapsed)} elapsed")
        status = escape_unprintable("  ".join(fields))
        if self.bars.disable:
            if now - self.last_log_times.get(index, -LOG_INTERVAL_SECONDS) >= LOG_INTERVAL_SECONDS:
                self.last_log_times[index] = now
                self.show_note(f"{planned.short_name}  {status}")
            return
        if index not in self.bar_ids:
            self.bar_ids[index] = self.bars.add_task(escape_unprintable(planned.short_name), status="")
        self.bars.update(self.bar_ids[index], completed=progress.step, total=progress.steps or None, status=status)

    def on_finish(self, index: int, result: Result) -> None:
        self.finished_indices.add(index)
        if index in self.bar_ids:
            self.bars.remove_task(self.bar_ids.pop(index))
        count = f"{len(self.finished_indices)} of {len(self.planned_results)}"
        self.bars.update(self.total_bar, completed=len(self.finished_indices), status=count)
        if result.status == "done" and self.is_training:
            score = f"validation {result.metric.name} {format_score(result.validation)}"
            score = "diverged" if result.validation is None else score
            duration = f"{result.steps} updates in {result.train_seconds:.1f} s"
            self.show_note(f"[{count}] {result.short_name}: {score}, after {duration}")
        elif result.status == "failed":
            self.show_note(f"[{count}] {result.trial} failed: {result.error}", style="red")
