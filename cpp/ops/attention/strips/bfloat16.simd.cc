// Products of factors that are rounded to bfloat16, two to an instruction. Sums are float32.
#include "simd/bfloat16.h"
#include "ops/attention/strips/steps.h"
#include "simd/transpose.h"

#if HWY_TARGET == HWY_AVX3
ORTOPS_BEGIN_KERNELS
namespace ortops::ORTOPS_ISA {
namespace {

struct Dot {
  static HWY_INLINE Vec add(Vec sums, Vec a, Vec b) {
    // In assembly, so the compiler can never use its feature elsewhere.
    __m512 raw = sums.raw;
    asm("vdpbf16ps %2, %1, %0" : "+v"(raw) : "v"(a.raw), "v"(b.raw));
    return Vec{raw};
  }
};

// Rounded, with each lane holding its own of both.
HWY_INLINE Vec side_by_side(Vec first, Vec second) {
  const auto order = hn::Iota(kI, 0) * hn::Set(kI, 0x10001) + hn::Set(kI, kLanes << 16);
  return Vec{_mm512_castsi512_ps(_mm512_permutexvar_epi16(order.raw, hn::BitCast(kI, end_to_end(first, second)).raw))};
}

// A vector of the pairs of a row's channels, from `column` on.
HWY_INLINE Vec paired_channels(Rows from, int64_t row, int64_t column) {
  const float* at = from.data + row * from.stride + column;
  return end_to_end(load(at), column + kLanes < from.columns ? load(at + kLanes) : zeros());
}

class Bfloat16Products final : public Products {
 public:
  Bfloat16Products(const AttentionInputs& in, LineQueue& ahead)
      : in_(in),
        ahead_(ahead),
        key_stride_(spread_stride(ceil_div(in.width(), 2))),
        value_stride_(round_up(in.value_width(), kLanes)),
        rows_(kTile, std::max(round_up(in.width(), kLanes), value_stride_)),
        keys_(kTile, key_stride_),
        values_(kTile / 2, value_stride_) {}

  void load_queries(Matrix queries, const Strip& strip) override {
    const int64_t count = strip.block.rows();
    const Rows from = whole_rows(queries, count, in_.width(), rows_.get());
    for (int64_t lane = 0; lane < count; lane += kLanes) {
      for (int64_t c = 0; c < from.columns; c += 2 * kLanes) {
        transpose_square([&](int64_t i) ORTOPS_INLINE { return paired_channels(from, lane + i, c); }, count - lane,
                         kLanes, strip.queries + c / 2 * kStrip + lane, kStrip);
      }
    }
  }

  void load_tile(Matrix keys, Matrix values, int64_t count) override {
    load_keys(whole_rows(keys, count, in_.width(), rows_.get()), count);
    load_values(whole_rows(values, count, in_.value_width(), rows_.get()), count);
  }

  // Scaled afterwards, so that inputs which are bfloat16 already lose nothing.
  void score(const Strip& strip, const StripView& view, float* scores) override {
    const Vec scale = splat(in_.scale);
    multiply_keys<Dot>({keys_.get(), key_stride_, ceil_div(in_.width(), 2)}, strip.queries, strip.lanes, view.span,
                       ahead_, scores, [=](int64_t, int64_t, Vec sums) ORTOPS_INLINE { return sums * scale; });
  }

  void weigh(const Strip& strip, const StripView& view, float* scores) override {
    exponentiate<ExpAccuracy::k16Bits>(strip, view.span, scores,
                                       [=](int64_t key, int64_t lane, const Vec* weights) ORTOPS_INLINE {
                                         float* pairs = scores + (key >> 1) * kStrip + lane;
                                         store(side_by_side(weights[0], weights[1]), pairs);
                                         store(side_by_side(weights[2], weights[3]), pairs + kStrip);
                                       });
  }

  void add_values(const Strip& strip, const StripView& view, const float* weights) override {
    multiply_values<Dot>(strip, weights, {values_.get(), value_stride_}, pairs_of(view.keys), ahead_,
                         [](int64_t, Vec sums) ORTOPS_INLINE { return sums; });
  }

 private:
  void load_keys(Rows from, int64_t count) {
    const int64_t stride = key_stride_;
    for (int64_t c = 0; c < from.columns; c += 2 * kLanes) {
      float* to = &keys_[c / 2];
      for (int64_t key = 0; key < count; ++key) store(paired_channels(from, key, c), to + key * stride);
    }
  }

  void load_values(Rows from, int64_t count) {
    for (int64_t c = 0; c < from.columns; c += kLanes) {
      const float* at = from.data + c;
      float* to = &values_[c];
      for (int64_t key = 0; key + 1 < count; key += 2, at += 2 * from.stride, to += from.columns)
        store(side_by_side(load(at), load(at + from.stride)), to);
      if (count % 2 != 0) store(side_by_side(load(at), zeros()), to);
    }
  }

  const AttentionInputs& in_;
  LineQueue& ahead_;
  int64_t key_stride_;
  int64_t value_stride_;
  Buffer<float> rows_;    // for inputs that cannot be read in place
  Buffer<float> keys_;    // a row for each key, of its pairs of channels
  Buffer<float> values_;  // a row for each pair of keys
};

}  // namespace

std::unique_ptr<Products> bfloat16_products(const AttentionInputs& in, LineQueue& ahead) {
  return std::make_unique<Bfloat16Products>(in, ahead);
}

}  // namespace ortops::ORTOPS_ISA
ORTOPS_END_KERNELS
#endif
