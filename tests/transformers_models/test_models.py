import pytest
import torch
import transformers

from tests.support.front_ends import Recorder
from tests.transformers_models import tiny

CAUSAL_LM = transformers.AutoModelForCausalLM
OWN_ATTENTION = ("bloom", "megatron-bert")


def attention_calls(model, **inputs):
    with Recorder() as recorder, torch.no_grad():
        model(**inputs)
    return [(tensors, attributes) for _, tensors, attributes in recorder.calls]


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("kind", tiny.CONFIGS)
def test_a_padded_batch_matches_eager(kind, side):
    ours, eager, inputs = tiny.build(kind, "ortops"), tiny.build(kind, "eager"), tiny.batch(side=side)
    counted = inputs["attention_mask"].bool()
    if ours.config.is_encoder_decoder:
        decoder = tiny.batch((4, 9, 6))
        inputs |= {f"decoder_{name}": tensor for name, tensor in decoder.items()}
        counted = decoder["attention_mask"].bool()
    tiny.assert_close(tiny.results(ours, inputs, counted), tiny.results(eager, inputs, counted))
    assert bool(attention_calls(ours, **inputs)) == (kind not in OWN_ATTENTION)


@pytest.mark.parametrize("kind", ["bert", "llama", "mistral"])
@pytest.mark.parametrize("inputs", [tiny.batch(side="left"), {"input_ids": tiny.batch()["input_ids"]}])
def test_matches_sdpa_at_padded_tokens_too(kind, inputs):
    tiny.assert_close(*(tiny.results(tiny.build(kind, name), inputs) for name in ("ortops", "sdpa")))


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("kind", ["llama", "mistral", "gpt2", "gemma2", "gpt_oss", "t5"])
def test_left_padded_generation(kind, cache):
    auto = transformers.AutoModelForSeq2SeqLM if kind == "t5" else CAUSAL_LM
    options = {"max_new_tokens": 6, "min_new_tokens": 6, "output_logits": True, "return_dict_in_generate": True}
    ours, theirs = (
        tiny.build(kind, name, auto).generate(**tiny.batch((7, 3, 1), "left"), cache_implementation=cache, **options)
        for name in ("ortops", "eager" if kind in ("gemma2", "gpt_oss") else "sdpa")
    )
    assert torch.equal(ours.sequences, theirs.sequences)
    torch.testing.assert_close(ours.logits, theirs.logits, atol=5e-5, rtol=1e-4)


@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("kind", ["llama", "mistral", "gemma2"])
@torch.no_grad()
def test_a_prompt_in_pieces_matches_the_whole(kind, static):
    model, inputs = tiny.build(kind, "ortops"), tiny.batch((13, 11), "left")
    whole = tiny.build(kind, "eager")(**inputs).last_hidden_state
    cache = transformers.StaticCache(model.config, 20) if static else transformers.DynamicCache(config=model.config)
    for start, end in ((0, 3), (3, 7), (7, 8), (8, 13)):
        mask = inputs["attention_mask"][:, :end]
        piece = model(inputs["input_ids"][:, start:end], mask, None, cache).last_hidden_state
        counted = mask[:, start:].bool()
        torch.testing.assert_close(piece[counted], whole[:, start:end][counted], atol=3e-5, rtol=1e-4)


@pytest.mark.parametrize("kind", ["bert", "modernbert", "llama", "gemma2", "gpt_oss"])
def test_the_kernel_gets_a_row_of_padding_and_unrepeated_heads(kind):
    model = tiny.build(kind, "ortops")
    calls = attention_calls(model, **tiny.batch())
    assert len(calls) == 2
    for tensors, attributes in calls:
        assert tensors["mask"].shape == (3, 1, 1, 13)
        assert "bias" not in tensors
        assert tensors["key"].shape[attributes["key_perm"][1]] == getattr(model.config, "num_key_value_heads", 4)
        assert list(attributes["output_perm"]) == [0, 2, 1, 3]


@pytest.mark.parametrize("kind", ["llama", "mistral", "modernbert", "llama4_text"])
def test_position_ids_that_restart_pack_sequences(kind):
    positions = torch.tensor([[*range(8), *range(4), 0], [0, 1, *range(11)]])
    inputs = {"input_ids": tiny.batch((13, 13))["input_ids"], "position_ids": positions, "use_cache": False}
    ours = tiny.build(kind, "ortops")
    tiny.assert_close(tiny.results(ours, inputs), tiny.results(tiny.build(kind, "eager"), inputs))
    if kind in ("llama", "mistral"):
        tensors, _ = attention_calls(ours, **inputs)[0]
        assert tensors["cu_seqlens_q"].tolist() == [0, 8, 12, 13, 15, 26]
        assert "mask" not in tensors


