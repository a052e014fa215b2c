"""One row of an operator table: ours beside its peers, checked and then timed."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from benchmarks import engines
from benchmarks.engines import OURS, Feeds, Runner
from benchmarks.timing import THREADS, one_turn, take_turns
from ortops import _native

PYTORCH = "PyTorch"


@dataclass(frozen=True)
class Contest:
    """`ours` and `peers` make their runners on demand; `ours` takes a number of threads."""

    ours: Callable[[int], Runner]
    peers: Mapping[str, Callable[[], Runner]]
    # The least that the job needs, for the share of the machine's peak: arithmetic, or else memory traffic.
    flops: float = 0
    bytes: float = 0
    # Random results cannot be compared, so they are checked on the same job without dropout.
    without_dropout: Callable[[], Contest] | None = None


@dataclass(frozen=True)
class Case:
    name: str
    build: Callable[[], Contest]
    target: float | None = None
    note: str = ""


def counted(count: int, one: str, several: str = "") -> str:
    return f"{count} {one if count == 1 else several or f'{one}s'}"


class _Function(torch.nn.Module):
    def __init__(self, function: Callable[..., Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.function(*inputs)


def feeds_of(inputs: Mapping[str, Tensor]) -> Feeds:
    return {name: tensor.numpy() for name, tensor in inputs.items()}


def stock_peers(
    function: Callable[..., Tensor],
    inputs: Mapping[str, Tensor],
    *,
    opset_23: bool = False,
    openvino_precision: str = "f32",
    onnx_runtime: Callable[[bytes, Feeds], Runner] = engines.onnx_runtime,
) -> dict[str, Callable[[], Runner]]:
    """`function` in PyTorch, and its export in ONNX Runtime and OpenVINO."""

    @functools.cache
    def exported(opset: int | None) -> bytes:
        program = engines.stock_export(
            _Function(function).eval(), list(inputs.values()), list(inputs), opset_version=opset
        )
        return bytes(program.model_proto.SerializeToString())

    peers: dict[str, Callable[[], Runner]] = {
        PYTORCH: lambda: inference(function, inputs),
        "ONNX Runtime": lambda: onnx_runtime(exported(None), feeds_of(inputs)),
        "OpenVINO": lambda: engines.openvino(exported(None), feeds_of(inputs), openvino_precision),
    }
    if opset_23:
        peers["ONNX Runtime, opset 23"] = lambda: onnx_runtime(exported(23), feeds_of(inputs))
        peers["OpenVINO, opset 23"] = lambda: engines.openvino(exported(23), feeds_of(inputs), openvino_precision)
    return peers


def inference(function: Callable[..., Tensor], inputs: Mapping[str, Tensor], threads: int = THREADS) -> Runner:
    def run() -> list[Tensor]:
        with torch.inference_mode():
            return [function(*inputs.values())]

    return _on_threads(run, threads)


def training(
    function: Callable[..., Tensor], inputs: Mapping[str, Tensor], learned: Sequence[str], threads: int = THREADS
) -> Runner:
    """Forward and backward, to the gradients of the `learned` inputs."""
    leaves = {name: tensor.detach().requires_grad_(name in learned) for name, tensor in inputs.items()}
    with torch.no_grad():
        like = function(*leaves.values())
    grad = torch.randn(like.shape, generator=torch.Generator().manual_seed(1)).to(like.dtype)

    def run() -> list[Tensor]:
        output = function(*leaves.values())
        return [output.detach(), *torch.autograd.grad(output, [leaves[name] for name in learned], grad)]

    return _on_threads(run, threads)


def _on_threads(run: Runner, threads: int) -> Runner:
    def limited() -> Sequence[Any]:
        if torch.get_num_threads() != threads:
            torch.set_num_threads(threads)
        return run()

    return limited


def _agree(expected: Sequence[Any], actual: Sequence[Any]) -> bool:
    for wanted, got in zip(map(torch.as_tensor, expected), map(torch.as_tensor, actual), strict=False):
        tolerance = max(1e-3, 8 * torch.finfo(wanted.dtype).eps) * wanted.abs().max().item()
        close = (wanted.float() - got.float().reshape(wanted.shape)).abs() <= tolerance
        # A location's gradient jumps at the edge of a pixel, and rounding puts a few points on the other side.
        if close.logical_not().sum() > 1e-4 * close.numel():
            return False
    return True


def _checked_runners(contest: Contest) -> dict[str, Runner]:
    """Ours, then each peer that can run the job and gets it right."""
    runners = {OURS: contest.ours(THREADS), PYTORCH: contest.peers[PYTORCH]()}
    compares = contest.without_dropout is None
    expected = runners[PYTORCH]()
    results = runners[OURS]()
    if compares and not _agree(expected, results):
        raise AssertionError("ortops disagrees with PyTorch")
    for name, make in contest.peers.items():
        if name == PYTORCH:
            continue
        try:
            runner = make()
            results = runner()
        except Exception as error:
            print(f"  {name} cannot run this: {' '.join(str(error).split())[:120]}", file=sys.stderr)
            continue
        if compares and not _agree(expected, getattr(runner, "as_pytorch", list)(results)):
            print(f"  {name} disagrees with PyTorch, and is left out", file=sys.stderr)
            continue
        runners[name] = runner
    return runners


def measure(case: Case) -> dict[str, Any]:
    torch.manual_seed(0)
    contest = case.build()
    if contest.without_dropout is not None:
        _checked_runners(contest.without_dropout())
    runners = _checked_runners(contest)
    turns = {name: functools.partial(one_turn, runner) for name, runner in runners.items()}
    seconds = take_turns(turns, brief=case.target is None)
    return {
        "name": case.name,
        "target": case.target,
        "note": case.note,
        "seconds": seconds,
        "flops": contest.flops,
        "bytes": contest.bytes,
    }


def measure_with_avx2(case: Case) -> dict[str, Any]:
    """Only ours is held to AVX2, so the targets do not apply."""
    try:
        with mock.patch.dict(os.environ, ORTOPS_ISA="avx2"):
            _native.choose_instruction_set()
            return measure(replace(case, target=None))
    finally:
        _native.choose_instruction_set()
