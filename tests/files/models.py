"""Small models written as ONNX text, and ways to run them."""

import numpy as np
import onnx
import onnxruntime

WIDTH = 32


def parse(graph, opset=18, domains="", **weights):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}{domains}]> {graph}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(a), name) for name, a in weights.items())
    return model


def encoder(seed=0):
    """Embedding, one padded attention with 4 heads, and a projection."""
    random = np.random.default_rng(seed)
    weights = {name: random.standard_normal((WIDTH, WIDTH), np.float32) / 5 for name in ("wq", "wk", "wv", "wo")}
    return parse(
        """encoder (int64[batch, length] input_ids, int64[batch, length] attention_mask)
            => (float[batch, length, 32] hidden)
        <int64[4] split = {0, 0, 4, 8}, int64[3] merge = {0, 0, 32}, int64[2] axes = {1, 2},
         float scale = {0.35}, float one = {1}, float lowest = {-10000}> {
            x = Gather(table, input_ids)
            q0 = MatMul(x, wq)   q1 = Reshape(q0, split)   q = Transpose<perm = [0, 2, 1, 3]>(q1)
            k0 = MatMul(x, wk)   k1 = Reshape(k0, split)   k = Transpose<perm = [0, 2, 3, 1]>(k1)
            v0 = MatMul(x, wv)   v1 = Reshape(v0, split)   v = Transpose<perm = [0, 2, 1, 3]>(v1)
            m0 = Unsqueeze(attention_mask, axes)   m1 = Cast<to = 1>(m0)   m2 = Sub(one, m1)   mask = Mul(m2, lowest)
            s0 = MatMul(q, k)   s1 = Mul(s0, scale)   s = Add(s1, mask)   p = Softmax<axis = -1>(s)
            o0 = MatMul(p, v)   o1 = Transpose<perm = [0, 2, 1, 3]>(o0)   o = Reshape(o1, merge)
            hidden = MatMul(o, wo)
        }""",
        table=random.standard_normal((50, WIDTH), np.float32),
        **weights,
    )


def tokens(lengths=(9, 4, 7), seed=0):
    mask = (np.arange(max(lengths)) < np.array(lengths)[:, None]).astype(np.int64)
    return {"input_ids": np.random.default_rng(seed).integers(50, size=mask.shape), "attention_mask": mask}


def save(model, path, external=False):
    """Save a copy, since saving external data empties the tensors."""
    copy = onnx.ModelProto.FromString(model.SerializeToString())
    onnx.save(copy, path, save_as_external_data=external, location=f"{path.name}.data", size_threshold=1024)
    return path


def run(model, feeds, session=onnxruntime.InferenceSession):
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    return session(source).run(None, feeds)


def assert_close(actual, expected, share=1e-5):
    """Each output is within `share` of its largest value."""
    for got, wanted in zip(actual, expected, strict=True):
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
        assert np.isfinite(wanted).all()
        assert wanted.any()
        np.testing.assert_allclose(got, wanted, rtol=0, atol=share * float(np.abs(wanted).max()))


def count(model, op_type):
    return sum(node.op_type == op_type for node in model.graph.node)


def contents(folder):
    """Every file under `folder` with its bytes, to show that nothing changed."""
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
