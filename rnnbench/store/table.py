"""The rows of `results.csv`, and CSV serialisation for all tables."""

import csv
import io
import json
from collections.abc import Iterable, Sequence
from typing import Any

from rnnbench.spec.settings import LR, find_differing_keys
from rnnbench.store.result import Result

Row = dict[str, Any]
LEADING_COLUMNS = ["trial", "model", "task", "seed", "length", "loss", "accuracy", "exact", "baseline"]
TRAILING_COLUMNS = ["parameters", "steps", "train_seconds"]


def build_score_rows(results: Sequence[Result]) -> list[Row]:
    """Return one row for each score of `results`. An optional column is present only if some result uses it."""
    settings = [result.settings | score.changes for result in results for score in result.scores]
    changed_keys = dict.fromkeys(key for result in results for score in result.scores for key in score.changes)
    keys = [
        key for key in dict.fromkeys([*find_differing_keys(settings), *changed_keys]) if key not in ("model", "task")
    ]
    has_variants = any(result.variant for result in results)
    has_budgets = any(result.budget for result in results)
    has_state_budgets = any(result.state_budget for result in results)
    has_tuning = any(result.tuning for result in results)
    has_searches = any(result.searches for result in results)
    has_errors = any(score.error for result in results for score in result.scores)
    has_schedules = any(result.admissions or result.train.tokens for result in results)
    rows = []
    for result in results:
        for score in result.scores:
            row: Row = {"trial": result.trial, "model": result.model, "task": result.task, "seed": result.seed}
            row |= {"length": score.length, **score.values, "baseline": score.baseline, "floor": score.floor}
            row |= {"heuristic_baseline": score.heuristic_baseline}
            exposure = score.get_overlap_exposure() or result.get_exposure(score.length)
            row |= {"solved": score.solved, "exposure": exposure, "samples": score.samples}
            row |= {"state_bytes": score.state_bytes, "parameters": result.parameters, "steps": result.total_steps}
            row |= {"train_seconds": round(result.total_seconds, 3)}
            row |= {"validation_score": result.validation, "still_improving": result.still_improving}
            row |= {"admitted": result.admitted, "tokens": result.tokens} if has_schedules else {}
            row |= {"searched": score.searched} if has_searches else {}
            row |= {"budget": result.budget} if has_budgets else {}
            row |= {"state_budget": result.state_budget} if has_state_budgets else {}
            row |= {"variant": result.variant} if has_variants else {}
            row |= {key: (result.settings | score.changes).get(key) for key in keys}
            row |= {LR: result.train.lr, "tuned": bool(result.tuning)} if has_tuning else {}
            row |= {"retested": " ".join(score.changes)} if changed_keys else {}
            row |= {"error": score.error} if has_errors else {}
            rows.append(row)
    return rows


def _escape_cell(value: Any) -> Any:
    """Return `value` for a CSV cell, with a leading quote if a spreadsheet would evaluate it as a formula."""
    if isinstance(value, list | dict):
        return json.dumps(value)
    is_formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{value}" if is_formula else value


def unescape_cell(text: str) -> str:
    return text[1:] if _escape_cell(text[1:]) == text else text


def _format_record(values: Iterable[Any]) -> str:
    """Return one CSV record that ends in LF. In Python 3.11, `csv` quotes a CR only if `lineterminator` has one."""
    csv.writer(text := io.StringIO(), lineterminator="\r\n").writerow(map(_escape_cell, values))
    return text.getvalue().removesuffix("\r\n") + "\n"


def to_csv(rows: Sequence[Row], leading_columns: Sequence[str] = ()) -> str:
    names = list(dict.fromkeys([*leading_columns, *(key for row in rows for key in row)]))
    return _format_record(names) + "".join(_format_record(map(row.get, names)) for row in rows)


def format_results_csv(results: Sequence[Result]) -> str:
    rows = build_score_rows(results)
    return to_csv(rows, LEADING_COLUMNS if rows else LEADING_COLUMNS + TRAILING_COLUMNS)
