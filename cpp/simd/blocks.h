// Moving blocks between tensors of any type and strides, and the float32 scratch that kernels compute on.
#pragma once

#include "simd/vector.h"

ORTOPS_BEGIN_KERNELS
namespace ortops::ORTOPS_ISA {

// to[r * to_stride + c] = factor * from(r, c), exactly `columns` to a row.
void read_block(Matrix from, int64_t rows, int64_t columns, float* to, int64_t to_stride, float factor = 1);

// The same, with zeros after each row up to `to_stride`, which is `columns` rounded up to whole vectors.
void read_padded(Matrix from, int64_t rows, int64_t columns, float* to, float factor = 1);

// to[c * to_stride + r] = factor * from(r, c), with zeros after each row of `to` up to a whole vector.
void read_transposed(Matrix from, int64_t rows, int64_t columns, float* to, int64_t to_stride, float factor = 1);

// to(r, c) = factor * from[r * from_stride + c].
void write_block(const float* from, int64_t from_stride, int64_t rows, int64_t columns, Matrix to, float factor = 1);

// The same, with a factor for each row.
void write_block(const float* from, int64_t from_stride, int64_t rows, int64_t columns, Matrix to,
                 const float* factors);

// One element as float32.
float read_one(const Tensor& tensor, int64_t offset);

// The lowest `count` bits, for a count from 0 to 64.
constexpr uint64_t low_bits(int64_t count) { return count >= 64 ? ~uint64_t{0} : (uint64_t{1} << count) - 1; }

}  // namespace ortops::ORTOPS_ISA
ORTOPS_END_KERNELS
