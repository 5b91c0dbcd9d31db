"""The fork server imports this module, so that workers inherit its imports and caches."""

import gc
from contextlib import suppress

import rnnbench.execution.cell_scan
import rnnbench.runner.processes
import rnnbench.training.candidate  # noqa: F401
from rnnbench.errors import InputError
from rnnbench.spec import manifest

with suppress(InputError, OSError, SyntaxError):  # each trial raises the error again, and reports it
    manifest.find_edits(manifest.list_shared_modules())
gc.collect()
gc.freeze()  # garbage collection in a worker would otherwise trigger copy-on-write of these pages
