// Dropout bits. Element e takes 16-bit lane e % 8 of Philox4x32-10 (Salmon et al., 2011) with the seed as key and
// (e / 8, offset) as counter, and is kept if that lane reaches the threshold. So one counter gives one byte of mask.
#pragma once

#include "core/dropout.h"
#include "simd/vector.h"

ORTOPS_BEGIN_KERNELS
namespace ortops::ORTOPS_ISA {

// Bytes `first` to `first + count - 1` of the mask.
void mask_bytes(const Dropout& dropout, uint64_t first, int64_t count, uint8_t* bytes);

// words[r] holds the bits of the 64 elements from firsts[r] on, for up to 64 rows.
void mask_words(const Dropout& dropout, const uint64_t* firsts, int64_t rows, uint64_t* words);

// to[i] = from[i] * scale if element `first + i` is kept, else 0. A `mask` replaces the drawn bits.
void apply_dropout(const Dropout& dropout, int64_t first, int64_t count, const float* from, float* to,
                   const uint8_t* mask = nullptr);

}  // namespace ortops::ORTOPS_ISA
ORTOPS_END_KERNELS
