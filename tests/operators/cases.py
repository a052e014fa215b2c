"""The case tables. Row operators work in vectors of 4, 8 or 16, pieces of 1024 and tasks of 32768 elements."""

import math

import torch

from tests.operators.attention_cases import ATTENTION
from tests.operators.case import cases
from tests.support.philox import kept, packed

COUNTS = (1, 3, 4, 7, 8, 9, 15, 16, 17, 31, 33, 63, 64, 65, 127, 129, 1023, 1024, 1025, 2049)
TASKS = (32767, 32768, 32769, 100_003)
REDUCTIONS = ("none", "mean", "sum", "batchmean")
DROP = {"p": 0.3, "seed": -(2**50) - 1, "offset": 2**63 + 9}


def sampling(draw, b=2, q=9, h=2, c=8, p=4, levels=((6, 5), (3, 4)), spare=0, reach=0.2, wide=False, **options):
    """Points fall up to `reach` outside their level. `wide` keeps locations and weights in float32."""
    ragged = options.get("points_per_level")
    points = (b, q, h, sum(ragged)) if ragged else (b, q, h, len(levels), p)
    dtype = torch.float32 if wide else None
    return {
        "value": draw.normal(b, sum(map(math.prod, levels)) + spare, h, c),
        "spatial_shapes": torch.tensor(levels),
        "level_start_index": None,
        "sampling_locations": draw.leaf(draw.uniform(*points, 2) * (1 + 2 * reach) - reach, dtype),
        "attention_weights": draw.leaf(draw.noise(*points) / 4, dtype),
        **options,
    }


def _on_the_grid(draw):
    """Every pair of quarter pixels in and around a 4 x 8 level: centres, cell edges and the very border."""
    grid = torch.cartesian_prod(torch.arange(-4, 37) / 32, torch.arange(-4, 21) / 16)
    return draw.leaf(grid.view(1, -1, 1, 1, 1, 2))


def _wild(draw):
    locations = draw.uniform(2, 9, 2, 2, 4, 2)
    strays = torch.tensor([math.nan, math.inf, -math.inf, 3e4, -3e4, 3e9, -3e38, 3e38])
    locations.view(-1)[::7][:80] = strays.repeat(10)
    return draw.leaf(locations, torch.float32)


_IN_BOTH_MODES = {
    "few-queries": {"q": 2, "levels": ((20, 30), (7, 9))},
    "many-queries": {"q": 300, "h": 3, "c": 32},
    "ragged": {"levels": ((9, 7), (5, 4), (2, 3)), "points_per_level": [3, 6, 3]},
    "ragged-with-none": {"levels": ((9, 7), (5, 4), (2, 3)), "points_per_level": [0, 17, 1]},
    "thin-levels": {"levels": ((1, 1), (1, 9), (9, 1), (2, 2))},
    "empty-level": {"levels": ((3, 4), (0, 5), (2, 2), (3, 0))},
    "starts": {"spare": 9, "level_start_index": torch.tensor([21, 2], dtype=torch.int32)},
    "overlapping-levels": {"level_start_index": [0, 5]},
    "listed-shapes": {"spatial_shapes": [(6, 5), (3, 4)]},
    "float32-points": {"wide": True, "q": 40, "levels": ((60, 40), (3, 4))},
    "on-the-grid": {"b": 1, "q": 41 * 25, "h": 1, "p": 1, "levels": ((4, 8),), "sampling_locations": _on_the_grid},
    "wild-points": {"sampling_locations": _wild},
    "one-head": {"b": 1, "h": 1, "q": 700, "c": 20},
}
DEFORMABLE_ATTENTION = cases(
    "deformable_attention",
    sampling,
    {
        **{f"channels-{c}": {"c": c} for c in (1, 3, 4, 7, 9, 15, 16, 17, 32, 37, 48, 64, 65, 128, 147, 256)},
        **{f"unpacked-channels-{c}": {"c": c, "q": 3, "levels": ((12, 11),)} for c in (5, 16, 32, 37, 80)},
        **{f"points-{p}": {"p": p, "levels": ((6, 5),)} for p in (1, 3, 5, 8, 15, 16, 17, 33, 65, 300, 1100)},
        **{f"queries-{q}": {"q": q, "levels": ((8, 8),)} for q in (1, 15, 16, 17, 63, 64, 65, 257)},
        **_IN_BOTH_MODES,
        **{f"discrete-{label}": {**row, "mode": "discrete"} for label, row in _IN_BOTH_MODES.items()},
    },
)


