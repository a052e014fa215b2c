#include "ops/attention/strips/pair_factors.h"

#include <cmath>

#include "simd/blocks.h"
#include "simd/rows.h"

ORTOPS_BEGIN_KERNELS
namespace ortops::ORTOPS_ISA {
namespace {

constexpr hn::Repartition<uint16_t, FloatTag> kHalves;
constexpr hn::RebindToUnsigned<FloatTag> kWords;
using Halves = hn::Vec<decltype(kHalves)>;

constexpr float kLargestInt16 = 32767;

// Of magnitudes. As integers, a NaN is above an infinity, so that neither gets lost.
struct LargerBits {
  static constexpr float kNeutral = 0;
  HWY_INLINE Vec operator()(Vec a, Vec b) const {
    return hn::BitCast(kF, hn::Max(hn::BitCast(kI, a), hn::BitCast(kI, b)));
  }
};

// Leaves a 16-bit factor in the low half of each lane. `per_unit` is 1 / unit, for integers.
template <PairType kType>
HWY_INLINE Halves round_to_half(Vec x, Vec per_unit) {
  if constexpr (kType == PairType::kInt16) {
    // Adding this rounds to an integer, and leaves it in the low bits. Where the unit is 0 or NaN, any bits will do.
    return hn::BitCast(kHalves, hn::MulAdd(x, per_unit, splat(0x1.8p23F)));
  } else {
    const auto bits = hn::BitCast(kWords, hn::IfThenElse(hn::IsNaN(x), splat(std::nanf("")), x));
    const auto odd = hn::And(hn::ShiftRight<16>(bits), hn::Set(kWords, 1));
    return hn::BitCast(kHalves, hn::ShiftRight<16>(bits + odd + hn::Set(kWords, 0x7FFF)));
  }
}

HWY_INLINE Vec pair_up(Halves first, Halves second) {
  return hn::BitCast(kF, hn::InterleaveEven(kHalves, first, second));
}

// The units in which each of `count` padded rows reaches `largest`, and their reciprocals. Both fill whole vectors.
HWY_INLINE void choose_units(const float* rows, int64_t count, int64_t stride, float largest, float* units,
                             float* per_unit) {
  for (int64_t first = 0; first < count; first += kLanes) {
    HWY_ALIGN float partial[kLanes * kLanes];
    const int64_t height = std::min(kLanes, count - first);
    for (int64_t r = 0; r < height; ++r) {
      const float* row = rows + (first + r) * stride;
      Vec peak = zeros();
      for (int64_t c = 0; c < stride; c += kLanes) peak = LargerBits()(peak, hn::Abs(load(row + c)));
      store(peak, partial + r * kLanes);
    }
    const Vec unit = reduce_each<LargerBits>(partial, height) * splat(1 / largest);
    store(unit, units + first);
    store(splat(1) / unit, per_unit + first);
  }
}

}  // namespace

template <PairType kType>
PairFactors<kType>::PairFactors(const AttentionInputs& in)
    : in_(in),
      largest_factor_(std::floor(std::sqrt(0x1.fp30F / static_cast<float>(std::max<int64_t>(in.width(), 2))))),
      key_stride_(spread_stride(ceil_div(in.width(), 2))),
      value_stride_(spread_stride(in.value_width())),
      rows_(kTile, round_up(std::max(in.width(), in.value_width()), kLanes)),
      keys_(kTile, key_stride_),
      values_(kTile / 2, value_stride_) {}

template <PairType kType>
void PairFactors<kType>::load_queries(Matrix queries, const Strip& strip) const {
  const int64_t width = in_.width();
  const int64_t pairs = ceil_div(width, 2);
  read_transposed(queries, strip.block.queries, width, strip.queries, kStrip);
  std::fill(strip.queries + width * kStrip, strip.queries + 2 * pairs * kStrip, 0.0F);
  for (int64_t lane = 0; lane < strip.lanes; lane += kLanes) {
    float* rows = strip.queries + lane;
    Vec unit = splat(1);
    if constexpr (kType == PairType::kInt16) {
      Vec peak = zeros();
      for (int64_t c = 0; c < width; ++c) peak = LargerBits()(peak, hn::Abs(load(rows + c * kStrip)));
      unit = peak * splat(1 / largest_factor_);
    }
    store(unit * splat(in_.scale), strip.units + lane);
    const Vec per_unit = splat(1) / unit;
    for (int64_t pair = 0; pair < pairs; ++pair) {
      const auto channel = [&](int64_t c)
                               ORTOPS_INLINE { return round_to_half<kType>(load(rows + c * kStrip), per_unit); };
      store(pair_up(channel(2 * pair), channel(2 * pair + 1)), rows + pair * kStrip);
    }
  }
}

template <PairType kType>
void PairFactors<kType>::load_tile(Matrix keys, Matrix values, int64_t count) {
  load_keys(keys, count);
  load_values(values, count);
}

template <PairType kType>
void PairFactors<kType>::load_keys(Matrix keys, int64_t count) {
  const int64_t stride = round_up(in_.width(), kLanes);
  const int64_t to_stride = key_stride_;
  const float* row = rows_.get();
  float* to = keys_.get();
  read_padded(keys, count, in_.width(), rows_.get());
  HWY_ALIGN float per_unit[kTile] = {};
  if constexpr (kType == PairType::kInt16) choose_units(row, count, stride, largest_factor_, key_units_, per_unit);
  for (int64_t key = 0; key < count; ++key, row += stride, to += to_stride) {
    const auto channels = [&, factor = splat(per_unit[key])](int64_t c) ORTOPS_INLINE {
      return round_to_half<kType>(c < stride ? load(row + c) : zeros(), factor);
    };
    for (int64_t c = 0; c < stride; c += 2 * kLanes)
      store(hn::BitCast(kF, hn::ConcatEven(kHalves, channels(c + kLanes), channels(c))), to + c / 2);
  }
}

template <PairType kType>
void PairFactors<kType>::load_values(Matrix values, int64_t count) {
  const int64_t stride = round_up(in_.value_width(), kLanes);
  const int64_t to_stride = value_stride_;
  const int64_t keys = round_up(count, kKeyGroup);
  float* rows = rows_.get();
  float* to = values_.get();
  read_padded(values, count, in_.value_width(), rows);
  std::fill(rows + count * stride, rows + keys * stride, 0.0F);
  HWY_ALIGN float per_unit[kTile] = {};
  if constexpr (kType == PairType::kInt16) choose_units(rows, count, stride, kLargestInt16, value_units_, per_unit);
  for (int64_t key = 0; key < keys; key += 2, rows += 2 * stride, to += to_stride) {
    const Vec first = splat(per_unit[key]);
    const Vec second = splat(per_unit[key + 1]);
    for (int64_t c = 0; c < stride; c += kLanes)
      store(pair_up(round_to_half<kType>(load(rows + c), first), round_to_half<kType>(load(rows + stride + c), second)),
            to + c);
  }
}

template <PairType kType>
void PairFactors<kType>::pair_weights(const Strip& strip, Range span, float* weights) {
  for (int64_t lane = 0; lane < strip.lanes; lane += kLanes) {
    float* rows = weights + lane;
    const auto pair_all = [&](const auto& rounded) ORTOPS_INLINE {
      for (int64_t key = span.begin; key < span.end; key += kKeyGroup) {
        HWY_UNROLL(2)
        for (int i = 0; i < kKeyGroup; i += 2)
          store(pair_up(rounded(key + i), rounded(key + i + 1)), rows + (key + i) / 2 * kStrip);
      }
    };
    if constexpr (kType == PairType::kBfloat16) {
      // A NaN among the weights is in their sum already, and ties may go up.
      pair_all([&](int64_t key) ORTOPS_INLINE {
        const auto bits = hn::BitCast(kWords, load(rows + key * kStrip));
        return hn::BitCast(kHalves, hn::ShiftRight<16>(bits + hn::Set(kWords, 0x8000)));
      });
    } else {
      // A value's unit moves into its weight.
      Vec totals[kKeyGroup] = {zeros(), zeros(), zeros(), zeros()};
      for (int64_t key = span.begin; key < span.end; key += kKeyGroup) {
        HWY_UNROLL(4)
        for (int i = 0; i < kKeyGroup; ++i)
          totals[i] = hn::MulAdd(load(rows + (key + i) * kStrip), splat(value_units_[key + i]), totals[i]);
      }
      const Vec unit = ((totals[0] + totals[1]) + (totals[2] + totals[3])) * splat(1 / kLargestInt16);
      store(unit, output_units_ + lane);
      const Vec per_unit = splat(1) / unit;
      pair_all([&](int64_t key) ORTOPS_INLINE {
        return round_to_half<kType>(load(rows + key * kStrip) * splat(value_units_[key]), per_unit);
      });
    }
  }
}

template class PairFactors<PairType::kBfloat16>;
template class PairFactors<PairType::kInt16>;

}  // namespace ortops::ORTOPS_ISA
ORTOPS_END_KERNELS
