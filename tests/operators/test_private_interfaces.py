"""What we use of PyTorch's private interfaces is in one module, which falls back or explains itself if one moves."""

import ast
import ctypes
import re
from pathlib import Path
from unittest import mock

import pytest
import torch

import ortops.torch
from ortops.torch import _eager, _native_call, _private
from tests.test_architecture import imported

ROOT = Path(__file__).parents[2]
# Operators are named by PyTorch's schemas, which it keeps.
PRIVATE = re.compile(r"torch(?!\.ops\b)(\.\w+)*\._[A-Za-z]|symbolic_helper|(Tensor|forward_ad)\._[a-z]")


def private_names(path):
    dotted = (ast.unparse(node) for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.Attribute))
    return [name for name in (*imported(path), *dotted) if PRIVATE.match(name)]


def test_no_other_module_names_one():
    paths = [*(ROOT / "ortops/torch").rglob("*.py"), *(ROOT / "export").rglob("*.py")]
    assert [path.name for path in paths if private_names(path)] == ["_private.py"]


def test_this_pytorch_has_them_all():
    assert all(getattr(_private, name) is not None for name in _private.LAZY)
    assert _private.DispatchKeys.find() is not None and _private.parallel_for_address()
    assert _private.are_transforms_active is torch._C._are_functorch_transforms_active
    assert _private.is_tracked_by_func_grad is torch._C._functorch.is_gradtrackingtensor
    assert not _private.may_have_tangents()


def test_one_that_has_moved_is_named(monkeypatch):
    monkeypatch.setitem(_private.LAZY, "gone", "torch._gone:thing")
    with pytest.raises(ImportError, match=r"needs torch\._gone\.thing, which PyTorch .* does not have"):
        _ = _private.gone
    with pytest.raises(ImportError, match=r"needs object\._parameters"):
        _private.tables_of(object())


def test_without_dispatch_keys_and_threads_the_results_stay(monkeypatch):
    def both_passes():
        x = torch.linspace(-1, 1, 48).reshape(1, 2, 6, 4).requires_grad_()
        output = ortops.torch.attention(x, x, x)
        return output, *torch.autograd.grad(output.square().sum(), x)

    expected = both_passes()
    with monkeypatch.context() as patch:
        patch.delattr(torch._C, "_dispatch_keys")
        keys = _private.DispatchKeys.find()
    assert keys is None
    monkeypatch.setattr(_eager, "_KEYS", keys)
    try:
        with mock.patch.object(ctypes, "CDLL", return_value=object()), pytest.warns(match="runs on one"):
            _native_call.use_pytorch_threads()
        torch.testing.assert_close(both_passes(), expected, atol=0, rtol=0)
    finally:
        _native_call.use_pytorch_threads()
