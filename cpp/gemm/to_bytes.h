// Rounding to 8 bits.
#pragma once

#include <array>

#include "simd/vector.h"

ORTOPS_BEGIN_KERNELS
namespace ortops::ORTOPS_ISA {

inline constexpr hn::Repartition<int16_t, FloatTag> kShorts;
inline constexpr hn::Repartition<int8_t, FloatTag> kBytes;

// Rounds four vectors of floats from -127 to 127, into one of bytes.
HWY_INLINE auto to_bytes(const Vec (&x)[4]) {
  const auto rounded = [&](int i) ORTOPS_INLINE {
#if HWY_TARGET == HWY_AVX3
    return hn::Vec<decltype(kI)>{_mm512_cvtps_epi32(x[i].raw)};
#elif HWY_TARGET == HWY_AVX2
    return hn::Vec<decltype(kI)>{_mm256_cvtps_epi32(x[i].raw)};
#else
    const Vec rounder = splat(0x1.8p23F);  // leaves the nearest integer in the low bits
    return hn::BitCast(kI, x[i] + rounder) - hn::BitCast(kI, rounder);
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

}  // namespace ortops::ORTOPS_ISA
ORTOPS_END_KERNELS
