// Products of 16-bit integers, two to an instruction, for x86 processors that multiply those faster than bfloat16.
//
// Integers count in a unit of their row's own: each query, key and value is scaled by its largest magnitude, and a
// query's weights by their sum. That keeps every 32-bit sum in range, no token coarsens another, and a NaN or an
// infinity shows in the unit. It keeps some 12 bits where bfloat16 keeps 8.
#include <cmath>

#include "ops/attention/strips/steps.h"
#include "simd/rows.h"

#if HWY_ARCH_X86
ORTOPS_BEGIN_KERNELS
namespace ortops::ORTOPS_ISA {
namespace {

constexpr hn::Repartition<int16_t, FloatTag> kHalves;
using Halves = hn::Vec<decltype(kHalves)>;

constexpr float kLargestInt16 = 32767;

struct Dot {
  static HWY_INLINE Vec add(Vec sums, Vec a, Vec b) {
#if HWY_TARGET == HWY_AVX3
    // In assembly, so the compiler can never use VNNI elsewhere.
    __m512 raw = sums.raw;
    asm("vpdpwssd %2, %1, %0" : "+v"(raw) : "v"(a.raw), "v"(b.raw));
    return Vec{raw};
#else
    // The addition runs on a port that multiplies nothing.
    return hn::BitCast(
        kF, hn::BitCast(kI, sums) + hn::WidenMulPairwiseAdd(kI, hn::BitCast(kHalves, a), hn::BitCast(kHalves, b)));
#endif
  }
};

// Adding this constant rounds to an integer, and leaves it in the low half of each lane. Where the unit is 0 or NaN,
// any bits will do.
HWY_INLINE Halves in_units(Vec x, Vec per_unit) {
  return hn::BitCast(kHalves, hn::MulAdd(x, per_unit, splat(0x1.8p23F)));
}

HWY_INLINE Vec side_by_side(Halves first, Halves second) {
  return hn::BitCast(kF, hn::InterleaveEven(kHalves, first, second));
}

HWY_INLINE Vec as_floats(Vec integers) { return hn::ConvertTo(kF, hn::BitCast(kI, integers)); }

// The units in which each of `count` rows reaches `largest`, and their reciprocals. Both fill whole vectors.
HWY_INLINE void choose_units(Rows rows, int64_t count, float largest, float* units, float* per_unit) {
  for (int64_t first = 0; first < count; first += kLanes) {
    HWY_ALIGN float partial[kLanes * kLanes];
    const int64_t height = std::min(kLanes, count - first);
    for (int64_t r = 0; r < height; ++r) {
      const float* row = rows.data + (first + r) * rows.stride;
      Vec peak = zeros();
      for (int64_t c = 0; c < rows.columns; c += kLanes) peak = LargerBits()(peak, hn::Abs(load(row + c)));
      store(peak, partial + r * kLanes);
    }
    const Vec unit = reduce_each<LargerBits>(partial, height) * splat(1 / largest);
    store(unit, units + first);
    store(splat(1) / unit, per_unit + first);
  }
}

class Int16Products final : public Products {
 public:
  Int16Products(const AttentionInputs& in, LineQueue& ahead)
      : in_(in),
        ahead_(ahead),
        largest_factor_(std::floor(std::sqrt(0x1.fp30F / static_cast<float>(std::max<int64_t>(in.width(), 2))))),
        key_stride_(spread_stride(ceil_div(in.width(), 2))),
        value_stride_(round_up(in.value_width(), kLanes)),
        rows_(kTile, std::max(round_up(in.width(), kLanes), value_stride_)),
        keys_(kTile, key_stride_),
        values_(kTile / 2, value_stride_) {}

  void load_queries(Matrix queries, const Strip& strip) override {
    const int64_t width = in_.width();
    const int64_t pairs = ceil_div(width, 2);
    read_transposed(queries, strip.block.rows(), width, strip.queries, kStrip);
    std::fill(strip.queries + width * kStrip, strip.queries + 2 * pairs * kStrip, 0.0F);
    for (int64_t lane = 0; lane < strip.lanes; lane += kLanes) {
      float* rows = strip.queries + lane;
      Vec peak = zeros();
      for (int64_t c = 0; c < width; ++c) peak = LargerBits()(peak, hn::Abs(load(rows + c * kStrip)));
      const Vec unit = peak * splat(1 / largest_factor_);
      store(unit * splat(in_.scale), strip.units + lane);
      const Vec per_unit = splat(1) / unit;
      const auto channel = [&](int64_t c) ORTOPS_INLINE { return in_units(load(rows + c * kStrip), per_unit); };
      for (int64_t pair = 0; pair < pairs; ++pair)
        store(side_by_side(channel(2 * pair), channel(2 * pair + 1)), rows + pair * kStrip);
    }
  }

