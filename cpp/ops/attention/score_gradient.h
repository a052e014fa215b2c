// The probabilities of one tile and the gradient of its scores, recomputed from the forward pass's row statistics:
//   P = exp(S - max) / sum,  dP = dropout(dO V^T),  delta = dO . O,  dS = P * (dP - delta)
#pragma once

#include "ops/attention/scorer.h"

ORTOPS_BEGIN_KERNELS
namespace ortops::ORTOPS_ISA {

// What stays the same for a block from tile to tile.
struct BlockRows {
  explicit BlockRows(const AttentionInputs& in);

  // `outputs` is scratch of the size of `grads`.
  void read(const AttentionGradArgs& args, const Unit& unit, const Block& next, float* outputs);

  Block block = {};
  Rows queries;  // as the scorer takes them, in `query_copy`
  Buffer<float> query_copy;
  Buffer<float> grads;  // zero in a row with nothing visible
  float maxima[kTile] = {};
  float inverse_sums[kTile] = {};
  float deltas[kTile] = {};
};

// Scratch for one thread.
class ScoreGradient {
 public:
  ScoreGradient(const AttentionInputs& in, const Visibility& visibility);

  void load_tile(const Unit& unit, int64_t tile);
  // False if the tile adds nothing. Otherwise the span of both results is filled.
  bool compute(const Unit& unit, const BlockRows& rows, const TileView& view);
  // Takes `gradient` from the final scores, where the bias is added, back to the products q . k.
  void undo_softcap(int64_t rows, Range span);

  [[nodiscard]] bool prefetches(const Unit& unit) const { return scorer_.prefetching(unit) != Prefetching::kNone; }
  Lookahead& lookahead() { return scorer_.lookahead(); }
  [[nodiscard]] const float* weights() const { return weights_.get(); }  // P after dropout
  [[nodiscard]] const float* gradient() const { return gradient_.get(); }

 private:
  template <bool kDropout>
  void combine(const BlockRows& rows, Range span, const uint64_t* kept);

  const AttentionInputs& in_;
  Scorer scorer_;
  Buffer<float> values_;  // transposed: [value width, kTile]
  Buffer<float> weights_;
  Buffer<float> gradient_;
  Buffer<float> cap_slopes_;
};

}  // namespace ortops::ORTOPS_ISA
ORTOPS_END_KERNELS
