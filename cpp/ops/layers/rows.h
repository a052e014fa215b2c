// The work on rows before and after a product.
#pragma once

#include "gemm/tile.h"
#include "ops/layers/args.h"

ORTOPS_BEGIN_KERNELS
namespace ortops::ORTOPS_ISA {

struct Range {
  int64_t first;
  int64_t count;
};

// Fewer if they are wide.
constexpr int64_t rows_per_batch(int64_t width) {
  if (width <= kGroupColumns) return kRowsAtOnce;
  return width <= 4 * kGroupColumns ? kRowsAtOnce / 2 : 2;
}

// Calls `body(batch)` for the rows, which are that wide, a batch at a time.
template <class Body>
HWY_INLINE void for_each_batch(Range rows, int64_t width, const Body& body) {
  const int64_t step = rows_per_batch(width);
  for (int64_t r = 0; r < rows.count; r += step) body(Range{rows.first + r, std::min(step, rows.count - r)});
}

// Of one batch of dense rows. `to` may be `from`.
void normalize(const Normalizer& norm, const float* from, int64_t rows, int64_t width, float* to);

// Of at most kGroupColumns columns, in rows that are as far apart.
struct Sums {
  float* values;
  const float* linear_half;  // of a gated pair

  [[nodiscard]] Sums at(int64_t row, int64_t column = 0) const {
    return {values + row * kGroupColumns + column, linear_half + row * kGroupColumns + column};
  }
};

// Turns sums into the projection's values: in its output, or in place if it has none.
void finish(const Projection& projection, Range rows, Range columns, const Sums& sums);

// The part of `finish`, for these rows and columns, that a tile can do in its registers. That may be no column.
Ending ending_of(const Projection& projection, Range rows, Range columns);

}  // namespace ortops::ORTOPS_ISA
ORTOPS_END_KERNELS
