"""Progress display for notebooks: one output that is updated in place."""

import sys
from collections.abc import Sequence
from html import escape
from time import monotonic
from typing import Any

from rnnbench.runner.watch import SILENT, Watcher, format_progress
from rnnbench.store.result import Result
from rnnbench.training.monitor import Progress

REDRAW_SECONDS = 0.25


def get_default_watcher() -> Watcher:
    """Return a `NotebookWatcher` in a Jupyter kernel, and otherwise a no-op `Watcher`."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return NotebookWatcher(sys.modules["IPython.display"].display) if hasattr(shell, "kernel") else SILENT


class NotebookWatcher(Watcher):
    def __init__(self, display: Any) -> None:
        self.display, self.handle, self.last_render_time = display, None, 0.0
        self.notes: dict[str, None] = {}
        self.planned_results: Sequence[Result] = ()
        self.running: dict[int, Progress] = {}
        self.finished_indices: set[int] = set()

    def show_note(self, message: str) -> None:
        self.notes[message] = None
        self._render()

    def on_start(self, planned_results: Sequence[Result]) -> None:
        self.planned_results, self.running, self.finished_indices = planned_results, {}, set()
        self._render()

    def on_progress(self, index: int, progress: Progress) -> None:
        if progress.note:
            self.show_note(progress.note)
        elif index not in self.finished_indices:
            self.running[index] = progress
            if monotonic() - self.last_render_time >= REDRAW_SECONDS:
                self._render()

    def on_finish(self, index: int, result: Result) -> None:
        self.finished_indices.add(index)
        self.running.pop(index, None)
        if result.status == "failed":
            self.notes[f"{result.trial} failed: {result.error}"] = None
        self._render()

    def _list_bars(self) -> list[tuple[int, int, str]]:
        done, count = len(self.finished_indices), len(self.planned_results)
        bars = [(done, count, f"{done} of {count} trials")] if count else []
        for index, progress in self.running.items():
            planned = self.planned_results[index]
            fields = [planned.short_name, *format_progress(planned, progress)]
            bars.append((progress.step, progress.steps, "  ".join(fields)))
        return bars

    def _render(self) -> None:
        bars = self._list_bars()
        lines = [escape(note) for note in self.notes]
        lines += [f'<progress value="{n}" max="{total or 1}"></progress> {escape(text)}' for n, total, text in bars]
        mime_bundle = {
            "text/html": '<pre style="white-space: pre-wrap">' + "\n".join(lines) + "</pre>",
            "text/plain": "\n".join([*self.notes, *(text for _, _, text in bars)]),
        }
        if self.handle is None:
            self.handle = self.display(mime_bundle, raw=True, display_id=True)
        else:
            self.handle.update(mime_bundle, raw=True)
        self.last_render_time = monotonic()
