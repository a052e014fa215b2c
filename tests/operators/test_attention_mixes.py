"""Attention with all of its options drawn together."""

import math

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.operators.attention_cases import heads, slopes
from tests.operators.case import Draw, Trial
from tests.support.accuracy import DTYPES, assert_same_bits
from tests.support.front_ends import INSTRUCTION_SETS, Sessions, instruction_set, torch_threads

_LENGTHS = st.one_of(st.integers(1, 20), st.integers(60, 70), st.integers(120, 140), st.sampled_from([256, 300]))
_SIDES = st.one_of(st.none(), st.integers(-5, 5), st.integers(0, 150))


def _maybe(strategy):
    return st.one_of(st.none(), strategy)


def _mask(pick, draw, full):
    shape = [size if pick(st.booleans()) else 1 for size in full][pick(st.integers(0, 3)) :]
    visible = draw.visible(*shape, share=pick(st.sampled_from([0.02, 0.6, 1.0])))
    if pick(st.booleans()):  # whole tiles hidden
        visible &= (torch.arange(shape[-1]) < pick(st.integers(0, shape[-1]))) ^ pick(st.booleans())
    hidden = pick(st.sampled_from([None, -math.inf, -1e4]))
    return visible if hidden is None else draw.bias(visible, hidden, pick(_maybe(st.just(torch.float32))))


@st.composite
def _arguments(pick):
    draw = Draw(pick(st.sampled_from(DTYPES)), pick(st.integers(0, 2**31)))
    layout, b, kv = pick(st.sampled_from(["BHSD", "BSHD", "THD"])), pick(st.integers(1, 2)), pick(st.integers(1, 2))
    h = kv * pick(st.integers(1, 3))
    if layout == "THD":
        length = st.one_of(st.just(0), _LENGTHS)
        q, k = map(list, zip(*pick(st.lists(st.tuples(length, length), min_size=1, max_size=3)), strict=True))
    else:
        q = pick(_LENGTHS)
        k = pick(st.one_of(_LENGTHS, st.integers(1000, 1600)) if q < 20 else _LENGTHS)
    options = {
        "attn_mask": _mask(pick, draw, (b, h, q, k)) if layout != "THD" and pick(st.booleans()) else None,
        "is_causal": pick(st.booleans()),
        "align": pick(st.sampled_from(["top_left", "bottom_right"])),
        "window": pick(st.one_of(st.just((None, None)), st.tuples(_SIDES, _SIDES))),
        "scale": pick(_maybe(st.sampled_from([0.1, -0.2, 0.5]))),
        "softcap": pick(_maybe(st.sampled_from([1.0, 30.0]))),
        "alibi_slopes": slopes(h) if pick(st.booleans()) else None,
        "sinks": draw.normal(h) if pick(st.booleans()) else None,
        "dropout_p": pick(st.sampled_from([0.0, 0.1, 0.6])),
        "seed": pick(st.integers(-(2**63), 2**64 - 1)),
        "offset": pick(st.integers(0, 2**64 - 1)),
    }
    return heads(draw, b, h, kv, q, k, pick(st.integers(1, 40)), pick(st.integers(1, 40)), layout=layout, **options)


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(_arguments(), st.sampled_from(INSTRUCTION_SETS))
def test_any_mix_of_options_is_accurate_and_repeatable(arguments, name):
    trial = Trial("attention", arguments)
    with instruction_set(name), torch_threads(1):
        trial.check()
        results = trial.run()
        with Sessions(threads=3):
            assert_same_bits(trial.run(), results)
