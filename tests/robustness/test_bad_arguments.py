"""Bad input from PyTorch: the error names the operator, the argument, what was expected and what came."""

import math
import re

import pytest
import torch
from torch.nn.attention.bias import causal_lower_right

import ortops.torch
from tests.operators.attention_cases import heads
from tests.operators.case import Draw, in_float64
from tests.operators.cases import activations, distributions, logits, sampling, scores

z = torch.zeros


def _ints(*shape):
    return torch.zeros(shape, dtype=torch.int64)


VALID = {
    "attention": ("Attention", lambda: heads(Draw(), b=2, h=4, kv=2, q=5, k=7, d=8)),
    "attention THD": ("Attention", lambda: heads(Draw(), q=[2, 3], k=[3, 4], d=8, layout="THD")),
    "deformable_attention": ("DeformableAttention", lambda: sampling(Draw())),
    "deformable_attention ragged": ("DeformableAttention", lambda: sampling(Draw(), points_per_level=[3, 5])),
    "softmax_dropout": ("SoftmaxDropout", lambda: scores(Draw(), (3, 5))),
    "dropout": ("Dropout", lambda: activations(Draw(), (3, 7))),
    "dropout_mask": ("DropoutMask", lambda: {"shape": (3, 7), "p": 0.5, "seed": 1}),
    "kl_div": ("KLDiv", lambda: distributions(Draw(), (3, 5))),
    "kl_div_logits": ("KLDivLogits", lambda: logits(Draw(), (3, 5))),
}

