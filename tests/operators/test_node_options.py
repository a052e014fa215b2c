"""What only a node can ask for, and what fusion and the Ascend names build on. With the library and without."""

import itertools
import math

import onnx_ir as ir
import pytest
import torch

from ortops import _native
from ortops._operators import SIGNATURES
from tests.operators import formulas
from tests.operators.attention_cases import heads, padding
from tests.operators.case import Draw, Trial, in_float64, learned
from tests.operators.cases import BY_NAME, sampling
from tests.support.accuracy import Expected, assert_same_bits
from tests.support.front_ends import Bodies, Lowered, Recorder, Sessions
from tests.support.nodes import node_model, open_session, run_node, run_session


@pytest.fixture(params=[Sessions, Bodies, Lowered])
def run(request):
    return lambda name, feeds, **attributes: request.param().run_node(name, dict(feeds), attributes)


def test_the_kernels_and_the_package_agree_on_every_signature():
    def listed(attributes):
        return [(name, type(v), v) if isinstance(v, int | float) else (name, *v) for name, v in attributes.items()]

    assert {name: _native.later_fields(name) for name in SIGNATURES} == {n: s.since for n, s in SIGNATURES.items()}
    assert {name: (*fields, listed(defaults)) for name, (*fields, defaults) in _native.signatures().items()} == {
        name: (list(own.inputs), list(own.outputs), listed(own.attributes)) for name, own in SIGNATURES.items()
    }


@pytest.mark.parametrize("index", range(24))
def test_attention_takes_any_order_of_axes(index):
    orders = list(itertools.permutations(range(4)))
    names = ("query", "key", "value", "output")
    perms = {name: orders[(index + 7 * place) % 24] for place, name in enumerate(names)}
    trial = Trial("attention", heads(Draw(), b=2, h=6, kv=3, q=5, k=70, d=16, dv=9))
    expected = trial.run()

    def stored(name, tensor):
        return tensor.permute(perms[name] if name == "output" else torch.tensor(perms[name]).argsort().tolist())

    feeds = {name: stored(name, tensor) for name, tensor in trial.arguments.items()}
    attributes = {f"{name}_perm": perm for name, perm in perms.items()}
    forward = run_node("Attention", feeds, **attributes, wanted=0b111)
    saved = dict(zip(("output", "row_max", "row_sum"), forward, strict=True))
    backward = run_node("AttentionGrad", {"grad": stored("output", trial.grad), **saved, **feeds}, **attributes)
    for name, result in zip(names, [*backward, forward[0]], strict=True):
        assert_same_bits(result, stored(name, expected[name]), name)
    torch.testing.assert_close(Bodies().run_node("Attention", feeds, attributes)[0], forward[0])


@pytest.mark.parametrize("batches", [(1, 3, 3), (3, 1, 1), (1, 1, 3)])
def test_attention_stretches_a_batch_of_one(batches, run):
    draw = Draw()
    feeds = {name: draw.normal(b, 2, 9, 8) for name, b in zip(("query", "key", "value"), batches, strict=True)}
    Trial("attention", feeds).expected["output"].check(run("Attention", feeds)[0])


@pytest.mark.parametrize(("queries", "keys"), [(70, 200), (1, 2100)])
@pytest.mark.parametrize("sink", [-math.inf, 1.0, 30.0])
def test_the_statistics_are_the_row_maximum_and_sum(queries, keys, sink, run):
    feeds = heads(Draw(), q=queries, k=keys, gain=2, mask=padding(keys, 0, keys - 9), sinks=torch.full((2,), sink))
    exact = in_float64(feeds)
    scores = (exact["query"] @ exact["key"].mT / 4).masked_fill(~feeds["mask"], -math.inf).detach()
    scores = torch.nn.functional.pad(scores, (0, 1), value=sink)
    _, row_max, row_sum = run("Attention", feeds, wanted=0b111)
    torch.testing.assert_close(row_max, scores.amax(3).float())
    expected = (scores - scores.amax(3, keepdim=True)).nan_to_num(-math.inf).exp().sum(3)
    torch.testing.assert_close(row_sum, expected.float(), rtol=1e-5, atol=0)