def scores(draw, shape=(2, 3, 5, 37), gain=3, **options):
    return {"scores": draw.leaf(gain * draw.noise(*shape)), **options}


_MASK_SHAPES = [(), (37,), (5, 1), (3, 1, 37), (2, 1, 1, 37), (2, 1, 5, 1), (2, 3, 5, 37)]
SOFTMAX_DROPOUT = cases(
    "softmax_dropout",
    scores,
    {
        **{f"row-{n}": {"shape": (5, n), "scale": 0.7} for n in (*COUNTS, 32769)},
        **{
            f"groups-of-{n}": {"shape": (37, n), "mask": lambda d, n=n: d.visible(37, 1) & d.visible(37, n)}
            for n in (1, 5, 32, 33, 65, 128, 129)
        },
        **{f"dropout-row-{n}": {"shape": (5, n), **DROP} for n in (1, 7, 16, 33, 64, 65, 1025, 32769)},
        **{f"rows-{n}": {"shape": (n, 16), "mask": lambda d: d.normal(16), **DROP} for n in (2047, 2048, 2049, 7001)},
        **{f"bool-{list(s)}": {"mask": lambda draw, s=s: draw.visible(*s)} for s in _MASK_SHAPES},
        **{f"float-{list(s)}": {"mask": lambda draw, s=s: draw.bias(draw.visible(*s))} for s in _MASK_SHAPES},
        **{f"dim-{dim}": {"dim": dim, "mask": lambda d: d.visible(3, 1, 37)} for dim in (0, 1, -2, 3)},
        **{f"dim-{dim}-dropout": {"dim": dim, "mask": lambda d: d.normal(5, 1), **DROP} for dim in (-4, 1, 2)},
        "long-columns": {"shape": (2, 1100, 35), "dim": 1, "mask": lambda d: d.normal(2, 1100, 35), **DROP},
        "wide-columns": {"shape": (3, 20000), "dim": 0},
        "long-masked": {"shape": (3, 2500), "mask": torch.arange(2500) > 2100},
        "scalar": {"shape": ()},
        "sharp": {"gain": 300},
        "far-from-zero": {"scores": lambda draw: draw.leaf(draw.noise(7, 40) - 500)},
        "float32-mask": {"mask": lambda draw: draw.normal(5, 37, dtype=torch.float32), "scale": 0.125},
        "float-zero": {"mask": lambda draw: draw.leaf(torch.zeros(()))},
        **{f"scale-{scale}": {"scale": scale, "mask": lambda d: d.visible(37)} for scale in (0.0, -1.5)},
        "everything": {"mask": lambda draw: draw.normal(3, 1, 37), "scale": 0.6, **DROP},
        "not-training": {"p": 0.5, "training": False},
        "drop-all": {"p": 1.0, "seed": 1},
    },
)


def activations(draw, shape=(32, 3, 3), **options):
    return {"input": draw.normal(*shape), **options}


DROPOUT = cases(
    "dropout",
    activations,
    {
        **{f"{n}": {"shape": (n,), **DROP} for n in (*COUNTS, *TASKS)},
        **{f"p-{p}": {"p": p, "seed": torch.tensor(5)} for p in (1e-6, 0.1, 0.5, 0.99, 1.0)},
        **{
            f"given-mask-{n}": {"shape": (n,), "p": 0.25, "mask": packed(kept([n + spare], 0.25, 1))}
            for n, spare in ((1, 0), (13, 0), (64, 0), (65, 63), (1025, 0), (40_001, 0))
        },
        "scalar": {"shape": (), "p": 0.01, "seed": 0},
    },
)


def distributions(draw, shape=(6, 37), other=None, zeros=False, **options):
    """With `zeros`, some targets are impossible and so are some of their inputs."""
    input, target = draw.noise(*shape).log_softmax(-1), draw.noise(*(shape if other is None else other)).softmax(-1)
    if zeros:
        target = target * draw.visible(*target.shape)
        input = input.masked_fill((target == 0) & draw.visible(*shape), -math.inf)
    target = target.log() if options.get("log_target") else target
    return {"input": draw.leaf(input), "target": draw.leaf(target), **options}


