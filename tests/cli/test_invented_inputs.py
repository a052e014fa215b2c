import numpy as np
import pytest

from ortops._cli.feeds import make_feeds
from ortops._cli.interface import read_interfaces
from tests.files.models import parse, save


@pytest.fixture
def invent(tmp_path):
    def invent(inputs, body="y = Constant<value_float = 0.0>()", **shapes):
        model = parse(f"g ({inputs}) => (float y) {{ {body} }}", table=np.ones((11, 2), np.float32))
        return make_feeds(read_interfaces([str(save(model, tmp_path / "m.onnx"))]), shapes, None)[0]

    return invent


def shapes_of(feeds):
    return [array.shape for array in feeds.values()]


def test_token_ids_cover_their_table(invent):
    body = "a = Cast<to = 7>(ids)  b = Flatten(a)  y = Gather(table, b)"
    ids = invent("int32[b, s] ids", body)["ids"]
    assert ids.dtype == np.int32
    assert set(ids.flat) == set(range(11))


def test_masks_have_padding_and_no_empty_row(invent):
    for batch, length in [(1, 2), (2, 128), (5, 9)]:
        mask = invent("int64[b, s] attention_mask", attention_mask=(batch, length))["attention_mask"]
        assert mask[:, 0].all()
        assert not mask[-1, -1]
        assert (np.diff(mask) <= 0).all()


def test_one_given_shape_sets_the_others_whatever_their_dimensions_are_called(invent):
    inputs = "int64[a, b] attention_mask, int64[c, d] input_ids, int64[?, ?] token_type_ids"
    assert shapes_of(invent(inputs, input_ids=(3, 7))) == [(3, 7)] * 3


@pytest.mark.parametrize("total", ['"past + 1"', "total", '"past + new"', "?"])
@pytest.mark.parametrize(
    ("given", "new", "past"),
    [
        ({}, 128, 32),
        ({"new": (1,), "past": (9,)}, 1, 9),
        ({"past": (0,)}, 128, 0),
        ({"attention_mask": (2, 50), "new": (3,)}, 3, 47),
    ],
)
def test_a_decoder_gets_a_mask_and_positions_that_cover_its_cache(invent, total, given, new, past):
    feeds = invent(
        f"int64[b, new] input_ids, int64[b, {total}] attention_mask, int64[b, new] position_ids,"
        "float16[b, 3, past, 8] past_key_0, float16[b, 3, past, 8] past_value_0, bool[1] use_cache_branch",
        **given,
    )
    assert shapes_of(feeds) == [(2, new), (2, past + new), (2, new), (2, 3, past, 8), (2, 3, past, 8), (1,)]
    assert feeds["position_ids"][1].tolist() == list(range(past, past + new))
    assert feeds["use_cache_branch"].item() == (past > 0)
    assert feeds["past_key_0"].dtype == np.float16
    assert not feeds["attention_mask"].all()


def test_a_cache_is_known_by_its_use(invent):
    inputs = "int64[b, s] ids, int64[b, t] mask, float[b, 2, p, 8] k0"
    assert shapes_of(invent(inputs, "y = Concat<axis = 2>(k0, k0)")) == [(2, 128), (2, 160), (2, 2, 32, 8)]


def test_the_width_of_a_vector_is_not_taken_for_the_length_of_the_text(invent):
    assert shapes_of(invent("int64[1, s] input_ids, float[1, 256] style")) == [(1, 128), (1, 256)]


def test_cross_attention_follows_the_encoder(invent):
    inputs = "int64[b, 1] input_ids, int64[b, x] encoder_attention_mask, float[b, 2, y, 8] past_encoder_key"
    feeds = invent(f"{inputs}, float[b, 2, z, 8] past_decoder_key", x=(5,))
    assert shapes_of(feeds) == [(2, 1), (2, 5), (2, 2, 5, 8), (2, 2, 32, 8)]


def test_images(invent):
    feeds = invent("float[b, c, h, w] pixel_values, int64[b, y, x] pixel_mask, int64[b, 2] orig_target_sizes", w=(96,))
    assert shapes_of(feeds) == [(2, 3, 224, 96), (2, 224, 96), (2, 2)]
    assert feeds["orig_target_sizes"].tolist() == [[224, 96]] * 2
    assert shapes_of(invent("uint8[1, h, w, 3] image")) == [(1, 224, 224, 3)]


def test_dimensions_may_be_arithmetic(invent):
    assert shapes_of(invent('float["2*n + 1"] a, float[n] b', n=(4,))) == [(9,), (4,)]


@pytest.mark.parametrize(("inputs", "cause"), [("string[2] x", "text"), ("float[] x", "no shape")])
def test_what_cannot_be_invented_is_asked_for(invent, inputs, cause):
    with pytest.raises(ValueError, match=f"'x' .*{cause}.*--inputs"):
        invent(inputs)


@pytest.mark.parametrize("name", ['"past + new"', "new"])
def test_a_mask_covers_the_cache_and_the_new_tokens_though_it_is_named_as_one_of_them(invent, name):
    inputs = f'int64[b, new] ids, int64[b, {name}] attention_mask, float[b, 2, "past + new", 8] past_key'
    feeds = invent(inputs, "y = Concat<axis = -2>(past_key, past_key)")
    assert shapes_of(feeds) == [(2, 128), (2, 160), (2, 2, 32, 8)]


def test_a_cache_that_is_written_in_place_is_as_long_as_its_mask(invent):
    inputs = "int64[b, 1] ids, int64[b, most] attention_mask, float[b, 2, most, 8] past_key"
    assert shapes_of(invent(inputs, "y = ScatterND(past_key, ids, past_key)"))[1:] == [(2, 32), (2, 2, 32, 8)]


@pytest.mark.parametrize(
    "use",
    [
        "shape = Constant<value_ints = [0, 0, -1, 12]>()  split = Reshape(x, shape)"
        "k = Transpose<perm = [0, 2, 1, 3]>(split)  y = Concat<axis = 2>(past_key, k)",
        "y = com.microsoft.GroupQueryAttention<num_heads = 5, kv_num_heads = 5>(x, x, x, past_key)",
    ],
)
def test_the_heads_of_a_cache_follow_from_its_use(invent, use):
    assert invent("float[b, s, 60] x, float[b, h, p, d] past_key", use)["past_key"].shape == (2, 5, 32, 12)