@pytest.mark.parametrize(("queries", "keys"), [(70, 130), (1, 1100)])
def test_hidden_rows_can_give_the_mean_of_the_values(queries, keys, dtype, run):
    arguments, visible = heads(Draw(dtype), b=3, h=4, kv=2, q=queries, k=keys), padding(keys, 0, 70, 0)
    like_a_finite_mask = torch.where(visible, 0, torch.finfo(torch.float32).min)
    (output,) = run("Attention", {**arguments, "mask": visible}, mean_of_hidden_rows=1)
    Trial("attention", {**arguments, "attn_mask": like_a_finite_mask}).expected["output"].check(output)


@pytest.mark.parametrize("name", ["attention-everything", "deformable_attention-ragged", "kl_div_logits-none-at-4"])
def test_any_choice_of_outputs_gives_those_and_leaves_the_rest_empty(name):
    with Recorder() as recorder:
        BY_NAME[name].trial().run()
    for operator, tensors, attributes in recorder.calls:
        if "wanted" not in attributes:
            continue
        count = len(SIGNATURES[operator].outputs)
        feeds = {**tensors, "level_start_index": torch.tensor([0, 63, 83])} if "spatial_shapes" in tensors else tensors
        everything = run_node(operator, feeds, **{**attributes, "wanted": 2**count - 1})
        for wanted in range(2**count):
            for index, output in enumerate(run_node(operator, feeds, **{**attributes, "wanted": wanted})):
                assert_same_bits(output, everything[index] if wanted >> index & 1 else torch.empty(0), f"{wanted=}")


@pytest.mark.parametrize("softmax_weights", [0, 1])
@pytest.mark.parametrize(
    ("scale", "origin"),
    [((8, 2), (2, 9, 1, 8, 2)), ((2, 9, 1, 1, 2), (2, 9, 1, 1, 2)), ((), (2, 9, 2, 8, 2)), ((2, 8, 1), (1,))],
)
def test_deformable_attention_takes_in_the_arithmetic_before_it(scale, origin, softmax_weights, dtype, run):
    draw = Draw(dtype)
    arguments = sampling(draw, points_per_level=[5, 3], level_start_index=torch.tensor([0, 30]))
    feeds = {
        **{name: value for name, value in arguments.items() if name != "points_per_level"},
        "level_of_point": torch.tensor([0] * 5 + [1] * 3),
        "location_scale": draw.uniform(*scale) / 2,
        "location_origin": (draw.uniform(*origin) / 2).to(dtype),
    }

    def formula(wide, terms=False):
        value, locations, weights = (tensor.detach().to(wide) for tensor in learned(arguments).values())
        locations = locations * feeds["location_scale"] + feeds["location_origin"]
        weights = weights.softmax(-1) if softmax_weights else weights
        return formulas.deformable_attention(
            value, feeds["spatial_shapes"], None, locations, weights, points_per_level=[5, 3], terms=terms
        )

    expected = Expected.by_rule(formula(torch.float64), formula(torch.float32).to(dtype), formula(torch.float64, True))
    expected.check(run("DeformableAttention", feeds, softmax_weights=softmax_weights)[0])


def test_a_run_may_replace_an_initializer_that_is_also_an_input():
    torch.manual_seed(0)
    feeds = dict(zip(("query", "key", "value"), torch.randn(3, 1, 2, 5, 8), strict=True))
    stored, given = torch.randn(5), torch.randn(5, 5)
    model = node_model("Attention", {**feeds, "bias": stored}, {})
    bias = model.graph.inputs[-1]
    bias.const_value = ir.tensor(stored.numpy(), name=bias.name)
    model.graph.register_initializer(bias)
    session = open_session(model)
    for extra, used in (({}, stored), ({"bias": given}, given), ({}, stored)):
        assert_same_bits(*run_session(session, feeds | extra), *run_node("Attention", {**feeds, "bias": used}))
