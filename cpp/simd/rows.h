// Reductions along one axis of a float32 block. A `Row` has the axis along the lanes, `Columns` has one line per lane,
// and `Interleaved` lies between. Code written against `each` and `across_lanes` serves all three.
#pragma once

#include <algorithm>

#include "simd/vector.h"

ORTOPS_BEGIN_KERNELS
namespace ortops::ORTOPS_ISA {

struct Plus {
  static constexpr float kNeutral = 0;
  HWY_INLINE Vec operator()(Vec a, Vec b) const { return a + b; }
  static HWY_INLINE Vec of_lanes(Vec lanes) { return hn::SumOfLanes(kF, lanes); }
};

struct Larger {
  static constexpr float kNeutral = -kInfinity;
  HWY_INLINE Vec operator()(Vec a, Vec b) const { return hn::Max(a, b); }
  static HWY_INLINE Vec of_lanes(Vec lanes) { return hn::MaxOfLanes(kF, lanes); }
};

// Of magnitudes. As integers, a NaN is above an infinity, so that neither gets lost.
struct LargerBits {
  static constexpr float kNeutral = 0;
  HWY_INLINE Vec operator()(Vec a, Vec b) const {
    return hn::BitCast(kF, hn::Max(hn::BitCast(kI, a), hn::BitCast(kI, b)));
  }
};

// Lane i of the result combines the lanes of the i-th vector, at three instructions a vector. Lanes from `count` on,
// which is at least 1, are neutral.
template <class Combine, int64_t kMost = kLanes>
HWY_INLINE Vec reduce_each(const float* vectors, int64_t count = kMost) {
  if constexpr (kMost == 1) {
    return load(vectors);
  } else {
    constexpr int64_t kHalf = kMost / 2;
    const Vec low = reduce_each<Combine, kHalf>(vectors, count);
    const Vec high =
        count > kHalf ? reduce_each<Combine, kHalf>(vectors + kHalf * kLanes, count - kHalf) : splat(Combine::kNeutral);
    return Combine()(hn::ConcatEven(kF, high, low), hn::ConcatOdd(kF, high, low));
  }
}

struct Row {
  static constexpr int kChains = 1;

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
  template <class Combine>
  static HWY_INLINE Vec across_lanes(Vec partial, Combine) {
    return Combine::of_lanes(partial);
  }
};

template <class Lanes>
struct Columns {
  // Sums that take turns, as the lanes of a row do. In a single one, a dominant term would swallow all that follow.
  static constexpr int kChains = 4;

  int64_t first;
  int64_t length;
  int64_t stride;
  Lanes lanes;

  [[nodiscard]] int64_t steps() const { return length; }
  template <class Body>
  HWY_INLINE void each(int64_t begin, int64_t end, const Body& body) const {
    for (int64_t step = begin; step < end; ++step) body(first + step * stride, lanes);
  }
  template <class Combine>
  static HWY_INLINE Vec across_lanes(Vec partial, Combine) {
    return partial;
  }
};

// A few lines whose elements alternate. A step takes as many rounds of them as fit a vector.
class Interleaved {
 public:
  static constexpr int kChains = 2;

  HWY_INLINE Interleaved(int64_t length, int64_t lines)
      : size_(length * lines), rounds_(kLanes / lines), width_(rounds_ * lines), steps_(ceil_div(size_, width_)) {
    const auto next = hn::Iota(kI, 0) + hn::Set(kI, static_cast<int32_t>(lines));
    const auto width = hn::Set(kI, static_cast<int32_t>(width_));
    const auto wrapped = hn::IfThenElse(next < width, next, next - width);
    next_round_ = hn::IndicesFromVec(kF, hn::Min(wrapped, hn::Set(kI, kLanes - 1)));
  }

  [[nodiscard]] HWY_INLINE Interleaved from(int64_t first) const {
    Interleaved moved = *this;
    moved.first_ = first;
    return moved;
  }
  [[nodiscard]] int64_t steps() const { return steps_; }
  template <class Body>
  HWY_INLINE void each(int64_t begin, int64_t end, const Body& body) const {
    for (int64_t i = begin * width_; i < end * width_; i += width_)
      body(first_ + i, Part{static_cast<size_t>(std::min(width_, size_ - i))});
  }
  template <class Combine>
  [[nodiscard]] HWY_INLINE Vec across_lanes(Vec partial, Combine combine) const {
    Vec total = partial;
    for (int64_t round = 1; round < rounds_; ++round)
      total = combine(hn::TableLookupLanes(total, next_round_), partial);
    return total;
  }

 private:
  int64_t first_ = 0;
  int64_t size_;
  int64_t rounds_;
  int64_t width_;
  int64_t steps_;
  decltype(hn::IndicesFromVec(kF, hn::Zero(kI))) next_round_;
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
  return line.across_lanes(hn::Max(older, newer), Larger());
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
    Vec chains[Line::kChains];
    for (Vec& chain : chains) chain = zeros();
    line.each(begin, std::min(steps, begin + BlockSum::kSteps), [&](int64_t i, auto lanes) ORTOPS_INLINE {
      const Vec next = chains[0] + lanes.within(term(i, lanes), 0);
      HWY_UNROLL(4)
      for (int k = 1; k < Line::kChains; ++k) chains[k - 1] = chains[k];
      chains[Line::kChains - 1] = next;
    });
    Vec block = chains[0];
    HWY_UNROLL(4)
    for (int k = 1; k < Line::kChains; ++k) block = block + chains[k];
    if (steps <= BlockSum::kSteps) return line.across_lanes(block, Plus());
    sum.add(block);
  }
  return line.across_lanes(sum.total(), Plus());
}

}  // namespace ortops::ORTOPS_ISA
ORTOPS_END_KERNELS
