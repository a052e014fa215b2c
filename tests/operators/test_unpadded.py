"""The nodes of an unpadded model, with the library and without."""

import math
import re

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ortops._operators.attention import OPEN
from tests.operators.attention_cases import slopes
from tests.operators.case import Draw, Trial
from tests.operators.unpadded_cases import LAYOUTS, packed, packed_feeds, tokens_of, unpadded_examples
from tests.support.accuracy import DTYPES, Expected, assert_same_bits
from tests.support.front_ends import INSTRUCTION_SETS, Bodies, Lowered, Sessions, instruction_set
from tests.support.nodes import run_node

TOKENS = tokens_of("1101100", "0000000", "0111110")
PRECISIONS = {"float32": 1, "bfloat16": 16, "int8": 3}


@pytest.fixture(params=[Sessions, Bodies, Lowered])
def run(request):
    return lambda name, feeds, **attributes: request.param().run_node(name, dict(feeds), attributes)[0]


def _heads(draw, batch, queries, keys, width=32, heads=2, key_heads=2):
    shapes = {"query": (queries, heads), "key": (keys, key_heads), "value": (keys, key_heads)}
    return {name: draw.normal(batch, *shape, width).detach() for name, shape in shapes.items()}


@pytest.mark.parametrize("kind", [torch.bool, torch.uint8, torch.int8, torch.int32, torch.int64, *DTYPES[:2]], ids=str)
def test_rows_of_any_type_are_packed_and_put_back(kind, run):
    padded = (torch.arange(3 * 7 * 2).view(3, 7, 2) % 5).to(kind)
    assert torch.equal(run("TokenMask", {"mask": TOKENS.to(kind)}), TOKENS)
    rows = run("Unpad", {"input": padded, "tokens": TOKENS})
    assert torch.equal(rows, packed(padded, TOKENS))
    assert torch.equal(run("Repad", {"input": rows, "tokens": TOKENS}), padded * TOKENS[..., None])


def test_a_batch_without_any_token(run):
    none = torch.zeros(2, 3, dtype=torch.bool)
    rows = run("Unpad", {"input": torch.ones(2, 3, 4), "tokens": none})
    assert rows.shape == (1, 0, 4)
    assert torch.equal(run("Repad", {"input": rows, "tokens": none}), torch.zeros(2, 3, 4))
    assert torch.equal(run("TokenSum", {"input": rows, "tokens": none}), torch.zeros(2, 4))
    assert run("UnpaddedAttention", packed_feeds(_heads(Draw(), 2, 3, 3), none, none), **LAYOUTS).shape == (1, 0, 2, 32)


def test_fixed_places_can_be_kept(run):
    kept = run("TokenMask", {"mask": TOKENS.long()}, keep_first=1, keep_last=2)
    assert torch.equal(kept, tokens_of("1101111", "1000011", "1111111"))
    assert torch.equal(run("TokenMask", {"mask": TOKENS}, keep_real=0, keep_first=1), tokens_of(*["1000000"] * 3))


@pytest.mark.parametrize(("shared", "shape"), [(1, (1, 7)), (2, (3, 1)), (3, (1, 1))])
def test_an_axis_is_repeated_only_if_the_node_says_so(shared, shape, run):
    feeds = {"input": Draw().noise(*shape, 2), "tokens": TOKENS}
    assert torch.equal(run("Unpad", feeds, shared=shared), packed(feeds["input"].expand(3, 7, 2), TOKENS))
    with pytest.raises(Exception, match=r"expected .*mask"):
        run("Unpad", feeds)


@pytest.mark.parametrize(
    "wrong",
    [torch.tensor(2), torch.tensor(-1), torch.tensor(2**32), torch.tensor(0.5), torch.tensor(math.nan)],
    ids=str,
)
@pytest.mark.parametrize("front", [Sessions, Bodies])
def test_a_mask_of_other_values_is_an_error(wrong, front):
    mask = TOKENS.to(wrong.dtype)
    mask[2, 3:5] = wrong
    with pytest.raises(Exception, match=r"only 0 and 1.*at \[2, 3\]" if front is Sessions else "mask of only 0 and 1"):
        front().run_node("TokenMask", {"mask": mask}, {})


