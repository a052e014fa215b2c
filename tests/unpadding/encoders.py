"""A small encoder in ONNX's text format with a choice of mask and head, and the checks that unpadding must pass."""

import numpy as np
import onnx

import ortops
from ortops._options import recorded_padding
from tests.fusion.graphs import fuse, graph, padding, session

WIDTH = 16
INPUTS = "int64[B,S] ids, int64[B,S] mask"
SIZES = [(4, 9), (3, 5), (1, 1)]

# Each has nodes to run once, and a step from `scores` to `masked`.
FILLED = ("flag = Cast<to=9>(mask) shown = Unsqueeze(flag, v12)", "masked@ = Where(shown, scores@, lowest)")


def added(level):
    once = f"f = Cast<to=1>(mask) wide = Unsqueeze(f, v12) gone = Sub(one, wide) penalty = Mul(gone, {level})"
    return once, "masked@ = Add(scores@, penalty)"


# `row` is a column of positions, `column` a row of them.
POSITIONS = """
    ids_shape = Shape(ids) length = Gather(ids_shape, i1) column = Range(i0, length, i1) row = Unsqueeze(column, v1)
"""
WEIGHTS = "real = Cast<to=1>(mask) weights = Unsqueeze(real, v2)"


def layer(name, source, result, hide, memory=None):
    text = f"""
        q@ = MatMul({source}, wq) q4@ = Reshape(q@, heads) qt@ = Transpose<perm=[0,2,1,3]>(q4@)
        k@ = MatMul({memory or source}, wk) k4@ = Reshape(k@, heads) kt@ = Transpose<perm=[0,2,3,1]>(k4@)
        v@ = MatMul({memory or source}, wv) v4@ = Reshape(v@, heads) vt@ = Transpose<perm=[0,2,1,3]>(v4@)
        scores@ = MatMul(qt@, kt@) {hide} p@ = Softmax<axis=-1>(masked@) o@ = MatMul(p@, vt@)
        ot@ = Transpose<perm=[0,2,1,3]>(o@) merged@ = Reshape(ot@, merge) out@ = MatMul(merged@, wo)
        sum@ = Add(out@, {source}) {result} = LayerNormalization(sum@, gain, shift)
    """
    return text.replace("@", f"_{name}")


def model_of(body, inputs=INPUTS, outputs="float[?,?,?] y", **arrays):
    random = np.random.default_rng(0)
    shapes = {"table": (50, WIDTH), "gain": WIDTH, "shift": WIDTH, "kernel": (WIDTH, WIDTH, 3)}
    shapes |= dict.fromkeys(("wq", "wk", "wv", "wo"), (WIDTH, WIDTH))
    weights = {name: random.normal(0, 0.4, shape).astype(np.float32) for name, shape in shapes.items()}
    shaping = {"heads": [0, 0, 2, WIDTH // 2], "merge": [0, 0, WIDTH], "last": -1, "end": [2**63 - 1], "back": [-1]}
    return graph(body, inputs, outputs, **weights, **shaping, **arrays)


def encoder(head="y = Identity(h)", mask=FILLED, before="x = Identity(e)", between="m = Identity(l)", **more):
    """`ids` become `e` and then `x`. The first layer takes that to `l`, and the second `m` to `h`."""
    once, hide = mask
    body = f"{POSITIONS} {WEIGHTS} e = Gather(table, ids) {before} {once}"
    return model_of(f"{body} {layer('a', 'x', 'l', hide)} {between} {layer('b', 'm', 'h', hide)} {head}", **more)


def feeds(batch, length):
    mask = padding(batch, length)
    return {"ids": np.random.default_rng(length).integers(1, 50, mask.shape) * mask, "mask": mask}


def sessions(fused):
    """With the library, through the function bodies, and lowered."""
    return [session(fused, ortops.InferenceSession), session(fused), session(ortops.lower(fused))]


def assert_same_where_real(original, fused, all_feeds, tolerance=2e-5):
    """Recorded outputs have zeros for the padding, and a sequence that is all padding need only be finite."""
    record = recorded_padding({entry.key: entry.value for entry in fused.metadata_props})
    reference, candidates = session(original), sessions(fused)
    for given in all_feeds:
        for candidate in candidates:
            results = zip(original.graph.output, candidate.run(None, given), reference.run(None, given), strict=True)
            for output, actual, expected in results:
                assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
                assert np.isfinite(actual[np.isfinite(expected)]).all()
                for item in record:
                    real = given[item.mask] != item.value
                    if output.name in item.outputs:
                        actual, expected = (
                            np.moveaxis(a, item.outputs[output.name], (0, 1)) for a in (actual, expected)
                        )
                        assert not actual[~real].any()
                        actual, expected = actual[real], expected[real]
                    elif not any(output.name in other.outputs for other in record):
                        expected = np.where(real.any(1).reshape(-1, *[1] * (actual.ndim - 1)), expected, actual)
                atol = tolerance * np.nanmax(np.abs(expected), initial=0)
                np.testing.assert_allclose(actual, expected, rtol=0, atol=atol)


def values_of(model, names, given):
    probe = onnx.load_from_string(model.SerializeToString())
    probe.graph.output.extend(
        onnx.ValueInfoProto(name=name) for name in {*names} - {v.name for v in probe.graph.output}
    )
    return session(probe, ortops.InferenceSession).run(names, given)


def rows_of_products(model, given):
    """How many rows each product with a stored matrix computes in a run."""
    stored, kinds = {tensor.name for tensor in model.graph.initializer}, ("MatMul", "Gemm", "MatMulInteger")
    names = [node.output[0] for node in model.graph.node if node.op_type in kinds and node.input[1] in stored]
    return [array.size // array.shape[-1] for array in values_of(model, names, given)]


def unpads(model, all_feeds=None, attentions=2, tolerance=2e-5):
    result = fuse(model, unpad=True)
    assert result.operators.count("UnpaddedAttention") == attentions, str(result.report)
    assert_same_where_real(model, result.model, all_feeds or [feeds(*sizes) for sizes in SIZES], tolerance)
    return result


def obstacles(result):
    return [miss.at for miss in result.report.near_misses if miss.operator == "Unpad"]
