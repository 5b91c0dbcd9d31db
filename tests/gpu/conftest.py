import os

import pytest
import torch


@pytest.fixture(autouse=True)
def require_gpu():
    if not torch.cuda.is_available() or not os.environ.get("RNNBENCH_TEST_GPU"):
        pytest.skip("needs a CUDA GPU, and RNNBENCH_TEST_GPU, which `make test-gpu` sets")
