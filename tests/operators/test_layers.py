"""The layer kernels in a session, on every tile. tests/native compares them with references at many shapes."""

import math
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from ortops import _native
from ortops._operators.weights import _ROTATION
from tests.operators.layer_cases import layer, layer_examples, stored
from tests.support.accuracy import Expected, assert_same_bits
from tests.support.nodes import node_model, open_session, run_node, run_session

PRECISIONS = ("float32", "bfloat16", "int8")
DEPTH, HIDDEN = 400, 850
BLOCK = {"depth": DEPTH, "hidden": HIDDEN, "width": DEPTH}
QUAD_TILES = [name for name in _native.tile_sets() if name in ("avx2", "avx512")]


@pytest.fixture(params=_native.tile_sets())
def _every_tile(request, monkeypatch):
    monkeypatch.delenv("ORTOPS_ISA", raising=False)
    monkeypatch.setenv("ORTOPS_MATMUL", request.param)


@pytest.fixture
def generator():
    return torch.Generator().manual_seed(0)


def linear(rows, weights, **attributes):
    shape = (len(weights["scale"]),)
    return run_node("Linear", {"input": rows, **weights}, depth=rows.shape[-1], shape=shape, **attributes)[0]


def relative_errors(actual, exact):
    return (actual.double() - exact).norm(dim=-1) / exact.norm(dim=-1)


@pytest.mark.usefixtures("_every_tile")
def test_float32_keeps_the_accuracy_rule(generator):
    rows, weight = torch.randn(30, 4099, generator=generator) + 1, torch.randn(4099, 70, generator=generator) + 1
    exact, terms = rows.double() @ weight.double(), rows.abs() @ weight.abs()
    Expected.by_rule(exact, rows @ weight, terms).check(linear(rows, stored(weight, "float32")))


@pytest.mark.usefixtures("_every_tile")
@pytest.mark.parametrize(("precision", "bound"), [("bfloat16", 0.004), ("int8", 0.016)])
def test_outliers_means_and_any_range_cost_no_accuracy(generator, precision, bound):
    rows, weight = torch.randn(6, DEPTH, generator=generator), torch.randn(DEPTH, 200, generator=generator)
    rows[0, 7] = 60
    rows[1] += 3
    rows[2] *= 1e25
    rows[3] *= 1e-25
    ranges = torch.logspace(-8, 8, 200)
    result = linear(rows, stored(weight * ranges, precision)) / ranges
    assert relative_errors(result, rows.double() @ weight.double()).max() < bound


@pytest.mark.parametrize(("precision", "bound"), [("float32", 6e-7), ("int8", 6e-5)])
def test_gelu_over_its_whole_range(isa, precision, bound):
    points = torch.cat([torch.linspace(-9, 9, 4001), torch.tensor([-3e38, -1e10, -50, 50, 1e10, 3e38])])
    weights = {**stored(torch.zeros(1, len(points)), precision), "bias": points}
    error = linear(torch.ones(1, 1), weights, activation=2)[0] - torch.nn.functional.gelu(points.double())
    assert error.abs().max() < bound


@pytest.mark.usefixtures("_every_tile")
@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_row_has_the_same_bits_in_any_company(generator, precision):
    """Alone, among few and among many, on any threads, and whether or not the block is one node."""
    up, down = layer(generator, DEPTH, HIDDEN, precision), layer(generator, HIDDEN, DEPTH, precision)
    rows = torch.randn(300, DEPTH, generator=generator)
    expected = linear(linear(rows, up, activation=2), down, norm=1)
    weights = {f"{side}_{name}": part[name] for side, part in (("up", up), ("down", down)) for name in part}
    model = node_model("FeedForward", {"input": rows, **weights}, {**BLOCK, "activation": 2, "norm": 1})
    for threads in (1, 2):
        session = open_session(model, threads)
        for part in (slice(0, 300), slice(0, 130), slice(3, 4), slice(20, 33), slice(100, 141), slice(0, 0)):
            assert_same_bits(run_session(session, {"input": rows[part], **weights})[0], expected[part])