  void load_tile(Matrix keys, Matrix values, int64_t count) override {
    load_keys(whole_rows(keys, count, in_.width(), rows_.get()), count);
    load_values(whole_rows(values, count, in_.value_width(), rows_.get()), count);
  }

  void score(const Strip& strip, const StripView& view, float* scores) override {
    const float* query_units = strip.units;
    multiply_keys<Dot>({keys_.get(), key_stride_, ceil_div(in_.width(), 2)}, strip.queries, strip.lanes, view.span,
                       ahead_, scores, [&](int64_t key, int64_t lane, Vec sums) ORTOPS_INLINE {
                         return as_floats(sums) * splat(key_units_[key]) * load(query_units + lane);
                       });
  }

  // A value's unit moves into its weight.
  void weigh(const Strip& strip, const StripView& view, float* scores) override {
    const Range span = view.span;
    for (int64_t lane = 0; lane < strip.lanes; lane += kLanes) store(zeros(), output_units_ + lane);
    exponentiate<ExpAccuracy::k16Bits>(
        strip, span, scores, [&](int64_t key, int64_t lane, const Vec* weights) ORTOPS_INLINE {
          Vec moved[kKeyGroup];
          HWY_UNROLL(4)
          for (int i = 0; i < kKeyGroup; ++i) {
            moved[i] = weights[i] * splat(value_units_[key + i]);
            store(moved[i], scores + (key + i) * kStrip + lane);
          }
          store(load(output_units_ + lane) + ((moved[0] + moved[1]) + (moved[2] + moved[3])), output_units_ + lane);
        });
    for (int64_t lane = 0; lane < strip.lanes; lane += kLanes) {
      const Vec unit = load(output_units_ + lane) * splat(1 / kLargestInt16);
      store(unit, output_units_ + lane);
      const Vec per_unit = splat(1) / unit;
      float* rows = scores + lane;
      const auto weight = [&](int64_t key) ORTOPS_INLINE { return in_units(load(rows + key * kStrip), per_unit); };
      for (int64_t pair = span.begin / 2; pair < span.end / 2; ++pair)
        store(side_by_side(weight(2 * pair), weight(2 * pair + 1)), rows + pair * kStrip);
    }
  }

  void add_values(const Strip& strip, const StripView& view, const float* weights) override {
    multiply_values<Dot>(strip, weights, {values_.get(), value_stride_}, pairs_of(view.keys), ahead_,
                         [&](int64_t query, Vec sums)
                             ORTOPS_INLINE { return as_floats(sums) * splat(output_units_[query]); });
  }

 private:
  void load_keys(Rows from, int64_t count) {
    float per_unit[kTile];
    choose_units(from, count, largest_factor_, key_units_, per_unit);
    const int64_t stride = key_stride_;
    for (int64_t c = 0; c < from.columns; c += 2 * kLanes) {
      float* to = &keys_[c / 2];
      for (int64_t key = 0; key < count; ++key) {
        const float* at = from.data + key * from.stride + c;
        const Vec factor = splat(per_unit[key]);
        const Vec second = c + kLanes < from.columns ? load(at + kLanes) : zeros();
        store(hn::BitCast(kF, hn::ConcatEven(kHalves, in_units(second, factor), in_units(load(at), factor))),
              to + key * stride);
      }
    }
  }

  void load_values(Rows from, int64_t count) {
    float per_unit[kTile];
    choose_units(from, count, kLargestInt16, value_units_, per_unit);
    for (int64_t c = 0; c < from.columns; c += kLanes) {
      const auto value = [&](int64_t key) ORTOPS_INLINE {
        return in_units(load(from.data + key * from.stride + c), splat(per_unit[key]));
      };
      float* to = &values_[c];
      for (int64_t key = 0; key + 1 < count; key += 2, to += from.columns)
        store(side_by_side(value(key), value(key + 1)), to);
      if (count % 2 != 0) store(side_by_side(value(count - 1), hn::Zero(kHalves)), to);
    }
  }

  const AttentionInputs& in_;
  LineQueue& ahead_;
  float largest_factor_;  // of a score
  int64_t key_stride_;
  int64_t value_stride_;
  Buffer<float> rows_;    // for inputs that cannot be read in place
  Buffer<float> keys_;    // a row for each key, of its pairs of channels
  Buffer<float> values_;  // a row for each pair of keys
  float key_units_[kTile] = {};
  float value_units_[kTile] = {};
  float output_units_[kStrip] = {};  // of each query's weights · values
};

}  // namespace

std::unique_ptr<Products> int16_products(const AttentionInputs& in, LineQueue& ahead) {
  return std::make_unique<Int16Products>(in, ahead);
}

}  // namespace ortops::ORTOPS_ISA
ORTOPS_END_KERNELS
#endif
