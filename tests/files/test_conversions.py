"""Quantization and float16 conversion, before and after `fuse`."""

import numpy as np
import onnx
import pytest
from onnxruntime import quantization
from onnxruntime.transformers.float16 import convert_float_to_float16

import ortops
from tests.files.models import assert_close, count, encoder, run, tokens
from tests.fusion.deformable_modules import Spelling, example, export


class Calibration(quantization.CalibrationDataReader):
    def __init__(self, feeds):
        self.batches = iter([feeds])

    def get_next(self):
        return next(self.batches, None)


def dynamic(source, target, _):
    quantization.quantize_dynamic(source, target, reduce_range=True)


def static(source, target, feeds, **options):
    quantization.quantize_static(source, target, Calibration(feeds), reduce_range=True, **options)


def static_operators(source, target, feeds):
    static(source, target, feeds, quant_format=quantization.QuantFormat.QOperator)


def preprocessed(source, target, feeds):
    quantization.quant_pre_process(source, target, skip_symbolic_shape=True, skip_optimization=True)
    dynamic(target, target, feeds)


def float16(source, target, _):
    onnx.save(convert_float_to_float16(onnx.load(source), keep_io_types=True), target)


@pytest.fixture(scope="module", params=["Attention", "DeformableAttention"])
def subject(request):
    if request.param == "Attention":
        return request.param, encoder(), tokens()
    return request.param, export(Spelling()), example(Spelling())


CONVERSIONS = [dynamic, static, static_operators, preprocessed, float16]


def error(path, feeds, expected, session=ortops.InferenceSession):
    return np.linalg.norm(run(path, feeds, session)[0] - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("convert", CONVERSIONS)
def test_converting_a_fused_model_keeps_our_node_and_loses_no_more_accuracy(tmp_path, subject, convert):
    operator, model, feeds = subject
    original, fused, stock, converted = (tmp_path / f"{name}.onnx" for name in "abcd")
    onnx.save(model, original)
    ortops.fuse(original, fused)
    convert(original, stock, feeds)
    convert(fused, converted, feeds)
    assert count(onnx.load(converted), operator) == 1
    (expected,) = run(model, feeds)
    assert 0 < error(converted, feeds, expected) < min(0.1, 2 * error(stock, feeds, expected))
    share = 5e-3 if convert is float16 else 3e-2  # A rounding error can move an 8-bit value by one step.
    with_library = run(converted, feeds, ortops.InferenceSession)
    assert_close(run(converted, feeds), with_library, share)
    assert_close(run(ortops.lower(converted), feeds), with_library, share)


@pytest.mark.parametrize("convert", CONVERSIONS)
def test_fusing_a_converted_model_keeps_its_results(tmp_path, subject, convert):
    operator, model, feeds = subject
    onnx.save(model, tmp_path / "a.onnx")
    convert(tmp_path / "a.onnx", tmp_path / "b.onnx", feeds)
    fused, report = ortops.fuse(tmp_path / "b.onnx")
    if convert not in (static, static_operators):
        assert count(fused, operator) == 1, report
    share = 5e-3 if convert is float16 else 3e-2
    assert_close(run(fused, feeds, ortops.InferenceSession), run(tmp_path / "b.onnx", feeds), share)
