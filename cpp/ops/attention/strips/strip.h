// A strip is up to three vectors of queries, one query in each lane. Its queries and scores are transposed: a row for
// each channel or key, kStrip floats apart. So its softmax never looks across lanes, and a query's result does not
// depend on which others are beside it.
#pragma once

#include "ops/attention/visibility.h"

ORTOPS_BEGIN_KERNELS
namespace ortops::ORTOPS_ISA {

inline constexpr int kStripVectors = 3;
inline constexpr int64_t kStrip = kStripVectors * kLanes;
// Keys are scored and weighed in whole groups, which start at a multiple of this.
inline constexpr int kKeyGroup = 4;

// The state of the recurrence, in a caller's floats.
struct Strip {
  Strip() = default;
  Strip(const AttentionInputs& in, const Block& rows, float* memory)
      : block(rows),
        lanes(round_up(rows.rows(), kLanes)),
        stride(round_up(in.value_width(), kLanes)),
        maxima(memory),
        sums(maxima + kStrip),
        decays(sums + kStrip),
        units(decays + kStrip),
        output(units + kStrip),
        queries(output + stride * kStrip) {}

  static int64_t floats(const AttentionInputs& in) {
    return (4 + round_up(in.value_width(), kLanes) + round_up(in.width(), kLanes)) * kStrip;
  }

  Block block;
  int64_t lanes;
  int64_t stride;  // of the output
  bool has_output = false;
  float* maxima;
  float* sums;     // Σ exp(score - maximum)
  float* decays;   // what the last tile's new maxima leave of all that came before
  float* units;    // of queries that are rounded to integers
  float* output;   // Σ exp(score - maximum) value, with a row for each query
  float* queries;  // as the products want them
};

// A strip against a tile of keys. The words have a bit per key.
struct StripView {
  int64_t tile;
  uint64_t any;  // some query sees the key
  uint64_t all;  // every query does
  Range keys;    // from the first to the last of `any`
  Range span;    // the same, widened to whole groups
};

// Calls `body(key, lane, index)` for each vector of a view's scores.
template <class Body>
HWY_INLINE void for_each_score(const Strip& strip, Range keys, const Body& body) {
  const int64_t lanes = strip.lanes;
  for (int64_t lane = 0; lane < lanes; lane += kLanes) {
    for (int64_t key = keys.begin; key < keys.end; ++key) body(key, lane, key * kStrip + lane);
  }
}

}  // namespace ortops::ORTOPS_ISA
ORTOPS_END_KERNELS
