"""Puts trained weights into an inference model, whose exporter may have renamed, transposed, merged or dropped them.

A weight is found by its name, or by the fingerprint of the values that it had when the training step was exported.
"""

from __future__ import annotations

import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from ortops._files.tensors import bytes_of
from ortops._options import recorded_options
from ortops._training.layout import fingerprint, row_fingerprints

# Batch norm reads this buffer in training only, so no inference model has it.
_TRAINING_ONLY = "num_batches_tracked"
# What onnxscript's optimizer notes on a value that it computed, and on a node that it rewrote.
_FOLDED_FROM, _REWRITTEN_BY = "pkg.onnxscript.optimizer.folded_from", "pkg.onnxscript.rewriter.rule_name"
# Our note on an initializer that we wrote, by which a later update finds it again.
_HOLDS = "ortops.weight"
_CURE = "export it with dynamo=True and optimize=False, which keeps every weight under its name"


@dataclass(eq=False)
class Weight:
    """A parameter or buffer of the training model."""

    # An exporter keeps tied weights under any one of these.
    names: list[str]
    array: NDArray[Any]
    is_trained: bool
    # Of its first values. A checkpoint of format 1 has none.
    fingerprint: str | None
    row_fingerprints: Sequence[str]
    # How often the training model's forward pass reads it, in evaluation mode.
    reads: int
    places: list[_Place] = field(default_factory=list)


@dataclass(frozen=True)
class _Place:
    value: ir.Value
    is_transposed: bool = False
    # Which of the weight's rows it holds, if not all in order.
    rows: Sequence[int] | None = None


def count_reads(loss: ir.Value) -> Counter[str | None]:
    """How often each value is read on the way to `loss`."""
    reads: Counter[str | None] = Counter()
    seen, waiting = set(), [loss]
    while waiting:
        if (node := waiting.pop().producer()) is not None and node not in seen:
            seen.add(node)
            waiting += filter(None, node.inputs)
            reads.update(value.name for index, value in enumerate(node.inputs) if value and _reads_content(node, index))
    return reads


def replace_weights(model: ir.Model, weights: Sequence[Weight], strict: bool) -> None:
    """Write the trained ones among `weights` into `model`, or raise if it is not sure where each belongs."""
    if precision := recorded_options(model.metadata_props).precision:
        raise ValueError(
            f"the inference model was fused with precision {precision!r}, which repacks its weights; "
            "update the file that it was made from, and fuse that again"
        )
    initializers = [value for graph in model.graphs() for value in graph.initializers.values()]
    unclaimed = _find_by_name(initializers, weights)
    _find_by_fingerprint(unclaimed, weights)
    _find_by_rows(unclaimed, weights)
    _restore_zero_biases(weights)
    _check_complete(weights, strict)
    # The optimizer turns each `Constant` into an initializer, and only `fuse` adds new ones.
    is_optimized = any(map(_sources, initializers)) or all(node.op_type != "Constant" for node in model.graph)
    _check_not_merged(weights, is_optimized)
    _check_not_folded(unclaimed, weights, is_optimized)
    for weight in weights:
        for place in weight.places if weight.is_trained else ():
            _write(weight, place)


def _find_by_name(initializers: Iterable[ir.Value], weights: Sequence[Weight]) -> list[ir.Value]:
    """Returns the initializers that are left."""
    by_name = {name: weight for weight in weights for name in weight.names}
    unclaimed = []
    for value in initializers:
        name, place = _note_on(value)
        if (weight := by_name.get(name) or by_name.get(str(value.name))) is None:
            unclaimed.append(value)
            continue
        content = _tensor(value)
        if weight.is_trained and name not in by_name and content.shape.numpy() != weight.array.shape:
            raise ValueError(f"{value.name!r}: expected shape {list(weight.array.shape)}, got {list(content.shape)}")
        if weight.is_trained and content.dtype.is_integer() and weight.array.dtype.kind == "f":
            raise ValueError(f"{value.name!r} is quantized; update the model first, and quantize it afterwards")
        weight.places.append(place)
    return unclaimed


