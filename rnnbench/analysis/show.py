"""Select the plots for a trial's model and task, and write them to its directory and to TensorBoard."""

import io
from collections.abc import Iterator, Mapping
from copy import deepcopy
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure
from matplotlib.image import imread
from torch.utils.tensorboard import SummaryWriter

from rnnbench.analysis import model_plots
from rnnbench.analysis.networks import choose_lengths, load_networks
from rnnbench.analysis.recording import (
    Recording,
    compute_gradient_norms,
    compute_mean_states,
    decode_nodes,
    record_traces,
)
from rnnbench.data.spaces import Symbols
from rnnbench.data.streams import stream
from rnnbench.data.task import Batch
from rnnbench.data.trees import Tree
from rnnbench.evaluation.scoring import iter_examples
from rnnbench.execution.devices import use_torch_settings
from rnnbench.formatting import Table, escape_unprintable
from rnnbench.model import convert_to_double
from rnnbench.network import MAX_ONE_HOT_SIZE, Network
from rnnbench.report.compare import read_report_metadata
from rnnbench.report.style import use_style
from rnnbench.store.files import FIGURE_METADATA, PICTURES, write_plot
from rnnbench.store.log import open_summary_writer
from rnnbench.store.plots import PlotIndex, remove_plots
from rnnbench.training.trial import Retest

MAX_PANELS = 8
MAX_LEAVES, MAX_LOSS_STEPS, MAX_EMBEDDED_SYMBOLS = 50, 60, 2000


def _draw_batch(network: Network, length: int, count: int = 1) -> Batch:
    return network.task.draw(count, length, stream("show", length))


def _paginate(panels: dict[str, Any], page_size: int = MAX_PANELS) -> Iterator[tuple[str, str, dict[str, Any]]]:
    """Yield the file name suffix, title suffix and panels of each figure of at most `page_size` `panels`."""
    items = list(panels.items())
    pages = [dict(items[first : first + page_size]) for first in range(0, len(items), page_size)]
    for page_number, page in enumerate(pages, 1):
        title_suffix = f" ({page_number} of {len(pages)})" if len(pages) > 1 else ""
        yield f"-{page_number}" if page_number > 1 else "", title_suffix, page


def _iter_example_plots(network: Network, length: int, name: str) -> Iterator[tuple[str, Figure]]:
    task, recording = network.task, record_traces(network, batch := _draw_batch(network, length))
    input_length, subject = int(task.input_lengths(batch)[0]), f"{name}, length {length}" if task.any_length else name
    title = f"One example's input, target, output and errors: {subject}"
    yield f"answers-{length}", model_plots.plot_predictions(task, recording, title)
    symbols = task.inputs.spell(batch.inputs[0, :input_length]) if isinstance(task.inputs, Symbols) else []
    for suffix, part, panels in _paginate(recording.over_time):
        title = f"Traces by time step{part}: {subject}"
        yield f"steps-{length}{suffix}", model_plots.plot_traces(panels, input_length, symbols, title)
    if recording.curves:
        yield f"curves-{length}", model_plots.plot_curves(recording.curves, f"Scalar traces: {subject}")
    for suffix, part, panels in _paginate(recording.contents):
        title = f"Memory contents after the input{part}: {subject}"
        yield f"memory-{length}{suffix}", model_plots.plot_memory_contents(panels, title)
    for suffix, _, panels in _paginate(recording.matrices, page_size=1):
        ((part, state),) = panels.items()
        title = f"{part[0].upper()}{part[1:]} over time, by head: {subject}"
        yield f"state-{length}{suffix}", model_plots.plot_matrix_heads(state, title)
    if recording.prediction.model.trees:
        words = [_format_label(word) for word in task.spell(batch)[0]["input"]]
        yield (
            f"tree-{length}",
            model_plots.plot_trees(_label_trees(network, recording), words, f"Merge order: {subject}"),
        )


def _format_label(value: Any) -> str:
    if isinstance(value, list):
        return ",".join(map(_format_label, value))
    return f"{value:z.2f}" if isinstance(value, float) else str(value)


def _label_trees(network: Network, recording: Recording) -> dict[str, tuple[Tree, list[str]]]:
    """Return the model's tree and the task's tree by title, each with its node labels."""
    batch, output, space = recording.batch, recording.prediction.model, network.task.targets
    assert output.trees
    model_tree, values = output.trees[0], [_format_label(value) for value in decode_nodes(network, output)]
    if values and len(model_tree.children) and batch.node_targets is None:
        # Without node targets the read-out is not trained on leaves, and its output could be mistaken for the input.
        values = [value if height else "" for value, height in zip(values, model_tree.heights, strict=True)]
    trees = {"The model's tree": (model_tree, values)}
    if batch.trees:
        targets = () if batch.node_targets is None else batch.node_targets[0].split(1)
        labels = ["" if target < 0 else _format_label(*space.spell(target)) for target in targets]
        trees["The task's tree"] = batch.trees[0], labels
    return trees


def _compute_gradient_curves(networks: dict[str, Network], length: int) -> dict[str, np.ndarray]:
    *_, network = networks.values()
    task, batch = network.task, _draw_batch(network, length, count=8)
    with torch.no_grad():  # a buffer that is created at the first call must exist before it is converted
        for original in networks.values():
            original(batch, stream("show"))
    copies = {stage: convert_to_double(deepcopy(original, {id(task): task})) for stage, original in networks.items()}
    return {stage: compute_gradient_norms(copy, batch) for stage, copy in copies.items()}