@pytest.mark.usefixtures("_every_tile")
@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize(("depth", "width"), [(67, 70), (202, 144), (101, 176), (7, 96)])
def test_the_bits_do_not_depend_on_how_rows_are_read_and_written(generator, precision, depth, width):
    """Many rows of a narrow layer are read in place, and whole panels go from the registers to the output."""
    weights = layer(generator, depth, width, precision)
    rows, residual = (torch.randn(101, size, generator=generator) for size in (depth, width))
    expected = torch.cat([linear(row[None], weights) for row in rows[:14]]) + residual[:14]
    for count in (5, 11, 14, 101):
        result = linear(rows[:count], {**weights, "residual": residual[:count]})
        assert_same_bits(result[:14], expected[:count])
    assert_same_bits(linear(rows, weights, activation=1), linear(rows, weights).relu())


@pytest.mark.usefixtures("_every_tile")
def test_an_infinite_weight_gives_infinities_in_its_own_column(generator):
    rows, weight = torch.rand(70, 40, generator=generator) + 1, torch.randn(40, 64, generator=generator)
    weight[5, 0] = math.inf
    result = linear(rows, stored(weight, "float32"))
    assert result[:, 0].isposinf().all()
    assert result[:, 1:].isfinite().all()


def test_tiles_that_round_alike_agree_in_int8_and_quads_are_more_exact(generator, monkeypatch):
    monkeypatch.delenv("ORTOPS_ISA", raising=False)
    rows, weight = torch.randn(40, HIDDEN, generator=generator), torch.randn(HIDDEN, 90, generator=generator)
    results = {}
    for name in _native.tile_sets():
        monkeypatch.setenv("ORTOPS_MATMUL", name)
        results[name] = linear(rows, stored(weight, "int8"))
    quads = [results.pop(name) for name in QUAD_TILES]
    plain = list(results.values())
    for alike in (plain, quads):
        for result in alike:
            assert relative_errors(result, alike[0].double()).max() < 1e-3  # a tie may round the other way
    exact = rows.double() @ weight.double()
    for result in quads:
        assert relative_errors(result, exact).mean() < relative_errors(plain[0], exact).mean()


def sums_of_extreme_weights(rotated):
    """Of rows in their rotated form, with columns of 127 and of -128 in turn."""
    weight = torch.tensor([127, -128], dtype=torch.int8).repeat(1, 16, 8)[..., None].repeat(1, 1, 1, 4)
    return linear(rotated @ torch.from_numpy(_ROTATION).T, {"weight": weight, "scale": torch.ones(16)})


@pytest.mark.usefixtures("_every_tile")
def test_no_sum_saturates_on_rows_and_weights_of_one_sign(generator):
    rotated = torch.rand(2000, 64, generator=generator) * torch.tensor([1.0, -1.0]).repeat(1000)[:, None]
    result = sums_of_extreme_weights(rotated)
    exact = rotated.double().sum(dim=1, keepdim=True) * torch.tensor([127, -128]).repeat(8)
    assert relative_errors(result, exact).max() < 0.01  # a sum that wraps costs over 0.1


@pytest.mark.usefixtures("_every_tile")
@pytest.mark.parametrize("_every_tile", QUAD_TILES, indirect=True)
def test_no_quad_saturates_at_the_end_of_its_finest_step(generator):
    quads = torch.rand(2000, 8, 2, 2, 2, generator=generator)  # axes 2 and 4 lie within a quad
    quads *= (1.015 + 0.005 * torch.rand(2000, 8, 1, 2, 1, generator=generator)) / quads.sum((2, 4), keepdim=True)
    quads[:, 0, :, 0] = torch.tensor([[127.0, 0], [0, 0]])
    quads[1::2] *= -1
    rotated = quads.flatten(1)
    assert (sums_of_extreme_weights(rotated)[:, 0] / 127 - rotated.sum(1)).abs().max() < 1  # a wrap costs 4


