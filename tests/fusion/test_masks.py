"""Mask rules, and the answer of fully hidden rows. The padding of `real` always includes such rows."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.fusion.graphs import (
    POSITIONS,
    PRODUCT,
    QKV,
    SIZES,
    WEIGHTED,
    assert_same_results,
    feeds_for,
    fires,
    fuse,
    graph,
    is_left_alone,
    largest_tensor,
)

PADDED = f"{QKV}, int64[B,T] real"
PADDING = "real4 = Unsqueeze(real, v12) is_real = Cast<to=9>(real4)"
CAUSAL = "causal = LessOrEqual(j, i)"
LONG = {"B": 1, "S": 100, "T": 100}


def hide(level, how):
    if how == "fill":
        return f"masked = Where(shown, s, {level})"
    return f"penalty = Where(shown, zero, {level}) masked = Add(s, penalty)"


def masked(rule, hiding=hide("lowest", "add"), inputs=PADDED, **arrays):  # noqa: B008
    return graph(
        f"{PRODUCT} {POSITIONS} {PADDING if 'is_real' in rule else ''} {rule} {hiding} {WEIGHTED}", inputs, **arrays
    )


def assert_nothing_square(result):
    assert largest_tensor(result.model, feeds_for(result.model, LONG)) < LONG["S"] * LONG["T"]


SQUARE = "qs = Unsqueeze(queries, v0) ks = Unsqueeze(keys, v0) square = Concat<axis=0>(qs, ks)"
ONES = f"{SQUARE} ones = ConstantOfShape<value = float[1] {{1}}>(square)"
RULES = [
    ("shown = LessOrEqual(j, i)", {"causal"}),
    ("above = Greater(j, i) shown = Not(above)", {"causal"}),
    ("next = Add(i, i1) shown = Greater(next, j)", {"causal"}),
    ("past = Sub(keys, queries) at = Add(i, past) shown = GreaterOrEqual(at, j)", {"causal"}),
    (f"{ONES} lower = Trilu<upper=0>(ones) shown = Cast<to=9>(lower)", {"causal"}),
    (f"{ONES} upper = Trilu(ones, i1) shown = Equal(upper, zero)", {"causal"}),
    ("shown = Less(j, i)", {"window"}),
    ("shown = GreaterOrEqual(j, i)", {"window"}),
    ("shown = Equal(j, i)", {"causal", "window"}),
    ("d = Sub(i, j) far = Abs(d) shown = LessOrEqual(far, i2)", {"window"}),
    ("d = Sub(j, i) far = Abs(d) out = Greater(far, i2) shown = Not(out)", {"window"}),
    (f"{CAUSAL} d = Sub(i, j) near = Less(d, i3) shown = And(causal, near)", {"causal", "window"}),
    (f"{CAUSAL} shown = And(causal, is_real)", {"causal", "padding"}),
    ("a = Greater(j, i) b = Not(is_real) c = Or(a, b) shown = Not(c)", {"causal", "padding"}),
    ("always = GreaterOrEqual(i, i0) shown = And(always, is_real)", {"padding"}),
    (f"{SQUARE} shown = Expand(is_real, square)", {"padding"}),
    (f"{SQUARE} yes = Cast<to=9>(i1) shown = Expand(yes, square)", set()),
]


@pytest.mark.parametrize(("rule", "absorbed"), RULES)
@pytest.mark.parametrize("hiding", [hide("lowest", "add"), hide("minus_infinity", "add"), hide("minus_1e4", "fill")])
def test_rules_are_recovered(rule, absorbed, hiding):
    result = fires(masked(rule, hiding))
    assert result.absorbed == {"transposes", *absorbed}
    assert_nothing_square(result)


@pytest.mark.parametrize(
    "rule",
    [
        "twice = Mul(i, i2) shown = LessOrEqual(j, twice)",
        "total = Add(i, j) shown = LessOrEqual(total, i3)",
        f"{CAUSAL} shown = Or(causal, is_real)",
        f"{CAUSAL} first = Less(j, i2) shown = Or(causal, first)",
        "d = Sub(i, j) far = Abs(d) shown = Greater(far, i1)",
        "a = Div(i, i2) b = Div(j, i2) shown = Equal(a, b)",
        "n = ReduceSum<keepdims=0>(real) m = Mod(n, i3) at = Add(i, m) shown = LessOrEqual(j, at)",
        "half_keys = Div(keys, i2) at = Add(i, half_keys) shown = LessOrEqual(j, at)",
    ],
)
@pytest.mark.parametrize("hiding", [hide("lowest", "add"), hide("minus_infinity", "fill")])
def test_other_masks_are_passed_on(rule, hiding):
    assert not fires(masked(rule, hiding)).absorbed & {"causal", "window"}


def test_a_mild_constant_keeps_its_meaning():
    assert "dense bias" in fires(masked("shown = LessOrEqual(j, i)", hide("minus_2", "add"))).absorbed


def test_a_sum_that_keeps_the_scores_is_a_rule_also_where_rows_are_fully_hidden():
    hiding = hide("minus_1e4", "add")
    assert "causal" in fires(masked("shown = LessOrEqual(j, i)", hiding)).absorbed
    # Near 1e4, float32 has steps of 1e-3.
    result = fires(masked(f"{CAUSAL} shown = And(causal, is_real)", hiding), tolerance=2e-3)
    assert (result.absorbed, result.attributes["faint_band"]) == ({"transposes", "causal", "bias"}, 1)


def test_a_clamp_at_the_lowest_float_levels_two_masks():
    rule = f"{CAUSAL} a = Where(causal, zero, lowest) b = Where(is_real, zero, lowest) penalty = Add(a, b)"
    result = fires(masked(rule, "sum = Add(s, penalty) masked = Max(sum, lowest)"))
    assert result.absorbed == {"transposes", "causal", "padding"}


def test_a_milder_clamp_is_a_near_miss():
    assert is_left_alone(graph(f"{PRODUCT} masked = Max(s, minus_2) {WEIGHTED}")) == ["its scores pass through Max"]


@pytest.mark.parametrize("zeroed", ["hidden", "other"])
def test_probabilities_may_be_zeroed_only_where_they_were_hidden(zeroed):
    body = f"""{PRODUCT} {PADDING} hidden = Not(is_real) other = Identity(is_real) m = Where(hidden, minus_1e4, s)
        p = Softmax<axis=-1>(m) kept = Where({zeroed}, zero, p) y = MatMul(kept, v)"""
    if zeroed == "hidden":
        assert fires(graph(body, PADDED)).attributes["mean_of_hidden_rows"] == 0
    else:
        assert is_left_alone(graph(body, PADDED)) == ["its probabilities pass through Where"]


def test_old_padding_is_never_expanded():
    body = f"""real4 = Unsqueeze(real, v12) {SQUARE} wide = Expand(real4, square) f = Cast<to=1>(wide)
        inverse = Sub(one, f) penalty = Mul(inverse, lowest)"""
    result = fires(masked(body, "masked = Add(s, penalty)"))
    assert "bias" in result.absorbed
    assert_nothing_square(result)


def test_a_rule_is_parted_from_a_bias():
    hiding = f"{hide('lowest', 'add')}".replace(
        "masked = Add(s, penalty)", "b = Add(penalty, slope) masked = Add(s, b)"
    )
    rule = f"{CAUSAL} shown = And(causal, is_real) jf = Cast<to=1>(j) slope = Mul(jf, half)"
    result = fires(masked(rule, hiding))
    assert result.absorbed == {"transposes", "causal", "padding", "bias"}
    assert_nothing_square(result)


def test_a_bias_from_outside_may_hide_keys_itself():
    model = masked(
        f"{CAUSAL} shown = Identity(causal)",
        "a = Where(shown, s, lowest) masked = Add(a, bias)",
        f"{QKV}, float[T] bias",
    )
    feeds = feeds_for(model, SIZES[0])
    feeds["bias"][:3] = np.finfo(np.float32).min
    assert_same_results(model, fuse(model).model, [feeds])


@pytest.mark.parametrize("start", ["v0", "past"])
def test_a_stored_triangle_that_is_cut_to_size(start):
    rule = f"""qs = Unsqueeze(queries, v0) ks = Unsqueeze(keys, v0) past = Sub(ks, qs) end = Add({start}, qs)
        some = Slice(triangle, {start}, end, v2) part = Slice(some, v0, ks, v3) shown = Cast<to=9>(part)"""
    model = masked(
        rule, inputs="float[B,2,S,8] q, float[B,2,T,8] old", triangle=np.tri(128, dtype=np.float32)[None, None]
    )
    joined = graph("k = Concat<axis=2>(old, q) v = Neg(k)").graph.node
    nodes = [*joined, *model.graph.node]
    del model.graph.node[:]
    model.graph.node.extend(nodes)
    result = fires(model)
    assert result.absorbed == {"transposes", "causal"}
    assert result.attributes["bottom_right"] == (start == "past")
    assert "triangle" not in [tensor.name for tensor in result.model.graph.initializer]


CACHED = "float[B,2,S,8] q, float[B,2,P,8] old"
WITH_CACHE = f"k = Concat<axis=2>(old, q) v = Neg(k) {PRODUCT} {POSITIONS} qs = Unsqueeze(queries, v0)"
PREFILL_AND_STEP = [{"B": 2, "S": 5, "P": 0, "T": 5}, {"B": 2, "S": 1, "P": 6, "T": 7}]


@pytest.mark.parametrize(
    ("rule", "absorbed"),
    [
        ("shown = LessOrEqual(rows, i)", "causal"),
        ("part = Slice(triangle, v0, qs, v0) shown = Slice(part, v0, qs, v1)", "causal"),
        ("shown = Less(rows, i)", "dense mask"),
        ("d = Sub(rows, i) far = Abs(d) shown = Less(far, i2)", "dense mask"),
    ],
)
def test_a_square_mask_is_broadcast_over_the_cache_for_one_query(rule, absorbed):
    model = graph(f"{WITH_CACHE} {rule} {hide('lowest', 'fill')} {WEIGHTED}", CACHED, triangle=np.tri(32, dtype=bool))
    assert fires(model, sizes=PREFILL_AND_STEP).absorbed == {"transposes", absorbed}


@pytest.mark.parametrize(
    ("rule", "block", "absorbed"),
    [
        ("LessOrEqual(rows, i)", "zero", {"causal", "padding"}),
        ("Less(rows, i)", "zero", {"window", "padding"}),
        ("Equal(rows, i)", "zero", {"dense bias", "padding"}),
        ("LessOrEqual(rows, i)", "minus_2", {"dense bias", "padding"}),
    ],
)
def test_a_triangle_behind_a_block_for_the_cache(rule, block, absorbed):
    body = f"""{WITH_CACHE} {PADDING} shown = {rule} new = Where(shown, zero, lowest)
        past = Shape<start=2, end=3>(old) size = Concat<axis=0>(qs, past) block = Expand({block}, size)
        all = Concat<axis=-1>(block, new) penalty = Where(is_real, all, lowest) masked = Add(s, penalty) {WEIGHTED}"""
    sizes = [*PREFILL_AND_STEP, {"B": 4, "S": 4, "P": 2, "T": 6}]
    assert fires(graph(body, f"{CACHED}, int64[B,T] real"), sizes=sizes).absorbed == {"transposes", *absorbed}


@pytest.mark.parametrize(
    ("rule", "block", "sides"), [("LessOrEqual", True, "s, lowest"), ("Greater", False, "lowest, s")]
)
def test_a_bool_triangle_behind_a_block_for_the_cache(rule, block, sides):
    body = f"""{WITH_CACHE} new = {rule}(rows, i) past = Shape<start=2, end=3>(old) size = Concat<axis=0>(qs, past)
        block = Expand(flag, size) all = Concat<axis=1>(block, new) masked = Where(all, {sides}) {WEIGHTED}"""
    result = fires(graph(body, CACHED, flag=block), sizes=[*PREFILL_AND_STEP, {"B": 1, "S": 4, "P": 2}])
    assert result.absorbed == {"transposes", "causal"}


@pytest.mark.parametrize(
    ("order", "level", "absorbed"),
    [
        ("Range(i0, total, i1)", "lowest", {"causal", "padding"}),
        ("Range(last, minus_1, minus_1)", "lowest", {"dense bias"}),
        ("Range(i0, total, i1)", "minus_1e4", {"dense bias"}),
    ],
)
def test_padding_that_is_assigned_into_a_causal_mask(order, level, absorbed):
    body = f"""{WITH_CACHE} ts = Shape<start=1>(real) total = Squeeze(ts, v0) size = Concat<axis=0>(qs, ts)
        full = Expand({level}, size) upper = Trilu(full, i1) past = Sub(keys, queries) at = Add(i, past)
        columns = Range(i0, total, i1) later = Greater(columns, at) factor = Cast<to=1>(later)
        causal = Mul(upper, factor) real4 = Unsqueeze(real, v12) number = Cast<to=1>(real4) sum = Add(causal, number)
        is_padding = Equal(sum, zero) filled = Where(is_padding, {level}, causal)
        updates = Transpose<perm=[3,1,2,0]>(filled) data = Neg(updates) last = Sub(total, i1) order = {order}
        indices = Unsqueeze(order, v1) assigned = ScatterND(data, indices, updates)
        penalty = Transpose<perm=[3,1,2,0]>(assigned) masked = Add(s, penalty) {WEIGHTED}"""
    model = graph(body, f"{CACHED}, int64[B,T] real", minus_1=-1)
    sizes = [*PREFILL_AND_STEP, {"B": 4, "S": 4, "P": 2, "T": 6}]
    assert fires(model, sizes=sizes, tolerance=2e-3).absorbed == {"transposes", *absorbed}


def test_padding_that_is_worked_out_in_integers_still_hides():
    rule = f"""{CAUSAL} shown = Identity(causal) real4 = Unsqueeze(real, v12) less = Sub(real4, i1)
        whole = Mul(less, large) bias = Cast<to=1>(whole)"""
    hiding = "penalty = Where(shown, zero, minus_1e4) sum = Add(s, penalty) masked = Add(sum, bias)"
    fires(masked(rule, hiding, large=10000), tolerance=5e-3)


def test_a_fill_that_a_later_scale_makes_infinite():
    body = f"""{PRODUCT} {PADDING} filled = Where(is_real, s, lowest) doubled = Div(filled, half)
        p = Softmax<axis=-1>(doubled) is_nan = IsNaN(p) guarded = Where(is_nan, zero, p) y = MatMul(guarded, v)"""
    assert fires(graph(body, PADDED)).attributes["mean_of_hidden_rows"] == 0


STATIC = "float[2,2,5,8] q, float[2,2,7,8] k, float[2,2,7,8] v"


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.integers(-5, 7), st.integers(0, 12), st.lists(st.booleans(), min_size=7, max_size=7), st.booleans())
def test_a_constant_band_becomes_a_rule(first, width, columns, is_padded):
    distance = np.arange(7) - np.arange(5)[:, None]
    shown = (distance >= first) & (distance <= first + width) & (np.array(columns) | (not is_padded))
    penalty = np.where(shown, 0, np.finfo(np.float32).min).astype(np.float32)
    result = fires(graph(f"{PRODUCT} masked = Add(s, penalty) {WEIGHTED}", STATIC, penalty=penalty), sizes=[{}])
    assert not result.absorbed & {"dense mask", "dense bias"}


def test_a_constant_with_one_hole_is_no_rule():
    shown = np.tri(5, 7, dtype=bool)
    shown[3, 1] = False
    model = graph(f"{PRODUCT} masked = Where(shown, s, minus_infinity) {WEIGHTED}", STATIC, shown=shown)
    assert "dense mask" in fires(model, sizes=[{}]).absorbed


def test_a_mask_that_can_be_overridden_is_no_rule():
    inputs = f"{STATIC}, bool[5,7] shown"
    model = graph(
        f"{PRODUCT} masked = Where(shown, s, minus_infinity) {WEIGHTED}", inputs, shown=np.tri(5, 7, dtype=bool)
    )
    assert "dense mask" in fires(model, sizes=[{}]).absorbed


_HIDINGS = st.tuples(
    st.sampled_from(["causal", "is_real", "near", "both"]),
    st.sampled_from(["lowest", "minus_infinity", "minus_1e4", "minus_2"]),
    st.sampled_from(["fill", "add", "bias"]),
)


@pytest.mark.parametrize("examples", [50, pytest.param(200, marks=pytest.mark.large)])
def test_any_order_of_masks_keeps_the_answer_of_every_row(examples):
    check = given(st.lists(_HIDINGS, min_size=1, max_size=3))(_assert_hidings_keep_the_answer)
    settings(max_examples=examples, deadline=None, derandomize=True)(check)()


def _assert_hidings_keep_the_answer(hidings):
    lines = [
        f"{CAUSAL} d = Sub(i, j) near = Less(d, i2) both = And(causal, is_real) jf = Cast<to=1>(j) s0 = Identity(s)"
    ]
    for n, (shown, level, how) in enumerate(hidings):
        added = f"Where({shown}, {'zero' if how == 'add' else 'jf'}, {level})"
        step = (
            f"s{n + 1} = Where({shown}, s{n}, {level})"
            if how == "fill"
            else f"b{n} = {added} s{n + 1} = Add(s{n}, b{n})"
        )
        lines.append(step)
    model = masked(" ".join(lines), f"masked = Identity(s{len(hidings)})")
    # Sums near 3e4 round in steps of 2e-3.
    assert_same_results(model, fuse(model).model, [feeds_for(model, sizes) for sizes in SIZES], tolerance=5e-3)
