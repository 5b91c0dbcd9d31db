"""Convert an exception in a command or a trial into a message for the user."""

import errno

from rnnbench.errors import Diverged, InputError
from rnnbench.execution.memory import is_out_of_memory
from rnnbench.plugins.user_code import format_user_traceback


def is_disk_full(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def explain_error(error: BaseException) -> str | None:
    """Return the message for `error`, or None if it is an internal error of rnnbench."""
    if user_traceback := format_user_traceback(error):
        return user_traceback
    if isinstance(error, InputError | Diverged):
        return str(error)
    if is_out_of_memory(error):
        return "there is not enough memory. Make the lengths, the batch or the model smaller."
    if isinstance(error, OSError):
        message = f"{error.strerror or error}" + (f": {error.filename}." if error.filename else ".")
        remedy = " Free some space, and run the same command again: what was finished is kept."
        return message + remedy if is_disk_full(error) else message
    return None
