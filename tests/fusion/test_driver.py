"""Models as people have them: old opsets, control flow, local functions and weights that are not in memory."""

import json

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import ortops
from ortops._fusion import Report, fuse_model
from ortops._fusion.editing.report import Fused, NearMiss
from tests.fusion.graphs import (
    POSITIONS,
    PRODUCT,
    QKV,
    SIZES,
    assert_same_results,
    feeds_for,
    fires,
    fuse,
    graph,
    is_left_alone,
)

PLAIN = f"{PRODUCT} p = Softmax<axis=3>(s) y = MatMul(p, v)"


@pytest.mark.parametrize(
    ("opset", "other"),
    [
        (11, "a = Unsqueeze<axes=[0]>(y) b = Squeeze<axes=[0]>(a) z = ReduceSum<axes=[1]>(b)"),
        (11, "a, z = Split<axis=3, split=[3, 5]>(y)"),
        (11, "z = Softmax(y)"),
        (11, "z = LogSoftmax<axis=2>(y)"),
        (11, "z = Dropout<ratio=0.3>(y)"),
        (11, "shape = Shape(y) large = Mul(shape, twice) z = Resize(y, none, none, large)"),
        (13, "a, z = Split<axis=3>(y)"),
        (13, "z = RoiAlign<output_height=2, output_width=2>(y, box, v0)"),
        (17, "a = ReduceMean<axes=[-1]>(y) z = ReduceMax<axes=[1]>(a)"),
    ],
)
def test_other_nodes_mean_the_same_at_the_new_opset(opset, other):
    arrays = {"none": np.zeros(0, np.float32), "twice": [1, 1, 2, 2], "box": np.float32([[0.2, 0.1, 3, 0.9]])}
    result = fires(graph(f"{PLAIN} {other}", QKV, "float[?,?,?,?] z", opset, **arrays))
    assert result.report.notes == (f"Converted the model from opset {opset} to 18, which ortops nodes need.",)


def test_an_old_softmax_flattens_from_axis_1_by_default():
    assert "another axis" in is_left_alone(graph(f"{PRODUCT} p = Softmax(s) y = MatMul(p, v)", opset=11))[0]


def test_the_standard_domain_under_its_long_name():
    model = graph(f"{PLAIN} z = ReduceMean<axes=[1]>(y)", QKV, "float[?,?,?,?] z", opset=13)
    model.opset_import[0].domain = "ai.onnx"
    fused, report = ortops.fuse(model)
    assert report.counts == {"Attention": 1}
    assert_same_results(model, fused, [feeds_for(model, SIZES[0])])


def test_an_opset_that_is_too_old_is_named():
    assert "opset 9" in fuse(graph(PLAIN, opset=9)).report.notes[0]


def test_only_what_became_dead_is_removed():
    model = graph(f"unused = Neg(q) {PLAIN}")
    model.graph.node[0].name, model.doc_string = "mine", "about"
    onnx.helper.set_model_props(model, {"author": "someone"})
    result = fires(model)
    assert [node.name for node in result.model.graph.node if node.op_type not in ("Constant", "Attention")] == ["mine"]
    assert (result.model.doc_string, result.model.metadata_props) == ("about", model.metadata_props)
    assert len(result.model.graph.initializer) == len(model.graph.initializer)


@pytest.mark.parametrize("opset", [13, 18])
def test_both_branches_of_an_if(opset):
    branch = "() => (float[?,?,?,?] y) { " + PLAIN + " }"
    other = branch.replace("MatMul(p, v)", "MatMul(p, k)")
    model = graph(
        f"z = If<then_branch = a {branch}, else_branch = b {other}>(on)", f"{QKV}, bool on", "float[?,?,?,?] z", opset
    )
    result = fires(model, count=2)
    feeds = feeds_for(model, SIZES[0])
    assert_same_results(model, result.model, [{**feeds, "on": np.array(on)} for on in (False, True)])


def test_a_loop_whose_cache_grows():
    body = """z, all = Loop<body = step (int64 n, bool go, x, k) => (bool on, y, more) {
        on = Identity(go) kt = Transpose<perm=[0,1,3,2]>(k) s = MatMul(x, kt) p = Softmax<axis=-1>(s)
        y = MatMul(p, k) more = Concat<axis=2>(k, y) }>(i3, yes, q, v)"""
    fires(graph(body, "float[B,2,S,8] q, float[B,2,T,8] v", "float[?,?,?,?] z", yes=True))


