// A tile multiplies rows by one segment of a strip of weights. It is all that depends on a processor's features.
#pragma once

#include <algorithm>

#include "core/tile_set.h"
#include "gemm/errands.h"
#include "gemm/weights.h"
#include "simd/vector.h"

ORTOPS_BEGIN_KERNELS
namespace ortops::ORTOPS_ISA {

inline constexpr int64_t kStripPanels = 4;
// Sums are kept for a group of columns at a time. A group is a whole number of segments in any precision, so that it
// can go straight into the next product.
inline constexpr int64_t kGroupColumns = kSegmentLines * kWordBytes;

// Of the next strip, when so many are left. A lone panel has too few sums to keep the multipliers busy.
constexpr int64_t strip_panels(int64_t columns) {
  const int64_t panels = ceil_div(columns, kPanelColumns);
  return panels == kStripPanels + 1 ? kStripPanels - 1 : std::min(panels, kStripPanels);
}

// The columns of the strips that have only full panels.
constexpr int64_t full_strip_columns(int64_t columns) {
  int64_t full = 0;
  while (full < columns && strip_panels(columns - full) * kPanelColumns <= columns - full)
    full += strip_panels(columns - full) * kPanelColumns;
  return full;
}

// The work around a product takes rows in batches, which overlaps their reductions and stays in the first cache level.
inline constexpr int64_t kRowsAtOnce = std::min<int64_t>(8, kLanes);

// How a tile wants a segment of a row. The integer ones are rotated and quantized.
enum class Encoding : uint8_t {
  kFloat32,
  kBfloat16,
  kInt8,
  kUint8,  // with 128 added
  kInt16,  // the even depths, and after kSegmentBytes the odd ones
  kQuads,  // a `QuadRow`
};

inline constexpr int64_t kSegmentBytes = kSegmentLines * kWordBytes;

// See quads.h.
struct alignas(kCacheLine) QuadRow {
  // What the larger side of a quad adds up to. Four equal values lose nothing.
  static constexpr float kReach = 124;
  // A step may be this much too fine, so that float rounding never coarsens one that fits exactly.
  static constexpr float kSlack = 0.02F;
  static_assert(kReach * (1 + kSlack) + 4 * 0.5F < 129, "four rounded bytes must add up to at most 128");

  int8_t bytes[kSegmentBytes];
  int32_t steps[kSegmentLines / 2];  // two of 16 bits for each pair of lines
  int32_t offset;                    // undoes the 128 that is added to each weight
};

constexpr int64_t row_bytes(Encoding encoding) {
  if (encoding == Encoding::kQuads) return sizeof(QuadRow);
  return (encoding == Encoding::kInt16 ? 2 : 1) * kSegmentBytes;
}

// Complete sums can go from the registers to an output, as sum * scale + bias + residual.
struct Ending {
  float* output = nullptr;          // null if they stay sums
  const float* residual = nullptr;  // may be null
  int64_t stride = 0;               // between the rows of both
  const float* scale = nullptr;
  const float* bias = nullptr;
  int64_t columns = 0;  // the later ones stay sums

  [[nodiscard]] Ending from(int64_t column) const {
    if (column >= columns) return {};
    return {output + column, residual == nullptr ? nullptr : residual + column, stride, scale + column, bias + column,
            columns - column};
  }
};

struct TileBlock {
  const std::byte* factors;  // with room for a multiple of the tile's `row_step`, unless they are float32
  int64_t factor_stride;     // `row_bytes`, unless they are float32
  bool factors_are_cold;     // float32 ones that may not be in any cache
  const float* row_scales;   // of an integer encoding
  int64_t rows;
  Chunk weights;
  int64_t panels;          // at most kStripPanels
  const int32_t* offsets;  // of each column, for kUint8
  float* sums;             // rows are kGroupColumns apart
  bool accumulate;
  Ending ending;
  Chunk ahead;  // what the next block will read, to be fetched meanwhile
  Errands* errands;
};

// A sum's bits depend on the tile, but never on the rows or panels that share its block.
struct Tile {
  Encoding encoding;
  int64_t segment_depth;
  int64_t depth_step;  // it takes a multiple of this many depths, a power of two
  int64_t row_step;    // it works best on a multiple of this many rows
  void (*multiply)(const TileBlock&);
  // Around a thread's blocks.
  void (*enter)() = [] {};
  void (*leave)() = [] {};
  bool takes_endings = false;

  [[nodiscard]] int64_t padded(int64_t depth) const { return ((depth - 1) | (depth_step - 1)) + 1; }
};

Tile tile_for(TileSet tiles, DType weights);

#if HWY_TARGET == HWY_AVX3
Tile amx_tile(DType weights);  // int8 or bfloat16
#endif

}  // namespace ortops::ORTOPS_ISA
ORTOPS_END_KERNELS