_PAIRS = [((6, 37), (37,)), ((37,), (6, 37)), ((4, 1, 9), (1, 5, 9)), ((1, 1100), (40, 1100)), ((3000, 16), (1, 16))]
KL_DIV = cases(
    "kl_div",
    distributions,
    {
        **{f"terms-{n}": {"shape": (n,), "reduction": "none"} for n in (*COUNTS, 32769)},
        **{f"sum-{n}": {"shape": (n,), "reduction": "sum", "log_target": n % 2 == 0} for n in (*COUNTS, *TASKS)},
        **{
            f"{reduction}{'-log' * log}{'-zeros' * zeros}": {"reduction": reduction, "log_target": log, "zeros": zeros}
            for reduction in REDUCTIONS
            for log in (False, True)
            for zeros in (False, True)
        },
        **{f"reduction-{number}": {"reduction": number} for number in range(3)},
        **{
            f"{list(a)}-with-{list(b)}-{reduction}": {"shape": a, "other": b, "reduction": reduction}
            for a, b in (*_PAIRS, ((6, 37), (6, 1)), ((), (5, 7)))
            for reduction in ("none", "mean")
        },
        "batch-of-the-input": {"shape": (1, 9), "other": (5, 9), "reduction": "batchmean"},
        "scalar": {"shape": (), "target": lambda draw: draw.leaf(torch.tensor(0.3)), "reduction": "batchmean"},
        "nearly-equal": {
            "input": lambda draw: draw.leaf(torch.linspace(-9, 0, 500) + draw.noise(500) / 1000),
            "target": lambda draw: draw.leaf(torch.linspace(-9, 0, 500).exp()),
        },
        "every-magnitude": {
            "shape": (900,),
            "target": lambda draw: draw.leaf(torch.logspace(-37, 1, 900)),
            "reduction": "none",
        },
    },
)


def logits(draw, shape=(6, 37), other=None, gain=2, shift=0, **options):
    student, teacher = (draw.leaf(gain * draw.noise(*sizes) + shift) for sizes in (shape, other or shape))
    return {"student": student, "teacher": teacher, **options}


def _confident(classes, peak):
    """Each of the other classes weighs just under half an ulp of the first."""
    return lambda draw: draw.leaf(peak * (torch.arange(classes) == 0)[None])


_BANNED = torch.arange(1100) < 1050
_ALLOWED = torch.arange(6) <= torch.arange(19)[:, None] % 6
KL_DIV_LOGITS = cases(
    "kl_div_logits",
    logits,
    {
        **{f"classes-{n}": {"shape": (3, n)} for n in (*COUNTS, 32769)},
        **{f"rows-{n}": {"shape": (n, 16)} for n in (2047, 2049, 7001)},
        **{
            f"{r}-at-{t}": {"reduction": r, "temperature": t, "shape": (2, 3, 37)} for r in REDUCTIONS for t in (0.3, 4)
        },
        **{f"{list(a)}-with-{list(b)}": {"shape": a, "other": b, "reduction": "mean"} for a, b in _PAIRS},
        **{f"short-terms-{n}": {"shape": (37, n), "reduction": "none"} for n in (2, 5, 16, 17, 127, 128)},
        "banned-in-short-rows": {"shape": (19, 6), "teacher": lambda draw: draw.bias(_ALLOWED)},
        **{f"confident-{n}": {"student": _confident(n, 16.7), "teacher": _confident(n, 16.6)} for n in (32, 64, 128)},
        "long-terms": {"shape": (3, 2500), "reduction": "none"},
        "sharp": {"gain": 60},
        "far-from-zero": {"shift": 300},
        "far-from-zero-and-warm": {"shift": -300, "temperature": 3.0},
        "banned-by-the-teacher": {
            "shape": (3, 1100),
            "teacher": lambda draw: draw.bias(~_BANNED.expand(3, -1)),
        },
        "banned-by-both": {
            "student": lambda draw: draw.bias(~_BANNED.expand(3, -1)),
            "teacher": lambda draw: draw.bias(~_BANNED.expand(3, -1)),
        },
    },
)

CASES = [*ATTENTION, *DEFORMABLE_ATTENTION, *SOFTMAX_DROPOUT, *DROPOUT, *KL_DIV, *KL_DIV_LOGITS]
BY_NAME = {str(case): case for case in CASES}
# One or two for each function, with most of its inputs in play.
TYPICAL = [
    BY_NAME[name]
    for name in (
        "attention-everything",
        "attention-packed-everything",
        "deformable_attention-ragged",
        "softmax_dropout-everything",
        "dropout-p-0.1",
        "kl_div-batchmean",
        "kl_div_logits-none-at-4",
    )
]
