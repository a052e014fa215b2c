"""Rules for attention that is one node already: ONNX's `Attention` from opset 23, and our own."""

from __future__ import annotations

import math
from typing import TypeAlias

import onnx
import onnx_ir as ir

from ortops._fusion.editing.editor import Edit, Editor, NearMissError
from ortops._fusion.graph import views
from ortops._fusion.graph.dims import Shape, quotient
from ortops._fusion.graph.facts import Facts
from ortops._fusion.graph.nodes import attribute, is_used, operand, optional_input
from ortops._fusion.graph.views import Part, View
from ortops._fusion.masks.bands import Band
from ortops._fusion.masks.filters import ScoreChange
from ortops._fusion.masks.term_reader import TermReader
from ortops._fusion.masks.terms import BATCH, HEAD, KEY, QUERY
from ortops._fusion.rules.attention import attention, operands, standard_masks
from ortops._fusion.rules.attention.attention import KEY_ROLES, QUERY_ROLES, AttentionMatch
from ortops._operators.attention import ATTENTION, BHSD, FAINT_ATTENTION, OPEN
from ortops._operators.bodies import attributes_of

# A tensor, and the `Transpose` that takes it to [B, H, S, D].
Operand: TypeAlias = tuple[ir.Value, tuple[int, ...]]

# The last opset in which the standard changed its `Attention`, of those that the rule has been read against.
_NEWEST_KNOWN = 25
_KNOWN_ATTRIBUTES = frozenset(
    {"scale", "softcap", "is_causal", "q_num_heads", "kv_num_heads", "left_window_size", "right_window_size"}
    | {"softmax_precision", "qk_matmul_output_mode"}
)


def fuse_standard(editor: Editor, node: ir.Node) -> None:
    reader = editor.analysis(TermReader)
    with editor.attempt("Attention", node) as g:
        _check_standard(g.facts, node)
        query, key, value = (_split_heads(g, node, index) for index in range(3))
        new_keys = _shape(g.facts, key[0])[key[1][2]]
        presents = [*node.outputs[1:3], None, None]
        key, value = (with_past(g, new, optional_input(node, 4 + i), presents[i]) for i, new in enumerate((key, value)))
        is_merged = len(_shape(g.facts, operand(node))) == 3
        found = match_operands(
            g.facts, [query, key, value], node.outputs[0], query[1] if is_merged else BHSD, attribute(node, "scale")
        )
        # ONNX Runtime's kernel ignores a negative cap. In the function body, its sign cancels.
        cap = attribute(node, "softcap", 0)
        if cap > 0 or (cap < 0 and not standard_masks.has_kernel(g.facts, node)):
            found.attributes["softcap"] = abs(cap)
        standard_masks.read(g, reader, node, found, new_keys)
        attention.write(g, found, reader)


def _check_standard(facts: Facts, node: ir.Node) -> None:
    opset = facts.opset(node)
    if not onnx.defs.has("Attention", opset):
        raise NearMissError(f"opset {opset} has no Attention")
    if onnx.defs.get_schema("Attention", opset).since_version > _NEWEST_KNOWN:
        raise NearMissError(f"the Attention of opset {opset} is newer than this version of ortops")
    if unknown := node.attributes.keys() - _KNOWN_ATTRIBUTES:
        raise NearMissError(f"its attribute {min(unknown)} is newer than this version of ortops")
    is_plain = {
        "is_causal": attribute(node, "is_causal", 0) in (0, 1),
        # The standard multiplies queries and keys by its square root.
        "scale": 0 <= attribute(node, "scale", 1) < math.inf,
        "softcap": math.isfinite(attribute(node, "softcap", 0)),
    }
    if odd := [name for name, is_read_alike in is_plain.items() if not is_read_alike]:
        raise NearMissError(f"its {odd[0]} has a value that runtimes read differently")
    if any(map(is_used, node.outputs[3:])):
        raise NearMissError("its scores are also used elsewhere")
    if (optional_input(node, 4) is None) != (optional_input(node, 5) is None):
        raise NearMissError("it has only one of past_key and past_value")


