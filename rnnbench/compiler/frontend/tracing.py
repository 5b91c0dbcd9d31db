"""Record one step of one example, and its derivative from autograd, as the ATen operations that they call.

`make_fx` does the same, but importing it and tracing with it take several times as long as the rest of compilation.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from rnnbench.compiler.errors import Unsupported
from rnnbench.compiler.frontend.complex_numbers import as_real
from rnnbench.compiler.frontend.gradients import GradientMask, backpropagate
from rnnbench.compiler.frontend.graph import (
    Node,
    Port,
    Step,
    Tensors,
    assign_ports,
    find_instances,
    get_op_name,
    map_instances,
)
from rnnbench.compiler.frontend.recorder import Recorder, make_out_of_place
from rnnbench.compiler.torch_internals import DispatchMode, has_gradient_hook, is_mutating

TENSOR_CONSTRUCTORS = (torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor)


class _Tracer(Recorder):
    """Records each operation as it is called, in-place ones included."""

    mutates_aliases = False
    """Whether an operation has written to memory that several tensors share."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = get_op_name(op), kwargs or {}
        if torch.Tag.nondeterministic_seeded in op.tags:
            raise Unsupported(f"it draws random numbers in its step ({name}); draw them in noise()")
        has_mask = any(tensor.dtype == torch.bool for tensor in find_instances(Tensor, args[1:]))
        if torch.Tag.data_dependent_output in op.tags:
            raise Unsupported("it converts a tensor to a Python value, with item() or in an if; use torch.where")
        if torch.Tag.dynamic_output_shape in op.tags and (name != "index" or has_mask):
            raise Unsupported(f"the output shape of {name} depends on a tensor's values")
        if name.startswith("as_strided") and (args[0].storage_offset() or not args[0].is_contiguous()):
            raise Unsupported("it depends on a tensor's memory layout (as_strided, or an in-place change to a view)")
        node_args, node_kwargs = map_instances(Tensor, self.get_node, (args, kwargs))
        recorded_op = op
        if is_mutating(op):
            aliases = self._find_aliases(list(find_instances(Tensor, kwargs.get("out", args[:1]))))
            if any(node.op is None for node in aliases):
                raise Unsupported(f"it changes its input, its state or a weight in place ({name})")
            if len(aliases) == 1 and name.endswith("_") and hasattr(torch.ops.aten, name[:-1]):
                recorded_op = make_out_of_place(name)  # no other tensor observes the mutation
            else:
                self.mutates_aliases = True
        result = op(*args, **kwargs)
        self.add_node(recorded_op, node_args, node_kwargs, result)
        return result

    def _find_aliases(self, tensors: list[Tensor]) -> set[Node]:
        """Return the nodes whose tensors share storage with any of `tensors`."""
        addresses = {tensor.untyped_storage().data_ptr() for tensor in tensors}
        bindings = self._bindings.values()
        return {
            node for node, tensor in bindings if tensor.numel() and tensor.untyped_storage().data_ptr() in addresses
        }