def _find_by_fingerprint(initializers: Iterable[ir.Value], weights: Sequence[Weight]) -> None:
    by_fingerprint, named = defaultdict(list), {weight for weight in weights if weight.places}
    for weight in weights:
        by_fingerprint[weight.fingerprint].append(weight)
    kinds = {(weight.array.dtype, weight.array.size) for weight in weights if weight.fingerprint}
    for value in initializers:
        if (_tensor(value).dtype.numpy(), _tensor(value).size) not in kinds:
            continue
        array = _array(value)
        matches = [(weight, False) for weight in by_fingerprint[fingerprint(array)]]
        if array.ndim == 2 and 1 not in array.shape:
            transposed = by_fingerprint[fingerprint(array.T)]
            matches += [(weight, True) for weight in transposed if weight.array.shape == array.T.shape]
        if sources := _sources(value):
            matches = [match for match in matches if _is_among(match[0], sources)]
        else:  # An exporter has no reason to copy a weight as it is, so such a copy is something else.
            matches = [(w, turned) for w, turned in matches if turned or w not in named or w.array.shape != array.shape]
        # Equal numbers throughout tell neither one weight from another nor its order of axes.
        if len(matches) == 1 and not _is_uniform(array):
            matches[0][0].places.append(_Place(value, matches[0][1]))
        elif not _is_uniform(array) and any(weight.is_trained for weight, _ in matches):
            names = [f"{weight.names[0]}{'.T' if turned else ''}" for weight, turned in matches]
            raise ValueError(f"the inference model's {value.name!r} could be any of {names[:3]}; {_CURE}")
    for weight in weights:
        copies = [place for place in weight.places if weight not in named and not _sources(place.value)]
        if weight.is_trained and max(Counter(map(_layout, copies)).values(), default=0) > 1:
            names = [str(place.value.name) for place in copies]
            raise ValueError(f"any of the inference model's {names[:3]} could be {weight.names[0]!r}; {_CURE}")


def _find_by_rows(initializers: Iterable[ir.Value], weights: Sequence[Weight]) -> None:
    """At fixed sizes, the optimizer looks up position embeddings, and repeats a class token, once and for all."""
    placed = {place.value for weight in weights for place in weight.places}
    for value in initializers:
        sources, shape = _sources(value), _tensor(value).shape.numpy()
        for weight in weights if sources and shape and value not in placed else ():
            if weight.row_fingerprints and weight.array.shape[-1] == shape[-1] > 1 and _is_among(weight, sources):
                counts = Counter(weight.row_fingerprints)
                unique = {row: index for index, row in enumerate(weight.row_fingerprints) if counts[row] == 1}
                array = _array(value)
                rows = row_fingerprints(array)
                if unique.keys() >= set(rows) and not _is_uniform(array):
                    weight.places.append(_Place(value, rows=[unique[row] for row in rows]))


def _restore_zero_biases(weights: Sequence[Weight]) -> None:
    """The optimizer takes a bias of zeros, such as a new classifier's, off its `Gemm` or convolution."""
    by_name = {name: weight for weight in weights for name in weight.names}
    for name, bias in by_name.items():
        matrix = by_name.get(name.removesuffix("bias") + "weight") if name.endswith("bias") else None
        if bias.places or not bias.is_trained or matrix is None or len(matrix.names) > 1:
            continue
        zeros = np.zeros_like(bias.array)
        nodes = [node for place in matrix.places for node, index in _readers(place.value) if index == 1]
        were_stripped = all("RemoveOptionalBias" in node.metadata_props.get(_REWRITTEN_BY, "") for node in nodes)
        if bias.fingerprint == fingerprint(zeros) and len(nodes) == matrix.reads > 0 and were_stripped:
            like = matrix.places[0].value
            assert like.graph is not None and like.dtype is not None
            value = ir.val(name, const_value=ir.tensor(zeros.astype(like.dtype.numpy()), name=name))
            value.metadata_props[_HOLDS] = json.dumps([name, False, None])
            like.graph.register_initializer(value)
            bias.places.append(_Place(value))
            for node in nodes:
                node.resize_inputs(3)
                node.replace_input_with(2, value)


def _check_complete(weights: Sequence[Weight], strict: bool) -> None:
    trained = [weight for weight in weights if weight.is_trained]
    missing = [weight.names[0] for weight in trained if _is_missing(weight)]
    if not any(weight.places for weight in trained) or (missing and strict):
        raise ValueError(
            f"the inference model lacks {len(missing)} of the {len(trained)} trained weights, such as {missing[:3]}, "
            f"by name and by their first values; {_CURE}, and give as `prefix` what only the training model puts "
            "before them"
        )


def _check_not_merged(weights: Sequence[Weight], is_optimized: bool) -> None:
    """An exporter keeps one of several equal initializers, whether they are weights or constants of the graph."""
    missing = sorted(filter(_is_missing, weights), key=lambda weight: weight.is_trained)  # so a trained one wins
    absent: dict[str | None, Weight] = {weight.fingerprint: weight for weight in missing if weight.fingerprint}
    for weight in weights:
        for value in _unwritten(weight):
            is_overused, twin = len(_readers(value)) > weight.reads, absent.get(weight.fingerprint)
            if twin is not None and (weight.is_trained or twin.is_trained) and (is_optimized or is_overused):
                other = repr(twin.names[0])
            elif (
                weight.is_trained and weight.fingerprint and is_optimized and is_overused and _is_uniform(_array(value))
            ):
                other = "a constant"
            else:
                continue
            raise ValueError(f"the exporter may have merged {weight.names[0]!r} with {other}, its equal; {_CURE}")


