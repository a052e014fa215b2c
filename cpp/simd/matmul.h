// The matrix product of blocks that fit the first two cache levels.
#pragma once

#include "simd/lookahead.h"
#include "simd/vector.h"

ORTOPS_BEGIN_KERNELS
namespace ortops::ORTOPS_ISA {

// The rounding error of one chain of additions grows with its length, and large logits magnify it.
inline constexpr int64_t kLongestSum = 64;

// So a longer sum is taken in runs of this depth, and the last one shorter.
constexpr int64_t run_depth(int64_t depth) {
  return depth <= kLongestSum ? depth : ceil_div(depth, ceil_div(depth, kLongestSum));
}

// C[rows, columns] = A[rows, depth] B[depth, columns], or C += that. C's rows are filled up to a whole vector.
//
// A is read one element at a time, so swapping its strides transposes it for free. Each element of the product is
// summed in an order that `depth` alone decides, however the block is cut into register tiles.
struct Product {
  const float* a;
  int64_t a_row_stride;
  int64_t a_depth_stride;
  const float* b;
  int64_t b_stride;
  float* c;
  int64_t c_stride;
  int64_t rows;
  int64_t columns;
  int64_t depth;
  bool accumulate;
  Lookahead* lookahead = nullptr;
  // Where B is read just once, each load can ask for the byte this far on, at far less cost than a lookahead's step.
  int64_t b_ahead = 0;
  // With these, C is a final result: each row is multiplied by its factor, and nothing is written past `columns`.
  // Only without `accumulate`, and for a depth from 1 to kLongestSum.
  const float* row_factors = nullptr;
  // Lets a lone row take its terms in a faster order than that of several rows.
  bool reorders_lone_row = false;

  [[nodiscard]] bool streams() const { return lookahead != nullptr && lookahead->streams(); }
};

void multiply(const Product& product);

// The width of a register tile, and of one that holds a single row.
inline constexpr int kMostVectors = kRegisters / 8;
inline constexpr int kMostVectorsOfRow = 4;

// A lookahead steps once for each register tile or, if it streams, after this much of each tile's depth.
inline constexpr int64_t kDepthPerStep = 8;

// About how many steps that makes.
constexpr int64_t lookahead_steps(int64_t rows, int64_t columns, int64_t depth, bool streams = false) {
  return ceil_div(rows, 6) * ceil_div(columns, kLanes * (rows == 1 ? kMostVectorsOfRow : kMostVectors)) *
         (streams ? ceil_div(depth, kDepthPerStep) : 1);
}

// C[rows, columns] = A[rows, depth] B[columns, depth]^T, for rows too few to pay for transposing B, or columns too few
// to fill a vector. C's rows are filled up to one. The lookahead steps once per kDotsPerStep columns of kMostDotRows
// rows.
inline constexpr int64_t kMostDotRows = 4;
inline constexpr int64_t kDotsPerStep = 4;
void multiply_by_rows(const Product& product);

}  // namespace ortops::ORTOPS_ISA
ORTOPS_END_KERNELS
