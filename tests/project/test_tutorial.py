"""The tutorial's steps, and the features of `show` that they require."""

import io
from pathlib import Path

import numpy as np
import pytest
from matplotlib.figure import Figure

from rnnbench.analysis import model_plots, show
from rnnbench.analysis.recording import decode_nodes, record_traces
from rnnbench.api import experiments
from rnnbench.data.streams import stream
from rnnbench.data.task import Batch
from rnnbench.data.trees import spans
from rnnbench.network import Network
from rnnbench.parts import MODELS, TASKS
from scripts import tutorial
from tests.helpers import TINY_SPEC, run_cli, write_spec

SHORT_RUN_OVERRIDES = [
    "train.steps=2",
    "train.curriculum=0",
    "train.validate.samples=2",
    "train.compile=false",
    "eval.samples=2",
]


@pytest.fixture
def saved_figures(monkeypatch):
    """Collect the saved figures. The files are blank, since rendering dominates the run time."""
    Figure(figsize=(0.1, 0.1)).savefig(blank := io.BytesIO(), format="png")
    figures, execute = [], experiments.execute_jobs
    monkeypatch.setattr(show, "_render_png", lambda figure: figures.append(figure) or blank.getvalue())
    monkeypatch.setattr(experiments, "execute_jobs", lambda jobs, _, *rest: execute(jobs, 0, *rest))
    return figures


@pytest.mark.parametrize("step", tutorial.parse_steps(), ids=lambda step: step.figure_path.stem)
@pytest.mark.integration
def test_a_step_prints_its_example_and_writes_its_figure(step, saved_figures):
    assert run_cli(*step.sample_arguments).stdout == step.sample_output
    assert run_cli(*step.run_arguments, *SHORT_RUN_OVERRIDES).exit_code == 0
    assert step.plot_path.is_file() and step.figure_path.stat().st_size < 60_000
    assert run_cli(*step.run_arguments, *step.exercise_overrides, "--dry-run").exit_code == 0


def test_the_overlay_has_one_slope_per_configuration_of_this_command(saved_figures):
    """In a linear RNN with orthogonal weights, each step back multiplies the gradient by about their scale."""
    spec = write_spec(TINY_SPEC, model={"name": "rnn", "activation": "linear", "hidden": 16}, task="min")
    overrides = ["train.steps=1", "train.lengths=30", "eval.lengths=2"]
    run_cli("run", spec, *overrides, "model.init_scale=1")
    run_cli("sweep", spec, *overrides, "model.init_scale=0.5,2", "--show")
    assert Path("results/exp/pictures/gradients.png").is_file()
    gradient_axes, _ = saved_figures[-1].axes
    slopes = {line.get_label(): fit_growth_rate(line) for line in gradient_axes.lines}
    assert slopes == pytest.approx({"rnn init_scale=0.5": 0.5, "rnn init_scale=2": 2}, rel=0.05)


def fit_growth_rate(line):
    distances, norms = line.get_data()
    return np.exp(np.polyfit(distances, np.log(norms), 1)[0])


@pytest.mark.parametrize("tree", ["balanced", "left"])
def test_a_nodes_value_is_the_output_for_its_subtree(tree):
    network = Network(MODELS.read_part({"name": "recursive", "tree": tree}), TASKS.read_part("min").build()).eval()
    batch = network.task.draw(1, 8, stream("show", 8))
    output = record_traces(network, batch).prediction.model
    subtree_batches = [Batch(batch.inputs[:, start:stop], batch.targets) for start, stop in spans(output.trees[0])]
    answers = [network(subtree, stream(0)).outputs.item() for subtree in subtree_batches]
    assert decode_nodes(network, output) == pytest.approx(answers, abs=1e-6)
    (axes,) = dict(show._iter_example_plots(network, 8, ""))["tree-8"].axes
    assert [float(text.get_text()) for text in axes.texts] == pytest.approx(answers[8:], abs=0.0051)


def test_a_beams_nodes_are_those_of_its_tree():
    """Two numbers have only one tree, so its root is the model's answer."""
    network = Network(MODELS.read_part({"name": "recursive", "tree": "beam"}), TASKS.read_part("min").build()).eval()
    prediction = record_traces(network, network.task.draw(1, 2, stream(0))).prediction
    *leaves, root = decode_nodes(network, prediction.model)
    assert len(leaves) == 2 and root == pytest.approx(prediction.outputs.item(), abs=1e-6)


def test_gradients_at_the_limits_of_float64_are_plotted():
    curves = {
        "exploding": np.logspace(0, 200),
        "vanishing": np.logspace(0, -300),
        "invalid": np.array([0, np.inf, np.nan]),
    }
    figure = model_plots.plot_overlaid_gradient_norms({"now": curves}, "")
    figure.draw_without_rendering()
    assert any(label.get_text().startswith("10⁻") for label in figure.axes[0].get_yticklabels())
