"""At batch 1, the forward passes offer work to every thread of a large machine."""

import ctypes

import pytest
import torch

import ortops.torch
from ortops import _native
from ortops.torch import _native_call

CORES = 64
BODY = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p)
PARALLEL_FOR = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_int64, ctypes.c_int64, ctypes.c_int64, BODY, ctypes.c_void_p)


def attention(heads, key_heads, queries, keys):
    key = torch.randn(1, key_heads, keys, 64)
    return ortops.torch.attention(torch.randn(1, heads, queries, 64), key, key)


def deformable(queries):
    points = (1, queries, 8, 1, 16)
    value = torch.randn(1, 10000, 8, 32)
    return ortops.torch.deformable_attention(value, [(100, 100)], None, torch.rand(*points, 2), torch.rand(points))


JOBS = {
    "prompt": lambda: attention(12, 12, 384, 384),
    "one head": lambda: attention(1, 1, 2048, 2048),
    "one query": lambda: attention(32, 8, 1, 4096),
    "encoder": lambda: deformable(10000),
    "decoder": lambda: deformable(300),
    "softmax": lambda: ortops.torch.softmax_dropout(torch.randn(1, 16, 384, 384)),
    "dropout": lambda: ortops.torch.dropout(torch.randn(1, 2**21)),
    "kl_div": lambda: ortops.torch.kl_div(torch.randn(1, 2**21), torch.rand(1, 2**21)),
}


@pytest.mark.parametrize("job", JOBS)
def test_forward_fills_a_large_machine(job, monkeypatch):
    offered = []

    @PARALLEL_FOR
    def pool(begin, end, _grain, body, context):
        offered.append(end - begin)
        body(begin, end, context)
        return 0

    torch.manual_seed(0)
    expected = JOBS[job]()
    monkeypatch.setattr(torch, "get_num_threads", lambda: CORES)
    _native.use_parallel_for(ctypes.cast(pool, ctypes.c_void_p).value)
    try:
        torch.manual_seed(0)
        actual = JOBS[job]()
    finally:
        _native_call.use_pytorch_threads()
    assert max(offered) == CORES
    assert torch.equal(actual, expected)
