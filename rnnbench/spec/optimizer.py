"""The `train.optimizer` option, and parameter groups with their own learning rate and weight decay."""

from inspect import signature
from typing import Annotated, Any, Literal, get_args

from pydantic import Field, NonNegativeFloat, PlainSerializer, PlainValidator

from rnnbench.errors import suggest_name
from rnnbench.options import Options
from rnnbench.plugins.loading import Function, is_address, load_object

BuiltIn = Literal["adam", "adamw", "muon", "rmsprop", "sgd"]
Address = Annotated[str, Field(pattern=r"\w:\w+$")]
KEYWORDS = ("lr", "weight_decay", "momentum", "smoothing")
"""The keys of `train` that are passed to a user's optimizer factory, if it has parameters of these names."""


def list_keywords(factory: Function) -> list[str]:
    return [key for key in KEYWORDS if key in signature(factory.function).parameters]


def _read_optimizer(value: Any) -> Any:
    if isinstance(value, Function) or value in get_args(BuiltIn):
        return value
    if not isinstance(value, str) or not is_address(value):
        hint = suggest_name(str(value), get_args(BuiltIn))
        raise ValueError(f"unknown optimiser '{value}'. {hint} Name a function of your own as my_file.py:name.")
    factory = Function(*load_object(value))
    try:
        signature(factory.function).bind("network", **dict.fromkeys(list_keywords(factory)))
    except TypeError:
        raise ValueError(f"{factory.name} may require only the network and {', '.join(KEYWORDS)}.") from None
    return factory


def _dump_optimizer(optimizer: str | Function) -> str:
    return optimizer if isinstance(optimizer, str) else optimizer.name


OptimizerName = Annotated[
    BuiltIn | Function,
    PlainValidator(_read_optimizer, json_schema_input_type=BuiltIn | Address),
    PlainSerializer(_dump_optimizer),
]


class ParameterGroup(Options):
    match: str
    """A pattern for the names in `network.named_parameters()`, such as `readout.*`."""
    lr: NonNegativeFloat | None = None
    """Their learning rate, at its peak. By default `train.lr`."""
    weight_decay: NonNegativeFloat | None = None
    """Their weight decay, biases included. By default `train.weight_decay` applies."""
