// Turns a segment of a row into each `Encoding`.
#pragma once

#include <algorithm>

#include "gemm/rotation.h"
#include "gemm/tile.h"
#include "simd/bfloat16.h"
#include "simd/rows.h"

ORTOPS_BEGIN_KERNELS
namespace ortops::ORTOPS_ISA {

inline constexpr hn::Repartition<int16_t, FloatTag> kShorts;
inline constexpr hn::Repartition<int8_t, FloatTag> kBytes;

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

// Four vectors of floats from -127 to 127 times `1 / factor`, as one of bytes.
HWY_INLINE auto quantize(const float* from, Vec factor) {
  const auto rounded = [&](int i) ORTOPS_INLINE {
#if HWY_TARGET == HWY_AVX3
    return hn::Vec<decltype(kI)>{_mm512_cvtps_epi32((load(from + i * kLanes) * factor).raw)};
#else
    const Vec rounder = splat(0x1.8p23F);  // leaves the nearest integer in the low bits
    return hn::BitCast(kI, load(from + i * kLanes) * factor + rounder) - hn::BitCast(kI, rounder);
#endif
  };
#if HWY_ARCH_X86
  // x86 packs within 128-bit blocks. One permutation at the end puts that right.
  static constexpr auto kOrder = [] {
    std::array<int32_t, kLanes> order{};
    for (int i = 0; i < kLanes; ++i) order[i] = static_cast<int32_t>(i % (kLanes / 4) * 4 + i / (kLanes / 4));
    return order;
  }();
  const auto packed = hn::ReorderDemote2To(kBytes, hn::ReorderDemote2To(kShorts, rounded(0), rounded(1)),
                                           hn::ReorderDemote2To(kShorts, rounded(2), rounded(3)));
  if constexpr (kLanes == 4) return packed;
  return hn::BitCast(kBytes, hn::TableLookupLanes(hn::BitCast(kI, packed), hn::SetTableIndices(kI, kOrder.data())));
#else
  return hn::OrderedDemote2To(kBytes, hn::OrderedDemote2To(kShorts, rounded(0), rounded(1)),
                              hn::OrderedDemote2To(kShorts, rounded(2), rounded(3)));
#endif
}

#if HWY_TARGET == HWY_AVX3
// Stores the words that go with 16 lines. Those with a large pair leave their odd bytes to `excess`.
class SmallPairs {
 public:
  explicit SmallPairs(std::byte* row) : row_(row), excess_(*reinterpret_cast<Excess*>(row + kSegmentBytes)) {}

  HWY_INLINE void add(__m512i bytes, int64_t first_line) {
    const __m512i pairs = _mm512_maddubs_epi16(_mm512_set1_epi8(1), bytes);
    const __m512i beyond = _mm512_subs_epu16(_mm512_abs_epi16(pairs), _mm512_set1_epi16(128));
    const __mmask16 is_large = _mm512_test_epi32_mask(beyond, beyond);
    const __m512i odd = _mm512_maskz_and_epi32(is_large, bytes, _mm512_set1_epi16(~0xFF));
    _mm512_store_si512(row_ + first_line * kWordBytes, _mm512_xor_si512(bytes, odd));
    const __m512i lines = _mm512_maskz_compress_epi32(is_large, hn::Iota(kI, first_line).raw);
    _mm_storeu_si128(reinterpret_cast<__m128i*>(&excess_.lines[count_]), _mm512_maskz_cvtepi32_epi8(0xFFFF, lines));
    _mm512_storeu_si512(&excess_.words[count_], _mm512_maskz_compress_epi32(is_large, odd));
    count_ += __builtin_popcount(is_large);
    sums_ = _mm512_add_epi16(sums_, pairs);
  }

  HWY_INLINE void close() {
    excess_.count = count_;
    excess_.offset = hn::ReduceSum(kI, hn::Vec<decltype(kI)>{_mm512_madd_epi16(sums_, _mm512_set1_epi16(-128))});
  }

 private:
  std::byte* row_;
  Excess& excess_;
  int32_t count_ = 0;
  __m512i sums_{};
};
#endif

HWY_INLINE void quantize_row(const float* rotated, int64_t count, Vec factor, Encoding encoding, std::byte* to) {
#if HWY_TARGET == HWY_AVX3
  if (encoding == Encoding::kSmallPairs) {
    SmallPairs pairs(to);
    for (int64_t i = 0; i < count; i += kRotated) pairs.add(quantize(rotated + i, factor).raw, i / kWordBytes);
    pairs.close();
    return;
  }
#endif
  const auto flipped = hn::Set(kBytes, encoding == Encoding::kUint8 ? INT8_MIN : 0);
  for (int64_t i = 0; i < round_up(count, kRotated); i += kWordBytes * kLanes) {
    const auto bytes = quantize(rotated + i, factor);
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
  constexpr float kSmallest = 0x1p-118F;  // its reciprocal, times kLevels, is finite
  constexpr int kTogether = kRotatedVectors < 8 ? 2 : 1;
  HWY_ALIGN_MAX float rotated[kRowsAtOnce * kSegmentBytes];
  HWY_ALIGN_MAX float peaks[kLanes * kLanes];
  for (int64_t r = 0; r < from.rows; r += kTogether) {
    with_constant<kTogether>(from.rows - r, [&](auto rows) ORTOPS_INLINE {
      rotate<rows()>(from.values + r * from.stride, from.stride, from.count, rotated + r * kSegmentBytes,
                     peaks + r * kLanes);
    });
  }
  const Vec largest = LargerBits()(reduce_each<LargerBits>(peaks, from.rows), splat(kSmallest));
  const Vec scale = hn::IfThenElse(largest < splat(kInfinity), largest * splat(kHadamardGain / kLevels), hn::NaN(kF));
  Part{static_cast<size_t>(from.rows)}.store(scale, scales);
  HWY_ALIGN_MAX float factors[kLanes];
  store(splat(kLevels) / largest, factors);
  for (int64_t r = 0; r < from.rows; ++r)
    quantize_row(rotated + r * kSegmentBytes, from.count, splat(factors[r]), encoding, to + r * row_bytes(encoding));
}

}  // namespace ortops::ORTOPS_ISA
ORTOPS_END_KERNELS
