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

// Keeps a step of several vectors before the next step. The compiler would finish one vector's chain first, and the
// processor's scheduler holds too few chains to fill its pipes.
HWY_INLINE Vec in_order(Vec x) {
#if HWY_TARGET == HWY_AVX3
  asm volatile("" : "+v"(x.raw));
#endif
  return x;
}

// A bent function, so that a row's mean is spread evenly too.
constexpr std::array<float, kRotated> rotation_signs(float magnitude) {
  std::array<float, kRotated> signs{};
  for (unsigned i = 0; i < kRotated; ++i) signs[i] = std::popcount(i & 7 & i >> 3) % 2 == 0 ? magnitude : -magnitude;
  return signs;
}

// Between lanes that are kDistance or more apart.
template <int kDistance, int kCount>
HWY_INLINE void butterflies(Vec (&x)[kCount]) {
  if constexpr (kDistance < kLanes) {
    static constexpr auto kSigns = [] {
      std::array<float, kLanes> signs{};
      for (int i = 0; i < kLanes; ++i) signs[i] = (i & kDistance) == 0 ? 1 : -1;
      return signs;
    }();
    HWY_UNROLL(16)
    for (Vec& vector : x) {
      Vec partners;
      if constexpr (kDistance == 1) partners = hn::Reverse2(kF, vector);
      if constexpr (kDistance == 2) partners = hn::Shuffle1032(vector);
      if constexpr (kDistance == 4) partners = hn::SwapAdjacentBlocks(vector);
      if constexpr (kDistance == 8) partners = hn::ConcatLowerUpper(kF, vector, vector);
      vector = in_order(hn::MulAdd(vector, load(kSigns.data()), partners));
    }
    butterflies<2 * kDistance>(x);
  }
}

// Of each block among the vectors.
template <int kCount>
HWY_INLINE void hadamard(Vec (&x)[kCount]) {
  butterflies<1>(x);
  HWY_UNROLL(4)
  for (int distance = 1; distance < kRotatedVectors; distance *= 2) {
    HWY_UNROLL(16)
    for (int i = 0; i < kCount; ++i) {
      if ((i & distance) != 0) continue;
      const Vec difference = x[i] - x[i + distance];
      x[i] = in_order(x[i] + x[i + distance]);
      x[i + distance] = in_order(difference);
    }
  }
}

}  // namespace ortops::ORTOPS_ISA
ORTOPS_END_KERNELS
