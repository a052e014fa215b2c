// Softmax and its gradient along the middle axis of a contiguous float32 [outer, length, inner] block, in place.
#pragma once

#include "simd/vector.h"

ORTOPS_BEGIN_KERNELS
namespace ortops::ORTOPS_ISA {

// What a line of nothing but -inf becomes.
enum class HiddenLines : uint8_t { kZeros, kNaN };

void softmax(float* logits, int64_t outer, int64_t length, int64_t inner, HiddenLines hidden);

// grad = probabilities * (grad - Σ grad * probabilities), and exactly zero in a line of zeros.
void softmax_grad(const float* probabilities, float* grad, int64_t outer, int64_t length, int64_t inner);

}  // namespace ortops::ORTOPS_ISA
ORTOPS_END_KERNELS
