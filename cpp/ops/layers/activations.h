// Activation functions, on several vectors at once so that their long chains overlap. NaN stays NaN.
#pragma once

#include <initializer_list>

#include "ops/layers/args.h"
#include "simd/math.h"

ORTOPS_BEGIN_KERNELS
namespace ortops::ORTOPS_ISA {

template <int kCount, class Step>
HWY_INLINE void each_of(const Step& step) {
  HWY_UNROLL(4)
  for (int i = 0; i < kCount; ++i) step(i);
}

// The coefficients start at the highest power.
template <int kCount, class... Rest>
HWY_INLINE void polynomial(const Vec (&x)[kCount], Vec (&y)[kCount], float first, Rest... rest) {
  each_of<kCount>([&](int i) ORTOPS_INLINE { y[i] = splat(first); });
  const auto horner = [&](float coefficient) ORTOPS_INLINE {
    each_of<kCount>([&](int i) ORTOPS_INLINE { y[i] = hn::MulAdd(y[i], x[i], splat(coefficient)); });
  };
  (horner(rest), ...);
}

// x P(x) is max(x, 0) - |x| P(-|x|), for the normal distribution P.
template <int kCount>
HWY_INLINE void gelu_from_tail(Vec (&x)[kCount], const Vec (&magnitude)[kCount], const Vec (&tail)[kCount]) {
  each_of<kCount>([&](int i) ORTOPS_INLINE { x[i] = hn::NegMulAdd(magnitude[i], tail[i], hn::Max(x[i], zeros())); });
}

// A minimax fit of the tail's logarithm, which falls for ever. The fit is within 2e-8 of the tail.
template <int kCount>
HWY_INLINE void gelu(Vec (&x)[kCount]) {
  Vec magnitude[kCount];
  Vec tail[kCount];
  each_of<kCount>([&](int i) ORTOPS_INLINE { magnitude[i] = hn::Abs(x[i]); });
  // NOLINTBEGIN(modernize-use-std-numbers): a coefficient lies near 1 / pi by chance
  polynomial(magnitude, tail, -1.61725802e-06F, 2.3372074e-05F, -0.000111743547F, -0.000133001479F, 0.00494010692F,
             -0.0364136083F, -0.318291972F, -0.797885909F, -std::numbers::ln2_v<float>);
  // NOLINTEND(modernize-use-std-numbers)
  exp_shifted(tail);
  gelu_from_tail(x, magnitude, tail);
}

// Within 6e-5 at half the cost, for the precisions whose own rounding is far coarser. It fits the tail's fourth root.
template <int kCount>
HWY_INLINE void rough_gelu(Vec (&x)[kCount]) {
  Vec magnitude[kCount];
  Vec to_end[kCount];
  Vec tail[kCount];
  each_of<kCount>([&](int i) ORTOPS_INLINE {
    magnitude[i] = hn::Abs(x[i]);
    to_end[i] = hn::Max(splat(4.75F) - magnitude[i], zeros());
  });
  polynomial(to_end, tail, 0.000500420212F, -0.00883646738F, 0.0475136441F, -0.0698797952F, 0.129206242F);
  each_of<kCount>([&](int i) ORTOPS_INLINE {
    tail[i] *= to_end[i];
    tail[i] *= tail[i];
    tail[i] *= tail[i];
  });
  gelu_from_tail(x, magnitude, tail);
}

// x / (1 + exp(-x (linear + cubic x²))): SiLU, and the two approximations of GELU.
template <int kCount>
HWY_INLINE void times_sigmoid(Vec (&x)[kCount], float linear, float cubic) {
  Vec exponent[kCount];
  each_of<kCount>([&](int i) ORTOPS_INLINE {
    const Vec slope = cubic == 0 ? splat(-linear) : hn::MulAdd(x[i] * x[i], splat(-cubic), splat(-linear));
    exponent[i] = hn::Min(x[i] * slope, splat(88));
  });
  exp_shifted(exponent);
  each_of<kCount>([&](int i) ORTOPS_INLINE { x[i] /= splat(1) + exponent[i]; });
}

// Calls `body(activate)`, where `activate` changes an array of vectors in place.
template <class Body>
HWY_INLINE void with_activation(Activation activation, bool may_be_rough, const Body& body) {
  const auto lanewise = [&](const auto& function) ORTOPS_INLINE {
    body([&](auto& vectors) ORTOPS_INLINE {
      for (Vec& x : vectors) x = function(x);
    });
  };
  switch (activation) {
    case Activation::kNone:
      return body([](auto& /*x*/) ORTOPS_INLINE {});
    case Activation::kRelu:
      return lanewise([](Vec x) ORTOPS_INLINE { return hn::IfThenZeroElse(x < zeros(), x); });
    case Activation::kGelu:
      if (may_be_rough) return body([](auto& x) ORTOPS_INLINE { rough_gelu(x); });
      return body([](auto& x) ORTOPS_INLINE { gelu(x); });
    case Activation::kTanhGelu:
      return body([](auto& x) ORTOPS_INLINE { times_sigmoid(x, 1.59576912F, 1.59576912F * 0.044715F); });
    case Activation::kSilu:
    case Activation::kQuickGelu:
      return body([slope = activation == Activation::kSilu ? 1 : 1.702F](auto& x)
                      ORTOPS_INLINE { times_sigmoid(x, slope, 0); });
    case Activation::kTanh:
      return lanewise([](Vec x) ORTOPS_INLINE { return tanh(x); });
  }
}

}  // namespace ortops::ORTOPS_ISA
ORTOPS_END_KERNELS
