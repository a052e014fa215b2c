"""Philox4x32-10 (Salmon et al., 2011) in numpy, and the dropout bits that are defined by it."""

import math

import numpy as np
import torch

_WORD = np.uint64(0xFFFFFFFF)
_SHIFT = np.uint64(32)


def philox(counter, key):
    """Four 32-bit words from four counter words and two key words, each a number or an array."""
    a, b, c, d = np.broadcast_arrays(*(np.asarray(word, np.uint64) for word in counter))
    for step in range(10):
        first_key = np.uint64((key[0] + step * 0x9E3779B9) % 2**32)
        second_key = np.uint64((key[1] + step * 0xBB67AE85) % 2**32)
        left, right = a * np.uint64(0xD2511F53), c * np.uint64(0xCD9E8D57)
        a, b, c, d = (right >> _SHIFT) ^ b ^ first_key, right & _WORD, (left >> _SHIFT) ^ d ^ second_key, left & _WORD
    return np.stack([a, b, c, d], -1).astype("<u4")


def _words(number):
    return number % 2**32, number % 2**64 // 2**32


def kept(shape, p, seed, offset=0, first=0):
    """Which elements dropout keeps, as a bool tensor whose first element has the index `first`."""
    count = math.prod(shape)
    blocks = np.arange(first // 8, (first + count + 7) // 8, dtype=np.uint64)
    lanes = philox((blocks & _WORD, blocks >> _SHIFT, *_words(offset)), _words(int(seed))).view("<u2").reshape(-1)
    threshold = round(float(np.float32(p)) * 65536)
    return torch.from_numpy(lanes[first % 8 :][:count].astype(np.int32) >= threshold).reshape(shape)


def packed(bits):
    return torch.from_numpy(np.packbits(bits.numpy().reshape(-1), bitorder="little"))
