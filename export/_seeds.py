"""Seeds that a graph draws for itself."""

from __future__ import annotations

import onnx_ir as ir

from ortops._operators.builder import Builder

_BITS_PER_PART = 21


def fresh_seed(g: Builder) -> ir.Value:
    """A new int64 on every run. ONNX draws float32, which has too few bits for a seed, so it comes in three parts."""
    parts = g.int64(g.RandomUniform(shape=[3], high=float(2**_BITS_PER_PART)))
    return g.MatMul(parts, [2 ** (_BITS_PER_PART * place) for place in range(3)])