@pytest.mark.parametrize("use_cache", [True, False])
@torch.no_grad()
def test_a_padding_free_collators_lengths_are_honoured(use_cache):
    model, texts = tiny.build("mistral", "ortops"), [list(range(3, 12)), [50, 40, 30]]
    collate = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)
    inputs = collate([{"input_ids": text} for text in texts])
    del inputs["labels"]
    apart = torch.cat([model(torch.tensor([text])).last_hidden_state for text in texts], 1)
    torch.testing.assert_close(model(**inputs, use_cache=use_cache).last_hidden_state, apart, atol=3e-5, rtol=1e-4)


@pytest.mark.parametrize("is_bool", [True, False])
def test_the_callers_own_mask(is_bool):
    visible = (torch.rand(3, 1, 13, 13) < 0.6) | torch.eye(13, dtype=torch.bool)
    mask = visible if is_bool else torch.randn(3, 1, 13, 13).masked_fill(~visible, -torch.inf)
    inputs = {**tiny.batch(), "attention_mask": mask}
    tiny.assert_close(*(tiny.results(tiny.build("llama", name), inputs) for name in ("ortops", "sdpa")))


def test_a_decoder_made_bidirectional():
    inputs = {"input_ids": tiny.batch()["input_ids"]}
    tiny.assert_close(
        *(tiny.results(tiny.build("llama", name, is_causal=False), inputs) for name in ("ortops", "eager"))
    )


def test_images_need_no_mask():
    config = transformers.ViTConfig(**tiny.SIZES, image_size=16, patch_size=4)
    model, inputs = transformers.ViTModel(config).eval(), {"pixel_values": torch.randn(2, 3, 16, 16)}
    expected = tiny.results(model, inputs)
    model.set_attn_implementation("ortops")
    tiny.assert_close(tiny.results(model, inputs), expected)
    assert len(attention_calls(model, **inputs)) == 2


def test_dropout_acts_in_training_only():
    model, inputs = tiny.build("llama", "ortops", attention_dropout=0.25), tiny.batch()
    assert {attributes["dropout_p"] for _, attributes in attention_calls(model, **inputs)} == {0}
    calls = attention_calls(model.train(), **inputs)
    assert {attributes["dropout_p"] for _, attributes in calls} == {0.25}
    assert len({int(tensors["seed"]) for tensors, _ in calls}) == 2


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("kind", ["bert", "llama"])
def test_gradient_checkpointing(kind, reentrant):
    outcomes = []
    for checkpoints in (True, False):
        model = tiny.build(kind, "ortops", attention_dropout=0.25, use_cache=False).train()
        if checkpoints:
            model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        outcomes.append(tiny.results(model, tiny.batch()))
    tiny.assert_close(*outcomes)


@pytest.mark.parametrize("kind", ["llama", "t5"])
def test_autocast_is_as_accurate_as_sdpa(kind):
    inputs = tiny.batch() | ({"decoder_input_ids": tiny.batch()["input_ids"]} if kind == "t5" else {})
    exact = tiny.build(kind, "sdpa")(**inputs).last_hidden_state
    with torch.autocast("cpu", torch.bfloat16):
        ours, sdpa = (tiny.results(tiny.build(kind, name), inputs)["hidden"] for name in ("ortops", "sdpa"))
    assert 0 < (ours - exact).abs().mean() < 2 * (sdpa - exact).abs().mean()


@pytest.mark.parametrize("whole", [True, False], ids=["model", "layers"])
@pytest.mark.parametrize("kind", ["bert", "mistral"])
def test_compiles_without_a_graph_break(kind, whole):
    model, inputs = tiny.build(kind, "ortops", use_cache=False), tiny.batch()
    counted = inputs["attention_mask"].bool()
    expected = tiny.results(model, inputs, counted)
    torch.compiler.reset()
    for module in [model] if whole else model.encoder.layer if kind == "bert" else model.layers:
        module.compile(fullgraph=True, backend="aot_eager")
    actual = tiny.results(model, inputs, counted)
    tiny.assert_close({name: actual[name] for name in expected}, expected)