def _check_not_folded(unclaimed: Sequence[ir.Value], weights: Sequence[Weight], is_optimized: bool) -> None:
    """What the exporter computed from a weight would keep its old value, or be overwritten by the bare weight."""
    trained = [weight for weight in weights if weight.is_trained and weight.fingerprint]
    owners = {place.value: weight for weight in weights for place in weight.places}
    for value in filter(_sources, unclaimed):
        for weight in trained:
            if owners.get(value) is not weight and _is_among(weight, _sources(value)):
                raise ValueError(f"the exporter has computed {value.name!r} from {weight.names[0]!r}; {_CURE}")
    # The TorchScript exporter does not say from what. It names such a value after the node that reads it.
    if computed := next((v for v in unclaimed if v not in owners and str(v.name).startswith("onnx::")), None):
        for weight in trained:
            if 0 < sum(len(_readers(place.value)) for place in weight.places) < weight.reads:
                raise ValueError(f"the exporter may have computed {computed.name!r} from {weight.names[0]!r}; {_CURE}")
    # A convolution's weight keeps its name when a batch norm is folded into it.
    if is_optimized and (lost := next(filter(_is_missing, weights), None)):
        for weight in trained:
            if any(v.name in weight.names and fingerprint(_array(v)) != weight.fingerprint for v in _unwritten(weight)):
                raise ValueError(
                    f"the inference model's {weight.names[0]!r} is not what training began with, so the exporter may "
                    f"have folded another weight, such as {lost.names[0]!r}, into it; {_CURE}"
                )


def _write(weight: Weight, place: _Place) -> None:
    value, old = place.value, _tensor(place.value)
    array = weight.array.T if place.is_transposed else weight.array
    try:
        if place.rows is not None:
            array = array.reshape(-1, array.shape[-1])[place.rows]
        array = array.reshape(old.shape.numpy())
    except (ValueError, IndexError) as error:
        raise ValueError(f"{value.name!r}: expected shape {list(array.shape)}, got {list(old.shape)}") from error
    value.const_value = ir.tensor(array.astype(old.dtype.numpy(), order="C", copy=False), name=value.name)
    value.metadata_props[_HOLDS] = json.dumps([weight.names[0], place.is_transposed, place.rows])


def _note_on(value: ir.Value) -> tuple[str, _Place]:
    """The weight that an earlier update wrote there, if any, and how."""
    try:
        name, is_transposed, rows = json.loads(value.metadata_props.get(_HOLDS, '["", false, null]'))
    except (ValueError, TypeError) as error:
        raise ValueError(f"the inference model's note {_HOLDS} on {value.name!r} cannot be read") from error
    return str(name), _Place(value, bool(is_transposed), rows)


def _unwritten(weight: Weight) -> Iterator[ir.Value]:
    """Its places that no earlier update has vouched for."""
    return (place.value for place in weight.places if _HOLDS not in place.value.metadata_props)


def _is_missing(weight: Weight) -> bool:
    is_needed = weight.is_trained or weight.reads > 0
    return is_needed and not weight.places and weight.names[0].rpartition(".")[2] != _TRAINING_ONLY


def _sources(value: ir.Value) -> str:
    """The names that the optimizer computed `value` from, as a Python list in text."""
    return value.metadata_props.get(_FOLDED_FROM, "")


def _is_among(weight: Weight, sources: str) -> bool:
    return any(repr(name) in sources for name in weight.names)


def _layout(place: _Place) -> tuple[Any, ...]:
    return _tensor(place.value).shape.numpy(), place.is_transposed


def _readers(value: ir.Value) -> list[tuple[ir.Node, int]]:
    return [(node, index) for node, index in value.uses() if _reads_content(node, index)]


def _reads_content(node: ir.Node, index: int) -> bool:
    return node.op_type not in ("Shape", "Size") and (node.op_type, index) != ("CastLike", 1)


def _is_uniform(array: NDArray[Any]) -> bool:
    return bool((array == array.reshape(-1)[:1]).all())


def _tensor(value: ir.Value) -> ir.TensorProtocol:
    assert value.const_value is not None
    return value.const_value


def _array(value: ir.Value) -> NDArray[Any]:
    tensor = _tensor(value)
    return np.frombuffer(bytes_of(tensor), tensor.dtype.numpy()).reshape(tensor.shape.numpy())
