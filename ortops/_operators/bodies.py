"""Standard ONNX for our nodes: as function bodies that travel with a file, or in place of one node.

A registered kernel wins over a model-local function of the same name, and without the library the function runs.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from ortops._operators import SIGNATURES
from ortops._operators.attention import ATTENTION
from ortops._operators.builder import Builder, constant_of
from ortops._operators.signature import DOMAIN, DOMAIN_VERSION, MIN_OPSET, Signature

_FIRST_IR_VERSION_WITH_FUNCTIONS = 8
# `onnxruntime.quantization` takes any node called Attention for Microsoft's and turns it into a QAttention, unless it
# has this attribute. It means nothing to us.
_QUANTIZER_GUARD = "qkv_hidden_sizes"


def root_graphs(model: ir.Model) -> list[ir.Graph]:
    """The main graph and the body of each local function."""
    return [model.graph, *(function.graph for function in model.functions.values())]


def our_nodes(model: ir.Model) -> Iterator[ir.Node]:
    """Every node of our domain, in subgraphs and local functions too."""
    for graph in root_graphs(model):
        yield from (node for node in ir.traversal.RecursiveGraphIterator(graph) if node.domain == DOMAIN)


def attributes_of(node: ir.Node) -> dict[str, Any]:
    """A node's attributes by name, with the defaults filled in."""
    given = {name: attribute if attribute.is_ref() else attribute.value for name, attribute in node.attributes.items()}
    given.pop(_QUANTIZER_GUARD, None)
    return {**SIGNATURES[node.op_type].attributes, **given}


def why_library_is_needed(node: ir.Node) -> str | None:
    """Why no standard ONNX can stand in for this node, or None if some can."""
    signature = SIGNATURES.get(node.op_type)
    if signature is None or _revision_of(node) > signature.revision:
        return "it was written by a newer ortops; upgrade"
    if signature.is_random(attributes_of(node)):
        return "it draws dropout bits"
    return "it is a backward pass" if signature.standard is None else None


def standard_form(node: ir.Node, g: Builder) -> Sequence[ir.Value]:
    """Write into `g` what `node` computes, leaving out all that the node does not use, and return its outputs."""
    signature = SIGNATURES[node.op_type]
    assert signature.standard is not None
    given = dict(zip(signature.inputs, node.inputs, strict=False))
    inputs = {name: None if _is_neutral(signature, name, given.get(name)) else given[name] for name in signature.inputs}
    return signature.standard(g, inputs, attributes_of(node))[: len(node.outputs)]


def attach_bodies(model: ir.Model) -> None:
    """Give the model one function body for each of our operators in it, so that it runs without the library.

    An operator gets none if any of its nodes needs the library. Loading then fails, where a body would skip dropout.
    Call this last: optimizers inline functions.
    """
    for identifier in [identifier for identifier in model.functions if identifier[0] == DOMAIN]:
        del model.functions[identifier]
    by_name: dict[str, list[ir.Node]] = defaultdict(list)
    for node in our_nodes(model):
        if _revision_of(node) < 1:
            raise ValueError(f"node {node.name or ''!r}: revision: expected 1 or more, got {_revision_of(node)}")
        by_name[node.op_type].append(node)
    if not by_name:
        return
    opset = model.opset_imports.setdefault("", MIN_OPSET)
    if opset < MIN_OPSET:
        raise ValueError(f"ortops nodes need opset {MIN_OPSET} or later, got {opset}")
    model.opset_imports[DOMAIN] = DOMAIN_VERSION
    model.ir_version = max(model.ir_version, _FIRST_IR_VERSION_WITH_FUNCTIONS)
    for node in by_name.get(ATTENTION.name, ()):
        node.attributes[_QUANTIZER_GUARD] = ir.AttrInt64s(_QUANTIZER_GUARD, [0])
    for name, nodes in by_name.items():
        if not any(why_library_is_needed(node) for node in nodes):
            body = _body(SIGNATURES[name], _settle_outputs(nodes), _settle_fields(nodes), opset)
            model.functions[body.identifier()] = body


def _revision_of(node: ir.Node) -> int:
    return node.attributes.get_int("revision", 1)


def _is_neutral(signature: Signature, name: str, value: ir.Value | None) -> bool:
    if value is None:
        return True
    is_small = value.shape is None or all(size == 1 for size in value.shape)
    array = constant_of(value) if name in signature.neutral and is_small else None
    return array is not None and array.size == 1 and bool(np.all(array == signature.neutral[name]))


def _settle_outputs(nodes: Sequence[ir.Node]) -> int:
    """Give the nodes the same number of outputs, as one body needs, and no more than are used.

    Unused float32 statistics would break a later conversion of the model to float16.
    """
    used = (i for node in nodes for i, value in enumerate(node.outputs) if value.uses() or value.is_graph_output())
    signature = SIGNATURES[nodes[0].op_type]
    count = max(used, default=0) + 1 if "wanted" in signature.attributes else len(signature.outputs)
    for node in nodes:
        node.resize_outputs(count)
        if "wanted" in signature.attributes:
            node.attributes["wanted"] = ir.AttrInt64("wanted", 2**count - 1)
        for index, value in enumerate(node.outputs):
            value.name = value.name or f"{node.outputs[0].name}.{index}"
    return count


def _settle_fields(nodes: Sequence[ir.Node]) -> int:
    """Give the nodes the inputs and attributes of the latest among them, as one body needs, and return its revision."""
    signature = SIGNATURES[nodes[0].op_type]
    revision = max(map(_revision_of, nodes))
    inputs, attributes = signature.fields_of(revision)
    for node in nodes:
        if _revision_of(node) == revision:
            continue
        g = Builder(MIN_OPSET)
        had = len(node.inputs)
        node.resize_inputs(len(inputs))
        for index in range(had, len(inputs)):
            neutral = g.constant(signature.neutral[inputs[index]])
            neutral.name = f"{node.outputs[0].name}.{inputs[index]}"
            node.replace_input_with(index, neutral)
        node.prepend(g.nodes)
        for name in attributes:
            node.attributes.setdefault(name, ir.convenience.convert_attribute(name, signature.attributes[name]))
    return revision


def _body(signature: Signature, outputs: int, revision: int, opset: int) -> ir.Function:
    assert signature.standard is not None
    listed, written = signature.fields_of(revision)
    kinds = {name: ir.convenience.convert_attribute(name, signature.attributes[name]).type for name in written}
    inputs = {name: ir.Value(name=name) for name in listed}
    g = Builder(opset)
    references = {name: ir.RefAttr(name, name, kind) for name, kind in kinds.items()}
    results = signature.standard(
        g, {**dict.fromkeys(signature.inputs), **inputs}, {**signature.attributes, **references}
    )
    results = [g.Identity(result) for result in results[:outputs]]
    graph = ir.Graph(list(inputs.values()), results, nodes=g.nodes, opset_imports={"": opset})
    # Each branch named its values on its own, and ONNX wants names that are unique across branches.
    for number, node in enumerate(graph.all_nodes()):
        node.name = f"{node.name} ({number})" if node.name and not node.name.startswith("node_") else f"n{number}"
        for index, value in enumerate(node.outputs):
            value.name = f"v{number}_{index}" if index else f"v{number}"
    declared = [ir.Attr(name, kind, None) for name, kind in {**kinds, "revision": ir.AttributeType.INT}.items()]
    if signature.name == ATTENTION.name:
        declared.append(ir.Attr(_QUANTIZER_GUARD, ir.AttributeType.INTS, None))
    return ir.Function(DOMAIN, signature.name, graph=graph, attributes=declared)
