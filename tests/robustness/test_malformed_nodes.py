"""Valid nodes, damaged at random: each gives a clear error or a right result, and never a crash or a hang."""

import math
import random
import re
from dataclasses import dataclass

import onnx
import pytest
import torch
from onnx_ir.tensor_adapters import from_torch_dtype

from ortops._operators import SIGNATURES
from ortops._operators.bodies import attach_bodies
from ortops.torch._operator import OPERATORS
from tests.operators.case import Draw
from tests.operators.examples import examples
from tests.robustness.child import in_confined_child
from tests.support.nodes import node_model, open_session, run_session, run_to_values, to_tensor

_TYPES = [
    torch.float32,
    torch.float16,
    torch.bfloat16,
    torch.float64,
    torch.int64,
    torch.int32,
    torch.uint8,
    torch.bool,
]
_HUGE = [2**24 + 1, 2**31 - 1, 2**31, 2**32 + 2, 2**62, 2**63 - 1]
_INTEGERS = [-(2**63), -(2**31) - 1, -4, -2, -1, 0, 1, 2, 3, 5, 8, 31, *_HUGE]
_FLOATS = [-math.inf, -1.0, 0.0, 1e-45, 0.5, 1.0, 2.0, 3e38, math.inf, math.nan]
_LISTS = [(0, 1, 2, 3), (0, 2, 1, 3), (3, 2, 1, 0), (0, 0, 0, 0), (0, 1, 2, 4), (-1, 0, 1, 2), (1,), (0, 1, 2, 3, 4)]


@dataclass(frozen=True)
class Hollow:
    """An empty tensor, whose other axes may be longer than numpy and PyTorch allow."""

    shape: tuple
    dtype: torch.dtype


