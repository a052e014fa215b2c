// Products of float32 factors. The scores have the bits of `Scorer`'s, which the backward pass uses.
#include "ops/attention/strips/steps.h"

ORTOPS_BEGIN_KERNELS
namespace ortops::ORTOPS_ISA {
namespace {

struct Dot {
  static HWY_INLINE Vec add(Vec sums, Vec a, Vec b) { return hn::MulAdd(a, b, sums); }
};

class Float32Products final : public Products {
 public:
  Float32Products(const AttentionInputs& in, LineQueue& ahead)
      : in_(in),
        ahead_(ahead),
        key_stride_(spread_stride(in.width())),
        value_stride_(round_up(in.value_width(), kLanes)),
        keys_(kTile, key_stride_),
        values_(kTile, value_stride_) {}

  void load_queries(Matrix queries, const Strip& strip) override {
    read_transposed(queries, strip.block.rows(), in_.width(), strip.queries, kStrip);
  }

  void load_tile(Matrix keys, Matrix values, int64_t count) override {
    read_block(keys, count, in_.width(), keys_.get(), key_stride_, in_.scale);
    read_padded(values, count, in_.value_width(), values_.get());
  }

  void score(const Strip& strip, const StripView& view, float* scores) override {
    const int64_t width = in_.width();
    const int64_t run = run_depth(width);
    multiply_keys<Dot>({keys_.get(), key_stride_, run}, strip.queries, strip.lanes, view.span, ahead_, scores,
                       [](int64_t, int64_t, Vec sums) ORTOPS_INLINE { return sums; });
    for (int64_t first = run; first < width; first += run) {
      multiply_keys<Dot>({&keys_[first], key_stride_, std::min(run, width - first)}, strip.queries + first * kStrip,
                         strip.lanes, view.span, ahead_, scores,
                         [=](int64_t key, int64_t lane, Vec sums)
                             ORTOPS_INLINE { return sums + load(scores + key * kStrip + lane); });
    }
  }

  void weigh(const Strip& strip, const StripView& view, float* scores) override {
    exponentiate_in_place<ExpAccuracy::kFloat32>(strip, view.span, scores);
  }

  void add_values(const Strip& strip, const StripView& view, const float* weights) override {
    multiply_values<Dot>(strip, weights, {values_.get(), value_stride_}, view.keys, ahead_,
                         [](int64_t, Vec sums) ORTOPS_INLINE { return sums; });
  }

 private:
  const AttentionInputs& in_;
  LineQueue& ahead_;
  int64_t key_stride_;
  int64_t value_stride_;
  Buffer<float> keys_;
  Buffer<float> values_;
};

}  // namespace

std::unique_ptr<Products> float32_products(const AttentionInputs& in, LineQueue& ahead) {
  return std::make_unique<Float32Products>(in, ahead);
}

}  // namespace ortops::ORTOPS_ISA
ORTOPS_END_KERNELS
