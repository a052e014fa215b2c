// The left side of a product: a block of rows, encoded as a tile wants them.
#pragma once

#include "gemm/tile.h"

ORTOPS_BEGIN_KERNELS
namespace ortops::ORTOPS_ISA {

// A rectangle of a weight. Its corner is at a whole panel and a whole segment.
struct Patch {
  const Weights* weights = nullptr;
  int64_t first_column = 0;
  int64_t columns = 0;  // at most kGroupColumns
  int64_t first_depth = 0;
  int64_t depth = 0;
};

class Factors {
 public:
  Factors(const Tile& tile, int64_t most_rows, int64_t most_depth);

  // Takes at most kRowsAtOnce rows that are `stride` apart. A row's encoding depends on that row alone. An infinity
  // counts as NaN.
  void encode(int64_t first_row, int64_t rows, const float* values, int64_t depth, int64_t stride);

  // Takes rows that are `stride` apart where they lie, in place of encoding them, if the tile can read them there.
  bool borrow(const float* rows, int64_t depth, int64_t stride, bool are_cold);

  // Multiplies the first `rows` by the patch, into `sums`, whose rows are kGroupColumns apart, or as far as it reaches
  // into `ending`. Meanwhile it fetches the start of `next`, if that has weights, and runs errands.
  void multiply(int64_t rows, const Patch& patch, float* sums, bool accumulate, const Ending& ending, const Patch& next,
                Errands& errands);

 private:
  const Tile& tile_;
  int64_t capacity_;  // rows
  // Segment after segment, so that a block reads adjacent memory.
  Buffer<std::byte> encoded_;
  Buffer<float> scales_;
  const float* borrowed_ = nullptr;
  int64_t borrowed_stride_ = 0;
  bool are_cold_ = false;
};

}  // namespace ortops::ORTOPS_ISA
ORTOPS_END_KERNELS
