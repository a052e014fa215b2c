"""The example arguments of a model as a flat list of named tensors, with the axes that may vary."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn
from torch.export import Dim

from ortops.torch import _private


@dataclass
class Input:
    name: str
    example: Tensor
    # For each dynamic axis: a name, a `Dim`, `Dim.DYNAMIC` or `Dim.AUTO`.
    dynamic: dict[int, Any] = field(default_factory=dict)

    def axis_name(self, axis: int) -> str:
        given = self.dynamic[axis]
        return given if isinstance(given, str) else getattr(given, "__name__", f"{self.name}_{axis}")


class Arguments:
    """Reads `args` and the options that describe them as `torch.onnx.export` does."""

    def __init__(
        self,
        model: nn.Module,
        args: Any,
        kwargs: Mapping[str, Any] | None = None,
        input_names: Sequence[str] | None = None,
        dynamic_shapes: Any = None,
        dynamic_axes: Mapping[str, Any] | None = None,
    ) -> None:
        if isinstance(args, Mapping):
            raise TypeError("args: expected a tuple of positional arguments, got a dict; pass that as `kwargs`")
        args = (args,) if isinstance(args, Tensor) else tuple(args)
        if not kwargs and args and isinstance(args[-1], dict):
            args, kwargs = args[:-1], args[-1]
        kwargs = dict(kwargs or {})
        self._leaves, self._structure = _private.pytree.tree_flatten((args, kwargs))
        if hasattr(dynamic_shapes, "dynamic_shapes"):  # a `ShapesCollection` or `AdditionalInputs`
            dynamic_shapes = dynamic_shapes.dynamic_shapes(model, args, kwargs)
        by_name = {**inspect.signature(model.forward).bind_partial(*args).arguments, **kwargs}
        self.inputs = list(_inputs_in(by_name, dynamic_shapes, ()))
        if len(input_names or ()) > len(self.inputs):
            raise ValueError(f"input_names: expected at most {len(self.inputs)}, one per tensor, got {input_names}")
        for item, name in zip(self.inputs, input_names or (), strict=False):
            item.name = name
        if dynamic_shapes is None and dynamic_axes:
            self._apply(dynamic_axes)

    def with_tensors(self, tensors: Sequence[Tensor]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The positional and keyword arguments, with `tensors` in place of the examples."""
        supply = iter(tensors)
        leaves = [next(supply) if isinstance(leaf, Tensor) else leaf for leaf in self._leaves]
        args, kwargs = _private.pytree.tree_unflatten(leaves, self._structure)
        return args, kwargs

    def _apply(self, dynamic_axes: Mapping[str, Any]) -> None:
        inputs = {item.name: item for item in self.inputs}
        for name, axes in dynamic_axes.items():
            if name in inputs:
                named = axes if isinstance(axes, Mapping) else dict.fromkeys(axes, Dim.DYNAMIC)
                inputs[name].dynamic = _dynamic_axes(name, inputs[name].example, named)
            elif name != "loss" and not name.endswith(".grad"):
                raise ValueError(f"dynamic_axes: expected names among the inputs {list(inputs)}, got {name!r}")


def _inputs_in(value: Any, shapes: Any, path: tuple[str, ...]) -> Iterator[Input]:
    name = "_".join(path)
    if isinstance(value, Tensor):
        yield Input(name, value, _dynamic_axes(name, value, shapes))
        return
    if _private.pytree.tree_is_leaf(value):
        return
    children, _ = _private.pytree.tree_flatten(value, is_leaf=lambda item: item is not value)
    keys = list(value) if isinstance(value, Mapping) else list(range(len(children)))
    if shapes is not None and not isinstance(shapes, Mapping):
        if len(shapes) != len(keys):
            raise ValueError(f"dynamic_shapes: expected {len(keys)} entries for {name or keys}, got {len(shapes)}")
        shapes = dict(zip(keys, shapes, strict=True))
    if unknown := [key for key in shapes or () if key not in keys]:
        raise ValueError(f"dynamic_shapes: expected keys among {keys}, got {unknown}")
    for key, child in zip(keys, children, strict=True):
        yield from _inputs_in(child, (shapes or {}).get(key), (*path, str(key)))


def _dynamic_axes(name: str, tensor: Tensor, given: Any) -> dict[int, Any]:
    # A string that is short enough serves as a list of one-letter names.
    if isinstance(given, Dim) or (isinstance(given, str) and len(given) > tensor.dim()):
        raise TypeError(f"dynamic axes of {name!r}: expected a dict such as {{0: 'batch'}} or a list, got {given!r}")
    axes = dict(given) if isinstance(given, Mapping) else dict(enumerate(given or ()))
    if outside := [axis for axis in axes if not isinstance(axis, int) or not -tensor.dim() <= axis < tensor.dim()]:
        raise ValueError(f"dynamic axes of {name!r}: expected axes of a rank {tensor.dim()} tensor, got {outside}")
    return {
        axis % tensor.dim(): size
        for axis, size in axes.items()
        if size is not None and not isinstance(size, int) and size != Dim.STATIC
    }
