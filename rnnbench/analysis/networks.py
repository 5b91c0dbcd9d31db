"""A stored trial's network before and after training, and the lengths at which `show` and `probe` run it."""

from rnnbench.data.task import Task
from rnnbench.errors import InputError, Refused
from rnnbench.network import Network
from rnnbench.spec.identity import hash_path
from rnnbench.spec.settings import EMBEDDING
from rnnbench.training.trial import Retest

LENGTH_FACTOR = 8


def choose_lengths(job: Retest, task: Task, length: int | None) -> list[int]:
    """Return [`length`] if given, or else the longest training length and a valid one up to 8 times as long."""
    if length and (reason := task.refusal(length)):
        raise Refused(f"--length: {job.planned.task} cannot have length {length}: {reason}.")
    if length:
        return [length]
    trained = job.planned.get_max_length("trained")
    long_length = next(n for n in range(LENGTH_FACTOR * trained, trained - 1, -1) if not task.refusal(n))
    return sorted({trained, long_length if task.any_length or task.streams else trained})


def load_networks(job: Retest, untrained: bool) -> dict[str, Network]:
    """Return the initial network and, unless `untrained`, the trained one, keyed by a description of the stage."""
    network, stage = job.load_setup().build_network(job.planned.seed).eval(), "at initialisation"
    if path := network.options.vector_file:
        if path.is_file() and hash_path(path) == job.planned.settings[EMBEDDING]:
            network.initialize_embedding(job.planned.seed)
        elif untrained:
            raise InputError(f"{job.planned.trial}: the embedding file {path} changed or is missing. Restore it.")
        else:
            stage += ", without the word vectors"
    return {stage: network} | ({} if untrained else {"after training": job.load_network()})
