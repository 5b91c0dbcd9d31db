"""Find the longest solved length by doubling and bisection, assuming that difficulty is monotonic in length."""

from collections.abc import Callable

from rnnbench.data.task import Task
from rnnbench.execution.memory import is_out_of_memory
from rnnbench.store.result import Limit

MAX_LENGTH_RATIO = 1.1
"""The shortest length that failed is at most this multiple of the longest solved length."""


def _find_nearest_length(task: Task, target: int, low: int, high: int) -> int | None:
    """Return the length nearest to `target`, strictly between `low` and `high`, that `task` accepts."""
    for distance in range(max(target - low, high - target) + 1):
        for length in (target + distance, target - distance):
            if low < length < high and not task.refusal(length):
                return length
    return None


def search_longest_solved(task: Task, is_solved: Callable[[int], bool], start: int, up_to: int) -> tuple[int, Limit]:
    """Return the longest solved length, or 0, and why the search ended. `is_solved` may run out of memory."""
    solved, failed, target = 0, up_to + 1, min(start, up_to)
    while length := _find_nearest_length(task, target, solved, failed):
        try:
            solved, failed = (length, failed) if is_solved(length) else (solved, length)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            return solved, "memory"
        if failed > up_to:
            target = min(2 * solved, up_to)
        elif failed <= MAX_LENGTH_RATIO * solved:
            break
        else:
            target = (solved + failed) // 2
    if failed <= up_to:
        return solved, "model"
    return solved, "cap" if up_to <= MAX_LENGTH_RATIO * solved else "task"
