// Elementary functions that are right at the edges that masks and zero probabilities reach. NaN stays NaN.
#pragma once

#include <numbers>

#include "simd/vector.h"

#include "hwy/contrib/math/math-inl.h"

ORTOPS_BEGIN_KERNELS
namespace ortops::ORTOPS_ISA {

// k16Bits is for weights that are then rounded to that many: its relative error is 1e-4.
enum class ExpAccuracy : uint8_t { kFloat32, k16Bits };

// exp(x) for a logit less its row's maximum: x from -inf to 88. The relative error is below (4 + 1.3 |x|) * 2^-24,
// so it is large only in terms that are too small to matter. exp(0) is 1, and below -87.4 the result is 0.
//
// Several vectors go through each step together: one alone is a chain of some 35 cycles, and the processor's
// scheduler holds too few chains to fill its pipes.
template <ExpAccuracy kAccuracy = ExpAccuracy::kFloat32, int kCount>
HWY_INLINE void exp_shifted(Vec (&x)[kCount]) {
  const auto each = [](const auto& step) ORTOPS_INLINE {
    HWY_UNROLL(8)
    for (int i = 0; i < kCount; ++i) step(i);
  };
  Vec fraction[kCount];
  Vec y[kCount];
  each([&](int i) ORTOPS_INLINE { x[i] = x[i] * splat(std::numbers::log2e_v<float>); });
#if HWY_TARGET == HWY_AVX3
  constexpr int kNearest = _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC;
  each([&](int i) ORTOPS_INLINE { fraction[i] = Vec{_mm512_reduce_ps(x[i].raw, kNearest)}; });  // 0 for -inf
#else
  // Adding this rounds to an integer and leaves it, with the exponent's bias, in the low bits.
  const Vec rounder = splat(0x1.8p23F + 127);
  each([&](int i) ORTOPS_INLINE { fraction[i] = x[i] - ((x[i] + rounder) - rounder); });
#endif
  // Minimax fit of 2^f for |f| <= 1/2.
  const auto horner = [&](float coefficient) ORTOPS_INLINE {
    each([&](int i) ORTOPS_INLINE { y[i] = hn::MulAdd(y[i], fraction[i], splat(coefficient)); });
  };
  // NOLINTBEGIN(modernize-use-std-numbers): the last is near ln 2, and rightly not it
  if constexpr (kAccuracy == ExpAccuracy::kFloat32) {
    each([&](int i) ORTOPS_INLINE { y[i] = splat(0.00132647273F); });
    horner(0.00967151299F);
    horner(0.0555073358F);
    horner(0.240222424F);
    horner(0.693147004F);
  } else {
    each([&](int i) ORTOPS_INLINE { y[i] = splat(0.0550089106F); });
    horner(0.242211178F);
    horner(0.693282962F);
  }
  // NOLINTEND(modernize-use-std-numbers)
  horner(1);
  each([&](int i) ORTOPS_INLINE {
#if HWY_TARGET == HWY_AVX3
    x[i] = Vec{_mm512_scalef_ps(y[i].raw, (x[i] - fraction[i]).raw)};
#else
    const Vec power_of_two = hn::BitCast(kF, hn::ShiftLeft<23>(hn::BitCast(kI, x[i] + rounder)));
    x[i] = hn::IfThenZeroElse(x[i] < splat(-126), y[i] * power_of_two);
#endif
  });
}

HWY_INLINE Vec exp_shifted(Vec x) {
  Vec one[1] = {x};
  exp_shifted(one);
  return one[0];
}

HWY_INLINE float exp_shifted(float x) { return hn::GetLane(exp_shifted(splat(x))); }

// Within 1 ulp, for any x.
HWY_INLINE Vec exp(Vec x) {
  return hn::IfThenElse(hn::IsNaN(x), x, hn::Exp(kF, hn::Min(hn::Max(x, splat(-104)), splat(104))));
}

// Within 2 ulp for x > 0, and NaN for x < 0. The caller deals with 0, which subnormals count as.
//
// x = 2^e (1 + f), with 1 + f within a factor of √2 of 1, gives e ln 2 + f + f² P(f). Highway's form has a division,
// and twice the instructions.
HWY_INLINE Vec log_of_nonzero(Vec x) {
  const auto bits = hn::BitCast(kI, x);
  const auto exponent = hn::ShiftRight<23>(bits - hn::BitCast(kI, splat(std::numbers::sqrt2_v<float> / 2)));
  const Vec f = hn::BitCast(kF, bits - hn::ShiftLeft<23>(exponent)) - splat(1);
  const Vec square = f * f;
  // A minimax fit, taken in pairs of terms to halve the chain.
  const auto pair = [&](float low, float high) ORTOPS_INLINE { return hn::MulAdd(f, splat(high), splat(low)); };
  Vec p = hn::MulAdd(pair(-0.143075258F, 0.0873484686F), square, pair(-0.16570507F, 0.149179742F));
  p = hn::MulAdd(p, square, pair(-0.250017554F, 0.199620724F));
  p = hn::MulAdd(p, square, pair(-0.499999911F, 0.333339512F));
  const Vec log = hn::MulAdd(hn::ConvertTo(kF, exponent), splat(std::numbers::ln2_v<float>), hn::MulAdd(p, square, f));
  return hn::IfThenElse(x < zeros(), hn::NaN(kF), hn::IfThenElse(x < splat(kInfinity), log, x));
}

// Within 4 ulp, for any x.
HWY_INLINE Vec tanh(Vec x) { return hn::IfThenElse(hn::IsNaN(x), x, hn::Tanh(kF, x)); }

// What to subtract before `exp_shifted`. A row with nothing visible must give zeros, not -inf - -inf.
HWY_INLINE Vec shift_for(Vec maximum) { return hn::IfThenZeroElse(maximum == splat(-kInfinity), maximum); }
HWY_INLINE float shift_for(float maximum) { return maximum == -kInfinity ? 0 : maximum; }

}  // namespace ortops::ORTOPS_ISA
ORTOPS_END_KERNELS
