"""The growing memory against a naive loop, its index against a scan, and `key_value` against a dictionary."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

import rnnbench
from rnnbench.analysis.recording import record_traces
from rnnbench.data.streams import stream
from rnnbench.model import Steps, Window, measure_state_bytes
from rnnbench.models import growing_memory, growing_slots
from rnnbench.models.growing_memory import Controls, Memory, access
from rnnbench.models.growing_slots import TABLES, Slots
from rnnbench.network import Network
from rnnbench.parts import MODELS, TASKS
from tests.helpers import list_trials, read_rows, run_cli, write_spec
from tests.training_seeds import parametrize_seed

KEY, WIDTH, THRESHOLD = 32, 3, 0.9


def sample_unit_vectors(*shape, seed=0):
    return F.normalize(torch.randn(*shape, KEY, generator=stream(seed, "keys")), dim=-1)


def sample_controls(seed, time, distinct, freeing):
    generator = stream(seed)
    query = sample_unit_vectors(distinct, seed=seed)[torch.randint(distinct, (2, time), generator=generator)]
    allocate, free, shift = torch.rand(3, 2, time, generator=generator) < torch.tensor([[[0.7]], [[freeing]], [[0.3]]])
    key = query.where(~shift.unsqueeze(2), query.roll(1, 1))
    return Controls(query, key, torch.randn(2, time, WIDTH, generator=generator), allocate.float(), free.float())


def run_naive_memory(controls, row):
    """Return the read vector and the slot count at each step of `row` of `controls`."""
    slots, reads, counts = [], [], []
    for query, key, value, allocate, free in zip(*(field[row].numpy() for field in controls), strict=True):
        matches = [stored for old, stored in slots if old @ query > THRESHOLD]
        reads.append(np.mean(matches, axis=0) if matches else np.zeros(WIDTH, "f"))
        if free:
            slots = [(old, stored) for old, stored in slots if old @ query <= THRESHOLD]
        if allocate:
            slots.append((key, value))
        counts.append(len(slots))
    return np.array(reads), counts


@given(
    seed=st.integers(0, 999),
    time=st.integers(1, 90),
    distinct=st.sampled_from([1, 5, 200]),
    freeing=st.sampled_from([0.0, 0.1, 0.9]),
    chunk=st.sampled_from([1, 7, 128]),
    indexed=st.booleans(),
)
def test_memory_matches_naive_loop_for_any_chunk_size_and_search(seed, time, distinct, freeing, chunk, indexed):
    controls = sample_controls(seed, time, distinct, freeing)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(growing_memory, "CHUNK_STEPS", chunk)
        patch.setattr(growing_slots, "MAX_SCAN_CAPACITY", 2)
        patch.setattr(growing_slots, "BUCKET_LIMIT", 12)
        patch.setattr(growing_slots, "BLOCK_SIZE", 5)
        history = Memory(controls.query, KEY, WIDTH, THRESHOLD, indexed).run(controls)
    for row in range(2):
        reads, counts = run_naive_memory(controls, row)
        np.testing.assert_allclose(history.read[row], reads, atol=1e-5)
        assert history.used[row].tolist() == counts


def test_gate_gradient_equals_effect_of_flipping_gate():
    """Turning `free` on at step 1 removes the slot of step 0 from the slots in use."""
    query = sample_unit_vectors(1, 1).expand(1, 3, KEY)
    free = torch.zeros(1, 3, requires_grad=True)
    controls = Controls(query, query, torch.ones(1, 3, WIDTH), torch.tensor([[1.0, 0, 0]]), free)
    access(controls, THRESHOLD).kept.sum().backward()
    assert free.grad.tolist() == [[0, -1, -1]]


def build_filled_slots(count, indexed=True):
    keys = sample_unit_vectors(count).numpy()
    slots = Slots(keys[:0], np.zeros((0, WIDTH), "f"), indexed)
    slots.allocate(keys, np.zeros((count, WIDTH), "f"))
    return slots, keys


@pytest.mark.parametrize("count", [1000, 30_000])
def test_index_finds_nearest_keys_with_few_candidates(count):
    slots, keys = build_filled_slots(count)
    queries = F.normalize(torch.from_numpy(keys[:500]) + 0.05 * sample_unit_vectors(500, seed=1), dim=-1).numpy()
    assert slots.find_near(queries, THRESHOLD).tolist() == list(range(500))
    assert len(slots.index.find_candidates(queries, 64)[1]) < 500 * 4 * TABLES


def test_capacity_shrinks_after_free():
    slots, keys = build_filled_slots(5000)
    slots.free(np.arange(10, 5000))
    slots.allocate(keys[:0], np.zeros((0, WIDTH), "f"))
    assert len(slots.keys) < 40 and slots.index is None
    assert slots.find_near(keys[:20], THRESHOLD).tolist() == list(range(10))


def test_byte_count_excludes_unused_capacity():
    slots, _ = build_filled_slots(600)
    links = slots.index.links
    linked = (links != np.arange(links.shape[1])).any(0)[slots.index.heads :].sum()
    index = links[:, : slots.index.heads].nbytes + linked * links[:, 0].nbytes
    assert slots.count_bytes(600) == slots.keys[:600].nbytes + slots.values[:600].nbytes + index


def build_model_and_steps(**options):
    torch.manual_seed(0)
    model = MODELS.read_part({"name": "growing", "hidden": 8} | options).build(40).eval()
    model.gates.bias.data = torch.tensor([0.3, -0.2, 0.0])
    x = torch.randn(400, 40, generator=stream(0))[torch.randint(400, (2, 700), generator=stream(1))]

    def make_steps(start, stop, **kwargs):
        lengths = torch.full((2,), stop - start)
        return Steps(x[:, start:stop], lengths, lengths, stream(2), **kwargs)

    return model, make_steps


@pytest.mark.parametrize("controller", ["feedforward", "gru"])
def test_chunked_windowed_and_carried_passes_match_training_pass(controller):
    model, steps = build_model_and_steps(controller=controller)
    expected = model(steps(0, 700)).features
    assert expected.requires_grad and expected[..., 8:].any()
    with torch.no_grad():
        torch.testing.assert_close(model(steps(0, 700)).features, expected)
        window = Window(700)
        parts = [model(steps(*span, window=window)).features for span in ((0, 1), (1, 600), (600, 700))]
        torch.testing.assert_close(torch.cat(parts, 1), expected)
    carried, parts = None, []
    for start in range(0, 700, 100):
        output = model(steps(start, start + 100, carried=carried))
        output.features.sum().backward()
        carried = output.carry()
        parts.append(output.features)
    torch.testing.assert_close(torch.cat(parts, 1), expected)


def test_state_bytes_equal_peak_usage():
    query = sample_unit_vectors(1, 10).repeat(1, 2, 1)
    first_half = (torch.arange(20) < 10).float()[None]
    memory = Memory(query, KEY, WIDTH, THRESHOLD, indexed=True)
    history = memory.run(Controls(query, query, torch.ones(1, 20, WIDTH), first_half, 1 - first_half))
    assert history.used[0, -1] == 0
    assert memory.build_peak_state().nbytes == 10 * (KEY + WIDTH) * 4


def build_key_value_task(**options):
    return TASKS.read_part({"name": "key_value"} | options).build()


def build_exact_solver(task):
    """Return a network that solves `task`: its first units copy the operation, and its query is the key's bits."""
    network = Network(MODELS.read_part({"name": "growing", "hidden": 20}), task).eval().requires_grad_(False)
    model = network.model
    for parameter in network.parameters():
        parameter.zero_()
    next(model.controller.parameters())[:, :20] = 9 * torch.eye(20)
    model.query.weight[:, 20:84] = torch.eye(64)
    model.gates.weight[:2, :4] = torch.tensor([[2.0, 0, 0, 0], [2, 0, 2, 0]])
    model.gates.bias -= 1
    model.value.weight[:, 4:] = 9 * torch.eye(16)
    network.readout.weight[:16, 20:] = torch.eye(16)
    network.readout.bias[16] = 0.5
    return network