def improve_ours(editor: Editor, node: ir.Node) -> None:
    """Take in what an exporter left around one of our nodes. Where nothing can be, there is nothing to report."""
    facts, attributes = editor.facts, attributes_of(node)
    is_newer = (
        attributes.pop("revision", 1) > ATTENTION.revision or attributes.keys() - FAINT_ATTENTION.attributes.keys()
    )
    if is_newer or len(node.inputs) != len(ATTENTION.inputs):
        return
    inputs = {name: operand(node, index) for index, name in enumerate(ATTENTION.inputs)}
    is_packed = any(facts.shape(inputs[name]) != (1,) for name in ("cu_seqlens_q", "cu_seqlens_k"))
    if is_packed or any(facts.shape(inputs[name]) is None for name in ATTENTION.inputs[:5]):
        return
    reader = editor.analysis(TermReader)
    with editor.attempt("Attention", node) as g:
        tensors = [(inputs.pop(name), tuple(attributes[f"{name}_perm"])) for name in ATTENTION.inputs[:3]]
        # The backward pass has its own inputs, and needs the scores and the layout of the output as they were.
        is_trained = any(map(is_used, node.outputs[1:]))
        scale = None if attributes["default_scale"] else attributes["scale"]
        back = tuple(attributes["output_perm"].index(axis) for axis in range(4))
        found = match_operands(facts, tensors, node.outputs[0], back, scale, through_scales=not is_trained)
        if is_trained:
            del found.result[1:]
        found.may_average = (
            not is_trained and not attributes["dropout_p"] and facts.scalar(inputs["sinks"]) == -math.inf
        )
        right = min(attributes["window_right"], 0) if attributes["causal"] else attributes["window_right"]
        is_aligned = (attributes["window_left"], right) != (OPEN, OPEN) or facts.scalar(inputs["alibi_slopes"]) != 0
        found.band = Band(attributes["window_left"], right, bool(attributes["bottom_right"]) if is_aligned else None)
        if not attributes["mean_of_hidden_rows"]:
            mask, bias = (reader.operand(inputs.pop(name), _scores_view(found)) for name in ("mask", "bias"))
            found.steps = [ScoreChange(bias)] * (bias.number != 0 or bias.is_repeated)
            found.steps += [ScoreChange(mask, -math.inf)] * (mask.number != 1 or mask.is_repeated)
        found.inputs, found.attributes = dict(inputs), attributes
        outputs = attention.write(g, found, reader, only_if_better=True)
        for old, new in zip(node.outputs[1:], outputs[1:], strict=False):
            g.replace(old, new)


def _shape(facts: Facts, value: ir.Value) -> Shape:
    shape = facts.shape(value)
    if shape is None:
        raise NearMissError("the rank of one of its inputs is unknown")
    return shape


def _scores_view(found: AttentionMatch) -> View:
    return views.named(found.sizes, found.sizes.values())


def match_operands(
    facts: Facts,
    tensors: list[Operand],
    output: ir.Value,
    output_perm: tuple[int, ...],
    scale: float | None,
    through_scales: bool = True,
) -> AttentionMatch:
    """The attention of query, key and value that gives `output`, which `output_perm` takes to [B, H, S, D]."""
    if any(len(_shape(facts, tensor)) != 4 for tensor, _ in tensors):
        raise NearMissError("its inputs are not of rank 4")
    query, key, value = ([_shape(facts, tensor)[axis] for axis in perm] for tensor, perm in tensors)
    (batch,), heads = facts.broadcast([(query[0],), (key[0],), (value[0],)]), query[1]
    if scale is None and isinstance(query[3], int):
        scale = max(query[3], 1) ** -0.5
    stops = []
    for (tensor, perm), shape in zip(tensors, (query, key, value), strict=True):
        axes = list(views.named(QUERY_ROLES if shape is query else KEY_ROLES, shape))
        if shape[1] != 1:
            axes[1] = (Part(HEAD, shape[1], quotient(heads, shape[1]) or 1),)
        view = tuple(axes[perm.index(axis)] for axis in range(4))
        stops.append(
            operands.upstream(facts, tensor, view, through_scales and scale is not None and shape is not value)
        )
    view = _result_view(facts, output, output_perm, (batch, heads, query[2], value[3]))
    sizes = {BATCH: batch, HEAD: heads, QUERY: query[2], KEY: key[2]}
    return AttentionMatch(sizes, stops[0], stops[1], stops[2], operands.downstream(facts, output, view), scale)


def _result_view(facts: Facts, output: ir.Value, perm: tuple[int, ...], sizes: Shape) -> View:
    """In the output's own symbols, which the nodes after it use. They differ where a mask or a cache is broadcast."""
    shape, order = facts.shape(output) or (), [perm.index(axis) for axis in range(4)]
    own = [sizes[role] for role in order]
    for axis, size in enumerate(shape[: 4 if len(shape) == 4 else 2]):
        if facts.likely(size) == facts.likely(own[axis]):
            own[axis] = size
    view = views.named([QUERY_ROLES[role] for role in order], own)
    return (*view[:2], view[2] + view[3]) if len(shape) == 3 else view


def _split_heads(g: Edit, node: ir.Node, index: int) -> Operand:
    value = operand(node, index)
    shape = _shape(g.facts, value)
    if len(shape) != 3:
        return value, BHSD
    heads = attribute(node, "kv_num_heads" if index else "q_num_heads", 0)
    if (width := quotient(shape[2], heads)) is None:
        raise NearMissError("the width of its heads is unknown")
    return g.reshape(value, (*shape[:2], heads, width)), (0, 2, 1, 3)


def with_past(g: Edit, new: Operand, past: ir.Value | None, present: ir.Value | None) -> Operand:
    """Keys or values with the cache before them, which replace the node's output `present`."""
    present = present if present is not None and is_used(present) else None
    if past is None and present is None:
        return new
    value = g.permute(*new)
    value = value if past is None else g.Concat(past, value, axis=2)
    if present is not None:
        g.replace(present, value)
    return value, BHSD
