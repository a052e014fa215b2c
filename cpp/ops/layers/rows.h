// The work on one row before and after a product.
#pragma once

#include "gemm/tile.h"
#include "ops/layers/args.h"

ORTOPS_BEGIN_KERNELS
namespace ortops::ORTOPS_ISA {

// `to` may be `from`.
void normalize(const Normalizer& norm, const float* from, int64_t width, float* to);

// Turns the sums of at most kGroupColumns columns into the projection's values. `to` may be `sums`.
// `linear_sums` are those of the linear half of a gated pair.
void finish(const Projection& projection, int64_t row, int64_t first_column, int64_t columns, const float* sums,
            const float* linear_sums, float* to);

// The part of `finish`, for these rows and columns, that a tile can do in its registers. That may be no column.
Ending ending_of(const Projection& projection, int64_t first_row, int64_t rows, int64_t first_column, int64_t columns);

}  // namespace ortops::ORTOPS_ISA
ORTOPS_END_KERNELS
