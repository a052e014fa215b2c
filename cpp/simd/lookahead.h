// Fetches the memory that a kernel needs next, a few rows at a time, while it computes on what it has. A burst of
// prefetches would stall on the miss queue just as the loads would.
#pragma once

#include <algorithm>

#include "simd/vector.h"

ORTOPS_BEGIN_KERNELS
namespace ortops::ORTOPS_ISA {

class Lookahead {
 public:
  // Forgets what is left. What is added from now on should be fetched within this many calls of `step`.
  void restart(int64_t steps, bool streams = false) {
    streams_ = streams;
    steps_ = std::max<int64_t>(steps, 1);
    count_ = 0;
  }

  // Whether there is so little arithmetic that memory sets the pace. Then the steps must be small and frequent.
  [[nodiscard]] bool streams() const { return streams_; }

  void add(Matrix from, int64_t rows, int64_t columns) {
    if (from.column_stride != 1 || rows <= 0 || count_ == kMostRegions) return;
    const int64_t element = size_of(from.dtype);
    regions_[count_++] = {from.data, from.row_stride * element,       columns * element,
                          rows,      ceil_div(rows * kParts, steps_), kParts - 1};
  }

  HWY_INLINE void step() {
    for (int64_t i = 0; i < count_; ++i) {
      Region& region = regions_[i];
      if (region.rows_left == 0) continue;
      region.parts_due += region.parts_per_step;
      const int64_t rows = std::min(region.rows_left, region.parts_due / kParts);
      region.parts_due %= kParts;
      if (rows == 0) continue;
      if (region.stride == region.bytes) {
        prefetch(region.next, rows * region.bytes);
      } else {
        for (int64_t row = 0; row < rows; ++row) prefetch(region.next + row * region.stride, region.bytes);
      }
      region.next += rows * region.stride;
      region.rows_left -= rows;
    }
  }

 private:
  struct Region {
    const std::byte* next;
    int64_t stride;
    int64_t bytes;
    int64_t rows_left;
    int64_t parts_per_step;
    int64_t parts_due;
  };
  // Of a row. A whole number of rows a step would be done early, and leave the memory idle.
  static constexpr int64_t kParts = 16;
  static constexpr int64_t kMostRegions = 8;

  Region regions_[kMostRegions] = {};
  int64_t count_ = 0;
  int64_t steps_ = 1;
  bool streams_ = false;
};

}  // namespace ortops::ORTOPS_ISA
ORTOPS_END_KERNELS
