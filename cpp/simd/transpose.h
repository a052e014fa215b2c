// Transposes a square of vectors in registers. It moves bits, so lanes need not hold floats.
#pragma once

#include "simd/vector.h"

ORTOPS_BEGIN_KERNELS
namespace ortops::ORTOPS_ISA {

// Replaces each pair of rows that are `kApart` apart with `low` and `high` of them.
template <int64_t kApart, class Low, class High>
HWY_INLINE void exchange(Vec (&square)[kLanes], const Low& low, const High& high) {
  HWY_UNROLL(16)
  for (int64_t i = 0; i < kLanes; ++i) {
    if ((i & kApart) != 0) continue;
    const Vec first = square[i];
    square[i] = low(first, square[i + kApart]);
    square[i + kApart] = high(first, square[i + kApart]);
  }
}

// Squares of 4 x 4 first, then those as wholes: a shuffle that stays within 128 bits is the cheaper kind.
template <class Tag>
HWY_INLINE void transpose(Tag tag, Vec (&square)[kLanes]) {
  const auto lower = [](Vec a, Vec b) ORTOPS_INLINE { return hn::InterleaveLower(kF, a, b); };
  const auto upper = [](Vec a, Vec b) ORTOPS_INLINE { return hn::InterleaveUpper(kF, a, b); };
  exchange<2>(square, lower, upper);
  exchange<1>(square, lower, upper);
  if constexpr (hn::MaxLanes(Tag()) == 16) {
    exchange<4>(
        square, [&](Vec a, Vec b) ORTOPS_INLINE { return hn::InterleaveEvenBlocks(tag, a, b); },
        [&](Vec a, Vec b) ORTOPS_INLINE { return hn::InterleaveOddBlocks(tag, a, b); });
  }
  if constexpr (hn::MaxLanes(Tag()) >= 8) {
    exchange<kLanes / 2>(
        square, [&](Vec a, Vec b) ORTOPS_INLINE { return hn::ConcatLowerLower(tag, b, a); },
        [&](Vec a, Vec b) ORTOPS_INLINE { return hn::ConcatUpperUpper(tag, b, a); });
  }
}

// `fetch(i)` is row i of a square. Those from `height` on are zeros.
template <class Fetch>
HWY_INLINE void transpose_square(const Fetch& fetch, int64_t height, int64_t width, float* to, int64_t to_stride) {
  Vec square[kLanes];
  HWY_UNROLL(16)
  for (int64_t i = 0; i < kLanes; ++i) square[i] = i < height ? fetch(i) : zeros();
  transpose(kF, square);
  HWY_UNROLL(16)
  for (int64_t i = 0; i < kLanes; ++i) {
    if (i < width) store(square[i], to + i * to_stride);
  }
}

}  // namespace ortops::ORTOPS_ISA
ORTOPS_END_KERNELS
