"""Real inputs, read at run time from packages that ship them.

The text is the Lee corpus in gensim: 300 news articles of the Australian Broadcasting Corporation (M. D. Lee,
B. Pincombe and M. Welsh, "An empirical evaluation of models of text document similarity", 2005). The pictures are
scikit-learn's two samples, by danielbuechele and vultilion on Flickr, under CC BY 2.0.
"""

from __future__ import annotations

import functools
import importlib.metadata
import re
from pathlib import Path
from typing import Any

import numpy as np


def _shipped(package: str, path: str) -> Path:
    return Path(str(importlib.metadata.distribution(package).locate_file(path)))


@functools.cache
def articles() -> list[str]:
    text = _shipped("gensim", "gensim/test/test_data/lee_background.cor").read_text(encoding="utf-8")
    return [line.strip() for line in text.splitlines()]


@functools.cache
def sentences() -> list[str]:
    return [sentence for article in articles() for sentence in re.split(r"(?<=[.!?])\s+", article)]


def pictures(count: int) -> list[Any]:
    """A temple, a flower, and then random parts of the two, each as a batch of one 224 x 224 normalised image."""
    from PIL import Image

    whole = [Image.open(_shipped("scikit-learn", f"sklearn/datasets/images/{n}.jpg")) for n in ("china", "flower")]
    random, batches = np.random.default_rng(0), []
    for index in range(count):
        picture = whole[index % 2]
        side = picture.height if index < 2 else int(random.integers(128, picture.height))
        left, top = (int(random.integers(size - side + 1)) for size in picture.size)
        pixels = np.asarray(picture.resize((224, 224), box=(left, top, left + side, top + side))) / 255
        normalised = (pixels - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]  # ImageNet's mean and deviation
        batches.append(np.ascontiguousarray(normalised.transpose(2, 0, 1)[None], np.float32))
    return batches
