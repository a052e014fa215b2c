"""Ways to run one call of `ortops.torch`: on an instruction set, on some threads, or as ONNX nodes."""

import contextlib
import os
from unittest import mock

import onnx_ir as ir
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import ortops
from ortops import _native
from ortops._operators.bodies import attach_bodies
from ortops.torch import _eager
from ortops.torch._operator import OPERATORS
from tests.support.nodes import node_model, open_session, run_session

INSTRUCTION_SETS = _native.instruction_sets()


@contextlib.contextmanager
def instruction_set(name):
    try:
        with mock.patch.dict(os.environ, ORTOPS_ISA=name):
            _native.choose_instruction_set()
            assert _native.instruction_set() == name
            yield
    finally:
        _native.choose_instruction_set()


@contextlib.contextmanager
def torch_threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@contextlib.contextmanager
def plain_forms():
    """Send CPU tensors where those of a device without a kernel go."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(_eager, "is_ordinary", return_value=False))
        for operator in OPERATORS.values():
            if operator._plain is not None:
                plain = mock.patch.object(operator, "op", lambda *values, o=operator: o._plain(o.named(values)))
                stack.enter_context(plain)
                stack.enter_context(mock.patch.object(operator, "_run", side_effect=AssertionError("a kernel ran")))
        yield


class Recorder(TorchDispatchMode):
    """Lists each call of our operators, forward or backward, in `calls` as (name, tensors, attributes)."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        operator = next((operator for operator in OPERATORS.values() if operator.op is func), None)
        if operator is None:
            return func(*args, **(kwargs or {}))
        signature, arguments = operator.signature, operator.named(args)
        tensors = {name: arguments[name] for name in signature.inputs if arguments[name] is not None}
        self.calls.append((signature.name, tensors, {name: arguments[name] for name in signature.attributes}))
        return self.run(operator, args)

    def run(self, operator, args):
        return operator.op(*args)


def node_feeds(tensors):
    """A recorded call's tensors as a node takes them: level starts are not optional there."""
    feeds = dict(tensors)
    if "spatial_shapes" in feeds and "level_start_index" not in feeds:
        areas = feeds["spatial_shapes"].prod(1)
        feeds["level_start_index"] = areas.cumsum(0) - areas
    return feeds


class Sessions(Recorder):
    """Runs each call of our operators as an ONNX Runtime session of one node."""

    def __init__(self, threads=1):
        super().__init__()
        self.threads = threads

    def __exit__(self, kind, *rest):
        super().__exit__(kind, *rest)
        assert kind is not None or self.calls, "no session ran"

    def run(self, operator, args):
        name, tensors, attributes = self.calls[-1]
        outputs = self.run_node(name, node_feeds(tensors), attributes)
        outputs += [torch.empty(0)] * (len(operator.signature.outputs) - len(outputs))
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def run_node(self, name, feeds, attributes):
        return run_session(open_session(node_model(name, feeds, attributes), self.threads), feeds)


def _with_one_batch_axis(feeds):
    """As the exporters leave attention's mask; only the kernel takes more."""
    return {name: t.flatten(0, -4) if "query" in feeds and t.dim() > 4 else t for name, t in feeds.items()}


class Bodies(Sessions):
    """Without the library: each node's function body runs."""

    def run_node(self, name, feeds, attributes):
        feeds = _with_one_batch_axis(feeds)
        model = node_model(name, feeds, attributes)
        attach_bodies(model)
        return run_session(open_session(model, library=False), feeds)


class Lowered(Sessions):
    """Without the library, after `ortops.lower`. Integer tensors are constants, which lowering makes use of."""

    def run_node(self, name, feeds, attributes):
        feeds = _with_one_batch_axis(feeds)
        constants = {key: feeds.pop(key) for key in list(feeds) if feeds[key].dtype in (torch.int32, torch.int64)}
        model = ortops.lower(ir.to_proto(node_model(name, feeds, attributes, constants)))
        return run_session(open_session(model, library=False), feeds)


FRONT_ENDS = {"torch": contextlib.nullcontext, "onnxruntime": Sessions}