# For each valid call: (argument, its bad value, the error, part of what was expected, part of what came).
FAULTS = {
    "attention": [
        ("query", [1.0], TypeError, "tensor", "list"),
        ("query", z(8), ValueError, "rank 2", "[8]"),
        ("query", _ints(2, 4, 5, 8), TypeError, "float32", "int64"),
        ("query", z(2, 4, 5, 8, dtype=torch.float8_e4m3fn), TypeError, "float32", "unsupported"),
        ("query", z(2, 4, 5, 8).to_sparse(), TypeError, "dense", "sparse"),
        ("query", torch.nested.nested_tensor([z(5, 8), z(3, 8)], layout=torch.jagged), TypeError, "dense", "nested"),
        ("key", z(2, 2, 7, 8).half(), TypeError, "the type of query", "float16"),
        ("key", z(2, 2, 7, 9), ValueError, "8", "9"),
        ("key", z(3, 2, 7, 8), ValueError, "[2]", "[3]"),
        ("value", z(2, 2, 6, 8), ValueError, "7", "6"),
        ("value", z(2, 4, 7, 8), ValueError, "2", "4"),
        ("value", None, TypeError, "tensor", "NoneType"),
        ("attn_mask", z(5, 6), ValueError, "[2, 4, 5, 7]", "[5, 6]"),
        ("attn_mask", z(2, 5, 7).bool(), ValueError, "[2, 4, 5, 7]", "[2, 5, 7]"),
        ("attn_mask", z(3, 2, 4, 5, 7), ValueError, "[B, H, Sq, Skv]", "[3, 2, 4, 5, 7]"),
        ("attn_mask", z(2, 1, 1, 5, 7), ValueError, "[B, H, Sq, Skv]", "[2, 1, 1, 5, 7]"),
        ("attn_mask", _ints(5, 7), TypeError, "bool", "int64"),
        ("attn_mask", z(5, 7).half(), TypeError, "float32", "float16"),
        ("attn_mask", causal_lower_right(5, 7), TypeError, "dense", "CausalBias"),
        *(("dropout_p", p, ValueError, "between 0 and 1", str(p)) for p in (-0.1, 1.5, math.nan)),
        ("dropout_p", "0.1", TypeError, "number", "str"),
        ("scale", z((), requires_grad=True), TypeError, "number", "gradient"),
        ("scale", z(3), TypeError, "number", "[3]"),
        ("layout", "SBHD", ValueError, "'BHSD'", "'SBHD'"),
        ("align", "left", ValueError, "'top_left'", "'left'"),
        ("window", 3, ValueError, "(left, right)", "3"),
        ("window", (1.5, 0), TypeError, "integer", "float"),
        *(("softcap", cap, ValueError, "positive", str(cap)) for cap in (0.0, -1.0, math.inf, math.nan)),
        ("softcap", 1e39, ValueError, "finite", "inf"),
        ("alibi_slopes", z(3), ValueError, "[2, 4]", "[3]"),
        ("alibi_slopes", [0.5] * 4, TypeError, "tensor", "list"),
        ("sinks", z(2), ValueError, "[4]", "[2]"),
        ("sinks", _ints(4), TypeError, "float32", "int64"),
        ("cu_seqlens_q", [0, 5], ValueError, "None", "[0, 5]"),
        ("seed", 2**64, ValueError, "64 bits", str(2**64)),
        ("seed", 1.5, TypeError, "integer", "float"),
        ("seed", _ints(2), ValueError, "one element", "[2]"),
        ("seed", z(()), TypeError, "int64", "float"),
        ("offset", None, TypeError, "integer", "NoneType"),
    ],
    "attention THD": [
        ("query", z(1, 5, 2, 8), ValueError, "rank 3", "[1, 5, 2, 8]"),
        ("attn_mask", z(5, 7), ValueError, "None", "[5, 7]"),
        ("cu_seqlens_q", None, ValueError, "lengths", "None"),
        ("cu_seqlens_q", [1, 2, 5], ValueError, "start at 0", "[1, 2, 5]"),
        ("cu_seqlens_q", [0, 6, 5], ValueError, "never decrease", "5 after 6"),
        ("cu_seqlens_q", [0, -1, 5], ValueError, "never decrease", "-1"),
        ("cu_seqlens_q", [0, 2, 4], ValueError, "5", "4"),
        ("cu_seqlens_q", [0], ValueError, "5", "one entry"),
        ("cu_seqlens_q", [], ValueError, "start at 0", "[]"),
        ("cu_seqlens_q", [[0, 2, 5]], ValueError, "rank 1", "[1, 3]"),
        ("cu_seqlens_q", torch.tensor([0.0, 2, 5]), TypeError, "int32", "float"),
        ("cu_seqlens_k", [0, 3, 2**40], ValueError, "7", str(2**40)),
        ("cu_seqlens_k", [0, 7], ValueError, "3", "2"),
        ("cu_seqlens_k", "0,3,7", TypeError, "integers", "0,3,7"),
    ],
    "deformable_attention": [
        ("value", z(2, 42, 16), ValueError, "rank 4", "[2, 42, 16]"),
        ("value", _ints(2, 42, 2, 8), TypeError, "float32", "int64"),
        ("spatial_shapes", [6, 5], ValueError, "[L, 2]", "[2]"),
        ("spatial_shapes", [(6, 5, 1), (3, 4, 1)], ValueError, "[L, 2]", "[2, 3]"),
        ("spatial_shapes", [(6, 5), (3, 5)], ValueError, "42", "45"),
        ("spatial_shapes", [(6, 5), (3, 3)], ValueError, "42", "39"),
        ("spatial_shapes", [(-6, -5), (3, 4)], ValueError, "from 0", "-6 x -5"),
        ("spatial_shapes", [(2**32, 2**32), (6, 7)], ValueError, "2^24", str(2**32)),
        ("spatial_shapes", [(6.0, 5.0), (3.0, 4.0)], TypeError, "int32", "float"),
        ("spatial_shapes", [(6, 5), (3,)], TypeError, "integers", "(3,)"),
        ("level_start_index", [0], ValueError, "[2]", "[1]"),
        ("level_start_index", [0, -1], ValueError, "42", "-1"),
        ("level_start_index", [0, 2**63 - 1], ValueError, "42", str(2**63 - 1)),
        ("sampling_locations", z(2, 9, 2, 2, 4, 3), ValueError, "[B, Q, H, L, P, 2]", "[2, 9, 2, 2, 4, 3]"),
        ("sampling_locations", z(2, 9, 2, 2, 4, 2).half(), TypeError, "float32", "float16"),
        ("attention_weights", z(2, 9, 2, 4, 2), ValueError, "[2, 9, 2, 2, 4]", "[2, 9, 2, 4, 2]"),
        ("mode", "nearest", ValueError, "'bilinear'", "'nearest'"),
    ],
    "deformable_attention ragged": [
        *(("points_per_level", c, ValueError, "8 points", str(c)) for c in ([3, 4], [8], [9, -1], [2**62, 2**62])),
        ("points_per_level", 4, TypeError, "integers", "int"),
        ("points_per_level", [3.0, 5.0], TypeError, "integer", "float"),
    ],
    "softmax_dropout": [
        ("scores", _ints(3, 5), TypeError, "float32", "int64"),
        ("mask", z(4), ValueError, "[3, 5]", "[4]"),
        ("mask", z(2, 3, 5).bool(), ValueError, "[3, 5]", "[2, 3, 5]"),
        ("mask", _ints(5), TypeError, "bool", "int64"),
        *(("dim", dim, ValueError, "-2 to 1", str(dim)) for dim in (2, -3)),
        ("dim", None, TypeError, "integer", "NoneType"),
        ("p", 2, ValueError, "between 0 and 1", "2"),
        ("scale", None, TypeError, "number", "NoneType"),
    ],
    "dropout": [
        ("input", _ints(3), TypeError, "float32", "int64"),
        ("p", -1, ValueError, "between 0 and 1", "-1"),
        ("mask", z(2, dtype=torch.uint8), ValueError, "3 bytes", "2"),
        ("mask", z(21).bool(), TypeError, "uint8", "bool"),
        ("mask", z(3, 7, dtype=torch.uint8), ValueError, "rank 1", "[3, 7]"),
    ],
    "dropout_mask": [
        ("shape", (3, -1), ValueError, "no negative", "[3, -1]"),
        ("shape", (2**40, 2**40), ValueError, "2^63", str(2**40)),
        ("shape", (2.0, 3.0), TypeError, "int32", "float"),
        ("p", 1.01, ValueError, "between 0 and 1", "1.01"),
    ],
    "kl_div": [
        ("target", z(3, 4), ValueError, "[3, 5]", "[3, 4]"),
        ("target", _ints(3, 5), TypeError, "floating", "int64"),
        ("input", 0.5, TypeError, "tensor", "float"),
        *(("reduction", r, ValueError, "'batchmean'", repr(r)) for r in ("average", 3, None, True)),
    ],
    "kl_div_logits": [
        ("teacher", z(3, 1), ValueError, "5 classes", "[3, 1]"),
        ("teacher", z(2, 5), ValueError, "[3, 5]", "[2, 5]"),
        *(("temperature", t, ValueError, "positive", str(t)) for t in (0, -1, math.inf, math.nan)),
    ],
}


