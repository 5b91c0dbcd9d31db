"""The seeds of the tests that assert a learned result.

They run on seed 0. `RNNBENCH_TEST_SEEDS` takes what a spec's `seeds` takes, so this repeats them on seeds 0 to 9:

    RNNBENCH_TEST_SEEDS=10 pytest -k training_seed

Tune a recipe on other seeds, such as `RNNBENCH_TEST_SEEDS=100..109`, so that those ten remain a held-out check.
"""

import os

import pytest

from rnnbench.spec.schema import read_seeds

SEEDS = read_seeds(os.environ.get("RNNBENCH_TEST_SEEDS") or 1)
parametrize_seed = pytest.mark.parametrize("seed", SEEDS, ids="training_seed{}".format)
