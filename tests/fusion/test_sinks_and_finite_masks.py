"""GPT-OSS's sinks, SAM's relative positions, and causal and padding masks that are added as finite numbers."""

import numpy as np
import onnx
import pytest
import torch
import transformers as hf

from tests.fusion.architectures import DECODER, ENCODER, Architecture, Call, with_cache
from tests.fusion.graphs import (
    POSITIONS,
    PRODUCT,
    QKV,
    WEIGHTED,
    assert_same_results,
    feeds_for,
    fires,
    fuse,
    graph,
    largest_tensor,
)

pytestmark = pytest.mark.filterwarnings("ignore")


def _fused_by_torchscript(architecture, folder):
    architecture.export(folder / "model.onnx", "script")
    model = onnx.load(folder / "model.onnx")
    result = fuse(model)
    assert (result.report.counts, result.report.near_misses) == ({"Attention": architecture.attentions}, ())
    assert_same_results(model, result.model, [architecture.feeds(*sizes) for sizes in ((4, 11, 3), (1, 1, 6))])
    return [set(item.absorbed) for item in result.report.fused]


def test_gpt_oss(tmp_path):
    torch.manual_seed(0)
    experts = {"num_local_experts": 2, "num_experts_per_tok": 2, "experts_implementation": "batched_mm"}
    config = hf.GptOssConfig(sliding_window=4, **experts, **DECODER)
    network = hf.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    local, whole = _fused_by_torchscript(with_cache(network), tmp_path)
    assert whole == {"scale", "sinks", "repeated heads", "transposes", "causal", "padding"}
    assert local == whole | {"window"}


@pytest.mark.parametrize("implementation", ["eager", "sdpa"])
def test_sam(implementation, tmp_path):
    torch.manual_seed(0)
    sizes = {"image_size": 32, "patch_size": 4, "window_size": 3, "global_attn_indexes": [1], "mlp_dim": 48}
    network = hf.AutoModel.from_config(hf.SamVisionConfig(**sizes, **ENCODER), attn_implementation=implementation)
    for name, parameter in network.named_parameters():
        if "rel_pos" in name:  # They start as zeros.
            torch.nn.init.normal_(parameter, std=0.3)

    def feeds(batch, *_):
        return {"image": np.random.default_rng(0).standard_normal((batch, 3, 32, 32), np.float32)}

    _fused_by_torchscript(Architecture(Call(network, lambda m, x: m(x)[0]), feeds, {"image": {0: "b"}}, 2), tmp_path)


TWO_MASKS = "future = Where(causal, zero, LEVEL) ones = Cast<to=1>(real4) off = Sub(one, ones) gaps = Mul(off, LEVEL)"
SUMS = {
    "one mask": "flag = Cast<to=9>(real4) shown = And(causal, flag) m = Where(shown, zero, LEVEL) masked = Add(s, m)",
    "their sum": f"{TWO_MASKS} both = Add(future, gaps) masked = Add(s, both)",
    "in turn": f"{TWO_MASKS} first = Add(s, future) masked = Add(first, gaps)",
}


@pytest.mark.parametrize("level", ["minus_1e4", "minus_1e9", "lowest"])
@pytest.mark.parametrize("how", SUMS)
def test_finite_causal_and_padding_masks_leave_no_square_tensor(how, level):
    body = f"{PRODUCT} {POSITIONS} real4 = Unsqueeze(real, v12) causal = LessOrEqual(j, i) {SUMS[how]} {WEIGHTED}"
    model = graph(body.replace("LEVEL", level), f"{QKV}, int64[B,T] real")
    # Near 1e4, float32 has steps of 1e-3, which show in a fully hidden row.
    result = fires(model, tolerance=2e-3 if level == "minus_1e4" else 1e-5)
    assert "causal" in result.absorbed
    assert largest_tensor(result.model, feeds_for(model, {"B": 1, "S": 100, "T": 100})) < 100 * 100
