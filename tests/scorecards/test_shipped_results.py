"""The shipped table is current, and shows the published orderings."""

from statistics import median

import pytest

import rnnbench
from rnnbench.scorecards import spec
from rnnbench.scorecards.entries import read_shipped_results
from rnnbench.scorecards.mixers import FAMILIES, list_mixers
from rnnbench.spec.lengths import get_length_bounds
from rnnbench.spec.settings import hash_json

VERSIONS = {2: "73f0b61a4a41"}
ROWS = {(row["model"], row["task"]): row for row in rnnbench.scorecard().rows}
NEGATIVE, PRODUCT = "deltanet negative_eigenvalues=true", "deltanet negative_eigenvalues=true reflections=2"
VECTOR_STATES = ["rnn", "gru", "lstm", "slstm", "mingru", "lru", "rglru"]
MATRIX_STATES = ["mamba2", "gla", "mlstm", "deltanet", "gated_deltanet", "kda", "rwkv7", "titans", "mesanet"]
STATE_SPACES = ["mamba", "mamba2", "lru"]
POSITIVE_DIAGONALS = ["mingru", "rglru", "mamba", "mamba2", "gla", "mlstm"]


def get_lengths(task, *models):
    return [ROWS[model, task]["longest_solved"] for model in models]


def get_trained_limit(task):
    return get_length_bounds(spec.read_suite_tree()["variants"][task]["train"]["lengths"])[1]


@pytest.mark.integration
def test_shipped_results_are_current():
    fingerprints = {(result.model, result.fingerprint) for result in read_shipped_results()}
    assert fingerprints == {(m, spec.compute_fingerprint(m)) for m in list_mixers()}, "run `make scorecard`"


def test_every_mixer_has_every_task_and_seed():
    assert list(ROWS) == [(mixer, task) for mixer in list_mixers() for task in spec.list_tasks()]
    assert {row["seeds"] for row in ROWS.values()} == {3}
    assert all(ROWS[members[0], "recall"]["hidden_by_size"] == [8, 16, 32] for members in FAMILIES.values())


def test_changed_suite_requires_a_new_version():
    assert hash_json(spec.read_suite_tree() | {"description": None}) == VERSIONS[spec.VERSION]


def test_attention_recalls_most_and_vector_states_least():
    """Arora et al. 2023."""
    (attention,), matrices = get_lengths("recall", "self_attention"), get_lengths("recall", *MATRIX_STATES)
    assert attention >= max(matrices) and min(matrices) > max(get_lengths("recall", *VECTOR_STATES))


@pytest.mark.parametrize("model", ["mamba2", "gla", "deltanet", "titans"])
def test_recall_grows_with_the_state(model):
    """Arora et al. 2024."""
    lengths, state_sizes = (ROWS[model, "recall"][f"{key}_by_size"] for key in ("longest_solved", "state_bytes"))
    assert state_sizes == sorted(state_sizes) and lengths == sorted(lengths) and lengths[0] < lengths[-1]


def test_mamba2_recalls_as_much_as_mamba():
    """Dao and Gu 2024."""
    mamba2, mamba = get_lengths("recall", "mamba2", "mamba")
    assert mamba2 >= mamba


def test_delta_rule_overwrites_better_than_linear_attention():
    """Schlag et al. 2021."""
    delta_rule, additive = get_lengths("overwrite", "deltanet", "gla decay=none")
    assert delta_rule > additive


def test_attention_copies_more_than_state_spaces_and_the_lstm():
    """Jelassi et al. 2024."""
    assert get_lengths("copy", "self_attention")[0] > max(get_lengths("copy", "lstm", *STATE_SPACES))


def test_parity_extrapolates_only_with_nonlinearity_or_negative_eigenvalues():
    """Sarrof et al. 2024; Grazzi et al. 2025."""
    assert min(get_lengths("parity", "lstm", "gru", NEGATIVE, PRODUCT)) > get_trained_limit("parity")
    assert max(get_lengths("parity", "deltanet", "self_attention", *POSITIVE_DIAGONALS)) <= get_trained_limit("parity")


def test_two_reflections_beat_one_and_diagonals_on_s3():
    """Siems et al. 2025; Merrill et al. 2024. One reflection cannot be a 3-cycle, so it needs more than one layer."""
    assert get_lengths("s3", PRODUCT)[0] > max(get_lengths("s3", NEGATIVE, "lru", *POSITIVE_DIAGONALS))


def test_only_a_stack_or_a_tape_extrapolates_on_reversal():
    """Delétang et al. 2023."""
    assert min(get_lengths("reverse", "stack", "tape")) > get_trained_limit("reverse")
    assert max(get_lengths("reverse", "rnn", "lstm", "self_attention")) <= get_trained_limit("reverse")


def test_ntm_extrapolates_on_copying_and_the_lstm_does_not():
    """Graves et al. 2014."""
    ntm, lstm = get_lengths("copy", "ntm", "lstm")
    assert ntm > get_trained_limit("copy") > lstm


def test_selective_decay_beats_a_fixed_one():
    """Gu and Dao 2023."""
    assert min(get_lengths("selection", "gla", "mamba")) > max(get_lengths("selection", "gla decay=fixed", "lru"))


@pytest.mark.parametrize("model", ["ntm", "memory", "attention", "growing"])
def test_memory_model_recalls_more_than_a_typical_vector_state(model):
    assert get_lengths("recall", model)[0] > median(get_lengths("recall", *VECTOR_STATES))
