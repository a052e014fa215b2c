"""A model's parameters and buffers, each once however many names it has."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import onnx_ir as ir
from onnx_ir.tensor_adapters import TorchTensor
from torch import Tensor, nn

from ortops.torch import _private


@dataclass(eq=False)
class Weight:
    tensor: Tensor
    is_parameter: bool
    names: list[str] = field(default_factory=list)
    # Where modules keep it: a table of parameters or buffers, and the key.
    slots: list[tuple[dict[str, Any], str]] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.names[0]


def weights_of(model: nn.Module) -> list[Weight]:
    found: dict[int, Weight] = {}
    for prefix, module in model.named_modules(remove_duplicate=False):
        parameters, buffers = _private.tables_of(module)
        for table in (parameters, buffers):
            for key, tensor in table.items():
                if tensor is not None:
                    weight = found.setdefault(id(tensor), Weight(tensor, table is parameters))
                    weight.names.append(f"{prefix}.{key}" if prefix else key)
                    weight.slots.append((table, key))
    return list(found.values())


def initialize(graph: ir.Graph, value: ir.Value, tensor: Tensor, *, stays_input: bool) -> None:
    """Give a graph input its content. Unless it stays an input, which a caller may override, it is a constant."""
    value.const_value = TorchTensor(tensor.detach().cpu(), name=value.name)
    graph.register_initializer(value)
    if not stays_input:
        graph.inputs.remove(value)
