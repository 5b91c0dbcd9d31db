"""Wrap an `nn.Module` class for a spec: a sequence layer as a model, a step module as a cell. Keywords are options."""

import inspect
import re
from collections.abc import Collection
from functools import cache, partial
from typing import Annotated, Any, ClassVar

import torch
from pydantic import BeforeValidator, Field, PositiveInt, create_model
from torch import Tensor, nn

from rnnbench import options
from rnnbench.errors import InputError
from rnnbench.model import Component, Model, Output, Steps
from rnnbench.origins import Address
from rnnbench.plugins.step_modules import Returns, StepModuleCell
from rnnbench.plugins.user_code import call_user_code
from rnnbench.scalars import infer_scalar, validate_mapping_keys

RESERVED_NAMES = ("hidden", "name")
"""A spec gives these another meaning, so a constructor's keyword of such a name gets a prefix: `layer_hidden`."""
FIELD_PREFIX = "keyword_"
"""Keeps the field of a keyword from colliding with pydantic's attributes."""
AMBIGUOUS_WORDS = ("none", "inf", "nan")
"""These stay strings for a keyword whose default is a string, as in `reduction: none`."""
STATE_SIZE_NAME = re.compile(r"(n_|num_|d_|dim_)?(hidden|hid|units|h|state)(_?(size|dim|features|units))?|out_features")
"""A constructor's second parameter of such a name is the state's size, even if it has a default."""


class PlainModel(Model):
    """A wrapped layer. Its input is projected linearly, unless it is `nested` in a model of the same width."""

    layer_class: ClassVar[type[nn.Module]]

    class Options(options.Options):
        hidden: PositiveInt = 64
        """The width, which the layer's constructor takes first."""

    def __init__(self, inputs: int, options: Options, nested: bool = False) -> None:
        super().__init__(options.hidden)
        self.project = nn.Identity() if nested and inputs == options.hidden else nn.Linear(inputs, options.hidden)
        self.layer = call_user_code(self.layer_class, options.hidden, **_get_keywords(options))
        if getattr(self.layer, "batch_first", True) is False:
            raise InputError(f"{type(self).__name__} would read the batch axis as time. Set batch_first: true.")
        self.causal = getattr(self.layer, "causal", True) is not False
        self.exact_gradients = getattr(self.layer, "exact_gradients", True)

    def forward(self, steps: Steps) -> Output:
        x = self.project(steps.x)
        result = call_user_code(self.layer, x)
        features = result[0] if isinstance(result, tuple | list) and result else result
        if not isinstance(features, Tensor) or features.shape != x.shape:
            actual = tuple(features.shape) if isinstance(features, Tensor) else f"a {type(features).__name__}"
            expected = f"(batch, time, width) = {tuple(x.shape)}"
            raise InputError(f"{type(self).__name__}.forward gave {actual}, not {expected}")
        return Output(features)


class PlainCell(StepModuleCell):
    """A wrapped step module. If its constructor takes one width, an input of another width is projected linearly."""

    layer_class: ClassVar[type[nn.Module]]
    size_count: ClassVar[int]
    """2 if the constructor starts with the input's and the state's sizes, and 1 if it starts with one width."""

    class Options(options.Options):
        hidden: PositiveInt = 64
        """The state's size, which the module's constructor takes after the input's."""
        returns: Returns | None = None
        """What `forward` returns, if that cannot be inferred."""

    def __init__(self, inputs: int, options: Options) -> None:
        sizes = (inputs, options.hidden)[-self.size_count :]
        module = call_user_code(self.layer_class, *sizes, **_get_keywords(options))
        super().__init__(module, torch.empty(0, sizes[0]), options.returns)
        self.project = nn.Identity() if inputs == sizes[0] else nn.Linear(inputs, sizes[0])

    def forward(self, x: Tensor, state: Any) -> tuple[Tensor, Any]:
        return super().forward(self.project(x), state)


def _get_keywords(options: options.Options) -> dict[str, Any]:
    """Return the constructor's keywords among `options` that differ from their defaults."""
    return {
        name.removeprefix(FIELD_PREFIX): value
        for name, value in options
        if name.startswith(FIELD_PREFIX) and repr(value) != repr(type(options).model_fields[name].default)
    }


def _convert_argument(value: Any, default: Any = None) -> Any:
    """Return `value` with its text converted to numbers, booleans and None. `default` settles ambiguous types."""
    if isinstance(value, list | tuple):
        return (list if isinstance(default, list) else tuple)(map(_convert_argument, value))
    if isinstance(value, dict):
        validate_mapping_keys(value)
        return {str(key): _convert_argument(item) for key, item in value.items()}
    if isinstance(value, Address):
        raise ValueError("an option cannot be a class or function. Set it in the constructor of a subclass.")
    if not isinstance(value, str):
        return value
    if isinstance(default, int | float):  # the default's type decides, so quotes do not make it a string
        value = value if getattr(value, "explicit_type", None) is float else str(value)
    elif getattr(value, "explicit_type", None) is str or (isinstance(default, str) and value in AMBIGUOUS_WORDS):
        return str(value)
    if value.lower() == "none":
        return None
    scalar = infer_scalar(value)
    if isinstance(default, int | float) and isinstance(scalar, str):
        raise ValueError(f"needs {'true or false' if isinstance(default, bool) else 'a number'}, not '{value}'.")
    return float(scalar) if isinstance(default, float) and type(scalar) is int else scalar


