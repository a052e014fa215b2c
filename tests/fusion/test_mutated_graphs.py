"""Whatever is done to a graph, `fuse` gives a clear error or a right result."""

import functools
import re
from collections import Counter
from random import Random

import numpy as np
import onnx
import onnxruntime
import pytest

import ortops
from tests.files.models import encoder
from tests.fusion import vendor_graphs
from tests.fusion.deformable_modules import Spelling, export
from tests.fusion.graphs import POSITIONS, PRODUCT, QKV, WEIGHTED, assert_close, feeds_for, graph, session
from tests.fusion.mutations import MUTATIONS
from tests.fusion.test_deformable_nodes import PLUGIN, by_the_formula

SEEDS = [pytest.param(range(30), id="few"), pytest.param(range(30, 500), id="many", marks=pytest.mark.large)]
SIZES = {"B": 4, "S": 6, "T": 6, "batch": 2, "length": 5, "queries": 5}
# Sums near 1e4 round in steps of 1e-3.
TOLERANCE = 5e-3
INDEX_TYPES = (onnx.TensorProto.INT32, onnx.TensorProto.INT64)

PADDED = f"{QKV}, int64[B,T] real"
WINDOW = f"""{PRODUCT} {POSITIONS} real4 = Unsqueeze(real, v12) is_real = Cast<to=9>(real4) d = Sub(i, j)
    causal = LessOrEqual(j, i) near = Less(d, i3) band = And(causal, near) shown = And(band, is_real)
    penalty = Where(shown, zero, lowest) scaled = Mul(s, half) masked = Add(scaled, penalty) {WEIGHTED}"""
GROUPED = """u = Unsqueeze(m, v2) e = Expand(u, twice) k = Reshape(e, heads) q = Transpose<perm=[0,2,1,3]>(x)
    s = Einsum<equation="bhid,bhjd->bhij">(q, k) t = Tanh(s) n = Shape<start=2, end=3>(q)
    rows = Slice(triangle, v0, n, v0, v1) shown = Slice(rows, v0, n, v1) masked = Where(shown, t, minus_infinity)
    p = Softmax<axis=-1>(masked) bad = IsNaN(p) safe = Where(bad, zero, p) y = MatMul(safe, k)"""
STANDARD = """real4 = Unsqueeze(real, v12) shown = Cast<to=9>(real4) wide = Expand(shown, square) a = Mul(q, half)
    y = Attention<is_causal=1, scale=0.3, softcap=2.0>(a, k, v, wide)"""
SOFTMAX = "a = Div(x, half) b = Add(a, bias) c = Where(keep, b, minus_infinity) y = Softmax<axis=3>(c)"
VENDOR = """w = Softmax<axis=-1>(weights) l = Mul(locations, half)
    y = MultiscaleDeformableAttnPlugin_TRT(value, shapes, starts, l, w)"""

MODELS = {
    "encoder": encoder,
    "window": lambda: graph(WINDOW, PADDED, opset=13),
    "grouped heads": lambda: graph(
        GROUPED,
        "float[B,S,4,8] x, float[B,2,S,8] m",
        twice=[1, 1, 2, 1, 1],
        heads=[0, 4, -1, 8],
        triangle=np.tri(9, dtype=bool),
    ),
    "standard node": lambda: graph(STANDARD, PADDED, opset=23, square=[6, 6]),
    "our node": lambda: ortops.fuse(graph(WINDOW, PADDED))[0],
    "softmax": lambda: graph(SOFTMAX, "float[B,2,S,40] x, float[B,1,1,40] bias, bool[40] keep"),
    "deformable": lambda: export(Spelling(points=(2, 2)), dynamic=("batch", "queries")),
    "flat deformable": lambda: export(Spelling(points=(1, 3), flat=True)),
    "discrete deformable": lambda: export(Spelling(points=(1, 3), flat=True, discrete=True)),
    "vendor node": lambda: graph(
        VENDOR,
        "float[B,19,2,4] value, float[B,S,2,2,3,2] locations, float[B,S,2,2,3] weights",
        shapes=[[3, 5], [2, 2]],
        starts=[0, 15],
    ),
    "optimised encoder": vendor_graphs.encoder,
    "optimised encoder with options": vendor_graphs.encoder,
}
OPTIONS = {"optimised encoder with options": {"precision": "float32"}}


@functools.cache
def _original(name):
    model = MODELS[name]()
    assert "ortops" in {node.domain for node in ortops.fuse(model)[0].graph.node}
    for output in model.graph.output:
        output.ClearField("type")  # A mutation may change it.
    return model.SerializeToString()


def _mutant(name, seed):
    model, random = onnx.load_from_string(_original(name)), Random(f"{name} {seed}")
    for mutate in random.choices(MUTATIONS, k=random.choice([1, 1, 2, 3])):
        try:
            mutate(model, random)
        except IndexError:
            continue  # The model has nothing of the kind to choose from.
    return model