@pytest.mark.parametrize(
    ("operator", "argument", "value", "message"),
    [
        ("Unpad", "input", torch.ones(3, 6), "input: expected leading axes [3, 7] for a mask of shape [3, 7], got"),
        ("Repad", "input", torch.ones(1, 8), "input: expected a row for each token of the mask, 9, got 8"),
        ("Repad", "mask", TOKENS[:2], "mask: expected a shape that broadcasts to [B, S] = [3, 7], got [2, 7]"),
        ("TokenSum", "input", torch.ones(3, 9), "input: expected packed tokens"),
        ("UnpaddedAttention", "key_tokens", ~TOKENS, "key: expected a row for each token of the mask, 12, got 9"),
        ("UnpaddedAttention", "key_tokens", TOKENS[:2], "key_tokens: expected the batch size of query_tokens, 3"),
        ("UnpaddedAttention", "bias", torch.ones(7, 9), "bias: expected a shape that broadcasts to [B, H, Sq, Skv]"),
    ],
)
def test_tokens_that_do_not_fit_are_an_error(operator, argument, value, message):
    _, feeds, attributes = next(example for example in unpadded_examples(Draw()).values() if example[0] == operator)
    with pytest.raises(Exception, match=re.escape(f"{operator}: {message}")):
        run_node(operator, {**feeds, argument: value}, **attributes)


def test_a_long_sum_is_accurate_and_the_same_in_any_batch(dtype, run):
    draw = Draw(dtype)
    padded, tokens = (1 + draw.uniform(2, 3000, 21)).to(dtype), draw.visible(2, 3000)
    sums = run("TokenSum", {"input": packed(padded, tokens), "tokens": tokens})
    exact = (padded.double() * tokens[..., None]).sum(1)
    Expected.by_rule(exact, (padded.float() * tokens[..., None]).cumsum(1)[:, -1].to(dtype), exact).check(sums)
    feeds = {"input": packed(padded, tokens), "tokens": tokens}
    alone = {"input": packed(padded[1:], tokens[1:]), "tokens": tokens[1:, tokens[1]]}
    assert_same_bits(run_node("TokenSum", alone)[0], run_node("TokenSum", feeds)[0][1:])


def _padding(pick, draw, batch, length):
    if pick(st.booleans()):
        return draw.visible(batch, length)
    tokens = torch.arange(length) < torch.tensor([[pick(st.integers(0, length))] for _ in range(batch)])
    return tokens.flip(1) if pick(st.booleans()) else tokens


