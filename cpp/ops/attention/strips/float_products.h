// The two products of a strip and a tile, in float32. Every kind of products has these four steps.
#pragma once

#include "ops/attention/strips/strip.h"
#include "simd/blocks.h"
#include "simd/math.h"
#include "simd/matmul.h"

ORTOPS_BEGIN_KERNELS
namespace ortops::ORTOPS_ISA {

// Scratch for one thread.
class FloatProducts {
 public:
  static constexpr ExpAccuracy kExpAccuracy = ExpAccuracy::kFloat32;

  FloatProducts(const AttentionInputs& in, LineQueue& ahead)
      : in_(in),
        ahead_(ahead),
        key_stride_(spread_stride(in.width())),
        value_stride_(spread_stride(in.value_width())),
        keys_(kTile, key_stride_),
        values_(kTile, value_stride_) {}

  void load_queries(Matrix queries, const Strip& strip) const {
    read_transposed(queries, strip.block.queries, in_.width(), strip.queries, kStrip);
  }

  void load_tile(Matrix keys, Matrix values, int64_t count) {
    read_block(keys, count, in_.width(), keys_.get(), key_stride_, in_.scale);
    read_block(values, count, in_.value_width(), values_.get(), value_stride_);
  }

  // To the bits of `Scorer`, which the backward pass uses.
  HWY_NOINLINE void score(const Strip& strip, const StripView& view, float* scores) {
    const int64_t width = in_.width();
    const int64_t run = run_depth(width);
    int64_t first = 0;
    do {
      const StripProduct product{
          &keys_[first], key_stride_, 1, strip.queries + first * kStrip, view.span, std::min(run, width - first),
          strip.lanes};
      multiply_strip<Dot>(product, ahead_, [=](int64_t key, int64_t lane, Vec sums) ORTOPS_INLINE {
        float* to = scores + key * kStrip + lane;
        store(first == 0 ? sums : sums + load(to), to);
      });
      first += run;
    } while (first < width);
  }

  // output = output * decay + weights · values
  HWY_NOINLINE void add_values(const Strip& strip, const StripView& view, float* weights) {
    const int64_t first = view.keys.begin;
    const StripProduct product{&values_[first * value_stride_],
                               1,
                               value_stride_,
                               weights + first * kStrip,
                               {0, in_.value_width()},
                               view.keys.size(),
                               strip.lanes};
    const float* decays = strip.decays;
    float* output = strip.output;
    multiply_strip<Dot>(product, ahead_, [=](int64_t channel, int64_t lane, Vec sums) ORTOPS_INLINE {
      float* to = output + channel * kStrip + lane;
      store(hn::MulAdd(load(to), load(decays + lane), sums), to);
    });
  }

 private:
  struct Dot {
    static HWY_INLINE Vec add(Vec sums, Vec a, Vec b) { return hn::MulAdd(a, b, sums); }
  };

  const AttentionInputs& in_;
  LineQueue& ahead_;
  int64_t key_stride_;
  int64_t value_stride_;
  Buffer<float> keys_;
  Buffer<float> values_;
};

}  // namespace ortops::ORTOPS_ISA
ORTOPS_END_KERNELS