def _function(name, signature, body, opset=18):
    return f'<domain: "local", opset_import: ["": {opset}, "local": 1]> {name} {signature} {{ {body} }}'


@pytest.mark.parametrize("opset", [13, 18])
def test_a_function_with_attention_is_inlined_and_others_stay(opset):
    functions = _function("attend", "(q, k, v) => (y)", PLAIN, opset)
    functions += _function(
        "mean", "<over> (x) => (y)", "y = ReduceMean<axes: ints = @over>(x)" if opset < 18 else "y = Neg(x)", opset
    )
    body = "a = local.attend(q, k, v) b = local.attend(a, k, v) y = local.mean<over=[1]>(b)"
    result = fires(graph(body, opset=opset, functions=functions), count=2)
    assert {function.name for function in result.model.functions} == {"mean", "Attention"}


def test_attention_that_is_spread_over_functions():
    functions = _function("times", "(a, b) => (c)", "c = MatMul(a, b)")
    functions += _function("normalise", "<along> (a) => (b)", "b = Softmax<axis: int = @along>(a)")
    body = (
        "kt = Transpose<perm=[0,1,3,2]>(k) s = local.times(q, kt) p = local.normalise<along=3>(s) y = local.times(p, v)"
    )
    fires(graph(body, functions=functions))


def test_two_calls_of_a_function_give_different_sizes():
    functions = _function("repeat", "(x, n) => (y)", "y = Tile(x, n)")
    body = f"""q = local.repeat(x, few) k = local.repeat(x, many) {PRODUCT} {POSITIONS} past = Sub(keys, queries)
        at = Add(i, past) shown = LessOrEqual(j, at) masked = Where(shown, s, lowest)
        y = Softmax<axis=-1>(masked) z = MatMul(y, k)"""
    model = graph(body, "float[1,2,2,8] x, int64[4] few, int64[4] many", "float[?,?,?,?] z", functions=functions)
    feeds = {**feeds_for(model, {}), "few": np.array([1, 1, 2, 1]), "many": np.array([1, 1, 4, 1])}
    assert_same_results(model, fuse(model).model, [feeds])


def test_sinks_that_differ_within_a_head_are_a_near_miss():
    body = f"{PRODUCT} all = Concat<axis=3>(s, sinks) p = Softmax<axis=3>(all) some = Slice(p, v0, last, v3)"
    model = graph(f"{body} y = MatMul(some, v)", f"{QKV}, float[B,2,S,1] sinks", last=[-1])
    assert is_left_alone(model) == ["its sinks differ within a head"]


def test_functions_stay_where_nothing_is_fused():
    is_left_alone(graph("y = local.normalise(q)", functions=_function("normalise", "(a) => (b)", "b = Softmax(a)")))


def test_nodes_that_are_out_of_order():
    model = graph(PLAIN)
    model.graph.node.reverse()
    fused, report = ortops.fuse(model)
    assert report.counts == {"Attention": 1}
    assert_same_results(model, fused, [feeds_for(model, SIZES[0])])


@pytest.mark.parametrize("split", ["(all, i2)", "(all, sizes)"])
def test_operands_that_come_out_of_a_sequence(split):
    pieces = " ".join(f"{name} = SequenceAt(pieces, i{index})" for index, name in enumerate("qkv"))
    fires(graph(f"pieces = SplitToSequence<axis=1>{split} {pieces} {PLAIN}", "float[B,6,S,8] all", sizes=[2, 2, 2]))


def test_weights_are_never_read():
    def refuse():
        raise AssertionError("a weight was read")

    model = ir.from_proto(graph(f"q = MatMul(x, w) {PLAIN}", QKV.replace("8] q", "64] x"), opset=13, w=np.float32(0)))
    weight = model.graph.initializers["w"]
    weight.shape = ir.Shape([64, 8])
    weight.const_value = ir.LazyTensor(refuse, ir.DataType.FLOAT, weight.shape, name="w")
    assert fuse_model(model).counts == {"Attention": 1}


def test_the_report_groups_equal_lines_and_escapes_names():
    fused = (Fused("Attention", "a", ("causal",)), Fused("Attention", "b", ("causal",)))
    report = Report(fused, (NearMiss("Attention", "c\x1b[2J\n", "it is odd"),), ("A note.",))
    assert str(report).splitlines() == [
        "Fused 2 x Attention (causal)",
        "Not fused as Attention, because it is odd:",
        "  at c\\x1b[2J\\n",
        "A note.",
    ]
    assert json.loads(json.dumps(report.to_dict())) == report.to_dict()
    assert str(Report()) == "Nothing to fuse."
