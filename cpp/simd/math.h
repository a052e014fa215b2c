// Elementary functions that are right at the edges that masks and zero probabilities reach. NaN stays NaN.
#pragma once

#include "simd/vector.h"

#include "hwy/contrib/math/math-inl.h"

ORTOPS_BEGIN_KERNELS
namespace ortops::ORTOPS_ISA {

// exp(x) for a logit less its row's maximum: x from -inf to 88. The relative error is below (4 + 1.3 |x|) * 2^-24,
// so it is large only in terms that are too small to matter. exp(0) is 1, and below -87.4 the result is 0.
HWY_INLINE Vec exp_shifted(Vec x) {
  const Vec power = x * splat(1.44269504F);
#if HWY_TARGET == HWY_AVX3
  const Vec fraction{_mm512_reduce_ps(power.raw, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC)};  // 0 for -inf
#else
  // Adding this rounds to an integer and leaves it, with the exponent's bias, in the low bits.
  const Vec rounder = splat(0x1.8p23F + 127);
  const Vec rounded = power + rounder;
  const Vec fraction = power - (rounded - rounder);
#endif
  // Minimax fit of 2^f for |f| <= 1/2.
  Vec y = hn::MulAdd(splat(0.00132647273F), fraction, splat(0.00967151299F));
  y = hn::MulAdd(y, fraction, splat(0.0555073358F));
  y = hn::MulAdd(y, fraction, splat(0.240222424F));
  y = hn::MulAdd(y, fraction, splat(0.693147004F));
  y = hn::MulAdd(y, fraction, splat(1));
#if HWY_TARGET == HWY_AVX3
  return Vec{_mm512_scalef_ps(y.raw, (power - fraction).raw)};
#else
  return hn::IfThenZeroElse(power < splat(-126), y * hn::BitCast(kF, hn::ShiftLeft<23>(hn::BitCast(kI, rounded))));
#endif
}

HWY_INLINE float exp_shifted(float x) { return hn::GetLane(exp_shifted(splat(x))); }

// Within 1 ulp, for any x.
HWY_INLINE Vec exp(Vec x) {
  return hn::IfThenElse(hn::IsNaN(x), x, hn::Exp(kF, hn::Min(hn::Max(x, splat(-104)), splat(104))));
}

// Within 4 ulp for x > 0, and NaN for x < 0. The caller deals with 0.
HWY_INLINE Vec log_of_nonzero(Vec x) {
  const Vec regular = hn::IfThenElse(x < splat(kInfinity), hn::Log(kF, x), x);
  return hn::IfThenElse(x < zeros(), hn::NaN(kF), regular);
}

// Within 4 ulp, for any x.
HWY_INLINE Vec tanh(Vec x) { return hn::IfThenElse(hn::IsNaN(x), x, hn::Tanh(kF, x)); }

// What to subtract before `exp_shifted`. A row with nothing visible must give zeros, not -inf - -inf.
HWY_INLINE Vec shift_for(Vec maximum) { return hn::IfThenZeroElse(maximum == splat(-kInfinity), maximum); }
HWY_INLINE float shift_for(float maximum) { return maximum == -kInfinity ? 0 : maximum; }

}  // namespace ortops::ORTOPS_ISA
ORTOPS_END_KERNELS
