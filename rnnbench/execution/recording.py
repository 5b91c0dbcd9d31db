"""Record the ATen operations of one eager step, with their Python arguments and the tensors that they read.

A Python value can affect a step only through these, wherever it is stored. So code that was compiled when the step had
an equal recording is still valid.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from rnnbench.compiler.frontend.gradients import backpropagate
from rnnbench.compiler.torch_internals import DispatchMode, has_gradient_hook

LIFT_CONSTANT = torch.ops.aten.lift_fresh.default
"""The operation that receives the result of `torch.tensor` and `torch.from_numpy`."""
SEQUENCES = (list, tuple)


class StepRecording(DispatchMode):
    """A dispatch mode that appends each operation to `operations`."""

    def __init__(self, arguments: Sequence[Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.operations: list[Hashable] = []
        self.external_tensors: dict[int, Tensor] = {}
        """By id, the tensors that the step reads and neither receives nor computes: weights and buffers."""
        self.disables_gradients = False
        """Whether an operation ran without autograd, as the `forward` of a `torch.autograd.Function` does."""
        self.is_backward = False
        self._tensors = list(arguments)  # the references prevent reuse of the ids
        self._keys: dict[int, Hashable] = {id(tensor): (Tensor, index) for index, tensor in enumerate(arguments)}

    def encode_value(self, value: Any) -> Hashable:
        if type(value) is int:
            return value
        if key := self._keys.get(id(value)):
            return key
        if isinstance(value, SEQUENCES):
            return tuple(map(self.encode_value, value))
        if isinstance(value, Tensor):
            return self._encode_unknown_tensor(value)
        return repr(value)  # it distinguishes 1 from 1.0, and is equal for NaNs

    def _encode_unknown_tensor(self, tensor: Tensor) -> Hashable:
        if self.is_backward and not isinstance(tensor, nn.Parameter) and tensor.layout == torch.strided:
            # Autograd returns a saved tensor as another object on the same memory.
            for known in self._tensors:
                if known.layout == torch.strided and known.data_ptr() == tensor.data_ptr():
                    return self._keys[id(known)], tensor.shape, tensor.stride()
        self.external_tensors[id(tensor)] = tensor
        self._keys[id(tensor)] = id(tensor), tensor.shape, tensor.dtype, tensor.requires_grad, has_gradient_hook(tensor)
        return self._keys[id(tensor)]

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op is LIFT_CONSTANT:
            arguments: Hashable = args[0].dtype, repr(args[0].tolist())
        else:
            arguments = self.encode_value((*args, *kwargs.items()) if kwargs else args)
        has_autograd = torch.is_grad_enabled()
        self.disables_gradients |= not has_autograd
        self.operations.append((id(op), has_autograd, arguments))
        result = op(*args, **kwargs)
        for tensor in result if isinstance(result, SEQUENCES) else (result,):
            if isinstance(tensor, Tensor) and id(tensor) not in self._keys:
                self._keys[id(tensor)] = Tensor, len(self._tensors)
                self._tensors.append(tensor)
        return result


class _HookDetector(TorchFunctionMode):
    registers_hook = False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.registers_hook |= function is Tensor.register_hook
        return function(*args, **kwargs or {})


def record_step(call_step: Callable[[], Sequence[Any]], arguments: Sequence[Tensor]) -> StepRecording:
    """Return the recording of `call_step`, which reads `arguments` and returns a flat list of results.

    It includes the backward pass if that may run Python code: a custom `torch.autograd.Function`, or a tensor's hook.
    """
    recording = StepRecording(arguments)
    with recording:
        with _HookDetector() as detector:
            results = call_step()
        recording.operations.append(recording.encode_value(results))
        if torch.is_grad_enabled() and (recording.disables_gradients or detector.registers_hook):
            recording.is_backward = True
            tensors = [result for result in results if isinstance(result, Tensor)]
            weights = [tensor for tensor in recording.external_tensors.values() if not has_gradient_hook(tensor)]
            gradients = backpropagate(tensors, list(map(torch.ones_like, tensors)), [*arguments, *weights])
            recording.operations.append(recording.encode_value(gradients))
    return recording
