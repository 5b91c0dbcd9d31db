"""Search for the shortest inputs on which a network's output is wrong."""

import json
from collections.abc import Iterable
from typing import Any

import torch

from rnnbench.data.padding import extract_example
from rnnbench.data.streams import seed_global_generators, stream
from rnnbench.data.task import Batch
from rnnbench.evaluation.scoring import iter_examples
from rnnbench.evaluation.windows import Inference
from rnnbench.network import Network

MAX_FAILURES = 5
MAX_CONSECUTIVE_LENGTH = 16
"""Every length up to this one is tried. Beyond it the search doubles, and then bisects."""
MIN_SAMPLES, STEPS_PER_LENGTH = 64, 4096
Failure = dict[str, Any]


def _select_shortest(failures: Iterable[Failure]) -> list[Failure]:
    distinct = {json.dumps([failure["input"], failure["target"]]): failure for failure in failures}
    return sorted(distinct.values(), key=lambda failure: len(failure["input"]))[:MAX_FAILURES]


@torch.no_grad()
def find_failures(network: Network, batches: Iterable[Batch]) -> list[Failure]:
    """Return the shortest distinct examples in `batches` that have a wrong answer, as the metric `exact` counts."""
    task, space = network.task, network.task.targets
    failures: list[Failure] = []
    for index, batch in enumerate(batches):
        seed_global_generators(network.device, "failures", index)
        chunks = Inference(network, batch, stream("failures", index)).iter_logits()
        answers = space.decode(torch.cat(list(chunks), dim=1))
        is_wrong = ((space.measure(answers, batch.targets)["accuracy"] < 1) & task.scored(batch)).any(1)
        lengths = task.input_lengths(batch)
        for row in sorted(is_wrong.nonzero()[:, 0].tolist(), key=lengths.tolist().__getitem__):
            if len(failures) == MAX_FAILURES and lengths[row] >= len(failures[-1]["input"]):
                break
            example = extract_example(task, batch, row)
            output = space.spell(task.trim(answers[row, : example.targets.shape[1]], example))
            failures = _select_shortest([*failures, task.spell(example)[0] | {"output": output}])
    return failures


def search_failures(network: Network, max_length: int) -> list[Failure]:
    """Return the shortest failures among random examples of the valid lengths up to `max_length`."""
    lengths = [length for length in range(1, max_length + 1) if not network.task.refusal(length)]
    failures_by_index: dict[int, list[Failure]] = {}

    def test_length(index: int) -> bool:
        """Record the failures at `lengths[index]`, and return whether there is one."""
        sample_count = max(MIN_SAMPLES, STEPS_PER_LENGTH // lengths[index])
        batches = iter_examples(network.task, 0, "failures", lengths[index], sample_count)
        failures_by_index[index] = find_failures(network, batches)
        return bool(failures_by_index[index])

    def list_shortest() -> list[Failure]:
        return _select_shortest(failure for _, failures in sorted(failures_by_index.items()) for failure in failures)

    consecutive_count = sum(length <= MAX_CONSECUTIVE_LENGTH for length in lengths)
    for index in range(consecutive_count):
        if test_length(index) and len(list_shortest()) == MAX_FAILURES:
            break
    if list_shortest():
        return list_shortest()
    passed, failed = consecutive_count - 1, len(lengths)  # indexes; `failed` is past the end until a length fails
    while failed - passed > 1:
        index = (passed + failed) // 2 if failed < len(lengths) else min(max(2 * passed + 1, 0), failed - 1)
        passed, failed = (passed, index) if test_length(index) else (index, failed)
    return list_shortest()
