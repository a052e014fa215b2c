// Softmax and its gradient along the middle axis of a contiguous float32 [outer, length, inner] block.
#pragma once

#include "simd/vector.h"

ORTOPS_BEGIN_KERNELS
namespace ortops::ORTOPS_ISA {

// What a line of nothing but -inf becomes.
enum class HiddenLines : uint8_t { kZeros, kNaN };

// In place. `spare` is scratch of the same size.
void softmax(float* logits, float* spare, int64_t outer, int64_t length, int64_t inner, HiddenLines hidden);

// result = probabilities * (grad - Σ grad * probabilities), and exactly zero in a line of zeros.
void softmax_grad(const float* probabilities, const float* grad, float* result, int64_t outer, int64_t length,
                  int64_t inner);

}  // namespace ortops::ORTOPS_ISA
ORTOPS_END_KERNELS
