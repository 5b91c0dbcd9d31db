"""`show` and `predict_from_text`."""

import json
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.figure import Figure
from rnnbench.tasks.next_word import CLASSES
from scipy.cluster.hierarchy import fcluster
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import rnnbench
from rnnbench import InputError, Refused
from rnnbench.analysis import model_plots, show
from rnnbench.analysis.predict import predict_from_text
from rnnbench.analysis.recording import compute_gradient_norms, compute_mean_states, record_traces
from rnnbench.data.streams import stream
from rnnbench.evaluation.scoring import iter_examples
from rnnbench.formatting import format_values
from rnnbench.models.heads import MatrixCell
from rnnbench.network import Network
from rnnbench.parts import MODELS, TASKS
from rnnbench.plugins import registry
from tests.helpers import REQUIRED_TASK_OPTIONS, TINY_SPEC, list_trials, run_cli
from tests.training_seeds import parametrize_seed


def build_task(name):
    return TASKS.read_part({"name": name} | REQUIRED_TASK_OPTIONS.get(name, {})).build()


def run_predict(network, text, generate=0, temperature=1.0):
    return predict_from_text(network.eval(), text, 8, generate, temperature, 0)


class NullObject:
    def __getattr__(self, name):
        return lambda *arguments, **options: None


@pytest.mark.parametrize("task_name", registry.TASKS)
@pytest.mark.integration
def test_show_and_predict_support_every_compatible_model(task_name, monkeypatch):
    """Plotting 500 pairs is too slow, so only the first model is plotted. The next test plots every model."""
    task = build_task(task_name)
    length = next(length for length in range(3, 50) if not task.refusal(length))
    example = task.spell(task.draw(1, length, stream(0)))[0]
    for name in dict.fromkeys(["gru", *registry.MODELS]):
        try:
            network = Network(MODELS.read_part({"name": name, "hidden": 8}), task).eval()
        except Refused:
            continue
        figures = dict(show.iter_plots({"now": network}, [length], name, NullObject()))
        assert {f"answers-{length}", "gradients"} <= set(figures)
        for figure in figures.values() if isinstance(figures["gradients"], Figure) else ():
            assert figure.get_suptitle()
            assert all(
                axes.get_xlabel() and axes.get_ylabel() for axes in figure.axes if axes.get_label() != "<colorbar>"
            )
        monkeypatch.setattr(show, "model_plots", NullObject())

        prediction = run_predict(network, format_values(example["input"]))
        assert len(prediction["output"]) == len(example["target"]) or task_name in VARIABLE_LENGTH_TASKS
        if prediction["target"] is None:
            assert task.forecast or task_name in ("trees", "definitions", "unsegmented", "sequences")
        elif task_name != "translation":
            assert prediction["target"] == (
                pytest.approx(example["target"], abs=2e-3) if task.metric.name == "mae" else example["target"]
            )


VARIABLE_LENGTH_TASKS = ("stack_manipulation", "binary_addition", "binary_multiplication", "unsegmented")
TRACES = {
    "ntm": {"write head, by slot", "read head, by slot"},
    "memory": {"write head, by slot", "read head, by slot"},
    "dnc": {"write head, by slot", "read head, by slot", "usage, by slot"},
    "attention": {"attention, by past state"},
    "lstm": {"state 0 hidden", "state 0 cell_state"},
}


@pytest.mark.parametrize("name", registry.MODELS)
@pytest.mark.integration
def test_every_model_is_plotted(name):
    network = Network(MODELS.read_part({"name": name, "hidden": 8}), build_task("listops")).eval()
    figures = dict(show.iter_plots({"now": network}, [9], name, NullObject()))
    assert ("memory-9" in figures) == (name in ("ntm", "memory", "dnc", "stack", "tape"))
    assert ("state-9" in figures) == (name == "blocks" or issubclass(MODELS.read_part(name).kind, MatrixCell))
    assert ("tree-9" in figures) == (name == "recursive")
    batch = network.task.draw(1, 9, stream(0))
    recording = record_traces(network, batch)
    assert set(recording.over_time) == TRACES.get(name, set(recording.over_time))
    torch.testing.assert_close(recording.prediction.outputs, network(batch, stream("show")).outputs)


