// Turns a segment of a row into each `Encoding`.
#pragma once

#include <algorithm>
#include <bit>

#include "gemm/rotation.h"
#include "gemm/tile.h"

ORTOPS_BEGIN_KERNELS
namespace ortops::ORTOPS_ISA {

inline constexpr hn::Repartition<int16_t, FloatTag> kShorts;
inline constexpr hn::Repartition<int8_t, FloatTag> kBytes;

// Zeros follow, up to `padded` and to a whole vector. An infinity becomes NaN, which a register tile for float32 rows
// would see to by itself, but no other.
template <class T>
void encode_floats(const float* values, int64_t count, int64_t padded, T* to) {
  for_each_vector(count, [&](int64_t i, auto lanes) ORTOPS_INLINE {
    const Vec x = lanes.load(values + i);
    Whole::store(hn::MulAdd(x, zeros(), x), to + i);
  });
  for (int64_t i = round_up(count, kLanes); i < padded; i += kLanes) Whole::store(zeros(), to + i);
}

// Rotates a segment, shrunk so that no finite row overflows. Returns its largest magnitude, or something not finite.
HWY_INLINE float rotate(const float* values, int64_t count, float* rotated) {
  static constexpr auto kSigns = rotation_signs(1 / (kHadamardGain * kHadamardGain));
  auto largest = hn::Zero(kI);  // as integers, NaNs are largest
  const auto rotate_block = [&](const float* from, float* to) ORTOPS_INLINE {
    Vec x[kRotatedVectors];
    HWY_UNROLL(16)
    for (int i = 0; i < kRotatedVectors; ++i) x[i] = load(from + i * kLanes) * load(&kSigns[i * kLanes]);
    hadamard(x);
    HWY_UNROLL(16)
    for (int i = 0; i < kRotatedVectors; ++i) {
      store(x[i], to + i * kLanes);
      largest = hn::Max(largest, hn::BitCast(kI, hn::Abs(x[i])));
    }
  };
  int64_t first = 0;
  for (; first + kRotated <= count; first += kRotated) {
    // Later rows follow in memory, and the processor's own prefetching stops at each page.
    constexpr int64_t kPage = 4096;
    for (size_t byte = 0; byte < kRotated * sizeof(float); byte += kCacheLine)
      prefetch_line(reinterpret_cast<uintptr_t>(values + first) + kPage + byte);
    rotate_block(values + first, rotated + first);
  }
  if (first < count) {
    std::fill(std::copy(values + first, values + count, rotated + first), rotated + first + kRotated, 0.0F);
    rotate_block(rotated + first, rotated + first);
  }
  return std::bit_cast<float>(hn::ReduceMax(kI, largest));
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

// Returns the scale.
inline float encode_integers(const float* values, int64_t count, Encoding encoding, std::byte* to) {
  constexpr float kLevels = 127;
  constexpr float kSmallest = 0x1p-118F;  // its reciprocal, times kLevels, is finite
  HWY_ALIGN_MAX float rotated[kSegmentBytes];
  const float largest = std::max(rotate(values, count, rotated), kSmallest);
  const Vec factor = splat(kLevels / largest);
  const float scale =
      largest < kInfinity ? largest * (kHadamardGain / kLevels) : std::numeric_limits<float>::quiet_NaN();
#if HWY_TARGET == HWY_AVX3
  if (encoding == Encoding::kSmallPairs) {
    SmallPairs pairs(to);
    for (int64_t i = 0; i < count; i += kRotated) pairs.add(quantize(rotated + i, factor).raw, i / kWordBytes);
    pairs.close();
    return scale;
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
  return scale;
}

}  // namespace ortops::ORTOPS_ISA
ORTOPS_END_KERNELS
