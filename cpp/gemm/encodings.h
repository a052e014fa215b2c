// Turns a segment of a row into each `Encoding`.
#pragma once

#include <algorithm>

#include "gemm/quads.h"
#include "gemm/rotation.h"
#include "gemm/tile.h"
#include "gemm/to_bytes.h"
#include "simd/bfloat16.h"
#include "simd/rows.h"

ORTOPS_BEGIN_KERNELS
namespace ortops::ORTOPS_ISA {

// The same segment of some rows.
struct Segments {
  const float* values;
  int64_t stride;
  int64_t rows;
  int64_t count;
};

// Lanes from `end` on are zeros.
HWY_INLINE Vec load_before(const float* values, int64_t index, int64_t end) {
  return index < end ? Part{static_cast<size_t>(end - index)}.load(values + index) : zeros();
}

// An infinity becomes NaN, which a register tile for float32 rows would see to by itself, but no other.
HWY_INLINE Vec without_infinity(Vec x) { return hn::MulAdd(x, zeros(), x); }

// Zeros follow, up to a whole vector.
HWY_INLINE void encode_float32(const float* values, int64_t count, float* to) {
  for_each_vector(
      count, [&](int64_t i, auto lanes) ORTOPS_INLINE { store(without_infinity(lanes.load(values + i)), to + i); });
}

#if HWY_TARGET == HWY_AVX3
// Zeros follow, up to a whole vector, which is the most that a tile pads.
HWY_INLINE void encode_bfloat16(const float* values, int64_t count, float* to) {
  const auto step = [&](int64_t i, Vec first, Vec second) ORTOPS_INLINE {
    store(end_to_end(without_infinity(first), without_infinity(second)), to + i / 2);
  };
  int64_t i = 0;
  for (; i + 2 * kLanes <= count; i += 2 * kLanes) step(i, load(values + i), load(values + i + kLanes));
  if (i < count) step(i, load_before(values, i, count), load_before(values, i + kLanes, count));
}
#endif

HWY_INLINE void encode_floats(const Segments& from, [[maybe_unused]] Encoding encoding, std::byte* to) {
  for (int64_t r = 0; r < from.rows; ++r) {
    auto* row = reinterpret_cast<float*>(to + r * kSegmentBytes);
#if HWY_TARGET == HWY_AVX3
    if (encoding == Encoding::kBfloat16) {
      encode_bfloat16(from.values + r * from.stride, from.count, row);
      continue;
    }
#endif
    encode_float32(from.values + r * from.stride, from.count, row);
  }
}

// Rotates a segment of kRows rows into rows that are kSegmentBytes apart, shrunk so that nothing finite overflows.
// Each gets a vector of `peaks`, which holds its largest magnitude or something not finite.
template <int kRows>
HWY_INLINE void rotate(const float* values, int64_t stride, int64_t count, float* rotated, float* peaks) {
  static constexpr auto kSigns = rotation_signs(1 / (kHadamardGain * kHadamardGain));
  constexpr int kCount = kRows * kRotatedVectors;
  // Later rows follow in memory, and the processor's own prefetching stops at each page.
  constexpr int64_t kPage = 4096;
  const int64_t ahead = std::max(kPage, kRowsAtOnce * stride * kWordBytes);
  Vec largest[kRows];
  for (Vec& peak : largest) peak = zeros();
  const auto rotate_blocks = [&](int64_t first, bool is_whole) ORTOPS_INLINE {
    Vec x[kCount];
    HWY_UNROLL(16)
    for (int i = 0; i < kCount; ++i) {
      const int64_t place = i % kRotatedVectors * kLanes;
      const float* block = values + i / kRotatedVectors * stride + first;
      if (place * kWordBytes % kCacheLine == 0)
        prefetch_line(reinterpret_cast<uintptr_t>(block) + place * kWordBytes + ahead);
      x[i] =
          in_order((is_whole ? load(block + place) : load_before(block, place, count - first)) * load(&kSigns[place]));
    }
    hadamard(x);
    HWY_UNROLL(16)
    for (int i = 0; i < kCount; ++i) {
      const int row = i / kRotatedVectors;
      store(x[i], rotated + row * kSegmentBytes + first + i % kRotatedVectors * kLanes);
      largest[row] = LargerBits()(largest[row], hn::Abs(x[i]));
    }
  };
  int64_t first = 0;
  for (; first + kRotated <= count; first += kRotated) rotate_blocks(first, true);
  if (first < count) rotate_blocks(first, false);
  for (int row = 0; row < kRows; ++row) store(largest[row], peaks + row * kLanes);
}

HWY_INLINE void quantize_row(const float* rotated, int64_t count, Vec factor, Encoding encoding, std::byte* to) {
#if HWY_TARGET == HWY_AVX2 || HWY_TARGET == HWY_AVX3
  if (encoding == Encoding::kQuads) {
    QuadEncoder quads(factor, *reinterpret_cast<QuadRow*>(to));
    for (int64_t i = 0; i < round_up(count, kRotated); i += kWordBytes * kLanes) quads.add(rotated, i);
    quads.close();
    return;
  }
#endif
  const auto flipped = hn::Set(kBytes, encoding == Encoding::kUint8 ? INT8_MIN : 0);
  for (int64_t i = 0; i < round_up(count, kRotated); i += kWordBytes * kLanes) {
    const auto scaled = [&](int vector) ORTOPS_INLINE { return load(rotated + i + vector * kLanes) * factor; };
    const auto bytes = to_bytes({scaled(0), scaled(1), scaled(2), scaled(3)});
    if (encoding == Encoding::kInt16) {
      const auto pairs = hn::BitCast(kShorts, bytes);
      hn::Store(hn::ShiftRight<8>(hn::ShiftLeft<8>(pairs)), kShorts, reinterpret_cast<int16_t*>(to + i));
      hn::Store(hn::ShiftRight<8>(pairs), kShorts, reinterpret_cast<int16_t*>(to + kSegmentBytes + i));
    } else {
      hn::Store(hn::Xor(bytes, flipped), kBytes, reinterpret_cast<int8_t*>(to + i));
    }
  }
}

// Of at most kRowsAtOnce rows, whose scales are then found together.
inline void encode_integers(const Segments& from, Encoding encoding, std::byte* to, float* scales) {
  constexpr float kLevels = 127;
  const float units = encoding == Encoding::kQuads ? kLevels * QuadRow::kReach : kLevels;
  const float smallest = units * 0x1p-125F;  // so that a factor is finite, and a scale is normal
  constexpr int kTogether = kRotatedVectors < 8 ? 2 : 1;
  HWY_ALIGN_MAX float rotated[kRowsAtOnce * kSegmentBytes];
  HWY_ALIGN_MAX float peaks[kLanes * kLanes];
  for (int64_t r = 0; r < from.rows; r += kTogether) {
    with_constant<kTogether>(from.rows - r, [&](auto rows) ORTOPS_INLINE {
      rotate<rows()>(from.values + r * from.stride, from.stride, from.count, rotated + r * kSegmentBytes,
                     peaks + r * kLanes);
    });
  }
  const Vec largest = LargerBits()(reduce_each<LargerBits>(peaks, from.rows), splat(smallest));
  const Vec scale = hn::IfThenElse(largest < splat(kInfinity), largest * splat(kHadamardGain / units), hn::NaN(kF));
  Part{static_cast<size_t>(from.rows)}.store(scale, scales);
  HWY_ALIGN_MAX float factors[kLanes];
  store(splat(kLevels) / largest, factors);
  for (int64_t r = 0; r < from.rows; ++r)
    quantize_row(rotated + r * kSegmentBytes, from.count, splat(factors[r]), encoding, to + r * row_bytes(encoding));
}

}  // namespace ortops::ORTOPS_ISA
ORTOPS_END_KERNELS
