// Rotary positions.
#include <algorithm>

#include "ops/layers/args.h"
#include "simd/vector.h"

ORTOPS_BEGIN_KERNELS
namespace ortops::ORTOPS_ISA {
namespace {

// Channel i pairs with i + turned / 2.
HWY_INLINE void turn_halves(const RotaryArgs& args, const float* from, const float* cos, const float* sin, float* to) {
  const int64_t half = args.turned / 2;
  const int64_t second = args.half_tables ? 0 : half;
  for_each_vector(half, [&](int64_t i, auto lanes) ORTOPS_INLINE {
    const Vec low = lanes.load(from + i);
    const Vec high = lanes.load(from + half + i);
    lanes.store(hn::NegMulAdd(high, lanes.load(sin + i), low * lanes.load(cos + i)), to + i);
    lanes.store(hn::MulAdd(low, lanes.load(sin + second + i), high * lanes.load(cos + second + i)), to + half + i);
  });
}

HWY_INLINE void turn_neighbours(const RotaryArgs& args, const float* from, const float* cos, const float* sin,
                                float* to) {
  for_each_vector(args.turned, [&](int64_t i, auto lanes) ORTOPS_INLINE {
    const auto entries = [&](const float* table) ORTOPS_INLINE {
      if (!args.half_tables) return lanes.load(table + i);
      const Vec once = Part{static_cast<size_t>(std::min(kLanes, args.turned - i) / 2)}.load(table + i / 2);
      return hn::InterleaveWholeLower(kF, once, once);
    };
    const Vec x = lanes.load(from + i);
    const Vec partners = hn::Reverse2(kF, x);
    lanes.store(hn::MulAdd(hn::OddEven(partners, hn::Neg(partners)), entries(sin), x * entries(cos)), to + i);
  });
}

}  // namespace

void rotary(const RotaryArgs& args, Threads& threads) {
  const Dims& shape = args.shape;
  const int64_t inner = shape[2];
  const int64_t width = shape[3];
  const int64_t elements = element_count(shape);
  if (elements == 0) return;
  threads.for_each(shape[0] * shape[1], static_cast<double>(elements), [&](int64_t task) HWY_ATTR {
    int64_t entry = task / shape[1] * args.table_strides[0] + task % shape[1] * args.table_strides[1];
    for (int64_t row = task * inner; row < (task + 1) * inner; ++row, entry += args.table_strides[2]) {
      const float* from = args.input + row * width;
      float* to = args.output + row * width;
      if (args.interleaved) {
        turn_neighbours(args, from, args.cos + entry, args.sin + entry, to);
      } else {
        turn_halves(args, from, args.cos + entry, args.sin + entry, to);
      }
      std::copy(from + args.turned, from + width, to + args.turned);
    }
  });
}

}  // namespace ortops::ORTOPS_ISA
ORTOPS_END_KERNELS
