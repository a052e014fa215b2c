"""`to_onnx`."""

from __future__ import annotations

import tempfile
import warnings
from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch
from torch import nn
from torch.onnx.verification import verify_onnx_program

from ortops._files import load_model
from ortops._files.tensors import SMALL_BYTES
from ortops._fusion import fuse_model
from ortops._options import Options, Precision
from ortops.export import _dynamo, _reductions, _torchscript
from ortops.export._output import Destination, check_destination, check_opset, write
from ortops.export._python_arguments import python_arguments_kept
from ortops.export._sdpa import scaled_dot_product_attention
from ortops.export._undisturbed import buffers_kept, undisturbed

_SDPA = torch.ops.aten.scaled_dot_product_attention.default
# What `torch.onnx.export(verify=True)` calls a large difference.
_LARGE_ABSOLUTE, _LARGE_RELATIVE = 1e-4, 1e-1


def to_onnx(
    model: nn.Module | torch.export.ExportedProgram,
    args: Any = (),
    f: Destination | None = None,
    *,
    dynamo: bool = True,
    unpad: bool = False,
    precision: Precision | None = None,
    **kwargs: Any,
) -> torch.onnx.ONNXProgram | None:
    """`torch.onnx.export`, after which the model's attention runs on our kernels, however it was written.

    The model is exported in the mode that it is in, and left unchanged. The file appears whole or not at all, and
    also runs without our library unless it has active dropout. `unpad` and `precision` are those of `ortops.fuse`.
    docs/export.md lists the differences.
    """
    fusing = Options(unpad, precision)
    uses_dynamo = dynamo or isinstance(model, torch.export.ExportedProgram)
    if f is not None or not uses_dynamo:
        check_destination(f)
    check_opset(kwargs.get("opset_version"))
    external_data = kwargs.pop("external_data", False)
    if uses_dynamo:
        program = _by_dynamo(model, args, kwargs, fusing)
        if f is not None:
            write(program.model, f, external_data=external_data)
        return program
    assert f is not None
    # Above 2 GB the exporter spreads the weights over a folder, and /tmp is often small or held in memory.
    beside = None if hasattr(f, "write") else Path(f).parent
    with tempfile.TemporaryDirectory(prefix=".ortops-", dir=beside) as folder:
        exported = _by_torchscript(model, args, Path(folder, "model.onnx"), kwargs, fusing)
        write(exported, f, external_data=external_data)
    return None


def _by_dynamo(model: Any, args: Any, options: dict[str, Any], fusing: Options) -> torch.onnx.ONNXProgram:
    table: dict[Any, Any] = {_SDPA: _dynamo.translation(scaled_dot_product_attention), **_reductions.translations()}
    table.update(options.pop("custom_translation_table", None) or {})
    # The exporter would act on these three when it saves or runs the model, which it cannot do without the bodies.
    keep_values = options.pop("export_params", True)
    as_inputs = options.pop("keep_initializers_as_inputs", False)
    verify = options.pop("verify", False)
    with undisturbed(model):
        program = torch.onnx.export(model, args, custom_translation_table=table, **{"verbose": False, **options})
    assert program is not None and program.exported_program is not None
    if as_inputs or not keep_values:
        _weights_to_inputs(program.model.graph, program.exported_program, keep_values=keep_values)
    fuse_model(program.model, fusing)
    for result in verify_onnx_program(program) if verify else ():
        if not (result.max_abs_diff < _LARGE_ABSOLUTE or result.max_rel_diff < _LARGE_RELATIVE):
            warnings.warn(f"output {result.name!r} differs from PyTorch by {result.max_abs_diff:.3g}", stacklevel=3)
    return program


def _weights_to_inputs(graph: ir.Graph, source: torch.export.ExportedProgram, *, keep_values: bool) -> None:
    """Small constants that the exporter made stay constants: among them are those that stand for absent inputs."""
    for name, value in list(graph.initializers.items()):
        if name in source.state_dict or (value.const_value is not None and value.const_value.nbytes >= SMALL_BYTES):
            graph.inputs.append(value)
            if not keep_values:
                graph.initializers.pop(name).const_value = None


def _by_torchscript(model: Any, args: Any, scratch: Path, options: dict[str, Any], fusing: Options) -> ir.Model:
    if isinstance(model, nn.Module) and any(getattr(module, "training", False) for module in model.modules()):
        options.setdefault("training", torch.onnx.TrainingMode.PRESERVE)
    with (
        undisturbed(model),
        buffers_kept(model),
        python_arguments_kept(model, args, options.get("kwargs")),
        _torchscript.overriding(_SDPA, scaled_dot_product_attention),
        _torchscript.keeping_unflatten_dynamic(),
    ):
        torch.onnx.export(model, args, str(scratch), dynamo=False, **options)
    exported = load_model(scratch)
    fuse_model(exported, fusing)
    return exported