def test_blocks_are_plotted_per_layer_and_head():
    mixers = [{"name": "deltanet", "heads": 2}, {"name": "self_attention", "window": 3}, "self_attention", "bag"]
    network = Network(MODELS.read_part({"name": "blocks", "hidden": 8, "mixers": mixers}), build_task("parity")).eval()
    recording = record_traces(network, network.task.draw(1, 8, stream(0)))
    traces, (state,) = recording.over_time, recording.matrices.values()
    assert list(state.snapshots) == [0, 2, 4, 6, 8] and len(state.changes) == 9
    assert state.snapshots[8] == pytest.approx(recording.prediction.model.state[1][0].memory[0].numpy())
    windowed, full = (
        traces["layer 1: attention head 2, by steps back"],
        traces["layer 2: attention head 2, by step attended to"],
    )
    assert windowed[0].tolist() == [1, 0, 0] and windowed[1, 2] == 0 and windowed.sum(1) == pytest.approx(1)
    assert not np.triu(full, 1).any() and full.sum(1) == pytest.approx(1)
    assert traces["layer 3: features"].shape == (9, 8)
    figures = dict(show.iter_plots({"now": network}, [8], "blocks", NullObject()))
    assert {"steps-8", "steps-8-2", "state-8"} <= set(figures)
    assert len({figure.get_suptitle() for figure in figures.values()}) == len(figures)


def test_encoder_decoder_alignment_is_over_input_steps():
    network = Network(
        MODELS.read_part({"name": "encoder_decoder", "context": "attention"}), build_task("duplicate")
    ).eval()
    alignment = record_traces(network, network.task.draw(1, 3, stream(0))).over_time[
        "decoder 0: alignment, by input step"
    ]
    assert alignment.shape == (6, 3) and alignment.sum(1) == pytest.approx(1)


@parametrize_seed
@pytest.mark.parametrize("name", ["copy", "reverse"])
@pytest.mark.integration
def test_trained_ntm_reads_the_slots_it_wrote(name, seed):
    overrides = {"train.validate.lengths": 16, "train.validate.every": 50, "train.validate.samples": 32}
    rnnbench.run(name, overrides | {"train.early_stop": True, "eval.lengths": 2, "seeds": [seed]}, out="out")
    network = rnnbench.load("out")
    traces = record_traces(network, network.task.draw(1, 12, stream(0))).over_time
    written, read = (
        traces["write head, by slot"].argmax(1)[:12].tolist(),
        traces["read head, by slot"].argmax(1).tolist(),
    )
    expected = written if name == "copy" else written[::-1]
    assert len(set(written)) == 12
    assert expected in (read[-12:], read[-13:-1])  # a read may come one step before its answer


@pytest.mark.parametrize("scale", [0.5, 1.5])
def test_gradients_match_the_closed_form_for_a_linear_rnn(scale):
    """For the absolute error of V h, the gradient at the input k steps back is ± V Uᵏ W."""
    spec = {"name": "rnn", "activation": "linear", "init_scale": scale, "hidden": 6}
    network = Network(MODELS.read_part(spec), build_task("min")).double().eval()
    layer = network.model.cell.layers[0]
    V, U, W = (layer.weight.detach().numpy() for layer in (network.readout, layer.from_state, layer.from_input))
    expected = [np.linalg.norm(V @ np.linalg.matrix_power(U, k) @ W) for k in range(201)]
    norms = compute_gradient_norms(network, network.task.draw(4, 200, stream(0)))
    assert model_plots.plot_gradient_norms({"norms": norms}, "").axes[0].lines[0].get_ydata() == pytest.approx(
        expected, rel=1e-6, abs=0
    )