@st.composite
def _problems(pick):
    """A node's feeds and attributes, and the arguments of dense attention on the padded batch."""
    draw = Draw(pick(st.sampled_from(DTYPES)), pick(st.integers(0, 2**31)))
    batch, key_heads, group = pick(st.integers(1, 3)), pick(st.integers(1, 2)), pick(st.integers(1, 2))
    lengths = st.one_of(st.integers(1, 20), st.integers(45, 70), st.integers(120, 200))
    queries = pick(lengths)
    keys = pick(st.one_of(st.just(queries), lengths))
    padded = _heads(draw, batch, queries, keys, pick(st.integers(1, 70)), key_heads * group, key_heads)
    query_tokens, key_tokens = _padding(pick, draw, batch, queries), _padding(pick, draw, batch, keys)

    def scores():
        return [size if pick(st.booleans()) else 1 for size in (batch, key_heads * group, queries, keys)]

    optional = {
        "mask": draw.visible(*scores()),
        "bias": draw.noise(*scores()),
        "alibi_slopes": slopes(key_heads * group),
        "sinks": draw.noise(key_heads * group),
    }
    rules = {name: tensor for name, tensor in optional.items() if pick(st.booleans())}
    left, right = (pick(st.one_of(st.just(OPEN), st.integers(-2, 70))) for _ in range(2))
    causal, bottom_right, softcap = pick(st.booleans()), pick(st.booleans()), pick(st.sampled_from([0.0, 2.0]))
    visible = key_tokens[:, None, None] & rules.get("mask", True)
    dense = {
        **padded,
        "layout": "BSHD",
        "attn_mask": torch.where(visible, rules.get("bias", 0.0), -math.inf),
        "alibi_slopes": rules.get("alibi_slopes"),
        "sinks": rules.get("sinks"),
        "is_causal": causal,
        "window": (left, right),
        "align": "bottom_right" if bottom_right else "top_left",
        "softcap": softcap or None,
    }
    attributes = {"causal": causal, "bottom_right": bottom_right, "softcap": softcap}
    feeds = {**packed_feeds(padded, query_tokens, key_tokens), **rules}
    return feeds, {**LAYOUTS, **attributes, "window_left": left, "window_right": right}, dense


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(_problems(), st.sampled_from(INSTRUCTION_SETS), st.sampled_from([Bodies, Lowered]))
def test_attention_equals_that_on_the_padded_batch(problem, name, without_library):
    feeds, attributes, dense = problem
    padded = Trial("attention", dense).expected["output"]
    expected = Expected(packed(padded.exact, feeds["query_tokens"]), padded.dtype, padded.bound)
    with instruction_set(name):
        (output,) = run_node("UnpaddedAttention", feeds, **attributes)
        assert_same_bits(Sessions(threads=3).run_node("UnpaddedAttention", feeds, attributes)[0], output)
    expected.check(output)
    expected.check(without_library().run_node("UnpaddedAttention", dict(feeds), attributes)[0], "without the library")


def test_a_query_that_sees_no_key_can_give_the_mean_of_its_own_values(run):
    padded, queries = _heads(Draw(), 3, 7, 7), tokens_of(*["1000000"] * 3)
    feeds = {**packed_feeds(padded, queries, TOKENS), "mask": torch.zeros(1, 1, 1, 7, dtype=torch.bool)}
    means = (padded["value"] * TOKENS[..., None, None]).sum(1) / TOKENS.sum(1).clamp(min=1)[:, None, None]
    torch.testing.assert_close(run("UnpaddedAttention", feeds, **LAYOUTS, mean_of_hidden_rows=1), means[None])
    assert not run("UnpaddedAttention", feeds, **LAYOUTS).any()


@pytest.mark.parametrize("precision", PRECISIONS.values(), ids=PRECISIONS)
@pytest.mark.parametrize("rules", [{}, {"causal": 1}, {"window_left": 40, "window_right": 40}], ids=str)
def test_a_result_has_the_same_bits_whatever_is_beside_it(rules, precision, isa):
    padded, places = _heads(Draw(), 4, 300, 300), torch.arange(300)
    tokens = torch.stack([places < 30, places >= 77, places < 0, places < 257])

    def attend(heads, queries, keys, threads):
        attributes = {**LAYOUTS, **rules, "precision": precision}
        return Sessions(threads).run_node("UnpaddedAttention", packed_feeds(heads, queries, keys), attributes)[0]

    together = attend(padded, tokens, tokens, 3)
    for entry, own in enumerate(together.split(tokens.sum(1).tolist(), 1)):
        alone = {name: tensor[entry, tokens[entry]][None] for name, tensor in padded.items()}
        full = torch.ones(own.shape[:2], dtype=torch.bool)
        assert_same_bits(attend(alone, full, full, 1), own, f"sequence {entry}")
    few = tokens & (places % 100 == 0)
    assert_same_bits(attend(padded, few, tokens, 2), together[:, few[tokens]], "fewer queries")
