"""The floating-point settings that a trial runs under, and that the calling program gets back."""

import pytest
import torch

import rnnbench
from rnnbench.execution.devices import use_torch_settings
from rnnbench.training.update import Updater
from tests.helpers import TINY_SPEC

OPERATORS = [
    torch.backends.cuda.matmul,
    torch.backends.cudnn.rnn,
    torch.backends.cudnn.conv,
    torch.backends.mkldnn.matmul,
]


def get_precisions():
    return [operator.fp32_precision for operator in OPERATORS]


def count_flushed_denormals():
    """The tensor is large enough that every intra-op thread takes a part. Its bits are read as integers."""
    halves = torch.full((2**17,), torch.finfo(torch.float32).tiny) / 2
    return int((halves.view(torch.int32) == 0).sum())


@pytest.fixture
def restore_settings():
    precisions = get_precisions()
    yield
    torch.set_float32_matmul_precision("highest")
    for operator, precision in zip(OPERATORS, precisions, strict=True):
        operator.fp32_precision = precision
    torch.set_flush_denormal(False)
    torch.set_num_threads(1)


@pytest.mark.parametrize("caller", ["default", "legacy flag", "per operator"])
def test_every_operator_has_ieee_precision_and_the_callers_is_restored(caller, restore_settings):
    if caller == "legacy flag":
        torch.set_float32_matmul_precision("medium")
    elif caller == "per operator":
        torch.backends.cudnn.rnn.fp32_precision, torch.backends.cuda.matmul.fp32_precision = "ieee", "tf32"
    expected_precisions = get_precisions()
    with use_torch_settings():
        assert get_precisions() == ["ieee"] * len(OPERATORS)
        assert not torch.backends.cudnn.allow_tf32 and not torch.backends.cuda.matmul.allow_tf32
    assert get_precisions() == expected_precisions
    if caller != "per operator":
        assert torch.backends.cudnn.allow_tf32
        assert torch.get_float32_matmul_precision() == ("highest" if caller == "default" else "medium")


def test_denormals_are_flushed_in_every_thread_and_only_during_a_trial(monkeypatch, restore_settings):
    flushed_counts, clip_gradients = [], Updater._clip_gradients

    def record_flushing(*arguments):
        flushed_counts.append(count_flushed_denormals())
        return clip_gradients(*arguments)

    monkeypatch.setattr(Updater, "_clip_gradients", record_flushing)
    torch.set_num_threads(2)
    assert count_flushed_denormals() == 0  # this creates the worker threads before the trial
    rnnbench.run(TINY_SPEC, ["train.threads=2", "train.steps=1", "train.compile=false"], out="out")
    assert flushed_counts == [2**17]
    assert count_flushed_denormals() == 0


def test_a_caller_that_flushes_denormals_still_does(restore_settings):
    torch.set_flush_denormal(True)
    with use_torch_settings():
        pass
    assert count_flushed_denormals() == 2**17
