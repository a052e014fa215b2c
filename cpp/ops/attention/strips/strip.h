// A strip is up to three vectors of one head's queries, one query in each lane. All its matrices are transposed: a row
// for each channel or key, kStrip floats apart. So its softmax never looks across lanes, and a query's result does not
// depend on which others are beside it.
#pragma once

#include "ops/attention/visibility.h"
#include "simd/line_queue.h"

ORTOPS_BEGIN_KERNELS
namespace ortops::ORTOPS_ISA {

inline constexpr int kStripVectors = 3;
inline constexpr int64_t kStrip = kStripVectors * kLanes;
// Keys are scored and weighed in whole groups, which start at a multiple of this.
inline constexpr int kKeyGroup = 4;
// The rows of a register tile. They divide every usual head width.
inline constexpr int kTileRows = kRegisters / 4;
// A matrix has room for a multiple of this many rows, whichever product reads or writes it.
inline constexpr int64_t kRowPadding = 32;

// For rows of that many floats: an odd number of cache lines, so that a column falls into all the cache's sets.
constexpr int64_t spread_stride(int64_t floats) {
  constexpr int64_t kLine = kCacheLine / sizeof(float);
  return (ceil_div(floats, kLine) | 1) * kLine;
}

// The state of the recurrence, in a caller's floats.
struct Strip {
  Strip() = default;
  Strip(const AttentionInputs& in, const Block& rows, float* memory)
      : block(rows),
        lanes(round_up(rows.queries, kLanes)),
        maxima(memory),
        sums(maxima + kStrip),
        decays(sums + kStrip),
        units(decays + kStrip),
        queries(units + kStrip),
        output(queries + round_up(in.width(), kRowPadding) * kStrip) {}

  static int64_t floats(const AttentionInputs& in) {
    return (4 + round_up(in.width(), kRowPadding) + round_up(in.value_width(), kRowPadding)) * kStrip;
  }

  Block block = {};
  int64_t lanes = 0;
  float* maxima = nullptr;
  float* sums = nullptr;     // Σ exp(score - maximum)
  float* decays = nullptr;   // what the last tile's new maxima leave of all that came before
  float* units = nullptr;    // of queries that are rounded to integers
  float* queries = nullptr;  // as the products want them
  float* output = nullptr;   // Σ exp(score - maximum) value
};

// A strip against a tile of keys. The words have a bit per key.
struct StripView {
  int64_t tile;
  uint64_t any;  // some query sees the key
  uint64_t all;  // every query does
  Range keys;    // from the first to the last of `any`
  Range span;    // the same, widened to whole groups
};

// result[row, lane] = Σ a[row, step] · b[step, lane]. An element is 32 bits: a float, or a pair of 16-bit factors.
struct StripProduct {
  const float* a;
  int64_t a_row_stride;
  int64_t a_step_stride;
  const float* b;
  Range rows;  // taken up to a multiple of kKeyGroup
  int64_t steps;
  int64_t lanes;
};

template <class Dot, int kRows, int kVectors, class Finish>
HWY_INLINE void multiply_strip_tile(const StripProduct& p, int64_t row, LineQueue& ahead, const Finish& finish) {
  Vec sums[kRows][kVectors];
  HWY_UNROLL(24)
  for (int i = 0; i < kRows * kVectors; ++i) sums[i / kVectors][i % kVectors] = zeros();
  const int64_t row_stride = p.a_row_stride;
  const int64_t step_stride = p.a_step_stride;
  const float* a = p.a + row * row_stride;
  const float* b = p.b;
  const auto step = [&]() ORTOPS_INLINE {
    Vec lanes[kVectors];
    HWY_UNROLL(3)
    for (int v = 0; v < kVectors; ++v) lanes[v] = load(b + v * kLanes);
    HWY_UNROLL(8)
    for (int r = 0; r < kRows; ++r) {
      const Vec factor = splat(a[r * row_stride]);
      HWY_UNROLL(3)
      for (int v = 0; v < kVectors; ++v) sums[r][v] = Dot::add(sums[r][v], factor, lanes[v]);
    }
    a += step_stride;
    b += kStrip;
  };
  for (const uint64_t line : ahead.take(p.steps)) {
    prefetch_line(line);
    step();
  }
  const float* const end = p.b + p.steps * kStrip;
  while (b != end) step();
  HWY_UNROLL(24)
  for (int i = 0; i < kRows * kVectors; ++i)
    finish(row + i / kVectors, i % kVectors * kLanes, sums[i / kVectors][i % kVectors]);
}

// Hands each vector of the result to `finish(row, lane, sums)`. `Dot::add(sums, a, b)` is one step.
template <class Dot, class Finish>
HWY_INLINE void multiply_strip(const StripProduct& p, LineQueue& ahead, const Finish& finish) {
  with_constant<kStripVectors>(p.lanes / kLanes, [&](auto vectors) ORTOPS_INLINE {
    int64_t row = p.rows.begin;
    for (; p.rows.end - row > kTileRows - kKeyGroup; row += kTileRows)
      multiply_strip_tile<Dot, kTileRows, vectors()>(p, row, ahead, finish);
    if constexpr (kTileRows > kKeyGroup) {
      if (row < p.rows.end) multiply_strip_tile<Dot, kKeyGroup, vectors()>(p, row, ahead, finish);
    }
  });
}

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
