// A tile multiplies rows by one segment of a strip of weights. It is all that depends on a processor's features.
#pragma once

#include "core/tile_set.h"
#include "gemm/errands.h"
#include "gemm/weights.h"
#include "simd/vector.h"

ORTOPS_BEGIN_KERNELS
namespace ortops::ORTOPS_ISA {

inline constexpr int64_t kStripPanels = 4;
inline constexpr int64_t kStripColumns = kStripPanels * kPanelColumns;
// Sums are kept for a group of columns at a time. A group is a whole number of segments in any precision, so that it
// can go straight into the next product.
inline constexpr int64_t kGroupColumns = kSegmentLines * kWordBytes;

// How a tile wants a segment of a row. The integer ones are rotated and quantized, and differ only in spelling.
enum class Encoding : uint8_t {
  kFloat32,
  kBfloat16,
  kInt8,
  kUint8,  // with 128 added
  kInt16,  // the even depths, and after kSegmentBytes the odd ones
};

inline constexpr int64_t kSegmentBytes = kSegmentLines * kWordBytes;
constexpr int64_t row_bytes(Encoding encoding) { return (encoding == Encoding::kInt16 ? 2 : 1) * kSegmentBytes; }

struct TileBlock {
  const std::byte* factors;  // `row_bytes` apart, with room for a multiple of the tile's `row_step`
  const float* row_scales;   // of an integer encoding
  int64_t rows;
  Chunk weights;
  int64_t panels;          // at most kStripPanels
  const int32_t* offsets;  // of each column, for kUint8
  float* sums;             // rows are kGroupColumns apart
  bool accumulate;
  Chunk ahead;  // what the next block will read, to be fetched meanwhile
  Errands* errands;
};

// A sum's bits depend on the tile, but never on the rows or panels that share its block.
struct Tile {
  Encoding encoding;
  int64_t segment_depth;
  int64_t row_step;  // it works best on a multiple of this many rows
  void (*multiply)(const TileBlock&);
  // Around a thread's blocks.
  void (*enter)() = [] {};
  void (*leave)() = [] {};
};

Tile tile_for(TileSet tiles, DType weights);

#if HWY_TARGET == HWY_AVX3
Tile amx_tile(DType weights);  // int8 or bfloat16
#endif

}  // namespace ortops::ORTOPS_ISA
ORTOPS_END_KERNELS