@pytest.mark.usefixtures("_every_tile")
@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("count", [5, 70])
def test_nan_and_infinity_spoil_their_own_row_and_zeros_give_the_bias(generator, precision, count):
    weights, rows = layer(generator, DEPTH, 70, precision), torch.randn(count, DEPTH, generator=generator)
    rows[4] = 0
    spoiled = rows.clone()
    spoiled[0, 0], spoiled[1, 130], spoiled[2, -1] = math.nan, math.inf, -math.inf
    assert_same_bits(linear(rows, weights)[4], weights["bias"])
    for attributes in [*({"activation": kind} for kind in range(7)), {"norm": 2, "norm_first": 1}]:
        result = linear(spoiled, weights, **attributes)
        assert result[:3].isnan().all()
        assert_same_bits(result[3:], linear(rows, weights, **attributes)[3:])


def test_a_constant_weight_is_prepared_once_for_concurrent_runs_and_a_fed_one_every_time(generator):
    rows = torch.randn(9, DEPTH, generator=generator)
    first, second = (layer(generator, DEPTH, HIDDEN, "int8") for _ in range(2))
    attributes = {"depth": DEPTH, "shape": (HIDDEN,)}
    constant = open_session(node_model("Linear", {"input": rows}, attributes, first))
    with ThreadPoolExecutor(4) as pool:
        for (result,) in pool.map(lambda _: run_session(constant, {"input": rows}), range(8)):
            assert_same_bits(result, linear(rows, first))
    fed = open_session(node_model("Linear", {"input": rows, **first}, attributes))
    for weights in (first, second):
        assert_same_bits(run_session(fed, {"input": rows, **weights})[0], linear(rows, weights))


@pytest.mark.parametrize(
    ("label", "name", "value", "expected"),
    [
        ("Linear-int8", "input", torch.zeros(2, 69), "70 elements in its last axis"),
        ("Linear-heads", "input", torch.zeros(21), "21 elements in its last 2 axes"),
        ("Linear-int8", "weight", torch.zeros(2, 16, 16, 4, dtype=torch.int8), "[2, 32, 16, 4]"),
        ("Linear-int8", "scale", torch.ones(20), "[21]"),
        ("Linear-heads", "residual", torch.zeros(3, 20), "broadcasts to [2, 3, 4, 5]"),
        ("FeedForward-gelu", "down_weight", torch.zeros(2, 16, 16, 4, dtype=torch.int8), "float32"),
        ("Norm-sum", "input", torch.zeros(()), "not empty"),
        ("Rotary-halves", "sin", torch.zeros(3, 1, 6), "[3, 1, 8]"),
        ("Rotary-halves", "input", torch.zeros(2, 3, 5), "rank 4"),
        ("Embedding-rows", "indices", torch.tensor([[0, 19, 1]]), "from -19 to 18"),
    ],
)
def test_a_bad_input_is_named(label, name, value, expected):
    operator, feeds, attributes = layer_examples()[label]
    with pytest.raises(Exception, match=f"{operator}: {name}: expected .*{re.escape(expected)}"):
        run_node(operator, {**feeds, name: value}, **attributes)


def test_the_variables_choose_and_cap_the_tile(monkeypatch):
    def chosen(**variables):
        with monkeypatch.context() as patch:
            for name in ("ORTOPS_ISA", "ORTOPS_MATMUL"):
                patch.setenv(name, variables.get(name, ""))
            _native.choose_instruction_set()
            return _native.tile_set()

    names = _native.tile_sets()
    try:
        assert chosen() == names[-1]
        assert [chosen(ORTOPS_MATMUL=name) for name in names] == names
        for isa in _native.instruction_sets():
            assert chosen(ORTOPS_ISA=isa) == isa
        assert chosen(ORTOPS_ISA="baseline", ORTOPS_MATMUL=names[-1]) == names[0]
        with pytest.raises(ValueError, match=f"ORTOPS_MATMUL: expected one of {names[0]}.*got 'fast'"):
            chosen(ORTOPS_MATMUL="fast")
    finally:
        _native.choose_instruction_set()