@parametrize_seed
@pytest.mark.integration
def test_dendrogram_first_split_separates_nouns_from_verbs(seed):
    rnnbench.run("next-word", {"train.steps": 600, "eval.lengths": 2, "seeds": [seed]}, out="out")
    network = rnnbench.load("out")
    words, vectors = compute_mean_states(network, iter_examples(network.task, 0, "show", 32, 256), 50)
    clusters = fcluster(model_plots.cluster_vectors(vectors), 2, "maxclust")
    nouns = {word for name in ("HUM", "ANIM", "INANIM", "AGRESS", "FRAG", "FOOD") for word in CLASSES[name]}
    assert {
        word for word, cluster in zip(words, clusters, strict=True) if cluster == clusters[words.index("man")]
    } == nouns


@pytest.mark.integration
def test_show_writes_files_and_adds_them_to_the_report_and_to_tensorboard(monkeypatch):
    rnnbench.run(TINY_SPEC, {"task": "letters", "model": {"name": "rnn", "hidden": 8}}, out="out")
    result = run_cli("show", "out", "--length", 5, "--out", "pictures")
    names = {"answers-5", "steps-5", "gradients", "surprise", "dendrogram"}
    assert result.exit_code == 0 and {path.stem for path in Path("pictures").glob("*.png")} == names
    # Elman's network: W and V grow with the vocabulary, and U does not.
    assert f"100,000 symbols the total would be {100_000 * (8 + 8 + 1) + 8 * 8 + 2 * 8:,}" in " ".join(
        result.stdout.split()
    )
    assert Path("out/report.html").read_text().count("data:image/png") == len(names)
    directory = list_trials("out")[0] / "pictures"
    assert set(EventAccumulator(str(directory)).Reload().Tags()["images"]) == names
    assert (directory / "projector_config.pbtxt").exists()
    png = Path("pictures/gradients.png").read_bytes()
    monkeypatch.setattr(show, "_render_png", lambda figure: png)  # rendering is checked above
    assert "untrained rnn" in run_cli("show", "out", "--length", 1, "--untrained").stdout


def test_predict_command_output_and_errors():
    rnnbench.sweep(TINY_SPEC, {"task": ["reverse", "min", "next_word"]}, out="out")
    minimum, words, reverse = list_trials("out")
    prediction = json.loads(run_cli("predict", reverse, "0011", "--json").stdout)
    logits = rnnbench.load(reverse)(rnnbench.Batch(*[torch.tensor([[0, 0, 1, 1]])] * 2), None).outputs
    assert prediction == {"output": [str(bit) for bit in logits.argmax(-1)[0].tolist()], "target": list("1100")}
    assert "target    -0.500" in run_cli("predict", minimum, "-0.25", "-0.5 1").stdout
    likeliest = rnnbench.predict(words, "cat eat")["likeliest"]
    assert run_cli("predict", words, "cat eat", "--generate", 3, "--temperature", 0).stdout.split()[0] == next(
        iter(likeliest)
    )
    for arguments, message in [
        ((reverse, "012"), "'2' is not a known symbol. They are: 0 1"),
        ((reverse, "01", "--generate", 2), "next symbol"),
        (("out", "01"), "Specify one trial"),
    ]:
        result = run_cli("predict", *arguments)
        assert result.exit_code == 2 and message in result.stderr


def test_generation_respects_temperature():
    network = Network(MODELS.read_part("feedforward"), build_task("temporal_xor"))
    with torch.no_grad():
        network.readout.weight.zero_()
        network.readout.bias.copy_(torch.tensor([0.0, 1.0]))
    assert run_predict(network, "0", 1500, 0.5)["generated"].count("1") / 1500 == pytest.approx(0.881, abs=0.03)


INPUT_FRAGMENTS = [*"0124 ()+-*=x?_p,.:>", "[MIN ", "]", "k1", "a1 ", "1e99", "nan", "00000001 ", "cat "]


@cache
def build_small_network(task_name):
    return Network(MODELS.read_part({"name": "rnn", "hidden": 2}), build_task(task_name))


@given(st.lists(st.sampled_from(INPUT_FRAGMENTS), max_size=6).map("".join))
def test_arbitrary_input_returns_prediction_or_input_error(text):
    for name in set(registry.TASKS) - {"trees"}:
        try:
            assert "output" in run_predict(build_small_network(name), text)
        except InputError as error:
            assert str(error)
