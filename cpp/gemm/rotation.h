// The rotation that spreads outliers before a row is quantized: signs, then a Hadamard transform of 64 channels.
#pragma once

#include <array>
#include <bit>

#include "simd/vector.h"

ORTOPS_BEGIN_KERNELS
namespace ortops::ORTOPS_ISA {

inline constexpr int64_t kRotated = 64;
inline constexpr int kRotatedVectors = kRotated / kLanes;
// What `hadamard` multiplies lengths by.
inline constexpr float kHadamardGain = 8;

// A bent function, so that a row's mean is spread evenly too.
constexpr std::array<float, kRotated> rotation_signs(float magnitude) {
  std::array<float, kRotated> signs{};
  for (unsigned i = 0; i < kRotated; ++i) signs[i] = std::popcount(i & 7 & i >> 3) % 2 == 0 ? magnitude : -magnitude;
  return signs;
}

// Between lanes that are kDistance apart.
template <int kDistance>
HWY_INLINE Vec butterflies(Vec x) {
  if constexpr (kDistance >= kLanes) {
    return x;
  } else {
    static constexpr auto kSigns = [] {
      std::array<float, kLanes> signs{};
      for (int i = 0; i < kLanes; ++i) signs[i] = (i & kDistance) == 0 ? 1 : -1;
      return signs;
    }();
    Vec partners;
    if constexpr (kDistance == 1) partners = hn::Reverse2(kF, x);
    if constexpr (kDistance == 2) partners = hn::Shuffle1032(x);
    if constexpr (kDistance == 4) partners = hn::SwapAdjacentBlocks(x);
    if constexpr (kDistance == 8) partners = hn::ConcatLowerUpper(kF, x, x);
    return butterflies<2 * kDistance>(hn::MulAdd(x, load(kSigns.data()), partners));
  }
}

HWY_INLINE void hadamard(Vec (&x)[kRotatedVectors]) {
  HWY_UNROLL(16)
  for (Vec& vector : x) vector = butterflies<1>(vector);
  HWY_UNROLL(4)
  for (int distance = 1; distance < kRotatedVectors; distance *= 2) {
    HWY_UNROLL(16)
    for (int i = 0; i < kRotatedVectors; ++i) {
      if ((i & distance) != 0) continue;
      const Vec difference = x[i] - x[i + distance];
      x[i] += x[i + distance];
      x[i + distance] = difference;
    }
  }
}

}  // namespace ortops::ORTOPS_ISA
ORTOPS_END_KERNELS
