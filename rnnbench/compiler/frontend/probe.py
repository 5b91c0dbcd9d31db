"""Call a step on synthetic values, at any shapes, on the CPU."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from rnnbench.compiler.errors import Unsupported
from rnnbench.compiler.frontend.dynamic_shapes import Shapes
from rnnbench.compiler.frontend.graph import Step, Tensors
from rnnbench.compiler.frontend.tracing import trace_signature
from rnnbench.compiler.torch_internals import has_gradient_hook, pytree


class HostCopies(TorchFunctionMode):
    """Replaces each tensor on another device with a copy on the CPU, the same one in every call.

    PyTorch picks other operations on a GPU, such as fused LSTM cells. A trace on the CPU is the same for every device.
    """

    def __init__(self) -> None:
        super().__init__()
        self._copies: dict[int, Tensor] = {}
        self._originals: dict[int, Tensor] = {}

    def wrap_step(self, step: Step) -> Step:
        def run_on_host(inputs: Tensors, state: Tensors) -> Any:
            with self:
                results = step(inputs, state)
            return pytree.tree_map(self._move_to_host, results)

        return run_on_host

    def get_original(self, tensor: Tensor) -> Tensor:
        """Return the tensor of which `tensor` is the copy, or `tensor` if it is not a copy."""
        return self._originals.get(id(tensor), tensor)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = pytree.tree_map(self._move_to_host, (args, kwargs or {}))
        if function is Tensor.cuda:
            return args[0]
        if function is Tensor.to:
            args = ["cpu" if isinstance(argument, str) else argument for argument in args]
        return function(*args, **kwargs | ({"device": "cpu"} if kwargs.get("device") is not None else {}))

    def _move_to_host(self, value: Any) -> Any:
        if isinstance(value, torch.device):
            return torch.device("cpu")
        if not isinstance(value, Tensor) or value.is_cpu:
            return value
        if id(value) not in self._copies:
            with torch.enable_grad():  # the copy of a non-leaf tensor must not be a leaf, which would be a weight
                copy = value.detach().cpu().requires_grad_(value.requires_grad) if value.is_leaf else value.cpu()
            if isinstance(value, nn.Parameter):
                copy = nn.Parameter(copy, value.requires_grad)
            if has_gradient_hook(value):  # so that tracing rejects it
                copy.register_hook(lambda gradient: gradient)
            self._copies[id(value)], self._originals[id(copy)] = copy, value
        return self._copies[id(value)]


class Probe:
    """`state` and `inputs` are one step's real arguments. Synthetic ones take their dtypes, and any integer values.

    `self.step` and the synthetic arguments are on the CPU, whichever device the real ones are on.
    """

    def __init__(self, step: Step, inputs: Tensors, state: Tensors) -> None:
        self._templates, self._state_count = [*state, *inputs], len(state)
        self.device, self.host_copies = inputs[0].device, HostCopies()
        self.step = step if self.device.type == "cpu" else self.host_copies.wrap_step(step)

    def make_arguments(
        self,
        shapes: Shapes,
        batch_size: int = 1,
        requires_grad: Sequence[bool] = (),
        device: torch.device | str = "cpu",
    ) -> tuple[list[Tensor], list[Tensor]]:
        """Return inputs and a state. Floats lie in [0, 1), where most functions are defined.

        `shapes` and `requires_grad` list the state's tensors, and then the inputs.
        """
        generator, tensors = torch.Generator().manual_seed(0), []
        for template, example_shape in zip(self._templates, shapes, strict=True):
            shape = (batch_size, *example_shape[1:])
            if template.is_floating_point():
                tensors.append(torch.rand(shape, generator=generator, dtype=template.dtype))
            elif template.shape[1:] == shape[1:]:
                tensors.append(template[:1].cpu().expand(shape).clone())
            else:
                tensors.append(torch.zeros(shape, dtype=template.dtype))
        tensors = [tensor.to(device) for tensor in tensors]
        for tensor, flag in zip(tensors, requires_grad, strict=False):
            tensor.requires_grad_(flag)
        return tensors[self._state_count :], tensors[: self._state_count]

    @torch.no_grad()
    def find_growing_axes(self, shapes: Shapes) -> dict[int, int]:
        """Return, by index, the axis along which each growing tensor of the state gains a row in one step."""
        inputs, state = self.make_arguments(shapes)
        try:
            next_state = self.step(inputs, state)[1]
        except (RuntimeError, ValueError, IndexError, AssertionError) as error:
            raise Unsupported(f"its step fails on a batch of one example ({error})") from None
        axes = {}
        for index, (old, new) in enumerate(zip(state, next_state, strict=True)):
            growth = [new_size - old_size for old_size, new_size in zip(old.shape, new.shape, strict=False)]
            if old.dim() != new.dim() or set(growth) - {0, 1} or sum(growth) > 1:
                raise Unsupported(f"its state changes shape from {tuple(old.shape)} to {tuple(new.shape)} in one step")
            if any(growth):
                axes[index] = growth.index(1)
        return axes

    def trace_signature(self, shapes: Shapes) -> tuple[Any, ...]:
        return trace_signature(self.step, *self.make_arguments(shapes))
