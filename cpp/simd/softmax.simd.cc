#include "simd/softmax.h"

#include <algorithm>

#include "simd/math.h"
#include "simd/rows.h"

ORTOPS_BEGIN_KERNELS
namespace ortops::ORTOPS_ISA {
namespace {

// Calls `body(each)` for groups of lines, where `each(stage)` calls `stage(line, slot)` for every line of the group.
// A short line is one long chain of dependent steps, so a group goes through each stage together, and they overlap.
constexpr int64_t kGroup = 8;

template <class Body>
HWY_INLINE void for_each_group(int64_t outer, int64_t length, int64_t inner, const Body& body) {
  const auto in_groups = [&](const auto& line_at) ORTOPS_INLINE {
    for (int64_t first = 0; first < outer; first += kGroup) {
      body([&](const auto& stage) ORTOPS_INLINE {
        for (int64_t slot = 0; slot < std::min(kGroup, outer - first); ++slot) {
          stage(line_at((first + slot) * length * inner), slot);
        }
      });
    }
  };
  if (inner == 1) {
    in_groups([&](int64_t first) ORTOPS_INLINE { return Row{first, length}; });
  } else if (inner <= kLanes / 2) {
    const Interleaved line(length, inner);
    in_groups([&](int64_t first) ORTOPS_INLINE { return line.from(first); });
  } else {
    for (int64_t first = 0; first < outer * length * inner; first += length * inner) {
      for_each_vector(inner, [&]<class Lanes>(int64_t i, Lanes lanes) ORTOPS_INLINE {
        body([&](const auto& stage) ORTOPS_INLINE { stage(Columns<Lanes>{first + i, length, inner, lanes}, 0); });
      });
    }
  }
}

}  // namespace

// No stage writes the array that it reads: a load that overlaps a partial store has to wait for it.
void softmax(float* logits, float* spare, int64_t outer, int64_t length, int64_t inner, HiddenLines hidden) {
  const Vec hidden_factor = hidden == HiddenLines::kZeros ? zeros() : hn::NaN(kF);
  for_each_group(outer, length, inner, [=](const auto& each) ORTOPS_INLINE {
    Vec shifts[kGroup];
    Vec factors[kGroup];
    each([&](const auto& line, int64_t slot) ORTOPS_INLINE {
      shifts[slot] =
          shift_for(max_along(line, [&](int64_t i, auto lanes) ORTOPS_INLINE { return lanes.load(logits + i); }));
    });
    each([&](const auto& line, int64_t slot) ORTOPS_INLINE {
      const Vec shift = shifts[slot];
      const Vec sum = sum_along(line, [&](int64_t i, auto lanes) ORTOPS_INLINE {
        const Vec weight = exp_shifted(lanes.load(logits + i) - shift);
        lanes.store(weight, spare + i);
        return weight;
      });
      factors[slot] = hn::IfThenElse(sum == zeros(), hidden_factor, splat(1) / sum);
    });
    each([&](const auto& line, int64_t slot) ORTOPS_INLINE {
      const Vec factor = factors[slot];
      for_each_step(
          line, [&](int64_t i, auto lanes) ORTOPS_INLINE { lanes.store(lanes.load(spare + i) * factor, logits + i); });
    });
  });
}

void softmax_grad(const float* probabilities, const float* grad, float* result, int64_t outer, int64_t length,
                  int64_t inner) {
  for_each_group(outer, length, inner, [=](const auto& each) ORTOPS_INLINE {
    Vec dots[kGroup];
    Vec masses[kGroup];
    each([&](const auto& line, int64_t slot) ORTOPS_INLINE {
      Vec mass = zeros();
      dots[slot] = sum_along(line, [&](int64_t i, auto lanes) ORTOPS_INLINE {
        mass = mass + lanes.load(probabilities + i);
        return lanes.load(probabilities + i) * lanes.load(grad + i);
      });
      masses[slot] = line.across_lanes(mass, Plus());
    });
    each([&](const auto& line, int64_t slot) ORTOPS_INLINE {
      const Vec dot = dots[slot];
      const Mask is_hidden = masses[slot] == zeros();
      for_each_step(line, [&](int64_t i, auto lanes) ORTOPS_INLINE {
        lanes.store(hn::IfThenZeroElse(is_hidden, lanes.load(probabilities + i) * (lanes.load(grad + i) - dot)),
                    result + i);
      });
    });
  });
}

}  // namespace ortops::ORTOPS_ISA
ORTOPS_END_KERNELS