def _run_with_plugin(model, feeds, options):
    """No CPU runtime has the plugin, which is the last node. So the runtime gives its inputs, and NumPy its output."""
    probe, plugin = onnx.load_from_string(model.SerializeToString()), model.graph.node[-1]
    (output,) = plugin.output
    wanted = [value.name for value in model.graph.output]
    names = [name for name in dict.fromkeys((*wanted, *plugin.input)) if name != output]
    del probe.graph.node[-1], probe.graph.output[:]
    probe.graph.node.extend(onnx.helper.make_node("Identity", [name], [f"{name} probed"]) for name in names)
    probe.graph.output.extend(onnx.ValueInfoProto(name=f"{name} probed") for name in names)
    results = onnxruntime.InferenceSession(probe.SerializeToString(), options).run(None, feeds)
    known = dict(zip(names, results, strict=True))
    value, shapes, starts, locations, weights = (known[name] for name in plugin.input)
    (batch, _, heads, levels, _), ends = weights.shape, starts + shapes.prod(1)
    is_typed = {a.dtype.name for a in (value, locations, weights)} == {"float32"} and ends.dtype.kind == "i"
    fits = locations.shape == (*weights.shape, 2) and value.shape[::2] == (batch, heads) and value.ndim == 4
    has_levels = shapes.shape == (levels, 2) and starts.shape == (levels,) and shapes.min() > 0
    if not (is_typed and fits and has_levels and starts.min() >= 0 and ends.max() <= value.shape[1]):
        raise ValueError("the plugin takes no such inputs")
    known[output] = by_the_formula(value, locations, weights, shapes, starts)
    return (feeds, [known[name] for name in wanted]) if np.isfinite(locations).all() else None


def _run_as_it_is(model):
    """Inputs and outputs, or None if the model is broken. The optimiser is off: it hides faults, and has its own."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    try:
        onnx.shape_inference.infer_shapes(model, check_type=True, strict_mode=True)
        feeds = feeds_for(model, SIZES)
        if "input_ids" in feeds:
            feeds["attention_mask"] = np.abs(feeds["attention_mask"]).clip(0, 1)
        if model.graph.node[-1].op_type == PLUGIN:
            return _run_with_plugin(model, feeds, options)
        probe, count = onnx.load_from_string(model.SerializeToString()), len(model.graph.output)
        for node in model.graph.node:
            if node.op_type == "GridSample":
                probe.graph.output.add(name=node.input[1])
            elif node.op_type == "Cast" and any(a.name == "to" and a.i in INDEX_TYPES for a in node.attribute):
                probe.graph.output.add(name=node.input[0])
        results = ortops.InferenceSession(probe.SerializeToString(), options).run(None, feeds)
    except Exception:
        return None
    # ONNX does not say what `GridSample` gives at a location that is not finite, or which integer that becomes.
    numbers = (probed for probed in results[count:] if probed.dtype != object)
    return (feeds, results[:count]) if all(np.isfinite(probed).all() for probed in numbers) else None


def _outcome(model, options):
    reference = _run_as_it_is(model)
    try:
        fused, report = ortops.fuse(model, **options)
    except ValueError as error:
        message = str(error)
    else:
        if reference is None or not report.fused:
            return "broken" if reference is None else "left alone"
        feeds, expected = reference
        for actual, wanted in zip(session(fused, ortops.InferenceSession).run(None, feeds), expected, strict=True):
            # Zeros in the place of a NaN can become anything further on. Overflow depends on the order of a sum.
            if wanted.size and (np.abs(wanted, dtype=float) < 1e30).all():
                assert_close(actual, wanted, TOLERANCE)
        return "fused"
    assert reference is None, f"a model that runs was refused: {message}"
    assert re.search("not a valid ONNX model|node '", message), message
    return "refused"


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seeds", SEEDS)
@pytest.mark.parametrize("name", MODELS)
def test_a_mutant_is_refused_clearly_or_keeps_its_results(name, seeds, deadline):
    _original(name)
    outcomes = Counter()
    for seed in seeds:
        deadline(20)
        try:
            outcomes[_outcome(_mutant(name, seed), OPTIONS.get(name, {}))] += 1
        except BaseException as error:
            error.add_note(f"with the seed {seed}")
            raise
    assert outcomes["refused"] + outcomes["broken"]
    # Our own node has little left to take in.
    assert outcomes["fused"] or name == "our node"


def test_a_shape_of_floats_is_not_taken_for_sizes():
    model = onnx.load_from_string(_original("encoder"))
    (target,) = (tensor for tensor in model.graph.initializer if tensor.name == "split")
    target.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(target).astype(np.float32), "split"))
    assert _outcome(model, {}) in ("refused", "broken")
