"""Random chains of `Reshape`, `Transpose`, `Expand` and `Tile` around attention never change its result."""

import math

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.fusion.graphs import fires, graph


@st.composite
def _shapes(draw, total):
    """A shape of `total` elements, which has no prime factor above 3."""
    shape = [1] * draw(st.integers(1, 5))
    for prime in (2, 3):
        while total % prime == 0:
            total //= prime
            shape[draw(st.integers(0, len(shape) - 1))] *= prime
    return shape


@st.composite
def _chains(draw, name, shape, arrays):
    """Nodes that make `name` of this shape from the input `name`_in, and the declaration of that input."""
    nodes, value = [], name
    for step in range(draw(st.integers(0, 3))):
        source, kind = f"{name}_{step}", draw(st.sampled_from(["Reshape", "Transpose", "Expand", "Tile"]))
        if kind == "Transpose":
            perm = draw(st.permutations(range(len(shape))))
            nodes.append(f"{value} = Transpose<perm={list(perm)}>({source})")
            shape = [shape[perm.index(axis)] for axis in range(len(shape))]
        else:
            nodes.append(f"{value} = {kind}({source}, {source}_by)")
            axis, before = draw(st.integers(0, len(shape) - 1)), list(shape)
            before[axis] = shape[axis] // 2 if kind == "Tile" and shape[axis] % 2 == 0 else 1
            arrays[f"{source}_by"] = np.array(shape) // (before if kind == "Tile" else 1)
            shape = draw(_shapes(math.prod(shape))) if kind == "Reshape" else before
        value = source
    return " ".join([f"{value} = Identity({name}_in)", *reversed(nodes)]), f"float{shape} {name}_in"


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.data(), st.sampled_from([[], [6], [2, 6], [1, 4], [2, 2, 3]]))
def test_any_layout(data, leading):
    arrays = {}
    shapes = {"q": [3, 4], "kt": [4, 6], "v": [6, 2], "bias": [3, 6]}
    chains = [data.draw(_chains(name, leading + shape, arrays)) for name, shape in shapes.items()]
    arrays["after"] = data.draw(_shapes(math.prod(leading) * 6))
    perm = list(data.draw(st.permutations(range(len(arrays["after"])))))
    body = f"""{" ".join(nodes for nodes, _ in chains)} s = MatMul(q, kt) masked = Add(s, bias)
        p = Softmax<axis=-1>(masked) o = MatMul(p, v) r = Reshape(o, after) y = Transpose<perm={perm}>(r)"""
    output = f"float{[arrays['after'][axis] for axis in perm]} y"
    fires(graph(body, ", ".join(declared for _, declared in chains), output, **arrays), sizes=[{}])