@pytest.mark.parametrize("wide", [False, True], ids=["float32", "float64"])
@pytest.mark.parametrize(
    ("call", "argument", "value", "error", "expected", "got"),
    [pytest.param(call, *row, id=f"{call}-{row[0]}-{row[4]}") for call, rows in FAULTS.items() for row in rows],
)
def test_the_error_says_what_is_wrong(call, argument, value, error, expected, got, wide):
    operator, valid = VALID[call]
    arguments = {**valid(), argument: value}
    if wide:
        usual = {k: v for k, v in arguments.items() if type(v) is torch.Tensor and v.dtype == torch.float32}
        arguments.update(in_float64(usual))
    pattern = rf"^{operator}: [^:]*\b{argument}\b[^:]*: expected .*{re.escape(expected)}.*, got .*{re.escape(got)}"
    with pytest.raises(error, match=pattern):
        getattr(ortops.torch, call.split()[0])(**arguments)


def test_heads_that_do_not_divide():
    with pytest.raises(ValueError, match=r"Attention: key: expected .* divides the query's 4, got 3"):
        ortops.torch.attention(**heads(Draw(), h=4, kv=3))


def test_a_seed_beside_a_mask():
    with pytest.raises(ValueError, match="Dropout: expected a seed or a mask, got both"):
        ortops.torch.dropout(z(8), seed=1, mask=z(1, dtype=torch.uint8))


@pytest.mark.parametrize("name", ["query", "value"])
def test_tensors_on_two_devices(name):
    arguments = heads(Draw())
    with pytest.raises(ValueError, match="Attention: expected tensors on one device, got cpu and meta"):
        ortops.torch.attention(**{**arguments, name: arguments[name].to("meta")})


@pytest.mark.parametrize("size", [0, 396])
@pytest.mark.parametrize("part", [slice(None), slice(10, None), slice(9, None, 10)])
def test_a_tensor_whose_storage_was_freed_or_shrunk(part, size):
    input = z(100)[part]
    input.untyped_storage().resize_(size)
    with pytest.raises(ValueError, match=r"Dropout: expected tensors with data, got .* storage"):
        ortops.torch.dropout(input)


def test_the_compiler_reports_the_same_fault():
    with pytest.raises(Exception, match=r"KLDiv: target: expected .*\[3, 5\], got \[3, 4\]"):
        torch.compile(ortops.torch.kl_div, backend="aot_eager", fullgraph=True)(z(3, 5), z(3, 4))


@pytest.mark.parametrize(
    ("references", "levels", "message"),
    [
        (z(1, 5, 2, 3), [(2, 2), (1, 2)], r"reference_points: expected .*2 or 4\], got \[1, 5, 2, 3\]"),
        (z(1, 5, 2, 2), [(2, 3)], r"input_spatial_shapes: expected shape \[2, 2\], got \[1, 2\]"),
    ],
)
def test_the_deformable_layer_checks_its_inputs(references, levels, message):
    with pytest.raises(ValueError, match=message):
        ortops.torch.MultiScaleDeformableAttention(8, 2, 2, 1)(z(1, 5, 8), references, z(1, 6, 8), levels)


def test_the_deformable_layer_checks_its_sizes():
    with pytest.raises(ValueError, match="n_heads divides, got d_model=10"):
        ortops.torch.MultiScaleDeformableAttention(10, n_heads=4)
