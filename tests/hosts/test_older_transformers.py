"""`attn_implementation="ortops"` in the transformers 4.57 that optimum needs."""

from unittest import mock

import pytest

pytestmark = pytest.mark.hosts


@pytest.fixture
def tiny():
    import ortops.torch
    from tests.transformers_models import tiny

    with pytest.warns(UserWarning, match=r"transformers 4\.57.*BERT.*KeyError.*ortops fuse"):
        ortops.torch.register_with_transformers()
    return tiny


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("kind", ["llama", "mistral", "gpt2", "gemma2", "gpt_oss", "bart"])
def test_results_and_gradients_are_those_of_eager_attention(tiny, kind, side):
    from ortops.torch._transformers import attention

    inputs = tiny.batch(side=side)
    real = inputs["attention_mask"].bool()
    with mock.patch.object(attention, "FORWARD", wraps=attention.FORWARD) as kernel:
        ours = tiny.results(tiny.build(kind, "ortops"), inputs, real)
    assert kernel.called
    tiny.assert_close(ours, tiny.results(tiny.build(kind, "eager"), inputs, real))


def test_generation_gives_the_same_tokens(tiny):
    import transformers

    models = (tiny.build("llama", name, transformers.AutoModelForCausalLM) for name in ("ortops", "eager"))
    ours, theirs = (model.generate(**tiny.batch(side="left"), max_new_tokens=8, do_sample=False) for model in models)
    assert ours.tolist() == theirs.tolist()


def test_the_warning_is_true(tiny):
    with pytest.raises(KeyError, match="ortops"):
        tiny.build("bert", "ortops")
