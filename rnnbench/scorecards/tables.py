"""`Scorecard`: the entries of all mixers, with their tables and the rows of `scorecard.csv`."""

from dataclasses import dataclass, field
from pathlib import Path

from rnnbench.formatting import Table, format_bytes
from rnnbench.scorecards.entries import CAP_MARK, ERROR_MARK, RISING_MARK, Entry
from rnnbench.scorecards.mixers import RECIPES, VARIANT_LABELS, get_family
from rnnbench.scorecards.spec import SIZED_TASK, SMALLER_SIZES, VERSION, TaskSuite, get_cap, get_unit, list_tasks
from rnnbench.store.result import Result
from rnnbench.store.table import Row


@dataclass(frozen=True)
class Scorecard:
    """The return value of `rnnbench.scorecard`. A notebook displays its tables and figures."""

    suite: TaskSuite
    shipped: list[Entry]
    user_entries: list[Entry] = field(default_factory=list)
    results: list[Result] = field(default_factory=list)
    report: Path | None = None

    @property
    def model(self) -> str | None:
        return self.user_entries[0].model if self.user_entries else None

    @property
    def title(self) -> str:
        return f"{'Quick scorecard' if self.suite.is_quick else 'Scorecard'} of {self.model or 'the built-in mixers'}"

    @property
    def failed(self) -> list[Result]:
        return [result for result in self.results if result.status == "failed"]

    def group_by_model(self) -> dict[str, dict[str, Entry]]:
        """Return the entries by mixer and task. The user's come first, and replace a shipped mixer of their name."""
        models: dict[str, dict[str, Entry]] = {}
        for entry in [*self.user_entries, *(entry for entry in self.shipped if entry.model != self.model)]:
            models.setdefault(entry.model, {})[entry.task] = entry
        return models

    def list_sizes(self, model: str) -> list[Entry]:
        """Return the entries of `model` on `SIZED_TASK`, in ascending order of width."""
        entries = self.group_by_model()[model]
        return [entries[task] for task in (*reversed(SMALLER_SIZES), SIZED_TASK) if task in entries]

    def describe_protocol(self) -> str:
        seeds = "One seed, which may be far off" if self.suite.is_quick else f"Median of {len(self.suite.seeds)} seeds"
        sentences = [f"Longest length solved. {seeds}.", f"{CAP_MARK}N: at the cap.", f"N{RISING_MARK}: still rising."]
        if any(entry.failed_count for entry in [*self.user_entries, *self.shipped]):
            sentences.append(f"N{ERROR_MARK}: a seed ended in an error.")
        if (budget := self.suite.budget) != 1:
            is_equal = all(entry.median.budget == budget for entry in self.shipped)
            sentences.append(
                f"{'Every' if is_equal else 'Only the first'} row had {budget:g} times the default budget."
            )
        return " ".join(sentences)

    @property
    def rows(self) -> list[Row]:
        """One row per mixer and task, as in `scorecard.csv`. `pandas.DataFrame` accepts them."""
        by_model = self.group_by_model().values()
        return [self._build_row(entries[task]) for entries in by_model for task in list_tasks() if task in entries]

    def _build_row(self, entry: Entry) -> Row:
        row: Row = {"model": entry.model, "task": entry.task, "longest_solved": entry.longest_solved}
        row |= {"unit": get_unit(entry.task), "lengths": entry.lengths, "seeds": len(entry.seeds)}
        row |= {"at_cap": entry.is_at_cap, "still_improving": entry.is_rising, "failed": entry.failed_count}
        row |= entry.median.model_dump(include={"admitted", "budget", "hidden", "parameters", "state_bytes"})
        sizes = [size.median for size in self.list_sizes(entry.model)] if entry.task == SIZED_TASK else []
        for key in ("hidden", "state_bytes", "longest_solved"):
            row[f"{key}_by_size"] = [getattr(size, key) for size in sizes] or None
        row |= {"family": get_family(entry.model), "recipe": RECIPES.get(entry.model.split()[0]), "battery": VERSION}
        return row | {"source": "this run" if entry.model == self.model else "shipped"}

    def tables(self) -> list[Table]:
        return [self._build_length_table(), *([self._build_user_table()] if self.user_entries else [])]

    def _build_length_table(self) -> Table:
        tasks, rows = list_tasks(), []
        for model, entries in self.group_by_model().items():
            name = f"> {model}" if model == self.model else VARIANT_LABELS.get(model, model)
            rows.append([name, *(str(entries.get(task, "n/a")) for task in tasks)])
        units = ", ".join(f"{task} {get_cap(task)} {get_unit(task)}" for task in tasks)
        return Table(self.title, ["mixer", *tasks], rows, [self.describe_protocol(), f"Caps: {units}."])

    def build_seed_table(self) -> Table:
        rows = [
            [model, *(_format_seeds(entries[task]) if task in entries else "n/a" for task in list_tasks())]
            for model, entries in self.group_by_model().items()
        ]
        rows = [[VARIANT_LABELS.get(model, model), *cells] for model, *cells in rows]
        notes = [f"{label}: {mixer}." for mixer, label in VARIANT_LABELS.items()]
        notes += [f"{name} has its own recipe: {recipe}." for name, recipe in RECIPES.items()]
        return Table("Longest length solved by each seed", ["mixer", *list_tasks()], rows, notes)

    def _build_user_table(self) -> Table:
        rows = []
        for entry in self.user_entries:
            task, median = SIZED_TASK if entry.task in SMALLER_SIZES else entry.task, entry.median
            others = [other for other in self.shipped if other.task == entry.task and other.model != self.model]
            rows.append([task, get_unit(task), _format_best(others), str(median.hidden), str(entry)])
            rows[-1] += [_format_seeds(entry), str(median.admitted), format_bytes(median.state_bytes)]
        header = ["task", "unit", "best shipped", "width", "longest solved", "seeds", "trained to", "state"]
        counts = [entry.median.parameters for entry in self.user_entries if entry.task not in SMALLER_SIZES]
        notes = [f"At full width, the network had {min(counts):,} to {max(counts):,} parameters."] if counts else []
        return Table(str(self.model), header, rows, notes, words=3)

    def markdown(self) -> str:
        return "\n".join(table.markdown() for table in self.tables())

    def _repr_markdown_(self) -> str:
        from rnnbench.report.style import use_style
        from rnnbench.scorecards.figures import create_plots

        with use_style():
            return "\n".join([self.markdown(), *(plot.render_markdown() for plot in create_plots(self))])


def _format_seeds(entry: Entry) -> str:
    return " ".join(f"{seed.longest_solved}{ERROR_MARK * seed.failed}" for seed in entry.seeds)


def _format_best(entries: list[Entry]) -> str:
    if not entries:
        return ""
    best = max(entries, key=lambda entry: entry.longest_solved)
    tie_count = sum(entry.longest_solved == best.longest_solved for entry in entries)
    return f"{best} ({f'{tie_count} mixers' if tie_count > 1 else VARIANT_LABELS.get(best.model, best.model)})"
