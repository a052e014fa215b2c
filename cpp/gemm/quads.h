// Rows for x86's 8-bit multiply, whose 16-bit sums can saturate.
//
// A quad is the four depths that meet in one 16-bit lane: the same half of a word in two adjacent lines. Each quad is
// quantized in a step of its own, so that neither its positive bytes nor its negative ones add up to more than 128.
// Times unsigned weights, its sum then fits 16 bits. The instruction that widens the sum also multiplies it by the
// step, for free. That takes five instructions for two lines, and most steps are finer than one for all would be.
#pragma once

#include <array>

#include "gemm/tile.h"
#include "gemm/to_bytes.h"

#if HWY_TARGET == HWY_AVX2 || HWY_TARGET == HWY_AVX3
ORTOPS_BEGIN_KERNELS
namespace ortops::ORTOPS_ISA {

using LaneOrder = std::array<int32_t, kLanes>;

// Where `sum_quads` leaves the quad that holds a depth.
constexpr int32_t lane_of_quad(int64_t depth) {
  const int64_t vector = depth / kLanes;
  return static_cast<int32_t>((depth % kLanes & ~0b101) | (vector & 1) | (vector & 2) << 1);
}

constexpr LaneOrder own_quads(int64_t vector) {
  LaneOrder lanes{};
  for (int64_t i = 0; i < kLanes; ++i) lanes[i] = lane_of_quad(vector * kLanes + i);
  return lanes;
}

// The first quad of every so many lines.
constexpr LaneOrder first_quads(int64_t lines) {
  LaneOrder lanes{};
  for (int64_t i = 0; i < kLanes / lines; ++i) lanes[i] = lane_of_quad(i * lines * kWordBytes);
  return lanes;
}

template <class V>
HWY_INLINE V picked(V values, const LaneOrder& lanes) {
  return hn::TableLookupLanes(values, hn::SetTableIndices(hn::DFromV<V>(), lanes.data()));
}

HWY_INLINE Vec sum_quads(Vec a, Vec b, Vec c, Vec d) {
  const Vec low = hn::OddEven(b, a) + hn::Reverse2(kF, hn::OddEven(a, b));
  const Vec high = hn::OddEven(d, c) + hn::Reverse2(kF, hn::OddEven(c, d));
  return hn::OddEvenBlocks(high, low) + hn::SwapAdjacentBlocks(hn::OddEvenBlocks(low, high));
}

class QuadEncoder {
 public:
  // `factor` scales the segment's largest magnitude to 127. A unit of a step is `1 / kReach` of that scale.
  QuadEncoder(Vec factor, QuadRow& row) : factor_(factor), row_(row) {}

  // Takes the four vectors from depth `first` on.
  HWY_INLINE void add(const float* rotated, int64_t first) {
    Vec x[4];
    HWY_UNROLL(4)
    for (int i = 0; i < 4; ++i) x[i] = load(rotated + first + i * kLanes) * factor_;
    const Vec twice_reach = sum_quads(hn::Abs(x[0]), hn::Abs(x[1]), hn::Abs(x[2]), hn::Abs(x[3])) +
                            hn::Abs(sum_quads(x[0], x[1], x[2], x[3]));
    // Upwards, unless the reach is all but whole.
    const Vec steps = hn::Max(hn::Round(hn::MulAdd(twice_reach, splat(0.5F), splat(0.5F - QuadRow::kSlack))), splat(1));
    const Vec per_step = splat(QuadRow::kReach) / steps;
    static constexpr std::array kOwnQuads{own_quads(0), own_quads(1), own_quads(2), own_quads(3)};
    HWY_UNROLL(4)
    for (int i = 0; i < 4; ++i) x[i] *= picked(per_step, kOwnQuads[i]);
    const auto bytes = to_bytes(x);
    hn::Store(bytes, kBytes, row_.bytes + first);

    const auto whole = hn::ConvertInRangeTo(kI, steps);
    const auto words = hn::Or(whole, hn::ShiftLeft<16>(hn::Shuffle1032(whole)));
    static constexpr LaneOrder kOfPairs = first_quads(2);
    static constexpr LaneOrder kOfLines = first_quads(1);
    constexpr hn::Half<hn::RebindToSigned<FloatTag>> kHalf;
    hn::Store(hn::LowerHalf(kHalf, picked(words, kOfPairs)), kHalf, row_.steps + first / (2 * kWordBytes));
    const auto pairs = hn::SatWidenMulPairwiseAdd(kShorts, hn::Set(hn::Repartition<uint8_t, FloatTag>(), 1), bytes);
    sums_ += hn::WidenMulPairwiseAdd(kI, pairs, hn::BitCast(kShorts, picked(words, kOfLines)));
  }

  HWY_INLINE void close() { row_.offset = hn::ReduceSum(kI, sums_ * hn::Set(kI, -128)); }

 private:
  Vec factor_;
  QuadRow& row_;
  hn::Vec<decltype(kI)> sums_ = hn::Zero(kI);
};

}  // namespace ortops::ORTOPS_ISA
ORTOPS_END_KERNELS
#endif
