"""ONNX's `Attention` at each opset, as a node and expanded: the cases that ship with onnx, and random ones."""

import functools
import importlib
import warnings
from collections import Counter
from random import Random

import ml_dtypes
import numpy as np
import onnx
import onnx.inliner
import pytest
from onnx import TensorProto, helper

import ortops
from tests.fusion.graphs import QKV, SIZES, assert_close, assert_same_results, feeds_for, fires, fuse, graph, session

TOLERANCES = {np.float32: 2e-5, np.float16: 4e-3, ml_dtypes.bfloat16: 2e-2}


@functools.cache
def _shipped_cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        # `collect_testcases` would build the cases of every operator.
        importlib.import_module("onnx.backend.test.case.node.attention")
    cases = importlib.import_module("onnx.backend.test.case.node")._NodeTestCases
    return [case for case in cases if case.name.startswith("test_attention")]


def _with_float_interface(model):
    """NumPy's bfloat16 cannot enter or leave a session."""
    model = onnx.load_from_string(model.SerializeToString())
    for value in (*model.graph.input, *model.graph.output):
        if value.type.tensor_type.elem_type == TensorProto.BFLOAT16:
            inner, outer = value.name, f"{value.name}_float"
            if value in model.graph.input:
                model.graph.node.insert(0, helper.make_node("Cast", [outer], [inner], to=TensorProto.BFLOAT16))
            else:
                model.graph.node.append(helper.make_node("Cast", [inner], [outer], to=TensorProto.FLOAT))
            value.name, value.type.tensor_type.elem_type = outer, TensorProto.FLOAT
    return model


@pytest.mark.parametrize("is_expanded", [False, pytest.param(True, marks=pytest.mark.large)])
def test_the_cases_of_onnx_fuse_unless_they_return_their_scores(is_expanded):
    cases = [case for case in _shipped_cases() if ("_expanded" in case.name) == is_expanded]
    assert len(cases) > 50
    for case in cases:
        model, (inputs, expected) = _with_float_interface(case.model), case.data_sets[0]
        fused, report = ortops.fuse(model)
        if any(output.name == "qk_matmul_output" for output in model.graph.output):
            (miss,) = report.near_misses
            assert miss.reason.endswith("are also used elsewhere"), case.name
            continue
        assert report.counts == {"Attention": 1}, case.name
        feeds = {
            value.name: array.astype(helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type))
            for value, array in zip(model.graph.input, inputs, strict=True)
        }
        for actual, wanted in zip(session(fused, ortops.InferenceSession).run(None, feeds), expected, strict=True):
            tolerance = TOLERANCES[wanted.dtype.type]
            np.testing.assert_allclose(actual, wanted.astype(actual.dtype), tolerance, tolerance, err_msg=case.name)


def _random_node(random):
    """A model of one node, and the sizes of its axes: N new keys follow P cached ones, and the mask is M long."""
    opset, kind = random.choice([23, 24, 25]), random.choice(["float", "float", "float16"])
    sizes = {"B": random.choice([1, 3]), "S": random.choice([1, 1, 2, 5]), "P": random.choice([0, 1, 4])}
    sizes["N"] = random.choice([sizes["S"], sizes["S"], 1, 3, 7])
    key_heads, cache = random.choice([1, 2, 4]), random.choice(["", "past", "lengths" * (opset > 23)])
    keys = sizes["N"] + sizes["P"] * (cache == "past")
    sizes["M"] = random.choice([keys, keys, keys, 1, max(keys - 2, 1)])
    attributes = {"is_causal": random.choice([0, 1])}
    optional = {"scale": [0.3], "softcap": [1.5, -1.5], "softmax_precision": [1]}
    optional |= {f"{side}_window_size": [-1, 0, 1, 3] for side in ("left", "right") if opset > 24}
    attributes |= {name: random.choice(choices) for name, choices in optional.items() if random.random() < 0.3}
    if random.random() < 0.5:
        shapes = {"q": "B,S,32", "k": f"B,N,{key_heads * 8}", "v": f"B,N,{key_heads * 6}"}
        attributes |= {"q_num_heads": 4, "kv_num_heads": key_heads}
    else:
        shapes = {"q": "B,4,S,8", "k": f"B,{key_heads},N,8", "v": f"B,{key_heads},N,6"}
    outputs = {"y": shapes["q"]}
    if random.random() < 0.7:
        shapes["mask"] = random.choice(["M", "S,M", "S,M", "4,S,M", "B,1,S,M", "1,4,S,M", "B,1,1,M"])
    if cache == "past":
        shapes |= {"old_k": f"B,{key_heads},P,8", "old_v": f"B,{key_heads},P,6"}
        outputs |= {"all_k": shapes["old_k"], "all_v": shapes["old_v"]}
    elif cache == "lengths":
        shapes["lengths"] = "B"
    types = dict.fromkeys(shapes, kind) | {"mask": random.choice([kind, "bool"]), "lengths": "int64"}
    fixed = random.choice(["", "", "BSNPM", random.sample("BSNPM", 2)])
    known = str.maketrans({name: str(sizes[name]) for name in fixed})
    names = [name * (name in shapes) for name in ("q", "k", "v", "mask", "old_k", "old_v", "lengths")]
    listed = ", ".join(f"{name}={value}" for name, value in attributes.items())
    model = graph(
        f"{', '.join(outputs)} = Attention<{listed}>({', '.join(names).rstrip(', ')})",
        ", ".join(f"{types[name]}[{shape.translate(known)}] {name}" for name, shape in shapes.items()),
        ", ".join(f"{kind}[{'?,' * shape.count(',')}?] {name}" for name, shape in outputs.items()),
        opset,
    )
    return model, sizes


