// What lies between a strip's first product and its softmax:
//   s = softcap * tanh(s / softcap);  s += bias - slope * |pos - j|;  s = -inf where hidden
// Masks, biases and positions are those of the padded batch, which a `Placement` leads to.
#pragma once

#include <array>

#include "ops/attention/strips/strip.h"

ORTOPS_BEGIN_KERNELS
namespace ortops::ORTOPS_ISA {

// Outside these tiles, a range of a sequence's queries sees nothing.
Range visible_tiles(const AttentionInputs& in, const Placement& placement, Range queries);

// Whether a strip may hold the queries of several heads.
inline bool treats_heads_alike(const AttentionInputs& in) {
  return in.mask.head_stride == 0 && !in.bias.present() && !in.slopes.present();
}

// Scratch for one thread.
class Rules {
 public:
  explicit Rules(const AttentionInputs& in);

  const StripView& view(const Placement& placement, const Block& block, int64_t tile);
  // For the view that was made last.
  void apply(const Placement& placement, const Strip& strip, const StripView& view, float* scores);

 private:
  StripView make_view(const Placement& placement, const Block& block, int64_t tile);
  void add_bias(const Placement& placement, const Strip& strip, const StripView& view, float* scores);
  void add_alibi(const Placement& placement, const Strip& strip, const StripView& view, float* scores) const;
  void hide(const Strip& strip, const StripView& view, float* scores) const;

  const AttentionInputs& in_;
  std::array<int64_t, 6> subject_ = {};  // all that the view depends on: heads often share one
  StripView view_ = {};
  Buffer<float> bias_;      // like the scores
  Buffer<float> gathered_;  // a row for each query
  // The low and the high half of each query's word of visible keys, if the view's queries differ.
  HWY_ALIGN int32_t words_[2][kStrip] = {};
};

}  // namespace ortops::ORTOPS_ISA
ORTOPS_END_KERNELS
