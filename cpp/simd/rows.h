// Reductions along one axis of a float32 block. A `Row` has the axis along the lanes; `Columns` has one line per lane.
// Code written against `each` and the two `across_lanes` functions serves both.
#pragma once

#include <algorithm>

#include "simd/vector.h"

ORTOPS_BEGIN_KERNELS
namespace ortops::ORTOPS_ISA {

struct Row {
  int64_t first;
  int64_t length;

  [[nodiscard]] int64_t steps() const { return ceil_div(length, kLanes); }
  // Calls `body(index, lanes)` for the steps from `begin` up to `end`.
  template <class Body>
  HWY_INLINE void each(int64_t begin, int64_t end, const Body& body) const {
    const int64_t from = first + begin * kLanes;
    for_each_vector(std::min(length, end * kLanes) - begin * kLanes,
                    [&](int64_t i, auto lanes) ORTOPS_INLINE { body(from + i, lanes); });
  }
  static HWY_INLINE Vec sum_across_lanes(Vec sums) { return hn::SumOfLanes(kF, sums); }
  static HWY_INLINE Vec max_across_lanes(Vec maxima) { return hn::MaxOfLanes(kF, maxima); }
};

template <class Lanes>
struct Columns {
  int64_t first;
  int64_t length;
  int64_t stride;
  Lanes lanes;

  [[nodiscard]] int64_t steps() const { return length; }
  template <class Body>
  HWY_INLINE void each(int64_t begin, int64_t end, const Body& body) const {
    for (int64_t step = begin; step < end; ++step) body(first + step * stride, lanes);
  }
  static HWY_INLINE Vec sum_across_lanes(Vec sums) { return sums; }
  static HWY_INLINE Vec max_across_lanes(Vec maxima) { return maxima; }
};

template <class Line, class Body>
HWY_INLINE void for_each_step(const Line& line, const Body& body) {
  line.each(0, line.steps(), body);
}

// The largest `term(index, lanes)` of the line. It may miss a NaN, which then shows in the sum.
template <class Line, class Term>
HWY_INLINE Vec max_along(const Line& line, const Term& term) {
  // Two maxima take turns, so that a step does not wait for the one before.
  Vec older = splat(-kInfinity);
  Vec newer = older;
  for_each_step(line, [&](int64_t i, auto lanes) ORTOPS_INLINE {
    const Vec next = hn::Max(older, lanes.within(term(i, lanes), -kInfinity));
    older = newer;
    newer = next;
  });
  return line.max_across_lanes(hn::Max(older, newer));
}

// A float32 sum drifts with its length, so it is taken in short blocks, and those are added with compensation.
class BlockSum {
 public:
  static constexpr int64_t kSteps = 32;

  HWY_INLINE BlockSum() : total_(zeros()), lost_(zeros()) {}

  HWY_INLINE void add(Vec block) {
    const Vec corrected = block - lost_;
    const Vec next = total_ + corrected;
    lost_ = hn::IfThenElseZero(hn::IsFinite(next), (next - total_) - corrected);
    total_ = next;
  }
  [[nodiscard]] HWY_INLINE Vec total() const { return total_; }

 private:
  Vec total_;
  Vec lost_;
};

// The sum of `term(index, lanes)` over the line.
template <class Line, class Term>
HWY_INLINE Vec sum_along(const Line& line, const Term& term) {
  BlockSum sum;
  const int64_t steps = line.steps();
  for (int64_t begin = 0; begin < steps; begin += BlockSum::kSteps) {
    Vec block = zeros();
    line.each(begin, std::min(steps, begin + BlockSum::kSteps),
              [&](int64_t i, auto lanes) ORTOPS_INLINE { block = block + lanes.within(term(i, lanes), 0); });
    if (steps <= BlockSum::kSteps) return line.sum_across_lanes(block);
    sum.add(block);
  }
  return line.sum_across_lanes(sum.total());
}

// Calls `body(line)` for the lines along the middle axis of a contiguous [outer, length, inner] block.
template <class Body>
HWY_INLINE void for_each_line(int64_t outer, int64_t length, int64_t inner, const Body& body) {
  for (int64_t o = 0; o < outer; ++o) {
    const int64_t first = o * length * inner;
    if (inner == 1) {
      body(Row{first, length});
    } else {
      for_each_vector(inner, [&]<class Lanes>(int64_t i, Lanes lanes)
                                 ORTOPS_INLINE { body(Columns<Lanes>{first + i, length, inner, lanes}); });
    }
  }
}

}  // namespace ortops::ORTOPS_ISA
ORTOPS_END_KERNELS