def _random_feeds(model, sizes, random):
    feeds, numbers = feeds_for(model, sizes), np.random.default_rng(random.getrandbits(32))
    if "lengths" in feeds:
        feeds["lengths"] = numbers.integers(0, sizes["N"] + 1, sizes["B"])
    if "mask" in feeds and feeds["mask"].dtype != bool:
        mask = feeds["mask"]
        mask[numbers.random(mask.shape) < 0.5] = random.choice([0, -np.inf, np.finfo(mask.dtype).min])
    return feeds


def _outcome(seed):
    random = Random(seed)
    model, sizes = _random_node(random)
    feeds = _random_feeds(model, sizes, random)
    if random.random() < 0.3:
        for axis in (axis for value in model.graph.input for axis in value.type.tensor_type.shape.dim):
            if axis.dim_param:
                axis.dim_param = "one_name"
    is_cap_negative = any(attribute.f < 0 for attribute in model.graph.node[0].attribute)
    if random.random() < 0.3 and not is_cap_negative:
        model = onnx.inliner.inline_selected_functions(model, [("", "Attention")], inline_schema_functions=True)
    try:
        expected = session(model).run(None, feeds)
    except Exception:
        ortops.fuse(model)
        return "invalid"
    fused, report = ortops.fuse(model)
    if not report.counts.get("Attention"):
        return report.near_misses[0].reason
    for actual, wanted in zip(session(fused, ortops.InferenceSession).run(None, feeds), expected, strict=True):
        assert_close(actual, wanted, TOLERANCES[wanted.dtype.type])
    return "fused"


@pytest.mark.parametrize("seeds", [range(50), pytest.param(range(50, 2000), marks=pytest.mark.large)])
def test_a_random_node_keeps_the_answer_of_onnx_runtime(seeds):
    outcomes = Counter()
    for seed in seeds:
        try:
            outcomes[_outcome(seed)] += 1
        except BaseException as error:
            error.add_note(f"with the seed {seed}")
            raise
    # One key, and a mask whose length is open, could broadcast in the function body.
    assert outcomes.keys() <= {"fused", "invalid", "its mask may be larger than the scores"}
    assert outcomes["fused"] > len(seeds) / 2


@pytest.mark.parametrize("mask", ["float[S,M]", "bool[S,M]"])
@pytest.mark.parametrize("length", [1, 4, 9])
def test_keys_beyond_the_end_of_a_mask_are_hidden(mask, length):
    model = graph("y = Attention(q, k, v, mask)", f"{QKV}, {mask} mask", opset=25)
    fires(model, sizes=[{"B": 2, "S": 3, "T": 9, "M": length}])


@pytest.mark.parametrize("opset", [23, 24, 25])
def test_a_row_of_the_lowest_float_gives_what_that_opset_gives(opset):
    model = graph("y = Attention(q, k, v, mask)", f"{QKV}, float[S,T] mask", opset=opset)
    feeds = feeds_for(model, SIZES[0])
    feeds["mask"][1] = np.finfo(np.float32).min
    assert_same_results(model, fires(model).model, [feeds])


@pytest.mark.parametrize("opset", [23, 24, 25])
@pytest.mark.parametrize("attributes", ["", "<is_causal=1>"])
def test_a_bfloat16_mask_needs_no_kernel_of_that_type(opset, attributes):
    inputs = f"{QKV}, float[S,T] mask"
    body = f"y = Attention{attributes}(q, k, v, mask)"
    narrow = graph(body, inputs.replace("float", "bfloat16"), "bfloat16[?,?,?,?] y", opset)
    fused = fuse(_with_float_interface(narrow)).model
    feeds = feeds_for(graph(body, inputs), SIZES[0])
    (expected,) = session(graph(body, inputs, opset=25)).run(None, feeds)
    (actual,) = session(fused, ortops.InferenceSession).run(None, {f"{name}_float": a for name, a in feeds.items()})
    assert_close(actual, expected, TOLERANCES[ml_dtypes.bfloat16])


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("y = Attention<is_causal=2>(q, k, v)", "its is_causal has a value that runtimes read differently"),
        ("y = Attention<scale=-1.0>(q, k, v)", "its scale has a value that runtimes read differently"),
        ("y = Attention<later=1>(q, k, v)", "its attribute later is newer than this version of ortops"),
        ("y = Attention(q, k, v, , k)", "it has only one of past_key and past_value"),
        ("y = Attention(q, k, v, , k, v, v1)", "it has both a cache and nonpad_kv_seqlen, which the standard forbids"),
    ],
)
def test_a_node_that_stays_has_its_reason(body, reason):
    _, report = ortops.fuse(graph(body, opset=24))
    assert (report.fused, [miss.reason for miss in report.near_misses]) == ((), [reason])
