"""Small graphs in ONNX's text format, and the checks that every fusion must pass."""

from dataclasses import dataclass

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime

import ortops
from ortops._fusion import Report, fuse_model
from ortops._options import Options

LOWEST = "-3.4028234663852886e38"
QKV = "float[B,2,S,8] q, float[B,2,T,8] k, float[B,2,T,8] v"
# Sizes of the symbolic axes: more keys than queries, fewer, as many, and a single query.
SIZES = [{"B": 4, "S": 5, "T": 9}, {"B": 2, "S": 7, "T": 3}, {"B": 3, "S": 6, "T": 6}, {"B": 1, "S": 1, "T": 4}]

PRODUCT = "kt = Transpose<perm=[0,1,3,2]>(k) s = MatMul(q, kt)"
WEIGHTED = "p = Softmax<axis=-1>(masked) y = MatMul(p, v)"
# `i` is a column of query positions, and `j` a row of key positions.
POSITIONS = """
    q_shape = Shape(q) k_shape = Shape(k) queries = Gather(q_shape, i2) keys = Gather(k_shape, i2)
    rows = Range(i0, queries, i1) i = Unsqueeze(rows, v1) j = Range(i0, keys, i1)
"""
_CONSTANTS = [
    *(f"int64 i{n} = {{{n}}}" for n in range(4)),
    *(f"int64[1] v{n} = {{{n}}}" for n in range(4)),
    "int64[2] v12 = {1, 2}",
    "float zero = {0.0}",
    "float one = {1.0}",
    "float half = {0.5}",
    f"float lowest = {{{LOWEST}}}",
    "float minus_infinity = {-inf}",
    "float minus_1e9 = {-1e9}",
    "float minus_1e4 = {-1e4}",
    "float minus_2 = {-2.0}",
]


def graph(body, inputs=QKV, outputs="float[?,?,?,?] y", opset=18, functions="", **arrays):
    """A model in which the names of `_CONSTANTS` and of `arrays` are initializers."""
    header = f'<ir_version: 10, opset_import: ["": {opset}' + (', "local": 1]>' if functions else "]>")
    model = onnx.parser.parse_model(
        f"{header} main ({inputs}) => ({outputs}) <{', '.join(_CONSTANTS)}> {{ {body} }} {functions}"
    )
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(a), name) for name, a in arrays.items())
    return model


def padding(batch, length):
    """Rows in turn: padded on the right, on the left, with holes, and with nothing real."""
    position = np.arange(length)
    rows = [position < max(1, length - 2), position >= length // 2, position % 3 != 1, position < 0]
    return np.stack([rows[i % len(rows)] for i in range(batch)]).astype(np.int64)


def feeds_for(model, sizes):
    """Random inputs. One called `real` is a padding mask that includes left padding, holes and an empty row."""
    random = np.random.default_rng(0)
    feeds = {}
    for value in model.graph.input:
        tensor = value.type.tensor_type
        shape = [sizes[axis.dim_param] if axis.dim_param else axis.dim_value for axis in tensor.shape.dim]
        dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
        numbers = padding(*shape) if value.name == "real" else random.standard_normal(shape)
        feeds[value.name] = np.asarray(numbers > 0 if dtype == np.bool_ else numbers).astype(dtype)
    return feeds


def session(model, kind=onnxruntime.InferenceSession):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return kind(model.SerializeToString(), options)


@dataclass
class Result:
    model: onnx.ModelProto
    report: Report

    @property
    def operators(self):
        return [node.op_type for node in self.model.graph.node]

    @property
    def absorbed(self):
        (fused,) = self.report.fused
        return set(fused.absorbed)

    @property
    def node(self):
        (node,) = (node for node in self.model.graph.node if node.domain == "ortops")
        return node

    @property
    def attributes(self):
        return {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in self.node.attribute}


def fuse(model, **options):
    """Fuse, and require a valid model with the same interface that a second pass leaves as it is."""
    editable = ir.from_proto(onnx.load_from_string(model.SerializeToString()))
    report = fuse_model(editable, Options(**options))
    fused = ir.to_proto(editable)
    onnx.checker.check_model(fused)
    assert [value.name for value in fused.graph.input] == [value.name for value in model.graph.input]
    assert [value.name for value in fused.graph.output] == [value.name for value in model.graph.output]
    again = ir.from_proto(fused)
    before = ir.to_proto(again)
    assert not fuse_model(again, Options(**options)).fused
    assert ir.to_proto(again) == before
    return Result(fused, report)


def assert_close(actual, expected, tolerance):
    """Only a NaN may change, and only to zero."""
    assert actual.shape == expected.shape
    assert actual.dtype == expected.dtype
    expected = np.where(np.isnan(expected) & ~np.isnan(actual), 0, expected)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * np.abs(np.nan_to_num(expected)).max())


def assert_same_results(original, fused, all_feeds, tolerance=1e-5):
    """With the library, through the function bodies, and lowered."""
    reference = session(original)
    sessions = [session(fused, ortops.InferenceSession), session(fused), session(ortops.lower(fused))]
    for feeds in all_feeds:
        expected = reference.run(None, feeds)
        for candidate in sessions:
            for actual, wanted in zip(candidate.run(None, feeds), expected, strict=True):
                assert_close(actual, wanted, tolerance)


def fires(model, operator="Attention", sizes=SIZES, tolerance=1e-5, count=1):
    result = fuse(model)
    assert result.report.counts == {operator: count}, str(result.report)
    assert_same_results(model, result.model, [feeds_for(model, each) for each in sizes], tolerance)
    return result


def is_left_alone(model):
    """The reasons of the near misses, for a model that must not change."""
    result = fuse(model)
    assert not result.report.fused
    assert result.model == ir.to_proto(ir.from_proto(model))
    return [miss.reason for miss in result.report.near_misses]


def largest_tensor(model, feeds):
    """The most elements in any tensor that a run computes or stores."""
    probe = onnx.load_from_string(model.SerializeToString())
    names = {name for node in probe.graph.node for name in node.output} - {v.name for v in probe.graph.output}
    probe.graph.output.extend(onnx.ValueInfoProto(name=name) for name in sorted(names))
    computed = session(probe, ortops.InferenceSession).run(None, feeds)
    return max(*(array.size for array in computed), *(int(np.prod(t.dims)) for t in probe.graph.initializer))