class Node:
    def __init__(self, label, seed):
        self.operator, feeds, attributes = examples()[label]
        self.feeds, self.attributes = dict(feeds), dict(attributes)
        self.signature = SIGNATURES[self.operator]
        self.outputs = len(self.signature.outputs)
        self.random, self.draw = random.Random(f"{label} {seed}"), Draw(seed=seed)
        damages = [getattr(self, name) for name in dir(self) if name.startswith("_damage")]
        for damage in self.random.choices(damages, k=self.random.choice([1, 1, 2, 3])):
            damage()

    def __str__(self):
        tensors = {name: (list(tensor.shape), tensor.dtype) for name, tensor in self.feeds.items()}
        integers = {name: t.tolist() for name, t in self._dense().items() if t.dtype in (torch.int32, torch.int64)}
        return f"{self.operator}: {tensors}, {integers}, {self.attributes}, {self.outputs} outputs"

    def _dense(self):
        return {name: tensor for name, tensor in self.feeds.items() if isinstance(tensor, torch.Tensor)}

    def _remake(self, name, shape, dtype=None):
        """A tensor that would be too large to feed keeps its old shape."""
        dtype = dtype or self.feeds[name].dtype
        if 0 in shape:
            self.feeds[name] = Hollow(tuple(shape), dtype)
        elif math.prod(shape) < 10**5:
            self.feeds[name] = (0.1 + 1.5 * self.draw.uniform(*shape)).to(dtype)

    def _any_input(self):
        name = self.random.choice(list(self.feeds))
        return name, list(self.feeds[name].shape)

    def _damage_type(self):
        self._remake(*self._any_input(), self.random.choice(_TYPES))

    def _damage_shape(self):
        name, shape = self._any_input()
        at = self.random.randrange(len(shape) + 1)
        shape[at : at + self.random.randrange(2)] = self.random.choice([[], [0], [1], [2], [65], [1, 1, 1, 1, 1]])
        self._remake(name, shape)

    def _resize(self, *new_sizes):
        """In every input alike, which gets past the checks that compare them."""
        sizes = sorted({size for tensor in self.feeds.values() for size in tensor.shape})
        changes = dict(zip(self.random.sample(sizes, len(sizes)), new_sizes, strict=False))
        for name, tensor in list(self.feeds.items()):
            if changes.keys() & set(tensor.shape):
                self._remake(name, [changes.get(size, size) for size in tensor.shape])

    def _damage_sizes(self):
        self._resize(*self.random.choices([0, 1, 2, 17, 65], k=self.random.randint(1, 2)))

    def _damage_sizes_hugely(self):
        self._resize(*[0] * self.random.randint(1, 3), *self.random.choices(_HUGE, k=self.random.randint(1, 2)))

    def _damage_presence(self):
        name = self.random.choice(self.signature.inputs)
        if name not in self.feeds:
            self._remake(name, self.random.choice([[], [1], [2], [7], [5, 7]]), self.random.choice(_TYPES))
        elif len(self.feeds) > 1:
            del self.feeds[name]

    def _damage_values(self):
        steering = [name for name, tensor in self._dense().items() if not tensor.is_floating_point()]
        if steering:
            name = self.random.choice(steering)
            wild = self.feeds[name] = self.feeds[name].long().clone()
            for _ in range(self.random.randint(1, 2)):
                wild.view(-1)[self.random.randrange(wild.numel())] = self.random.choice(_INTEGERS)

    def _damage_attribute(self):
        if not self.signature.attributes:
            return
        name, default = self.random.choice(list(self.signature.attributes.items()))
        fitting = {int: _INTEGERS, float: _FLOATS, tuple: _LISTS}[type(default)]
        self.attributes[name] = self.random.choice(self.random.choice([fitting] * 6 + [[0, 0.5, (1,), "text"]]))

    def _damage_outputs(self):
        self.outputs = self.random.randint(1, len(self.signature.outputs) + 1)
        if "wanted" in self.attributes:
            self.attributes["wanted"] = self.random.randrange(2 ** len(self.signature.outputs))

    def session(self):
        types = {name: int(from_torch_dtype(tensor.dtype)) for name, tensor in self.feeds.items()}
        outputs = [f"output{index}" for index in range(self.outputs)]
        inputs = [name if name in self.feeds else "" for name in self.signature.inputs]
        graph = onnx.helper.make_graph(
            [onnx.helper.make_node(self.operator, inputs, outputs, domain="ortops", **self.attributes)],
            "damaged",
            [onnx.helper.make_tensor_value_info(name, types[name], None) for name in self._dense()],
            [onnx.ValueInfoProto(name=name) for name in outputs],
            [
                onnx.TensorProto(name=name, data_type=types[name], dims=tensor.shape)
                for name, tensor in self.feeds.items()
                if isinstance(tensor, Hollow)
            ],
        )
        opsets = [onnx.helper.make_opsetid("", 18), onnx.helper.make_opsetid("ortops", 1)]
        return open_session(onnx.helper.make_model(graph, opset_imports=opsets, ir_version=10))

    def outcome(self):
        try:
            session = self.session()
        except Exception as error:  # the runtime's own checks come first, and are worded its way
            assert "onnxruntime" in type(error).__module__
            return "not loaded"
        try:
            values = run_to_values(session, self._dense())
        except Exception as error:
            clear = rf"{self.operator}: (\w+[^:]*: expected .*, got |expected .*2\^63.*, got |out of memory)"
            assert re.search(rf"{clear}|Failed to allocate|overflow", str(error)), error
            return "refused"
        self._check(values)
        return "ran"

    def _check(self, values):
        """Gradients have their sources' shapes, and moderate cases equal the plain form in float64."""
        wanted = [index for index in range(len(values)) if self.attributes.get("wanted", 1) >> index & 1]
        sources = [name.removeprefix("grad_") for name in self.signature.outputs]
        for index in wanted if self.operator.endswith("Grad") else ():
            source = self.feeds.get(sources[index])
            assert values[index].shape() == ([] if source is None else list(source.shape))
        if self.operator.removesuffix("Grad") not in OPERATORS:
            self._check_against_the_body(values, wanted)
            return
        in_pytorch = OPERATORS.get(self.operator.removesuffix("Grad"))
        plain = None if in_pytorch is None else in_pytorch._plain
        if plain is None or not self._is_moderate():
            return
        arguments = {**dict.fromkeys(self.signature.inputs), **self.attributes}
        for name, tensor in self.feeds.items():
            tensor = torch.empty(tensor.shape, dtype=tensor.dtype) if isinstance(tensor, Hollow) else tensor
            arguments[name] = tensor.double().requires_grad_() if tensor.is_floating_point() else tensor
        if arguments.get("cu_seqlens_q") is not None and len(arguments["cu_seqlens_q"]) == 1:
            arguments["cu_seqlens_q"] = None  # to a node, a lone 0 means a dense batch
        exact = plain({"softmax_weights": 0, **arguments})
        exact = exact if isinstance(exact, tuple) else (exact,)
        for index in wanted:
            if not self.operator.endswith("Grad"):
                expected = exact[index]
            elif arguments[sources[index]] is not None:
                source = arguments[sources[index]]
                (expected,) = torch.autograd.grad(exact[0], source, arguments["grad"], True, materialize_grads=True)
            else:
                continue
            actual = to_tensor(values[index])
            tolerance = max(1e-4, 4 * torch.finfo(actual.dtype).eps)
            torch.testing.assert_close(
                actual.double(), expected.double(), rtol=tolerance, atol=tolerance, equal_nan=True
            )

    def _check_against_the_body(self, values, wanted):
        """For nodes that PyTorch has no function for. A body does not round activations as a lower precision does."""
        weights = [tensor for name, tensor in self.feeds.items() if name.endswith("weight")]
        is_dense = len(self._dense()) == len(self.feeds) and all(tensor.numel() for tensor in self.feeds.values())
        if not is_dense or not self._is_moderate() or any(tensor.dtype != torch.float32 for tensor in weights):
            return
        model = node_model(self.operator, self.feeds, self.attributes)
        attach_bodies(model)
        expected = run_session(open_session(model, library=False), self.feeds)
        for index in wanted:
            torch.testing.assert_close(to_tensor(values[index]), expected[index], rtol=1e-4, atol=1e-4, equal_nan=True)

    def _is_moderate(self):
        """Whether the plain form can say what is right: it lacks some options, and float32's overflows."""
        return (
            self.operator != "AttentionGrad"  # whose statistics no longer belong to its inputs
            and all(size < 100 for tensor in self.feeds.values() for size in tensor.shape)
            and all(v == 0 or 1e-3 < abs(v) < 10 for v in self.attributes.values() if isinstance(v, float))
            and all(abs(self.attributes.get(name, 0)) <= 2**62 for name in ("window_left", "window_right"))
            and not any(self.attributes.get(name) for name in ("mean_of_hidden_rows", "softmax_weights"))
            and not self.feeds.keys() & {"location_scale", "location_origin"}
        )


@pytest.mark.parametrize("seeds", [range(80), pytest.param(range(80, 1500), marks=pytest.mark.large)], ids=str)
@pytest.mark.parametrize("label", examples())
def test_a_damaged_node_gives_a_clear_error_or_a_right_result(label, seeds):
    def run():
        outcomes = set()
        for seed in seeds:
            node = Node(label, seed)
            print(seed, node, flush=True)  # the last line shows which one failed
            outcomes.add(node.outcome())
        assert outcomes >= {"ran", "refused"}

    in_confined_child(run, processor_seconds=len(seeds) // 4)