def test_constructed_weights_solve_key_value_with_one_slot_per_live_key():
    task = build_key_value_task()
    batch = task.draw(2, 3000, stream(0))
    recording = record_traces(build_exact_solver(task), batch)
    assert torch.equal(recording.prediction.outputs.argmax(-1)[batch.scored], batch.targets[batch.scored])
    assert recording.curves["slots in use"].tolist() == recording.curves["live keys"].tolist()
    assert 500 < recording.curves["live keys"][-1] < 700


def test_state_bytes_are_constant_under_max_live():
    task = build_key_value_task(max_live=300)
    sizes = [
        measure_state_bytes(build_exact_solver(task)(task.draw(1, length, stream(0)), stream(0)).model)
        for length in (3000, 12_000)
    ]
    assert sizes[0] == sizes[1] > 300 * 80 * 4


@given(seed=st.integers(0, 999), length=st.integers(1, 200), max_live=st.sampled_from([None, 1, 5]))
def test_key_value_targets_match_dict(seed, length, max_live):
    task = build_key_value_task(max_live=max_live)
    batch = task.draw(1, length, stream(seed))
    (example,), table, answers = task.spell(batch), {}, []
    for operation, key, *value in (word.split(":") for word in example["input"]):
        if len(table) == max_live:
            assert operation == "delete" and key in table
        if operation == "set":
            table[key] = value[0]
        elif operation == "delete":
            table.pop(key, None)
        elif operation == "get":
            answers.append(table.get(key, "absent"))
    assert example["target"] == answers
    assert task.measure(None, batch)["live_keys"].tolist() == [len(table)]
    assert torch.equal(task.inputs.read(" ".join(example["input"])).byte(), batch.inputs[0])


def test_key_value_operation_frequencies_match_options():
    task = build_key_value_task()
    batch = task.draw(1, 20_000, stream(0))
    assert batch.inputs[0, :, :4].float().mean(0).tolist() == pytest.approx([0.4, 0.3, 0.1, 0.2], abs=0.015)
    assert (batch.targets[batch.scored] == 16).float().mean() == pytest.approx(0.2, abs=0.02)


def test_key_value_parses_named_keys():
    task = build_key_value_task()
    batch = task.read("set:a:3 set:b:9 get:a delete:a noise:b get:a get:b")
    assert task.spell(batch)[0]["target"] == ["3", "absent", "9"]
    for text in ("set:a", "set:a:16", "put:a:1", "get:", "set:a:1"):
        with pytest.raises(ValueError, match=r"is not set:KEY:VALUE|has no `get` operation"):
            task.read(text)


def test_fractions_must_sum_to_one():
    result = run_cli("run", write_spec(task={"name": "key_value", "gets": 0.5}))
    assert result.exit_code and "add up to 1.2" in result.output


@parametrize_seed
def test_growing_generalizes_on_mqar_to_16x_length(seed):
    spec = {
        "model": "growing",
        "task": "mqar",
        "train": {"lengths": 4, "steps": 250, "batch": 32},
        "eval": {"lengths": [64], "samples": 8},
        "seeds": [seed],
    }
    assert run_cli("run", write_spec(spec), "--out", "out").exit_code == 0
    assert float(read_rows("out/results.csv")[0]["accuracy"]) == 1
    assert rnnbench.predict(list_trials("out")[0], "k3 5 k0 2 _ k0 _ k3")["output"] == ["2", "5"]
