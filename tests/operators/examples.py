"""One small, valid node for each operator. Its axes all differ in size, so that a size tells which axis it is."""

import functools

import torch

import ortops.torch
from tests.operators.attention_cases import heads, slopes
from tests.operators.case import Draw, Trial
from tests.operators.cases import activations, distributions, logits, sampling, scores
from tests.operators.layer_cases import layer_examples
from tests.operators.unpadded_cases import unpadded_examples
from tests.support.front_ends import Recorder, node_feeds
from tests.support.philox import kept, packed


def calls(draw):
    """(function of `ortops.torch`, arguments) by label."""
    sizes = {"b": 3, "h": 4, "kv": 2, "d": 9, "dv": 6}
    rules = {"sinks": draw.normal(4), "alibi_slopes": slopes(4), "softcap": 4.0, "window": (4, 2), "scale": 0.4}
    drawn = {"seed": 2**40 + 1, "offset": 3}
    levels = {"b": 3, "q": 7, "h": 4, "c": 5, "p": 3, "levels": ((4, 3), (2, 5))}
    return {
        "bias": ("attention", heads(draw, **sizes, q=5, k=7, attn_mask=draw.normal(3, 1, 5, 7), **rules)),
        "mask": (
            "attention",
            heads(draw, **sizes, q=5, k=7, attn_mask=draw.visible(5, 7), layout="BSHD", dropout_p=0.2, **drawn),
        ),
        "packed": (
            "attention",
            heads(draw, **sizes, q=[2, 3], k=[3, 4], layout="THD", is_causal=True, align="bottom_right"),
        ),
        "bilinear": ("deformable_attention", sampling(draw, **levels)),
        "discrete": ("deformable_attention", sampling(draw, **levels, mode="discrete")),
        "rows": ("softmax_dropout", scores(draw, (3, 5, 7), mask=draw.normal(5, 7), scale=0.5)),
        "columns": ("softmax_dropout", scores(draw, (3, 5, 7), mask=draw.visible(3, 5, 1), dim=1, p=0.2, **drawn)),
        "seeded": ("dropout", activations(draw, (3, 7), p=0.2, **drawn)),
        "masked": ("dropout", activations(draw, (2, 9), p=0.2, mask=packed(kept([18], 0.2, 1)))),
        "mean": ("kl_div", distributions(draw, (3, 5, 7), (5, 7))),
        "log": ("kl_div", distributions(draw, (3, 7), reduction="none", log_target=True)),
        "warm": ("kl_div_logits", logits(draw, (3, 5, 7), temperature=2.0)),
    }


@functools.cache
def examples(dtype=torch.float32):
    """(operator, feeds, attributes) by labels such as "AttentionGrad-packed"."""
    found = {}
    for label, call in calls(Draw(dtype)).items():
        with Recorder() as recorder:
            Trial(*call).run()
        for name, tensors, attributes in recorder.calls:
            feeds = {key: tensor.detach().contiguous() for key, tensor in node_feeds(tensors).items()}
            found.setdefault(f"{name}-{label}", (name, feeds, attributes))
    with Recorder() as recorder:
        ortops.torch.dropout_mask((3, 5, 7), 0.2, 2**40 + 1, 3)
    if dtype == torch.float32:
        found |= layer_examples()
    return {**found, "DropoutMask-seeded": recorder.calls[0], **unpadded_examples(Draw(dtype))}


def one_for_each_operator(dtype=torch.float32):
    first = {}
    for label, example in examples(dtype).items():
        first.setdefault(example[0], (label, example))
    return dict(first.values())
