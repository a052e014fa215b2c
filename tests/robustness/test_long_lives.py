"""Many threads, many sessions, many runs, forks, and memory that runs out."""

import gc
import itertools
from concurrent.futures import ThreadPoolExecutor

import onnx_ir as ir
import pytest
import torch

import ortops.torch
from ortops.torch._operator import OPERATORS
from tests.operators.case import Draw, Trial
from tests.operators.cases import BY_NAME
from tests.operators.examples import examples
from tests.robustness.child import in_child, in_confined_child, resident_bytes
from tests.support.accuracy import assert_same_bits
from tests.support.front_ends import Recorder, node_feeds, torch_threads
from tests.support.nodes import node_model, open_session, run_session

# Each is large enough to be spread over threads.
_BUSY = [
    BY_NAME[name]
    for name in (
        "attention-bands-causal-grouped",
        "deformable_attention-many-queries",
        "softmax_dropout-rows-7001",
        "dropout-100003",
        "kl_div-sum-100003",
        "kl_div_logits-rows-7001",
    )
]
each_function = pytest.mark.parametrize("case", _BUSY, ids=str)


def _variants(case, count):
    return [Trial(case.function, case.arguments(Draw(seed=seed))) for seed in range(count)]


def _assert_same_from_eight_threads(jobs):
    expected = [job() for job in jobs]
    with ThreadPoolExecutor(8) as pool:
        for index, results in enumerate(pool.map(lambda job: job(), jobs * 6)):
            assert_same_bits(results, expected[index % len(jobs)])


@each_function
def test_eight_threads_on_one_session(case):
    recorders = [Recorder() for _ in range(8)]
    for trial, recorder in zip(_variants(case, 8), recorders, strict=True):
        with recorder:
            trial.run()
    for calls in zip(*(recorder.calls for recorder in recorders), strict=True):
        feeds = [node_feeds(tensors) for _, tensors, _ in calls]
        session = open_session(node_model(calls[0][0], feeds[0], calls[0][2]), threads=3)
        _assert_same_from_eight_threads([lambda s=session, f=own: dict(enumerate(run_session(s, f))) for own in feeds])


@each_function
def test_eight_threads_in_pytorch(case):
    with torch_threads(2):
        _assert_same_from_eight_threads([trial.run for trial in _variants(case, 8)])


def _as_bytes(tensor):
    """PyTorch's own operators hang in a forked child of a threaded parent, so the child must do without them."""
    return tensor.detach().numpy().tobytes()


@each_function
def test_a_forked_child_computes_the_same(case):
    trial = case.trial()
    with torch_threads(2):
        with Recorder() as recorder:
            expected = _as_bytes(trial.run()["output"])
        name, tensors, attributes = recorder.calls[0]
        feeds = {key: tensor.contiguous() for key, tensor in node_feeds(tensors).items()}
        model = ir.to_proto(node_model(name, feeds, attributes))
        inherited = open_session(model, threads=1)
        run_session(inherited, feeds)

        def run():
            assert _as_bytes(trial.function(**trial.arguments)) == expected
            for session in (inherited, open_session(model, threads=2)):
                assert _as_bytes(run_session(session, feeds)[0]) == expected

        in_child(run, patience=60)


def test_data_loader_workers_compute_the_same():
    def output(index):
        trial = _BUSY[index].trial()
        return trial.function(**trial.arguments).detach()

    with torch_threads(2):
        expected = dict(enumerate(map(output, range(len(_BUSY)))))
        loader = torch.utils.data.DataLoader(
            range(len(_BUSY)), None, collate_fn=output, num_workers=2, multiprocessing_context="fork", timeout=120
        )
        assert_same_bits(dict(enumerate(loader)), expected)


def _assert_flat(jobs, count):
    """Even the smallest allocation, lost in every run of 100,000, would be 3 MiB."""

    def run():
        turns = itertools.cycle(jobs)
        for job in itertools.islice(turns, count // 10):
            job()
        gc.collect()
        before = resident_bytes()
        for job in itertools.islice(turns, count):
            job()
        gc.collect()
        assert resident_bytes() - before < 2 * 2**20

    in_confined_child(run)


def test_a_thousand_sessions_leave_nothing_behind():
    def job(name, feeds, attributes):
        model = ir.to_proto(node_model(name, feeds, attributes))
        expected = _as_bytes(run_session(open_session(model), feeds)[0])

        def run():
            assert _as_bytes(run_session(open_session(model), feeds)[0]) == expected

        return run

    _assert_flat([job(*example) for example in examples().values()], 1000)


def test_a_hundred_thousand_runs_of_sessions_leave_nothing_behind():
    def job(name, feeds, attributes):
        session = open_session(node_model(name, feeds, attributes))
        expected = _as_bytes(run_session(session, feeds)[0])

        def run():
            assert _as_bytes(run_session(session, feeds)[0]) == expected

        return run

    _assert_flat([job(*example) for example in examples().values()], 100_000)


def test_a_hundred_thousand_calls_from_pytorch_leave_nothing_behind():
    def job(name, feeds, attributes):
        arguments = [*map(feeds.get, OPERATORS[name].signature.inputs), *attributes.values()]

        def outputs():
            results = OPERATORS[name]._run(*arguments)
            return [_as_bytes(result) for result in (results if isinstance(results, tuple) else [results])]

        expected = outputs()

        def run():
            assert outputs() == expected

        return run

    _assert_flat([job(*example) for example in examples().values() if example[0] in OPERATORS], 100_000)


_TALL, _WIDE = torch.ones(2**16, 1), torch.ones(1, 2**16)


@pytest.mark.parametrize(
    ("label", "greedy"),
    [
        ("DropoutMask-seeded", {"shape": torch.tensor([2**50])}),
        ("KLDiv-log", {"input": _TALL, "target": _WIDE}),
        ("KLDivGrad-mean", {"input": _TALL, "target": _WIDE}),
    ],
    ids=["mask", "output", "scratch"],
)
def test_a_session_outlives_a_failed_allocation(label, greedy):
    name, feeds, attributes = examples()[label]

    def run():
        session = open_session(node_model(name, feeds, attributes), threads=2)
        expected = run_session(session, feeds)[0]
        with pytest.raises(Exception, match=r"out of memory|Failed to allocate"):
            run_session(session, {**feeds, **greedy})
        assert_same_bits(run_session(session, feeds)[0], expected)

    in_confined_child(run)


def test_pytorch_outlives_a_failed_allocation():
    def run():
        one = torch.ones(())
        with pytest.raises(RuntimeError, match="allocate"):
            ortops.torch.dropout(one.expand(2**40))
        with pytest.raises(MemoryError, match="KLDivLogits: out of memory"):  # a row of scratch, inside a task
            ortops.torch.kl_div_logits(one.expand(2, 2**32), one.expand(2, 2**32))
        BY_NAME["kl_div_logits-rows-7001"].trial().check()

    in_confined_child(run)
