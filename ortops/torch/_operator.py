"""Each ONNX signature as a `torch.library` operator with the same inputs and attributes, so export is one to one."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ortops import _native
from ortops._operators.signature import DOMAIN, Signature
from ortops.torch import _eager, _native_call
from ortops.torch._arguments import is_tracing

Arguments = Mapping[str, Any]
# The shape and type of every output, wanted or not.
OutputRule = Callable[[Arguments], Sequence[tuple[Sequence[int], torch.dtype]]]
# (incoming gradient, arguments, saved outputs, names of the inputs that need a gradient) to gradients by input name.
GradientRule = Callable[[Tensor, Arguments, Sequence[Tensor], Sequence[str]], Mapping[str, Tensor]]

OPERATORS: dict[str, Operator] = {}

_LIBRARY = torch.library.Library(DOMAIN, "DEF")  # type: ignore[no-untyped-call]
_SCHEMA_TYPES = {int: "int", float: "float", tuple: "int[]"}
# The shape check reads these, so a CUDA kernel takes them in host memory. Callers may keep them on either side.
_READ_BY_THE_HOST = ("spatial_shapes", "level_start_index", "level_of_point")


class Operator:
    """`torch.ops.ortops.<name in snake case>`. Call it with keywords; what is left out is absent or has its default.

    `plain` computes the same in plain PyTorch, for float64 and for devices without a kernel.
    """

    def __init__(
        self, signature: Signature, outputs: OutputRule, plain: Callable[[Arguments], Any] | None = None
    ) -> None:
        self.signature = signature
        self._name, self._inputs = signature.name, signature.inputs
        self.outputs = outputs
        self._plain = plain
        self._has_cuda = signature.name in _native.CUDA_OPERATORS
        self._record: Callable[..., Any] | None = None  # runs it under autograd, without the dispatcher
        self._defaults = {**dict.fromkeys(signature.inputs), **signature.attributes}
        name = re.sub(r"(?<=.)(?=[A-Z][a-z])", "_", signature.name).lower()
        parameters = [f"Tensor{'?' if index else ''} {field}" for index, field in enumerate(signature.inputs)]
        parameters += [
            f"{'SymInt' if field == 'offset' else _SCHEMA_TYPES[type(default)]} {field}"
            for field, default in signature.attributes.items()
        ]
        results = ", ".join(["Tensor"] * len(signature.outputs))
        _LIBRARY.define(f"{name}({', '.join(parameters)}) -> ({results})", tags=(torch.Tag.pt2_compliant_tag,))  # type: ignore[no-untyped-call]
        _LIBRARY.impl(name, self._run, "CPU")  # type: ignore[no-untyped-call]
        if self._has_cuda:
            _LIBRARY.impl(name, lambda *positional: self._run(*self._placed(positional)), "CUDA")  # type: ignore[no-untyped-call]
        self.op = getattr(getattr(torch.ops, DOMAIN), name).default
        torch.library.register_fake(self.op, self._fake, lib=_LIBRARY)
        OPERATORS[signature.name] = self

    def __call__(self, **given: Any) -> Any:
        arguments = {**self._defaults, **given}
        first = arguments[self._inputs[0]]
        on_cuda = self._has_cuda and first.is_cuda
        if self._plain is None or ((on_cuda or first.is_cpu) and first.dtype != torch.float64):
            if forward_ad._current_level >= 0:
                self._refuse_tangents(arguments)
            positional = tuple(arguments.values())
            tensors = [tensor for tensor in positional[: len(self._inputs)] if tensor is not None]
            if _eager.is_ordinary(tensors, cuda=on_cuda):
                if on_cuda:
                    positional = self._placed(positional)  # before they are saved, so that the backward need not wait
                if not _eager.records_gradients(tensors):
                    return self._run(*positional)
                if self._record is not None:
                    return self._record(*positional)
            if not is_tracing() and torch._C._are_functorch_transforms_active():
                self._refuse_func_grad(arguments)
            return self.op(*positional)
        if not is_tracing():
            inputs, attributes = self._split(tuple(arguments.values()))
            # The plain forms move integers, which callers often keep on the CPU.
            self._expect_one_device([tensor for tensor in inputs if tensor is not None and tensor.is_floating_point()])
            _native_call.check(self._name, inputs, attributes, read_values=True)
        with torch.autocast(
            first.device.type if torch.amp.is_autocast_available(first.device.type) else "cpu", enabled=False
        ):
            return self._plain(arguments)

    def _expect_one_device(self, tensors: Sequence[Tensor | None]) -> None:
        devices = {tensor.device for tensor in tensors if tensor is not None}
        if len(devices) > 1:
            names = " and ".join(sorted(map(str, devices)))
            raise ValueError(f"{self._name}: expected tensors on one device, got {names}")

    def _data_inputs(self, positional: Sequence[Any]) -> list[Tensor | None]:
        return [value for name, value in zip(self._inputs, positional, strict=False) if name not in _READ_BY_THE_HOST]

    def _placed(self, positional: Sequence[Any]) -> tuple[Any, ...]:
        """The arguments of a call with CUDA tensors, each where the kernel reads it."""
        self._expect_one_device(self._data_inputs(positional))
        return tuple(
            value.cpu() if name in _READ_BY_THE_HOST and value is not None else value
            for name, value in zip(self._defaults, positional, strict=True)
        )

    def _refuse_tangents(self, arguments: Arguments) -> None:
        """PyTorch would drop them in silence, which reads as a derivative of zero."""
        tensors = (arguments[name] for name in self._inputs if arguments[name] is not None)
        if any(forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors):  # type: ignore[no-untyped-call]
            raise NotImplementedError(
                f"{self._name}: forward-mode derivatives are not supported; float64 inputs take a form that has them"
            )

    def _refuse_func_grad(self, arguments: Arguments) -> None:
        """PyTorch's own error for a custom operator names neither it nor the cause."""
        tensors = (arguments[name] for name in self._inputs if arguments[name] is not None)
        if any(torch._C._functorch.is_gradtrackingtensor(tensor) and tensor.requires_grad for tensor in tensors):
            raise NotImplementedError(f"{self._name}: torch.func's derivatives are not supported; use torch.autograd")

    def named(self, positional: Sequence[Any]) -> dict[str, Any]:
        return dict(zip(self._defaults, positional, strict=True))

    def _split(self, positional: Sequence[Any]) -> tuple[Sequence[Any], Sequence[Any]]:
        return positional[: len(self._inputs)], positional[len(self._inputs) :]

    def _run(self, *positional: Any) -> Tensor | tuple[Tensor, ...]:
        return _unwrapped(_native_call.run(self._name, *self._split(positional)))

    def _fake(self, *positional: Any) -> Tensor | tuple[Tensor, ...]:
        inputs, attributes = self._split(positional)
        self._expect_one_device(self._data_inputs(inputs) if self._has_cuda else inputs)
        examples = [0 if isinstance(attribute, torch.SymInt) else attribute for attribute in attributes]
        _native_call.check(self._name, inputs, examples, read_values=False)
        arguments = self.named(positional)
        wanted = arguments.get("wanted", 1)
        return _unwrapped(
            [
                inputs[0].new_empty(shape if wanted >> index & 1 else (0,), dtype=dtype)
                for index, (shape, dtype) in enumerate(self.outputs(arguments))
            ]
        )

    def differentiate(self, rule: GradientRule, *, unsaved: Sequence[str] = (), saves_outputs: bool = False) -> None:
        """Give the first output a gradient. The other outputs have none."""
        saved = [name for name in self._inputs if name not in unsaved]

        def setup_context(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
            arguments = self.named(inputs)
            ctx.attributes = {name: arguments[name] for name in self.signature.attributes}
            ctx.save_for_backward(*(arguments[name] for name in saved), *(output if saves_outputs else ()))
            if isinstance(output, tuple):
                ctx.mark_non_differentiable(*output[1:])
            ctx.set_materialize_grads(False)

        def backward(ctx: Any, grad: Tensor | None, *_: Any) -> tuple[Tensor | None, ...]:
            tensors = ctx.saved_tensors
            arguments = {**dict(zip(saved, tensors, strict=False)), **ctx.attributes}
            needed = [name for name, needs in zip(self._inputs, ctx.needs_input_grad, strict=False) if needs]
            gradients = {} if grad is None else rule(grad, arguments, tensors[len(saved) :], needed)
            return tuple(gradients.get(name) for name in self._defaults)

        def forward(ctx: Any, *positional: Any) -> Any:
            output = self._run(*positional)
            setup_context(ctx, positional, output)
            return output

        torch.library.register_autograd(self.op, backward, setup_context=setup_context, lib=_LIBRARY)
        methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
        function: Any = type(self._name, (torch.autograd.Function,), methods)
        self._record = function.apply


class Gradient(Operator):
    """A backward operator. Its output `grad_x` is shaped like its input `x`, and is float32 if `x` is in `float32`."""

    def __init__(self, signature: Signature, *, float32: Sequence[str] = ()) -> None:
        self._sources = [name.removeprefix("grad_") for name in signature.outputs]
        self._float32 = float32
        super().__init__(signature, self._like_sources)
        torch.library.register_autograd(self.op, self._refuse_second_derivative, lib=_LIBRARY)

    def rule(self, grad: Tensor, arguments: Arguments, _: Sequence[Tensor], needed: Sequence[str]) -> dict[str, Tensor]:
        """The `GradientRule` that calls this operator with the forward's arguments."""
        wanted = sum(1 << index for index, name in enumerate(self._sources) if name in needed)
        shared = {name: value for name, value in arguments.items() if name in self._defaults}
        results = self(**{**shared, "grad": grad, "wanted": wanted})
        return {
            name: result.to(arguments[name].dtype)
            for name, result in zip(self._sources, results, strict=True)
            if name in needed
        }

    def _like_sources(self, arguments: Arguments) -> list[tuple[Sequence[int], torch.dtype]]:
        return [
            (
                () if arguments[name] is None else arguments[name].shape,
                torch.float32 if name in self._float32 else arguments["grad"].dtype,
            )
            for name in self._sources
        ]

    def _refuse_second_derivative(self, *_: Any) -> None:
        name = self._name.removesuffix("Grad")
        raise RuntimeError(
            f"{name}: double backward is not supported; float64 inputs take a form that has second derivatives"
        )


def _unwrapped(outputs: Sequence[Tensor]) -> Tensor | tuple[Tensor, ...]:
    return outputs[0] if len(outputs) == 1 else tuple(outputs)
