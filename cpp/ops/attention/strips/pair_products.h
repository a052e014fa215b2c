// The two products of a strip and a tile with 16-bit factors, two to an instruction: twice float32's rate.
#pragma once

#include "ops/attention/strips/pair_factors.h"
#include "simd/math.h"

ORTOPS_BEGIN_KERNELS
namespace ortops::ORTOPS_ISA {

// Every x86 processor multiplies pairs of integers, and adds on a port that multiplies nothing.
struct Int16Dot {
  static constexpr PairType kType = PairType::kInt16;
  static HWY_INLINE Vec add(Vec sums, Vec a, Vec b) {
    constexpr hn::Repartition<int16_t, FloatTag> kPairs;
    return hn::BitCast(
        kF, hn::BitCast(kI, sums) + hn::WidenMulPairwiseAdd(kI, hn::BitCast(kPairs, a), hn::BitCast(kPairs, b)));
  }
};

#if HWY_TARGET == HWY_AVX3
// These two are written out, since an intrinsic would need a target of its own for all the code around it.
struct VnniDot {
  static constexpr PairType kType = PairType::kInt16;
  static HWY_INLINE Vec add(Vec sums, Vec a, Vec b) {
    __m512 raw = sums.raw;
    asm("vpdpwssd %2, %1, %0" : "+v"(raw) : "v"(a.raw), "v"(b.raw));
    return Vec{raw};
  }
};

#endif

// Scratch for one thread. `FloatProducts` describes the steps.
template <class Dot>
class PairProducts {
 public:
  static constexpr ExpAccuracy kExpAccuracy = ExpAccuracy::k16Bits;

  PairProducts(const AttentionInputs& in, LineQueue& ahead) : in_(in), ahead_(ahead), factors_(in) {}

  void load_queries(Matrix queries, const Strip& strip) const { factors_.load_queries(queries, strip); }
  void load_tile(Matrix keys, Matrix values, int64_t count) { factors_.load_tile(keys, values, count); }

  HWY_NOINLINE void score(const Strip& strip, const StripView& view, float* scores) {
    const StripProduct product{factors_.keys(), factors_.key_stride(),    1,          strip.queries,
                               view.span,       ceil_div(in_.width(), 2), strip.lanes};
    const float* key_units = factors_.key_units();
    const float* query_units = strip.units;
    multiply_strip<Dot>(product, ahead_, [=](int64_t key, int64_t lane, Vec sums) ORTOPS_INLINE {
      if constexpr (kCountsUnits) sums = as_floats(sums) * splat(key_units[key]);
      store(sums * load(query_units + lane), scores + key * kStrip + lane);
    });
  }

  HWY_NOINLINE void add_values(const Strip& strip, const StripView& view, float* weights) {
    factors_.pair_weights(strip, view.span, weights);
    const Range pairs{view.keys.begin / 2, ceil_div(view.keys.end, 2)};
    const int64_t stride = factors_.value_stride();
    const StripProduct product{factors_.values() + pairs.begin * stride,
                               1,
                               stride,
                               weights + pairs.begin * kStrip,
                               {0, in_.value_width()},
                               pairs.size(),
                               strip.lanes};
    const float* units = factors_.output_units();
    const float* decays = strip.decays;
    float* output = strip.output;
    multiply_strip<Dot>(product, ahead_, [=](int64_t channel, int64_t lane, Vec sums) ORTOPS_INLINE {
      if constexpr (kCountsUnits) sums = as_floats(sums) * load(units + lane);
      float* to = output + channel * kStrip + lane;
      store(hn::MulAdd(load(to), load(decays + lane), sums), to);
    });
  }

 private:
  static constexpr bool kCountsUnits = Dot::kType == PairType::kInt16;
  static HWY_INLINE Vec as_floats(Vec integers) { return hn::ConvertTo(kF, hn::BitCast(kI, integers)); }

  const AttentionInputs& in_;
  LineQueue& ahead_;
  PairFactors<Dot::kType> factors_;
};

}  // namespace ortops::ORTOPS_ISA
ORTOPS_END_KERNELS
