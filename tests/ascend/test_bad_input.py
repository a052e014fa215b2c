import pytest
import torch

from ortops.torch import ascend as torch_npu
from tests.ascend import reference
from tests.ascend.cases import DROP, SLOPES, explicit_gradients, mode, output
from tests.operators.case import Draw, in_float64

TND = {"layout": "TND", "q": [4, 6], "k": [9, 2]}
X = torch.zeros(2, 9)
STATISTIC = torch.ones(2, 4, 19, 8)
SAVED = {"softmax_max": STATISTIC, "softmax_sum": STATISTIC, "attention_in": STATISTIC}

# The call to start from, what is wrong with it, and the error.
BOTH_PASSES = [
    ({}, {"input_layout": "BHSD"}, ValueError, "input_layout: expected one of"),
    ({}, {"input_layout": "BSH"}, ValueError, "query: expected rank 3"),
    ({}, {"head_num": 2}, ValueError, "query: expected 2 heads"),
    ({}, {"head_num": 0}, ValueError, "head_num: expected a positive"),
    ({}, {"head_num": 4.0}, TypeError, "head_num: expected an integer"),
    ({"layout": "BSH"}, {"head_num": 5}, ValueError, "query: expected 5 heads"),
    ({"layout": "BSH"}, {"key": torch.zeros(2, 70, 33)}, ValueError, "key: expected a last axis"),
    ({}, {"key": torch.zeros(1, 2, 70, 16)}, ValueError, "key: expected the query's batch size"),
    ({}, {"value": None}, TypeError, "value: expected a dense tensor"),
    ({}, {"keep_prob": 1.1}, ValueError, "keep_prob: expected a probability"),
    ({}, {"padding_mask": X}, ValueError, "padding_mask: expected None"),
    ({}, mode(7), ValueError, "sparse_mode: .* split across devices"),
    ({}, mode(8), ValueError, "sparse_mode: .* split across devices"),
    ({}, {"sparse_mode": 9}, ValueError, "sparse_mode: expected 0 to 6"),
    ({}, mode(0), ValueError, "atten_mask: expected a shape that broadcasts"),
    ({}, {"atten_mask": torch.zeros(19, 70)}, TypeError, "atten_mask: expected bool or uint8"),
    ({}, mode(6), ValueError, "prefix: expected lengths"),
    ({}, mode(3, prefix=[1, 2]), ValueError, "prefix: expected lengths"),
    ({}, mode(6, prefix=[1]), ValueError, r"prefix: expected shape \[B\]"),
    ({}, mode(6, prefix=[1, -2]), ValueError, "prefix: expected no negative"),
    ({}, {"pse_type": 4}, ValueError, "pse_type: expected 0 to 3"),
    ({}, {"pse_type": 2}, ValueError, "pse: expected slopes"),
    ({}, {"pse": SLOPES[:3], "pse_type": 3}, ValueError, r"pse: expected shape \[N\] or \[B, N\]"),
    ({}, {"pse": torch.zeros(1, 4, 8, 70)}, ValueError, "compressed pse"),
    ({}, {"pse": torch.zeros(1, 4, 19, 70).long()}, TypeError, "pse: expected a floating type"),
    ({}, {"q_start_idx": [3]}, ValueError, "q_start_idx and kv_start_idx: expected None"),
    ({}, {"pse": SLOPES, "pse_type": 2, "kv_start_idx": [1, 2]}, ValueError, "kv_start_idx: expected a list of one"),
    ({}, {"sink": torch.zeros(2)}, ValueError, r"sink: expected shape \[N\]"),
    ({}, {"query_rope": torch.zeros(2, 4, 19, 4)}, ValueError, "both or neither"),
    ({"rope": 4}, {"key_rope": torch.zeros(2, 2, 70, 5)}, ValueError, "key_rope: expected the shape of key"),
    ({"rope": 4}, {"key_rope": torch.zeros(2, 2, 70, 4).half()}, TypeError, "key_rope: expected torch.float32"),
    ({}, {"softmax_layout": "TND"}, ValueError, "softmax_layout: expected"),
    ({}, {"actual_seq_qlen": [19]}, ValueError, "they are for 'TND'"),
    (TND, {"actual_seq_kvlen": None}, ValueError, "actual_seq_kvlen: expected cumulative lengths"),
    (TND, {"actual_seq_qlen": [11, 10]}, ValueError, "actual_seq_qlen: .* never decrease"),
    (TND, {"actual_seq_qlen": [4, 0, 10]}, ValueError, "actual_seq_qlen: .* never decrease"),
    (TND, {"actual_seq_qlen": [4, 12]}, ValueError, "actual_seq_qlen: .* number of tokens, 10, got 12"),
    (TND, {"actual_seq_kvlen": torch.tensor([4, 9])}, ValueError, "actual_seq_kvlen: .* tokens, 11, got 9"),
    (TND, {"actual_seq_kvlen": [11]}, ValueError, "actual_seq_kvlen: expected as many entries"),
    (TND, {"actual_seq_qlen": [4.0, 10.0]}, TypeError, "actual_seq_qlen: expected an integer"),
    (TND, {"pse": torch.zeros(48 * 4)}, ValueError, "pse: .* packed bias"),
    (TND, {"atten_mask": torch.eye(6).bool()}, ValueError, "atten_mask: expected the shape of the longest"),
    (TND, {"atten_mask": torch.eye(9).bool(), **DROP}, ValueError, "keep_prob: expected 1 .* atten_mask"),
    (TND, mode(6, prefix=[1, 1], **DROP), ValueError, "keep_prob: expected 1 .* prefix"),
]


