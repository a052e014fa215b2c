#include "simd/softmax.h"

#include "simd/math.h"
#include "simd/rows.h"

ORTOPS_BEGIN_KERNELS
namespace ortops::ORTOPS_ISA {

void softmax(float* logits, int64_t outer, int64_t length, int64_t inner, HiddenLines hidden) {
  const Vec hidden_factor = hidden == HiddenLines::kZeros ? zeros() : hn::NaN(kF);
  for_each_line(outer, length, inner, [&](const auto& line) ORTOPS_INLINE {
    const Vec shift =
        shift_for(max_along(line, [&](int64_t i, auto lanes) ORTOPS_INLINE { return lanes.load(logits + i); }));
    const Vec sum = sum_along(line, [&](int64_t i, auto lanes) ORTOPS_INLINE {
      const Vec weight = exp_shifted(lanes.load(logits + i) - shift);
      lanes.store(weight, logits + i);
      return weight;
    });
    const Vec factor = hn::IfThenElse(sum == zeros(), hidden_factor, splat(1) / sum);
    for_each_step(
        line, [&](int64_t i, auto lanes) ORTOPS_INLINE { lanes.store(lanes.load(logits + i) * factor, logits + i); });
  });
}

void softmax_grad(const float* probabilities, float* grad, int64_t outer, int64_t length, int64_t inner) {
  for_each_line(outer, length, inner, [&](const auto& line) ORTOPS_INLINE {
    Vec mass = zeros();
    const Vec dot = sum_along(line, [&](int64_t i, auto lanes) ORTOPS_INLINE {
      mass = mass + lanes.load(probabilities + i);
      return lanes.load(probabilities + i) * lanes.load(grad + i);
    });
    const Mask is_hidden = line.sum_across_lanes(mass) == zeros();
    for_each_step(line, [&](int64_t i, auto lanes) ORTOPS_INLINE {
      lanes.store(hn::IfThenZeroElse(is_hidden, lanes.load(probabilities + i) * (lanes.load(grad + i) - dot)),
                  grad + i);
    });
  });
}

}  // namespace ortops::ORTOPS_ISA
ORTOPS_END_KERNELS
