"""Every interface of PyTorch's that we use and that it does not promise to keep.

One that has moved costs speed where the public way gives the same answer. Otherwise it fails when it is used, with a
message that names it, and nothing else is affected.
"""

from __future__ import annotations

import ctypes
import pkgutil
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

_SYMBOLIC_HELPER = "torch.onnx.symbolic_helper"
_TORCHSCRIPT = "torch.onnx._internal.torchscript_exporter"
# Attributes of this module, each imported at its first use: most are slow to import, and serve export alone.
LAZY = {
    "FakeTensorMode": "torch._subclasses.fake_tensor:FakeTensorMode",
    "TorchDispatchMode": "torch.utils._python_dispatch:TorchDispatchMode",
    "TrainingIRVerifier": "torch._export.verifier:TrainingIRVerifier",
    "check": "torch:_check",
    "compiling_state": "torch._export.utils:_compiling_state_context",
    "core_aten_decompositions": "torch._decomp:core_aten_decompositions",
    "disable_current_modes": "torch.utils._python_dispatch:_disable_current_modes",
    "enable_python_dispatcher": "torch._dispatch.python:enable_python_dispatcher",
    "get_decompositions": "torch._decomp:get_decompositions",
    "pytree": "torch.utils._pytree",
    "reference_layer_norm": "torch._refs:native_layer_norm",
    "torchscript_is_constant": f"{_SYMBOLIC_HELPER}:_is_constant",
    "torchscript_is_none": f"{_SYMBOLIC_HELPER}:_is_none",
    "torchscript_rank": f"{_SYMBOLIC_HELPER}:_get_tensor_rank",
    "torchscript_registry": f"{_TORCHSCRIPT}.registration:registry",
    "torchscript_sizes": f"{_SYMBOLIC_HELPER}:_get_tensor_sizes",
    "torchscript_unflatten": f"{_TORCHSCRIPT}.symbolic_opset13:unflatten",
}


def __getattr__(name: str) -> Any:
    if name not in LAZY:
        raise AttributeError(name)
    if (found := _find(LAZY[name])) is None:
        raise _moved(LAZY[name])
    globals()[name] = found
    return found


def _find(path: str) -> Any:
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        return None


def _moved(path: str) -> ImportError:
    return ImportError(
        f"this part of ortops needs {path.replace(':', '.')}, which PyTorch {torch.__version__} does not have there; "
        "upgrade ortops, or install an earlier PyTorch"
    )


def _function(path: str, fallback: Callable[..., Any] | None = None) -> Any:
    """For those that `torch.compile` must find as plain globals."""

    def explain(*_: Any) -> Any:
        raise _moved(path)

    return _find(path) or fallback or explain


def _member(owner: Any, path: str) -> Any:
    found = owner
    for name in path.split("."):
        if not hasattr(found, name):
            raise _moved(f"{type(owner).__name__}.{path}")
        found = getattr(found, name)
    return found


make_subclass = _function("torch:Tensor._make_subclass")
without_torch_function = _function("torch._C:DisableTorchFunctionSubclass")
tree_map_only = _function("torch.utils._pytree:tree_map_only")
# Without these two, PyTorch raises an error of its own, which is only less clear.
are_transforms_active = _function("torch._C:_are_functorch_transforms_active", lambda: False)
is_tracked_by_func_grad = _function("torch._C._functorch:is_gradtrackingtensor", lambda _: False)


def plain_apply(function: Any) -> Any:
    """An autograd function's `apply`, less the Python in front of it, which serves `torch.func` alone."""
    return getattr(super(torch.autograd.Function, function), "apply", function.apply)


def may_have_tangents() -> bool:
    return getattr(forward_ad, "_current_level", 0) >= 0


def parallel_for_address() -> int:
    """Of `torch_parallel_for`, or 0, with which the kernels take one thread."""
    # Windows does not look for a symbol in a library's dependencies.
    library = Path(torch.__file__).parent / "lib/torch_cpu.dll" if sys.platform == "win32" else torch._C.__file__
    try:
        return ctypes.cast(ctypes.CDLL(str(library)).torch_parallel_for, ctypes.c_void_p).value or 0
    except (OSError, AttributeError):
        return 0


class DispatchKeys:
    """Tracers, modes, transforms and unusual tensors all show as a dispatch key, of a tensor or of the thread."""

    def __init__(self) -> None:
        core, key = torch._C, torch._C.DispatchKey
        self._of_tensor, self._of_thread = core._dispatch_keys, core._dispatch_tls_local_include_set
        self._is_excluded, self._autograd = core._dispatch_tls_is_dispatch_key_excluded, key.AutogradFunctionality
        self._is_profiling = core._autograd._profiler_enabled
        on_cpu = core.DispatchKeySet(key.CPU).add(key.BackendSelect).add(key.ADInplaceOrView)
        on_cpu = on_cpu.add(key.AutogradCPU).add(key.AutocastCPU)
        self._unusual = ~on_cpu.raw_repr()

    @staticmethod
    def find() -> DispatchKeys | None:
        """Without them, every call takes the dispatcher."""
        try:
            return DispatchKeys()
        except (AttributeError, TypeError):
            return None

    def are_usual(self, tensors: Sequence[Tensor]) -> bool:
        keys, of_tensor = self._of_thread().raw_repr(), self._of_tensor
        for tensor in tensors:
            keys |= of_tensor(tensor).raw_repr()
        return not keys & self._unusual and not self._is_profiling()

    def exclude_autograd(self) -> bool:
        return self._is_excluded(self._autograd)


def example_of(size: torch.SymInt) -> int | None:
    """The value that a symbolic size has in the example. Asking with `int` would fix it in the trace."""
    hint: int | None = _member(size, "node.hint")
    return hint


def schema_of(op: Any) -> Any:
    return _member(op, "_schema")


def version_of(tensor: Tensor) -> int:
    """It counts writes in place."""
    return int(_member(tensor, "_version"))


def tables_of(module: nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """Where a module keeps its own parameters, and its buffers."""
    return _member(module, "_parameters"), _member(module, "_buffers")


def has_step_hooks(optimizer: torch.optim.Optimizer) -> bool:
    return bool(_member(optimizer, "_optimizer_step_pre_hooks") or _member(optimizer, "_optimizer_step_post_hooks"))


def swap_python_kernel(op: Any, key: Any, kernel: Any) -> Any:
    """Give `op` this kernel, or none, in the Python dispatcher. Returns the one that it had."""
    kernels, cache = _member(op, "py_kernels"), _member(op, "_dispatch_cache")
    earlier = kernels.pop(key, None)
    if kernel is not None:
        kernels[key] = kernel
    cache.clear()
    return earlier


def has_custom_symbolic(name: str) -> bool:
    group = __getattr__("torchscript_registry").get_function_group(name)
    return group is not None and bool(_member(group, "_functions._overrides"))