@pytest.mark.parametrize(("base", "change", "error", "message"), BOTH_PASSES, ids=[row[3] for row in BOTH_PASSES])
def test_attention(base, change, error, message):
    arguments = reference.arguments(Draw(), **base)
    dy = output(**arguments)
    with pytest.raises(error, match=f"npu_fusion_attention: .*{message}"):
        output(**arguments | change)
    with pytest.raises(error, match=f"npu_fusion_attention_grad: .*{message}"):
        explicit_gradients(dy, **arguments | change)


def test_a_dropout_mask_is_refused():
    with pytest.raises(ValueError, match="dropout_mask: expected None"):
        output(**reference.arguments(Draw(), dropout_mask=X.byte()))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"dy": X}, ValueError, "dy: expected rank 4"),
        ({"dy": STATISTIC[..., :7]}, ValueError, r"dy: expected the result's shape, \[2, 4, 19, 8\]"),
        ({"dy": STATISTIC.half()}, TypeError, "dy: expected torch.float32"),
        ({**SAVED, "softmax_max": STATISTIC[..., 0]}, ValueError, r"softmax_max: expected shape \[B, N, Sq, 8\]"),
        ({**SAVED, "softmax_sum": STATISTIC.half()}, TypeError, "softmax_sum: expected float32"),
        ({**SAVED, "softmax_sum": None}, ValueError, "softmax_sum: expected all of"),
        ({**SAVED, "attention_in": STATISTIC[:1]}, ValueError, "attention_in: expected the result's shape"),
        ({"softmax_in": STATISTIC}, ValueError, "softmax_in: expected None"),
        ({**DROP, "seed": None}, TypeError, "seed: expected the seed that the forward pass returned"),
        ({**DROP, "numels": 5}, ValueError, "numels: expected 0 or the number of probabilities, 10640"),
        (in_float64(reference.arguments(Draw())), TypeError, "query: .* autograd differentiates"),
    ],
)
def test_attention_grad(change, error, message):
    with pytest.raises(error, match=message):
        explicit_gradients(**{"dy": STATISTIC, **reference.arguments(Draw()), **change})


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: torch_npu._npu_dropout_gen_mask(X, [4], 1.5, 1, 0), ValueError, "p: expected a probability"),
        (lambda: torch_npu._npu_dropout_gen_mask(X, [-4], 0.5, 1, 0), ValueError, "no negative size"),
        (lambda: torch_npu.npu_dropout_do_mask(X, torch.zeros(2).byte(), 0.5), ValueError, "too short"),
        (lambda: torch_npu.npu_dropout_do_mask(X, None, 0.5), TypeError, "mask: expected a dense tensor"),
        (lambda: torch_npu.npu_dropout_with_add_softmax(X, X, 1, -1, 0), ValueError, "prob: expected a probability"),
        (lambda: torch_npu.npu_dropout_with_add_softmax(X, X, 1, 0, 2), ValueError, "dim"),
        (lambda: torch_npu.npu_dropout_with_add_softmax(X, X.T, 1, 0, 1), ValueError, "broadcasts"),
        (
            lambda: torch_npu.fuse_add_softmax_dropout(True, None, X > 0, X, 64),
            TypeError,
            "attn_mask: expected a float",
        ),
        (lambda: torch_npu.fuse_add_softmax_dropout(True, None, X, X, 0), ValueError, "attn_head_size"),
        (lambda: torch_npu.DropoutWithByteMask(1.5), ValueError, "probability"),
    ],
)
def test_the_rest(call, error, message):
    with pytest.raises(error, match=message):
        call()
