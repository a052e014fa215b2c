// The stored form of a weight, which every tile reads in place. docs/onnx.md defines it.
//
// A panel holds 16 columns. A line of it is 64 bytes: for each column, as many adjacent depths as fit four bytes.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "core/tensor.h"

namespace ortops {

inline constexpr int64_t kPanelColumns = 16;
inline constexpr int64_t kWordBytes = 4;
inline constexpr int64_t kLineBytes = kPanelColumns * kWordBytes;
// The depth is padded to this many lines, which in int8 are one block of the rotation.
inline constexpr int64_t kLinesPerBlock = 16;

// The depth is summed in segments of at most this many lines. Four panels of one fit the first cache level, its float
// sums are short enough to stay accurate, and its integer sums fit 32 bits.
inline constexpr int64_t kSegmentLines = 96;

constexpr int64_t depths_per_line(DType dtype) { return kWordBytes / size_of(dtype); }
constexpr int64_t lines_for(int64_t depth, DType dtype) {
  return ceil_div(depth * size_of(dtype), kLinesPerBlock * kWordBytes) * kLinesPerBlock;
}

// Some lines of adjacent panels.
struct Chunk {
  const std::byte* data = nullptr;
  int64_t panel_stride = 0;
  int64_t lines = 0;

  [[nodiscard]] Chunk from(int64_t panel) const { return {data + panel * panel_stride, panel_stride, lines}; }
};

struct Weights {
  const std::byte* data = nullptr;
  DType dtype = DType::kAbsent;
  int64_t depth = 0;
  int64_t width = 0;
  const int32_t* offsets = nullptr;  // see `unsigned_offsets`

  [[nodiscard]] int64_t lines() const { return lines_for(depth, dtype); }
  [[nodiscard]] int64_t panels() const { return ceil_div(width, kPanelColumns); }
  [[nodiscard]] const std::byte* line(int64_t panel, int64_t index) const {
    return data + (panel * lines() + index) * kLineBytes;
  }
};

// x86's dot product wants one unsigned factor, so activations get 128 added. This undoes it, for each segment and
// column of an int8 weight.
std::vector<int32_t> unsigned_offsets(const Weights& weights);

}  // namespace ortops