class _FunctionGuard(TorchFunctionMode):
    """Rejects or replaces the functions that read or write a tensor's values without calling the dispatcher."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in (Tensor.tolist, Tensor.numpy, Tensor.__array__):
            raise Unsupported(f"it copies a tensor's values out of PyTorch ({function.__name__})")
        lists = [argument for argument in args if isinstance(argument, list | tuple)]
        if function in TENSOR_CONSTRUCTORS and list(find_instances(Tensor, lists)):
            raise Unsupported(f"it passes a list of tensors to {function.__name__}; use torch.stack")
        if function == Tensor.data.__set__:  # type: ignore[attr-defined]
            raise Unsupported("it assigns to a tensor's data; use x + (y - x).detach()")
        if function is F.scaled_dot_product_attention:  # its fused kernels are tagged as random even without dropout
            with sdpa_kernel(SDPBackend.MATH):
                return function(*args, **kwargs or {})
        return (_encode_one_hot if function is F.one_hot else function)(*args, **kwargs or {})


def _encode_one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    if num_classes < 0:
        raise Unsupported("it calls one_hot without num_classes")
    classes = torch.arange(num_classes)
    checked = classes.index_select(0, tensor.flatten()).view(*tensor.shape, 1)  # raises if an index is out of range
    return (checked == classes).long()


class Trace(NamedTuple):
    nodes: list[Node]
    inputs: dict[Port, Node]
    outputs: dict[Port, Node]
    arguments: dict[Port, Tensor]
    """The tensor for each of `inputs`, weights included."""
    mutates_aliases: bool


def trace_step(step: Step, inputs: Tensors, state: Tensors, mask: GradientMask | None) -> Trace:
    """Return the trace of `step` on one example's `inputs` and `state`. It has a backward part if there is a `mask`."""
    arguments = assign_ports("input", inputs) | assign_ports("state", state)
    if mask:
        for tensor, requires_grad in zip(arguments.values(), mask.inputs + mask.state, strict=True):
            tensor.requires_grad_(requires_grad)
        outputs, next_state = step(inputs, state)
        arguments |= assign_ports("grad_output", [torch.ones_like(y) if y.requires_grad else None for y in outputs])
        pairs = zip(next_state, mask.state, strict=True)
        arguments |= assign_ports("grad_next", [torch.ones_like(tensor) if live else None for tensor, live in pairs])
    with _Tracer(arguments) as tracer, torch.set_grad_enabled(mask is not None):
        with _FunctionGuard():
            outputs, next_state = step(inputs, state)
        results = assign_ports("output", outputs) | assign_ports("next", next_state)
        if mask:
            results |= _trace_backward(arguments | assign_ports("weight", tracer.weights), results)
        output_nodes = {port: tracer.get_node(tensor) for port, tensor in results.items()}
    arguments |= assign_ports("weight", tracer.weights)
    return Trace(tracer.nodes, tracer.inputs, output_nodes, arguments, tracer.mutates_aliases)


def _trace_backward(arguments: dict[Port, Tensor], results: dict[Port, Tensor]) -> dict[Port, Tensor]:
    def get_gradient_port(port: Port) -> Any:
        return f"grad_{port[0]}", port[1]

    if any(map(has_gradient_hook, arguments.values())):  # a hook expects the total gradient, once
        raise Unsupported("a weight, or the state that its step receives, has a gradient hook")
    ports = [port for port in results if get_gradient_port(port) in arguments]
    seeds = [arguments[get_gradient_port(port)] for port in ports]
    gradients = backpropagate([results[port] for port in ports], seeds, list(arguments.values()))
    outputs = {}
    for (port, tensor), gradient in zip(arguments.items(), gradients, strict=True):
        if gradient is not None:
            outputs[get_gradient_port(port)] = as_real(gradient)
        elif tensor.requires_grad and port[0] != "weight":
            outputs[get_gradient_port(port)] = torch.zeros_like(tensor)
    return outputs


class _SignatureRecorder(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Any] = []

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        self.calls.append((function, _extract_numbers((args, kwargs, result))))
        return result


def _extract_numbers(value: Any) -> Any:
    if isinstance(value, Tensor):
        return tuple(value.shape)
    if isinstance(value, slice):
        return _extract_numbers((value.start, value.stop, value.step))
    if isinstance(value, list | tuple | dict):
        return tuple(map(_extract_numbers, value.values() if isinstance(value, dict) else value))
    return value if isinstance(value, int | float) and math.isfinite(value) else None


@torch.no_grad()
def trace_signature(step: Step, inputs: Tensors, state: Tensors) -> tuple[Any, ...]:
    """Return the functions that `step` calls, with their scalar arguments and shapes. It is cheaper than a trace."""
    # Under a dispatch mode, a step that checks `is_being_traced` takes the same path as in a trace.
    with DispatchMode(), _SignatureRecorder() as recorder:  # type: ignore[no-untyped-call]
        step(inputs, state)
    return tuple(recorder.calls)
