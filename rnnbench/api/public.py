"""The public names of the `rnnbench` package."""

from rnnbench.api.catalog import describe
from rnnbench.api.diagnostics import check, profile, sample
from rnnbench.api.experiments import evaluate, sweep
from rnnbench.api.json_schema import schema
from rnnbench.api.replay import run
from rnnbench.api.scorecards import scorecard
from rnnbench.api.templates import new
from rnnbench.api.trained import load, predict, probe, show
from rnnbench.cell import Cell, as_model, unroll
from rnnbench.data.metrics import ACCURACY, MAE, PERPLEXITY, Metric
from rnnbench.data.spaces import Bits, Fields, Reals, Space, Symbols
from rnnbench.data.task import Batch, Task
from rnnbench.errors import InputError, Refused
from rnnbench.layer.rnn import RNN
from rnnbench.model import Model, Output, Steps
from rnnbench.options import Options
from rnnbench.parts import CellPart, ModelPart
from rnnbench.report.compare import Outcome, compare

__all__ = [
    "ACCURACY", "MAE", "PERPLEXITY", "RNN", "Batch", "Bits", "Cell", "CellPart", "Fields", "InputError", "Metric",
    "Model", "ModelPart", "Options", "Outcome", "Output", "Reals", "Refused", "Space", "Steps", "Symbols", "Task",
    "as_model", "check", "compare", "describe", "evaluate", "load", "new", "predict", "probe", "profile", "run",
    "sample", "schema", "scorecard", "show", "sweep", "unroll",
]  # fmt: skip