def _is_serializable(value: Any) -> bool:
    if type(value) in (tuple, list):
        return all(map(_is_serializable, value))
    return type(value) in (bool, int, str) or (type(value) is float and abs(value) < float("inf"))


def _build_field(name: str, default: Any, annotation: Any = None) -> tuple[Any, Any]:
    """Return the pydantic field for the keyword `name`. A `default` that a spec cannot express becomes None."""
    default = ... if default is inspect.Parameter.empty else default if _is_serializable(default) else None
    field = Field(default, alias=f"layer_{name}" if name in RESERVED_NAMES else name)
    if annotation in (str, "str") and default is not None:
        return str, field
    return Annotated[Any, BeforeValidator(partial(_convert_argument, default=default))], field


def _list_positional_parameters(method: Any) -> list[inspect.Parameter]:
    """Return the named parameters of `method` that can be passed by position, without `self`."""
    parameters = inspect.signature(getattr(method, "original_method", method)).parameters.values()  # of TorchScript
    return [parameter for parameter in parameters if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD][1:]


def _find_state_size_parameter(layer: Any) -> str | None:
    """Return the name of the second parameter of the constructor of `layer`, if it can be the state's size."""
    for parameter in _list_positional_parameters(layer.__init__)[1:2]:
        if parameter.default is parameter.empty or STATE_SIZE_NAME.fullmatch(parameter.name):
            return parameter.name
    return None


def is_step_module(layer: Any, option_keys: Collection[str], needs_cell: bool) -> bool:
    """Return whether `layer` computes one step, as opposed to a sequence. `needs_cell` if only a cell is allowed.

    Both may take an optional state. Such a class is a step module if its name ends in "Cell", or if its constructor
    requires a second size. It is a sequence layer if `option_keys` set that size, which `hidden` otherwise does.
    """
    parameters = _list_positional_parameters(layer.forward)
    if len(parameters) < 2 or issubclass(layer, nn.RNNBase | nn.MultiheadAttention):
        return False
    if needs_cell or parameters[1].default is inspect.Parameter.empty:
        return True
    keywords = {parameter.name: parameter for parameter in _list_positional_parameters(layer.__init__)}
    size_name = _find_state_size_parameter(layer)
    if size_name and (f"layer_{size_name}" if size_name in RESERVED_NAMES else size_name) in option_keys:
        return False
    requires_size = size_name is not None and keywords[size_name].default is inspect.Parameter.empty
    has_returns = "returns" in option_keys and "returns" not in keywords
    return (
        layer.__name__.endswith("Cell")
        or has_returns
        or (requires_size and bool(STATE_SIZE_NAME.fullmatch(size_name or "")))
    )


def wrap_layer(layer: Any, option_keys: Collection[str] = (), is_step: bool = False) -> type[Component]:
    """Return the model or cell class for `layer`. A constructor with `**keywords` accepts all of `option_keys`."""
    parameters = inspect.signature(layer.__init__).parameters.values()
    has_var_keyword = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
    own_keys = (*RESERVED_NAMES, "returns") if is_step else RESERVED_NAMES
    extra_keys = [str(key) for key in option_keys if has_var_keyword and key not in own_keys]
    return _create_class(layer, tuple(sorted(extra_keys)), is_step)


@cache
def _create_class(layer: type[nn.Module], extra_keys: tuple[str, ...], is_step: bool) -> type[Component]:
    base, size_count = (PlainCell, 2 if _find_state_size_parameter(layer) else 1) if is_step else (PlainModel, 1)
    _, *parameters = inspect.signature(layer.__init__).parameters.values()
    if not parameters or parameters[0].kind in (inspect.Parameter.KEYWORD_ONLY, inspect.Parameter.VAR_KEYWORD):
        raise ValueError(f"the constructor of {layer.__name__} must take the width first.")
    if parameters[0].name in ("config", "cfg", "configuration"):
        raise ValueError(
            f"the constructor of {layer.__name__} takes a configuration, not the width. Name a subclass with: "
            "def __init__(self, width): super().__init__(YourConfig(width, ...))"
        )
    fields: dict[str, Any] = {
        FIELD_PREFIX + parameter.name: _build_field(parameter.name, parameter.default, parameter.annotation)
        for parameter in parameters[size_count:]
        if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
    }
    aliases = {field.alias for _, field in fields.values()}
    fields |= {FIELD_PREFIX + name: _build_field(name, None) for name in extra_keys if name not in aliases}
    members = {
        "layer_class": layer,
        "size_count": size_count,
        "Options": create_model("Options", __base__=base.Options, **fields),
        "recipe": getattr(layer, "recipe", {}),
        "__doc__": layer.__doc__,
        "__module__": layer.__module__,
    }
    return type(layer.__name__, (base,), members)
