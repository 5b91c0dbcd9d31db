"""Each private PyTorch API in use behaves as assumed, so that a failure names the one that changed."""

import re
from pathlib import Path

import torch

from rnnbench.compiler import torch_internals
from tests.helpers import ROOT


def test_dispatch_mode_intercepts_operations_and_is_detected():
    names = []

    class Recorder(torch_internals.DispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            names.append(op.__name__)
            return super().__torch_dispatch__(op, types, args, kwargs)

    x = torch.ones(2)
    with Recorder():
        assert (x + x).tolist() == [2, 2] and torch_internals.is_being_traced()
    assert "add.Tensor" in names and not torch_internals.is_being_traced()


def test_decomposition_table_is_keyed_by_overload():
    decomposed = torch_internals.decomposition_table[torch.ops.aten.hardsigmoid.default](torch.tensor([0.0, 9.0]))
    assert decomposed.tolist() == [0.5, 1]


def test_schema_identifies_mutating_operations():
    assert torch_internals.is_mutating(torch.ops.aten.add_.Tensor)
    assert not torch_internals.is_mutating(torch.ops.aten.add.Tensor)


def test_version_counts_in_place_changes():
    assert torch_internals.get_version(torch.ones(1).add_(1).mul_(2)) == 2


def test_hooks_are_listed():
    layer = torch.nn.Linear(1, 1)
    assert not list(torch_internals.iter_forward_hooks(layer)) and not torch_internals.has_gradient_hook(layer.weight)
    layer.register_forward_pre_hook(min)
    layer.register_forward_hook(max)
    layer.weight.register_hook(abs)
    assert list(torch_internals.iter_forward_hooks(layer)) == [min, max]
    assert torch_internals.has_gradient_hook(layer.weight)


def test_foreach_operations_copy_scale_and_norm():
    tensors = [torch.zeros(2), torch.zeros(1)]
    torch_internals.foreach_copy_(tensors, [torch.tensor([3.0, 4.0]), torch.ones(1)])
    torch_internals.foreach_mul_(tensors, 2)
    assert torch.stack(torch_internals.foreach_norm(tensors)).tolist() == [10, 2]


def test_pytree_flattens_containers():
    assert torch_internals.pytree.tree_leaves({"a": [1, (2,)]}) == [1, 2]


def test_extension_path_exists():
    assert Path(torch_internals.EXTENSION_PATH).is_file()


def test_no_other_module_uses_a_private_api():
    sources = [path for directory in ("rnnbench", "tasks") for path in (ROOT / directory).rglob("*.py")]
    pattern = re.compile(r"(?<!`)\btorch(\.\w+)*\._[a-zA-Z]|from torch\S* import _")
    assert [path.name for path in sources if pattern.search(path.read_text("utf-8"))] == ["torch_internals.py"]


def test_backward_and_global_hooks_are_detected():
    layer = torch.nn.Linear(1, 1)
    with torch.nn.modules.module.register_module_forward_hook(max):
        assert torch_internals.has_hooks(layer)
    assert not torch_internals.has_hooks(layer)
    layer.register_full_backward_hook(max)
    assert torch_internals.has_hooks(layer)


def test_transforms_are_detected():
    assert torch.func.vmap(lambda x: x * torch_internals.is_transform_active())(torch.ones(1)).item() == 1
    with torch.autograd.forward_ad.dual_level():
        assert torch_internals.is_transform_active()
    assert not torch_internals.is_transform_active()


def test_saved_tensor_hooks_are_suspended_and_restored():
    x, saved = torch.ones(1, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda packed: x):
        with torch_internals.suspend_saved_tensor_hooks():
            x.sin()
        assert not saved
        x.sin()
    assert len(saved) == 1