def iter_plots(
    networks: dict[str, Network], lengths: list[int], name: str, board: SummaryWriter
) -> Iterator[tuple[str, Figure]]:
    """Yield the file stem and figure of each plot of the last of `networks`. The gradient plot shows them all."""
    *_, network = networks.values()
    task = network.task
    for length in lengths:
        yield from _iter_example_plots(network, length, name)

    curves = _compute_gradient_curves(networks, lengths[0])
    yield "gradients", model_plots.plot_gradient_norms(curves, f"Gradient norm by distance: {name}")

    if _draw_batch(network, lengths[0]).marks is not None:
        batch = _draw_batch(network, min(MAX_LOSS_STEPS, lengths[-1]))
        losses = task.targets.loss(record_traces(network, batch).prediction.outputs, batch.targets)[0].numpy()
        marks = batch.marks[0].numpy()  # type: ignore[index]
        yield (
            "surprise",
            model_plots.plot_token_losses(losses, task.spell(batch)[0]["target"], marks, f"Loss at each step: {name}"),
        )
    if task.forecast and isinstance(task.inputs, Symbols):
        batches = iter_examples(task, 0, "show", min(lengths[0] + 1, 64), 256)
        words, vectors = compute_mean_states(network, batches, MAX_EMBEDDED_SYMBOLS)
        if len(words) > 2:
            board.add_embedding(vectors, [escape_unprintable(repr(word)[1:-1]) for word in words], tag="mean states")
            title = f"Symbols, by the mean state before and after each: {name}"
            yield "dendrogram", model_plots.plot_dendrogram(words[:MAX_LEAVES], vectors[:MAX_LEAVES], title)


def build_parameter_table(network: Network, name: str) -> Table:
    rows = [
        [key.removeprefix("model.").removeprefix("cell."), " × ".join(map(str, weight.shape)), f"{weight.numel():,}"]
        for key, weight in network.named_parameters()
    ]
    rows.append(["total", "", f"{network.count_parameters():,}"])
    task, notes = network.task, []
    if task.inputs is task.targets and isinstance(task.inputs, Symbols) and not task.extra_inputs:
        # Measured by building the network for one more symbol.
        extended_task = deepcopy(task, {id(value): value for value in vars(task).values()})
        extended_task.inputs = extended_task.targets = Symbols(range(task.inputs.size + 1))
        embedding_size = network.embedding and network.embedding.embedding_dim
        options = network.options.model_copy(update={"embedding": embedding_size})
        if task.inputs.size != MAX_ONE_HOT_SIZE:
            per_symbol = Network(network.part, extended_task, options).count_parameters() - network.count_parameters()
            total = network.count_parameters() + per_symbol * (100_000 - task.inputs.size)
            notes.append(f"Each symbol adds {per_symbol:,} weights. With 100,000 symbols the total would be {total:,}.")
    return Table(f"Parameters by part: {name}", ["part", "shape", "weights"], rows, notes, words=2)


def _render_png(figure: Figure) -> bytes:
    figure.savefig(buffer := io.BytesIO(), format="png", dpi=110, metadata=FIGURE_METADATA)
    return buffer.getvalue()


def show_trial(job: Retest, label: str, length: int | None, untrained: bool) -> PlotIndex:
    """Replace the plots in the trial directory of `job`, and return their index."""
    name = f"{'untrained ' if untrained else ''}{label} on {job.planned.task}"
    step = None if untrained else job.planned.best_step
    with use_torch_settings(), use_style(labels=read_report_metadata([job.directory.parent]).labels):
        first, *_ = (networks := load_networks(job, untrained)).values()
        lengths, directory = choose_lengths(job, first.task, length), job.directory / PICTURES
        picture_index = PlotIndex(table=build_parameter_table(first, name), step=step)
        remove_plots(job.directory)
        with open_summary_writer(directory) as board:
            for stem, figure in iter_plots(networks, lengths, name, board):
                write_plot(directory / f"{stem}.png", png := _render_png(figure))
                board.add_image(stem, imread(io.BytesIO(png))[..., :3], dataformats="HWC")
                picture_index.titles[f"{stem}.png"] = figure.get_suptitle()
    picture_index.save(job.directory)
    return picture_index


def overlay_gradients(jobs: Mapping[str, Retest], length: int | None, untrained: bool) -> bytes:
    """Return a PNG of the gradient norms of `jobs`, which are keyed by configuration label."""
    panels: dict[str, dict[str, np.ndarray]] = {}
    labels = read_report_metadata([job.directory.parent for job in jobs.values()]).labels
    with use_torch_settings(), use_style(labels=labels):
        for label, job in jobs.items():
            first, *_ = (networks := load_networks(job, untrained)).values()
            first_length, *_ = choose_lengths(job, first.task, length)
            for stage, norms in _compute_gradient_curves(networks, first_length).items():
                panels.setdefault(stage, {})[label] = norms
        tasks = ", ".join(dict.fromkeys(job.planned.task for job in jobs.values()))
        return _render_png(model_plots.plot_overlaid_gradient_norms(panels, f"Gradient norm by distance, on {tasks}"))
