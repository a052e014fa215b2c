"""Attention in a random spelling, with random masks and axis names, and inputs whose sizes break those names."""

from random import Random

import numpy as np

from tests.fusion.graphs import graph

HEADS, WIDTH = 4, 6
LEVELS = ["lowest", "minus_infinity", "minus_1e9", "minus_1e4"]
NAMES = ["a", "b", "past + a", "?"]


class RandomAttention:
    """An input's axis is a number, or what it is meant to be: batch B, queries S, new keys T, cache P, all keys K."""

    def __init__(self, seed):
        self.random = Random(seed)
        self.lines, self.inputs, self.arrays, self.added_levels = [], {}, {}, []
        self.kept_of_cache, self.has_nan_guard = None, False
        self.is_self = self.chance(0.5)
        self.build()
        names = {meaning: self.pick(*NAMES) for meaning in "BSTPK"} if self.chance(0.5) else {}
        declared = (
            f"{kind}[{','.join(self.axis(size, names) for size in shape)}] {name}"
            for name, (kind, shape) in self.inputs.items()
        )
        self.text = "\n".join(self.lines)
        self.model = graph(self.text, ", ".join(declared), "float y", **self.arrays)
        self.model.graph.output[0].type.tensor_type.ClearField("shape")

    def chance(self, share):
        return self.random.random() < share

    def pick(self, *options):
        return self.random.choice(options)

    def axis(self, size, names):
        name = size if isinstance(size, int) else names.get(size) or self.pick(*NAMES)
        return str(name) if isinstance(name, int) or name == "?" else f'"{name}"'

    def op(self, operator, *inputs):
        self.lines.append(f"t{len(self.lines)} = {operator}({', '.join(inputs)})")
        return f"t{len(self.lines) - 1}"

    def input(self, name, kind, *shape):
        self.inputs.setdefault(name, (kind, shape))
        return name

    def constant(self, array):
        self.arrays[f"c{len(self.arrays)}"] = array
        return f"c{len(self.arrays) - 1}"

    def size(self, value, axis):
        return self.op(f"Shape<start={axis}, end={axis + 1}>", value)

    def shape(self, *sizes):
        return self.op("Concat<axis=0>", *(self.constant([n]) if isinstance(n, int) else n for n in sizes))

    def heads(self, name, length, count):
        """[B, count, length, WIDTH], from an input in one of three layouts."""
        layout = self.pick("heads first", "heads second", "merged")
        if layout == "heads first":
            return self.input(name, "float", "B", count, length, WIDTH)
        if layout == "heads second":
            return self.op("Transpose<perm=[0,2,1,3]>", self.input(name, "float", "B", length, count, WIDTH))
        value = self.input(name, "float", "B", length, count * WIDTH)
        if self.chance(0.3):
            value = self.op("Add", value, self.input(f"{name}_extra", "float", "B", length, 1))
        sizes = [self.pick(0, self.size(name, 0), self.size("q", 0)), self.pick(0, self.size(name, 1)), count, WIDTH]
        sizes[self.pick(1, 2, 3)] = self.pick(-1, None) or sizes[1]
        sizes = sizes if -1 in sizes else [*sizes[:2], count, WIDTH]
        return self.op("Transpose<perm=[0,2,1,3]>", self.op("Reshape", value, self.shape(*sizes)))

    def keys(self, name, count, has_cache):
        value = self.heads(name, "T", count)
        if has_cache:
            past = self.input(f"past_{name}", "float", "B", count, "P", WIDTH)
            if (kept := self.kept_of_cache) is not None:
                past = self.op("Slice", past, self.constant([kept.start]), self.constant([kept.stop]), "v2")
            value = self.op("Concat<axis=2>", past, value)
        if count == HEADS:
            return value
        batch, length = self.size(value, 0), self.size(value, 2)
        wide = self.op("Expand", self.op("Unsqueeze", value, "v2"), self.shape(batch, count, 2, length, WIDTH))
        return self.op("Reshape<allowzero=1>", wide, self.shape(batch, HEADS, length, WIDTH))

    def build(self):
        has_cache, count = self.chance(0.5), self.pick(HEADS, HEADS, HEADS // 2)
        if has_cache and self.chance(0.3):
            self.kept_of_cache = self.pick(
                slice(1, 2**62), slice(0, 1), slice(-1, 2**62), slice(0, -1), slice(-2, 2**62)
            )
        self.q = self.heads("q", "S", HEADS)
        self.k = self.keys("k", count, has_cache)
        v = self.k if self.chance(0.3) else self.keys("v", count, has_cache)
        is_folded = self.chance(0.25)
        fold = self.folded if is_folded else lambda value: value
        q = self.op("Mul", self.q, "half") if self.chance(0.3) else self.q
        if self.chance(0.3):
            scores = self.op('Einsum<equation="...id,...jd->...ij">', fold(q), fold(self.k))
        else:
            perm = [0, 2, 1] if is_folded else [0, 1, 3, 2]
            scores = self.op("MatMul", fold(q), self.op(f"Transpose<perm={perm}>", fold(self.k)))
        if is_folded:
            scores = self.unfolded(scores)
        self.scores = scores = self.op("Mul", scores, "half") if self.chance(0.5) else scores
        for _ in range(self.pick(0, 1, 1, 2, 2, 3)):
            scores = self.pick(self.hidden, self.hidden, self.hidden, self.biased)(scores)
        y = self.op("MatMul", fold(self.probabilities(scores)), fold(v))
        y = self.unfolded(y) if is_folded else y
        if self.chance(0.5):
            y = self.op("Transpose<perm=[0,2,1,3]>", y)
        if self.chance(0.5):
            y = self.op("Reshape", y, self.shape(self.size(self.pick(self.scores, scores, self.q, y), 0), -1))
        self.lines.append(f"y = Identity({y})")

    def folded(self, value):
        batch = self.op("Mul", self.size(value, 0), self.constant([HEADS]))
        return self.op("Reshape<allowzero=1>", value, self.shape(batch, self.size(value, 2), self.size(value, 3)))

    def unfolded(self, value):
        sizes = (self.size(self.pick(self.q, self.k), 0), HEADS, self.size(value, 1), self.size(value, 2))
        return self.op("Reshape<allowzero=1>", value, self.shape(*sizes))

    def probabilities(self, scores):
        if self.chance(0.15):
            sinks = self.constant(np.float32([-1, 0, 1, 2]).reshape(1, HEADS, 1, 1))
            sinks = self.op("Expand", sinks, self.shape(self.size(self.q, 0), 1, self.size(self.q, 2), 1))
            weights = self.op("Softmax<axis=-1>", self.op("Concat<axis=-1>", scores, sinks))
            return self.op("Slice", weights, "v0", self.constant([-1]), "v3")
        weights = self.op("Softmax<axis=-1>", scores)
        self.has_nan_guard = self.chance(0.2)
        return self.op("Where", self.op("IsNaN", weights), "zero", weights) if self.has_nan_guard else weights

    def real(self):
        return self.input("real", "int64", "B", "K")

    def queries(self):
        return self.pick(
            lambda: self.size(self.q, 2),
            lambda: self.size(self.q, 2),
            lambda: self.size(self.scores, 2),
            lambda: self.size(self.input("positions", "int64", "B", "S"), 1),
        )()

    def all_keys(self):
        ways = [lambda: self.size(self.k, 2), lambda: self.size(self.scores, 3), lambda: self.size(self.real(), 1)]
        if "past_k" in self.inputs and self.is_self and self.kept_of_cache is None:
            ways.append(lambda: self.op("Add", self.size("past_k", 2), self.queries()))
        return self.pick(*ways, *[self.queries] * (self.is_self and "past_k" not in self.inputs))()

    def band(self):
        queries, keys = self.queries(), self.all_keys()
        ways = [lambda: "v0", lambda: self.op("Sub", keys, queries), lambda: self.op("Sub", self.all_keys(), queries)]
        first = self.pick(*ways, *[lambda: self.size("past_k", 2)] * 2 * ("past_k" in self.inputs))()
        if self.chance(0.2):
            ones = self.op("ConstantOfShape<value=bool[1] {1}>", self.shape(queries, keys))
            return self.op("Trilu<upper=0>", ones, self.op("Squeeze", first))
        if self.chance(0.2):
            rows = self.op("Slice", self.constant(np.tri(12, dtype=bool)), first, self.op("Add", first, queries), "v0")
            return self.op("Slice", rows, "v0", keys, "v1")
        i, j = (self.op("Range", "i0", self.op("Squeeze", length), "i1") for length in (queries, keys))
        distance = self.op("Sub", self.op("Add", self.op("Unsqueeze", i, "v1"), first), j)
        shown = self.pick(
            lambda: self.op("GreaterOrEqual", distance, "i0"),
            lambda: self.op("GreaterOrEqual", distance, "i0"),
            lambda: self.op("Greater", distance, "i0"),
            lambda: self.op("LessOrEqual", self.op("Abs", distance), "i1"),
            lambda: self.op("And", self.op("GreaterOrEqual", distance, "i0"), self.op("Less", distance, "i2")),
        )()
        return self.op("Slice", shown, "v0", self.all_keys(), "v1") if self.chance(0.2) else shown

    def padding(self):
        return self.op("Cast<to=9>", self.op("Unsqueeze", self.real(), "v12"))

    def hidden(self, scores):
        shown = self.pick(
            self.band,
            self.band,
            self.padding,
            lambda: self.op("And", self.band(), self.padding()),
            lambda: self.input("keep", "bool", "B", 1, "S", "K"),
        )()
        if self.chance(0.3):
            shown = self.op("Expand", shown, self.shape(self.size(self.q, 0), 1, self.queries(), self.all_keys()))
        level = self.pick(*LEVELS)
        if self.chance(0.5):
            return self.op("Where", shown, scores, level)
        return self.op("Add", scores, self.op("Where", shown, "zero", self.added(level)))

    def added(self, level):
        """-1e9 - 2e4 lies halfway between two floats, so a score's sign would move it by 64."""
        levels = [*self.added_levels, level]
        self.added_levels.append("lowest" if "minus_1e9" in levels and levels.count("minus_1e4") > 1 else level)
        return self.added_levels[-1]

    def biased(self, scores):
        if self.chance(0.5):
            return self.op("Add", scores, self.input("bias", "float", self.pick("B", 1), HEADS, "S", "K"))
        level = self.added(self.pick("lowest", "minus_1e4"))
        real = self.op("Cast<to=1>", self.op("Unsqueeze", self.real(), "v12"))
        return self.op("Add", scores, self.op("Mul", self.op("Sub", "one", real), level))

    def feeds(self, breaks_sizes):
        """With `breaks_sizes`, axes that mean the same can differ."""
        sizes = {"B": self.pick(1, 2, 3), "S": self.pick(1, 2, 5), "T": self.pick(1, 3, 5), "P": self.pick(0, 1, 4)}
        # ONNX Runtime's Einsum divides by zero on an empty tensor.
        least = int("Einsum" in self.text)
        is_empty = breaks_sizes and self.chance(0.2)
        if is_empty:
            sizes[self.pick(*"BST")] = least
        sizes["T"] = sizes["S"] if self.is_self else sizes["T"]
        cached = len(range(sizes["P"])[self.kept_of_cache or slice(None)]) if "past_k" in self.inputs else 0
        sizes["K"] = cached + sizes["T"]
        odd = self.pick(*"BBSKP") if breaks_sizes else None
        # Its Concat does not check the other axes of an empty tensor, and leaves that part of the result unwritten.
        if "Concat<axis=2>" in self.text or "Concat<axis=-1>" in self.text:
            odd, least = None if is_empty else odd, int(odd != "P") or least
        numbers, feeds = np.random.default_rng(self.random.getrandbits(32)), {}
        for name, (kind, meanings) in self.inputs.items():
            shape = [
                self.pick(1, 1, 1, least, 7) if n == odd and self.chance(0.5) else sizes.get(n, n) for n in meanings
            ]
            array = numbers.standard_normal(shape, np.float32)
            feeds[name] = array if kind == "float" else (array > -0.3).astype(kind)
        # A sum with -1e9 keeps scores above 32 in steps of 64, which rounding decides.
        if "minus_1e9" not in self.added_levels and self.chance(0.2):
            feeds["q"] *= 20
        # Only a fill keeps a NaN out, and the guard would turn what the others let through into zeros.
        if "v" in feeds and feeds["k"].size and not self.has_nan_guard and self.chance(0.2):
            feeds["k"].flat[-1] = np.nan
        return feeds
