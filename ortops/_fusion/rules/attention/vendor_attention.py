"""Rules for ONNX Runtime's own `Attention`, `QAttention` and `MultiHeadAttention`, as their CPU kernels compute them.

The first two hold their projections, which become three linear layers as an exporter would write them.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from ortops._fusion.editing.editor import Edit, Editor, NearMissError
from ortops._fusion.editing.vendor_nodes import check_modelled
from ortops._fusion.graph.dims import Shape, static
from ortops._fusion.graph.nodes import attribute, is_used, operand, optional_input, stored_tensor
from ortops._fusion.graph.vendor_facts import VENDOR
from ortops._fusion.masks.term_reader import TermReader
from ortops._fusion.rules.attention import attention, vendor_masks
from ortops._fusion.rules.attention.attention_nodes import Operand, match_operands, with_past
from ortops._operators.attention import BHSD, BSHD

_COMMON = ("num_heads", "scale", "unidirectional", "mask_filter_value")
_ABSENT = {"do_rotary": 0, "rotary_embedding_dim": 0, "past_present_share_buffer": 0}


def fuse_attention(editor: Editor, node: ir.Node) -> None:
    with editor.attempt("Attention", node) as g:
        _check_no_cache(node, past=4)
        check_modelled(node, 6, outputs=(0,), read=(*_COMMON, "qkv_hidden_sizes"), **_ABSENT)
        spans = _projection_spans(g, node)
        products = [g.MatMul(operand(node), _columns(g, operand(node, 1), span)) for span in spans]
        tensors = [_heads(g, node, *pair, bias=2) for pair in zip(products, spans, strict=True)]
        _write(editor, g, tensors, optional_input(node, 3), optional_input(node, 5))


def fuse_quantized(editor: Editor, node: ir.Node) -> None:
    with editor.attempt("Attention", node) as g:
        _check_no_cache(node, past=8)
        check_modelled(node, 8, outputs=(0,), read=_COMMON, **_ABSENT)
        tensors = []
        for span in _projection_spans(g, node):
            weight, bias, scale = (_columns(g, operand(node, index), span) for index in (1, 2, 4))
            zero = (given := optional_input(node, 7)) and _columns(g, given, span)
            inputs = [operand(node), weight, operand(node, 3), scale, optional_input(node, 6), zero, bias]
            (product,) = g.node("MatMulIntegerToFloat", inputs, {}, domain=VENDOR)
            tensors.append(_heads(g, node, product, span))
        _write(editor, g, tensors, optional_input(node, 5), None)


def fuse_multi_head(editor: Editor, node: ir.Node) -> None:
    with editor.attempt("Attention", node) as g:
        check_modelled(node, 8, outputs=range(3), read=_COMMON)
        given = (optional_input(node, index) for index in range(3))
        shapes = [None if value is None else g.facts.shape(value) for value in given]
        if [len(shape or ()) for shape in shapes] not in ([3, 3, 3], [3, 4, 4]):
            raise NearMissError("its queries, keys and values are packed into one input, or their rank is unknown")
        widths = [_width(shape or ()) for shape in shapes]
        # Keys and values whose heads are split come from a cache, and the kernel takes their bias to be in them.
        tensors = [
            (operand(node, index), BHSD) if len(shape or ()) == 4 else _heads(g, node, operand(node, index), span, 3)
            for index, (shape, span) in enumerate(zip(shapes, _spans(widths), strict=True))
        ]
        pasts = [optional_input(node, index) for index in (6, 7)]
        presents = [value if value.name else None for value in node.outputs[1:3]]
        if any(pasts) and (sum(map(bool, [*pasts, *presents])) < 4 or tensors[1][1] == BHSD):
            raise NearMissError("it has only a part of a cache, which runtimes read differently")
        for index, (past, present) in enumerate(itertools.zip_longest(pasts, presents), 1):
            tensors[index] = with_past(g, tensors[index], past, present)
        _write(editor, g, tensors, optional_input(node, 4), optional_input(node, 5), pasts[0])


def _check_no_cache(node: ir.Node, past: int) -> None:
    if optional_input(node, past) is not None or any(map(is_used, node.outputs[1:])):
        raise NearMissError("its cache holds keys and values in one tensor, which only its own kernel does not copy")


def _width(shape: Shape) -> int:
    width = shape[2] if len(shape) == 3 else shape[1] * shape[3]
    if not isinstance(width, int):
        raise NearMissError("the width of its heads is unknown")
    return width


def _spans(widths: Sequence[int]) -> list[range]:
    return [range(*edges) for edges in itertools.pairwise([0, *itertools.accumulate(widths)])]


def _projection_spans(g: Edit, node: ir.Node) -> list[range]:
    """Which columns of the one weight give the queries, the keys and the values."""
    shape = static(g.facts.shape(operand(node, 1)))
    if shape is None or len(shape) != 2 or len(g.facts.shape(operand(node)) or ()) != 3:
        raise NearMissError("the shape of its weight or the rank of its input is unknown")
    widths = attribute(node, "qkv_hidden_sizes") or [shape[1] // 3] * 3
    if len(widths) != 3 or sum(widths) != shape[1] or widths[0] != widths[1]:
        raise NearMissError("its weight does not part into queries, keys and values")
    return _spans(widths)


def _columns(g: Edit, value: ir.Value, span: range) -> ir.Value:
    """A part of a weight, a bias or a scale. One number holds for all columns."""
    shape, tensor = static(g.facts.shape(value)), stored_tensor(value)
    if shape in ((), (1,)):
        return value
    if shape is None or shape[-1] < span.stop:
        raise NearMissError("its bias or its scales are not known to suit its weight")
    if tensor is None:
        return g.Slice(value, [span.start], [span.stop], [-1])

    def read() -> ir.TensorProtocol:
        return ir.Tensor(np.ascontiguousarray(tensor.numpy()[..., span.start : span.stop]), tensor.dtype)

    part = ir.LazyTensor(read, tensor.dtype, ir.Shape([*shape[:-1], len(span)]))
    # Layers can share their weights, as ALBERT's do.
    return g.once(("columns", value, span), lambda: g.initializer(part))


def _heads(g: Edit, node: ir.Node, rows: ir.Value, span: range, bias: int | None = None) -> Operand:
    """`rows` with its part of the input `bias`, split into heads."""
    heads = attribute(node, "num_heads", 0)
    if heads < 1 or not span or len(span) % heads:
        raise NearMissError("its width is not a multiple of its num_heads")
    if bias is not None and (given := optional_input(node, bias)) is not None:
        rows = g.Add(rows, _columns(g, given, span))
    return g.Reshape(rows, [0, 0, heads, len(span) // heads]), BSHD


def _write(
    editor: Editor,
    g: Edit,
    tensors: list[Operand],
    mask: ir.Value | None,
    bias: ir.Value | None,
    past: ir.Value | None = None,
) -> None:
    node, reader = g.anchor, editor.analysis(TermReader)
    scale = attribute(node, "scale", 0)
    if not math.isfinite(scale):
        raise NearMissError("its scale is not finite")
    found = match_operands(g.facts, tensors, node.outputs[0], BSHD, scale or None)
    vendor_masks.read(g, reader, found, mask, bias, past)
    g.absorbed.append(f"{VENDOR}'s {node.op_type}")
    attention.write(g, found, reader)


RULES: dict[str, tuple[Callable[[Editor, ir.Node], None], ...]] = {
    f"{VENDOR}::Attention": (fuse_attention,),
    f"{VENDOR}::QAttention": (fuse_quantized,),
    f"{VENDOR}::MultiHeadAttention": (fuse_multi_head,),
}
