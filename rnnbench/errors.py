"""Exceptions that are reported as a message, without a traceback."""

from collections.abc import Iterable
from difflib import get_close_matches


class InputError(Exception):
    """A spec, argument or directory is invalid. The message states the location and the fix."""


class Refused(InputError):
    """The model is incompatible with the task. A sweep reports the pair and continues."""


class TooLarge(InputError):
    """A trial would not fit in memory."""

    def __init__(self, key: str, message: str) -> None:
        super().__init__(message)
        self.key = key


class Diverged(Exception):
    """The loss, its gradient or the weights became NaN or infinite."""


class Interrupted(KeyboardInterrupt):
    """The user interrupted a run, which saved its progress. The message says how to resume."""


def suggest_name(word: str, known: Iterable[str]) -> str:
    """Return a "Did you mean" hint with the name in `known` closest to `word`, or a list of all names."""
    names = {name.lower(): name for name in known}
    best = get_close_matches(word.lower(), names, n=1)
    return f"Did you mean '{names[best[0]]}'?" if best else f"Choose from: {', '.join(names.values()) or '(none)'}."
