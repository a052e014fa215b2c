"""Our operators under `DistributedDataParallel`. Run as a module, this file is the second process."""

import datetime
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import distributed, nn

import ortops.torch as ot

PROCESSES = 2


class Student(nn.Module):
    def __init__(self):
        super().__init__()
        self.heads, self.sampling = nn.Linear(8, 24), ot.MultiScaleDeformableAttention(8, 1, 2, 2)

    def forward(self, x, points, teacher):
        query, key, value = self.heads(x).unflatten(2, (3, 2, 4)).permute(2, 0, 3, 1, 4)
        x = ot.attention(query, key, value, is_causal=True).transpose(1, 2).flatten(2)
        x = self.sampling(x, points, x, [[2, 3]])
        return ot.kl_div_logits(x, teacher, temperature=2.0) + ot.softmax_dropout(x, teacher).square().mean()


def train(wrap, rows):
    torch.manual_seed(0)
    model = Student()
    wrapped, optimizer = wrap(model), torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for _ in range(5):
        batch = torch.randn(4, 6, 8), torch.rand(4, 6, 1, 2), torch.randn(4, 6, 8)
        optimizer.zero_grad()
        wrapped(*(tensor[rows] for tensor in batch)).backward()
        optimizer.step()
    return model.state_dict()


def train_as(rank, meeting):
    patience = datetime.timedelta(minutes=3)
    distributed.init_process_group("gloo", Path(meeting).as_uri(), patience, PROCESSES, rank)
    try:
        return train(nn.parallel.DistributedDataParallel, slice(rank, None, PROCESSES))
    finally:
        distributed.destroy_process_group()


@pytest.mark.skipif(sys.platform != "linux", reason="it names Linux's loopback interface")
def test_two_processes_match_one(tmp_path, monkeypatch):
    monkeypatch.setitem(os.environ, "GLOO_SOCKET_IFNAME", "lo")
    with subprocess.Popen([sys.executable, __file__, tmp_path / "meeting"]) as other:
        try:
            together = train_as(0, tmp_path / "meeting")
            assert other.wait(60) == 0
        finally:
            other.kill()
    torch.testing.assert_close(together, train(lambda model: model, slice(None)))
    half_alone = train(lambda model: model, slice(0, None, PROCESSES))
    assert not torch.allclose(together["heads.weight"], half_alone["heads.weight"], atol=1e-3)


if __name__ == "__main__":
    train_as(1, sys.argv[1])
