"""Each ONNX signature as a `torch.library` operator with the same inputs and attributes, so export is one to one."""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ortops._operators import output_shapes
from ortops._operators.signature import DOMAIN, Signature
from ortops.torch import _eager, _native_call, _private
from ortops.torch._arguments import is_tracing

Arguments = Mapping[str, Any]
# (incoming gradient, arguments, saved outputs, names of the inputs that need a gradient) to gradients by input name.
GradientRule = Callable[[Tensor, Arguments, Sequence[Tensor], Sequence[str]], Mapping[str, Tensor]]
# The same by position, for ordinary CPU tensors and no second derivative: (incoming gradient, saved inputs and outputs,
# attributes, whether each input needs a gradient) to the gradient of each input.
Shortcut = Callable[[Tensor, Sequence[Any], tuple[Any, ...], tuple[bool, ...]], Sequence[Tensor | None]]

OPERATORS: dict[str, Operator] = {}

_LIBRARY = torch.library.Library(DOMAIN, "DEF")  # type: ignore[no-untyped-call]
_SCHEMA_TYPES = {int: "int", float: "float", tuple: "int[]"}


class Operator:
    """`torch.ops.ortops.<name in snake case>`. Call it with keywords; what is left out is absent or has its default.

    `plain` computes the same in plain PyTorch, for float64 and for devices without a kernel.
    """

    # In a graph these may be larger than what they overlay. In PyTorch, as in its own attention, that is an error.
    _never_widen: Sequence[str] = ("mask", "bias")

    def __init__(
        self, signature: Signature, shapes: output_shapes.Rule, plain: Callable[[Arguments], Any] | None = None
    ) -> None:
        self.signature = signature
        self._name, self._inputs = signature.name, signature.inputs
        self._shapes = shapes
        self._plain = plain
        # Runs it under autograd, without the dispatcher, given the inputs, all attributes and a list for the outputs.
        self._apply: Callable[..., Tensor] | None = None
        self._defaults = {**dict.fromkeys(signature.inputs), **signature.attributes}
        # Saved programs call an operator by position, so its schema stays, and a later revision is another operator.
        title = signature.name + (f"Revision{signature.revision}" if signature.since else "")
        name = re.sub(r"(?<=.)(?=[A-Z][a-z])", "_", title).lower()
        parameters = [f"Tensor{'?' if index else ''} {field}" for index, field in enumerate(signature.inputs)]
        parameters += [
            f"{'SymInt' if field == 'offset' else _SCHEMA_TYPES[type(default)]} {field}"
            for field, default in signature.attributes.items()
        ]
        results = ", ".join(["Tensor"] * len(signature.outputs))
        _LIBRARY.define(f"{name}({', '.join(parameters)}) -> ({results})", tags=(torch.Tag.pt2_compliant_tag,))  # type: ignore[no-untyped-call]
        _LIBRARY.impl(name, self._run, "CPU")  # type: ignore[no-untyped-call]
        self.op = getattr(getattr(torch.ops, DOMAIN), name).default
        torch.library.register_fake(self.op, self._fake, lib=_LIBRARY)
        OPERATORS[title] = self

    def __call__(self, **given: Any) -> Any:
        return self.call({**self._defaults, **given})

    def call(self, arguments: Arguments) -> Any:
        """`arguments` has every input and attribute, in order."""
        positional = tuple(arguments.values())
        first = positional[0]
        if self._plain is None or (first.is_cpu and first.dtype != torch.float64):
            if _private.may_have_tangents():
                self._refuse_tangents(arguments)
            count = len(self._inputs)
            tensors = [tensor for tensor in positional[:count] if tensor is not None]
            if _eager.is_ordinary(tensors):
                if not _eager.records_gradients(tensors):
                    return self._run(*positional)
                if self._apply is not None:
                    outputs: list[Tensor] = []
                    output = self._apply(*positional[:count], positional[count:], outputs)
                    return output if len(outputs) == 1 else (output, *outputs[1:])
            if not is_tracing() and _private.are_transforms_active():
                self._refuse_func_grad(arguments)
            return self.op(*positional)
        if not is_tracing():
            inputs, attributes = self._split(positional)
            # The plain forms move integers, which callers often keep on the CPU.
            self._expect_one_device([tensor for tensor in inputs if tensor is not None and tensor.is_floating_point()])
            _native_call.check(self._name, inputs, attributes, read_values=True)
        with torch.autocast(
            first.device.type if torch.amp.is_autocast_available(first.device.type) else "cpu", enabled=False
        ):
            return self._plain(arguments)

    def first_output(self, inputs: Sequence[Tensor | None], attributes: Sequence[Any], trains: bool) -> Tensor:
        """The shortest way, for a caller that has found its tensors ordinary, on the CPU, and of the kernel's types."""
        if trains and self._apply is not None:
            return self._apply(*inputs, attributes, [])
        return _native_call.run(self._name, inputs, attributes, 1)[0]

    def _expect_one_device(self, tensors: Sequence[Tensor | None]) -> None:
        devices = {tensor.device for tensor in tensors if tensor is not None}
        if len(devices) > 1:
            names = " and ".join(sorted(map(str, devices)))
            raise ValueError(f"{self._name}: expected tensors on one device, got {names}")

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
        if any(_private.is_tracked_by_func_grad(tensor) and tensor.requires_grad for tensor in tensors):
            raise NotImplementedError(f"{self._name}: torch.func's derivatives are not supported; use torch.autograd")

    def outputs(self, arguments: Arguments) -> list[tuple[Sequence[Any], torch.dtype]]:
        """The shape and type of every output, wanted or not."""
        given = (name for name in self._inputs if arguments[name] is not None and name not in self._never_widen)
        shapes = self._shapes({name: arguments[name].shape for name in given}, arguments, _broadcast)
        return [(shape, self._dtype_of(index, arguments)) for index, shape in enumerate(shapes)]

    def _dtype_of(self, index: int, arguments: Arguments) -> torch.dtype:
        """Outputs after the first are statistics. The operator that reads no floats writes packed bits."""
        own: torch.dtype = arguments[self._inputs[0]].dtype
        return torch.float32 if index else own if own.is_floating_point else torch.uint8

    def named(self, positional: Sequence[Any]) -> dict[str, Any]:
        return dict(zip(self._defaults, positional, strict=True))

    def _split(self, positional: Sequence[Any]) -> tuple[Sequence[Any], Sequence[Any]]:
        return positional[: len(self._inputs)], positional[len(self._inputs) :]

    def _run(self, *positional: Any) -> Tensor | tuple[Tensor, ...]:
        count = len(self._inputs)
        return _unwrapped(_native_call.run(self._name, positional[:count], positional[count:]))

    def _fake(self, *positional: Any) -> Tensor | tuple[Tensor, ...]:
        inputs, attributes = self._split(positional)
        self._expect_one_device(inputs)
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

    def differentiate(
        self,
        rule: Gradient | GradientRule,
        *,
        unsaved: Sequence[str] = (),
        saves_outputs: bool = False,
        shortcut: Shortcut | None = None,
    ) -> None:
        """Give the first output a gradient. The other outputs have none."""
        if isinstance(rule, Gradient):
            shortcut = rule.shortcut(self)
            rule = rule.rule
        names, attribute_names = self._inputs, tuple(self.signature.attributes)
        is_saved = [name not in unsaved for name in names]
        saved = [*itertools.compress(names, is_saved)]

        def save(ctx: Any, inputs: Sequence[Any], attributes: Sequence[Any], outputs: Sequence[Tensor]) -> None:
            ctx.attributes = attributes
            ctx.save_for_backward(*itertools.compress(inputs, is_saved), *(outputs if saves_outputs else ()))
            ctx.set_materialize_grads(False)

        def gradients(ctx: Any, grad: Tensor | None, tensors: Sequence[Any] = ()) -> Iterator[Tensor | None]:
            if grad is None:
                return itertools.repeat(None, len(names))
            tensors = tensors or ctx.saved_tensors
            arguments = dict(zip(saved, tensors, strict=False))
            arguments.update(zip(attribute_names, ctx.attributes, strict=True))
            needed = [*itertools.compress(names, ctx.needs_input_grad)]
            return map(rule(grad, arguments, tensors[len(saved) :], needed).get, names)

        def setup_context(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
            outputs = output if isinstance(output, tuple) else (output,)
            save(ctx, *self._split(inputs), outputs)
            ctx.mark_non_differentiable(*outputs[1:])

        def backward(ctx: Any, grad: Tensor | None, *_: Any) -> tuple[Tensor | None, ...]:
            return *gradients(ctx, grad), *[None] * len(attribute_names)

        torch.library.register_autograd(self.op, backward, setup_context=setup_context, lib=_LIBRARY)

        # Autograd spends time on each argument and each result, so it sees the attributes as one and a single output.
        def eager_forward(ctx: Any, *arguments: Any) -> Tensor:
            *inputs, attributes, outputs = arguments
            outputs += _native_call.run(self._name, inputs, attributes)
            save(ctx, inputs, attributes, outputs)
            return outputs[0]  # type: ignore[no-any-return]

        def eager_backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
            if shortcut is None or grad is None or torch.is_grad_enabled() or _private.may_have_tangents():
                return *gradients(ctx, grad), None, None
            tensors = ctx.saved_tensors  # checkpointing allows one reading
            if _eager.is_ordinary([tensor for tensor in (grad, *tensors) if tensor is not None]):
                return *shortcut(grad, tensors, ctx.attributes, ctx.needs_input_grad), None, None
            return *gradients(ctx, grad, tensors), None, None

        methods = {"forward": staticmethod(eager_forward), "backward": staticmethod(eager_backward)}
        self._apply = _private.plain_apply(type(self._name, (torch.autograd.Function,), methods))


class Gradient(Operator):
    """A backward operator. Its output `grad_x` is shaped like its input `x`, and is float32 if `x` is in `float32`."""

    _never_widen = ()

    def __init__(self, signature: Signature, *, float32: Sequence[str] = ()) -> None:
        self._sources = [name.removeprefix("grad_") for name in signature.outputs]
        self._places = {name: index for index, name in enumerate(self._sources)}
        self._float32 = float32
        super().__init__(signature, self._like_sources)
        torch.library.register_autograd(self.op, self._refuse_second_derivative, lib=_LIBRARY)

    def rule(self, grad: Tensor, arguments: Arguments, _: Sequence[Tensor], needed: Sequence[str]) -> dict[str, Tensor]:
        """The `GradientRule` that calls this operator with the forward's arguments."""
        defaults, wanted = self._defaults, 0
        places = [(name, self._places[name]) for name in needed if name in self._places]
        for _name, index in places:
            wanted |= 1 << index
        own = dict(zip(defaults, map(arguments.get, defaults, defaults.values()), strict=True))
        own["grad"], own["wanted"] = grad, wanted
        results, found = self.call(own), {}
        for name, index in places:
            result, dtype = results[index], arguments[name].dtype
            found[name] = result if result.dtype == dtype else result.to(dtype)
        return found

    def shortcut(self, forward: Operator, outputs: Sequence[str] = ()) -> Shortcut:
        """`rule` with all look-ups by name done beforehand. `outputs` are our names for those that `forward` saves."""
        given, settings = forward.signature.inputs, [*forward.signature.attributes]
        pick_inputs = itemgetter(*map(["grad", *given, *outputs].index, self._inputs))
        pick_attributes = itemgetter(
            *(len(settings) if name == "wanted" else settings.index(name) for name in self.signature.attributes)
        )

        @functools.cache
        def plan(needs: tuple[bool, ...]) -> tuple[int, list[tuple[int, int]]]:
            places = [(given.index(name), index) for name, index in self._places.items() if needs[given.index(name)]]
            return sum(1 << index for _, index in places), places

        def gradients(
            grad: Tensor, saved: Sequence[Any], attributes: tuple[Any, ...], needs: tuple[bool, ...]
        ) -> list[Tensor | None]:
            wanted, places = plan(needs)
            inputs = pick_inputs((grad, *saved))
            results = _native_call.run(self._name, inputs, pick_attributes((*attributes, wanted)), wanted)
            found: list[Tensor | None] = [None] * len(given)
            for place, index in places:
                found[place] = results[index]  # autograd casts it to its input's type
            return found

        return gradients

    def _like_sources(self, shapes: output_shapes.Shapes, *_: Any) -> list[output_shapes.Shape]:
        return [tuple(shapes.get(name, ())) for name in self._sources]

    def _dtype_of(self, index: int, arguments: Arguments) -> torch.dtype:
        own: torch.dtype = arguments["grad"].dtype
        return torch.float32 if self._sources[index] in self._float32 else own

    def _refuse_second_derivative(self, *_: Any) -> None:
        name = self._name.removesuffix("Grad")
        raise RuntimeError(
            f"{name}: double backward is not supported; float64 inputs take a form that has second derivatives"
        )


def _unwrapped(outputs: Sequence[Tensor]) -> Tensor | tuple[Tensor, ...]:
    return outputs[0] if len(outputs) == 1 else tuple(outputs)


def _broadcast(shapes: list[output_shapes.Shape]) -> output_shapes.Shape:
    """Of shapes that are known to fit. Comparing a symbolic size would put a guard on it."""

    def longest(sizes: Sequence[Any]) -> Any:
        return next((size for size in sizes if not (isinstance(size, int) and size == 1)), 1)

    return tuple(map(longest, itertools.zip_longest(*map(reversed, shapes), fillvalue=1)))[::-1]
