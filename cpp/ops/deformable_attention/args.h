// Checked arguments of DeformableAttention and DeformableAttentionGrad. N counts the points of all levels.
#pragma once

#include <vector>

#include "core/isa.h"
#include "core/tensor.h"

namespace ortops {

// Lies within the K pixels of the values.
struct Level {
  int32_t height;
  int32_t width;
  int32_t start;
};

struct DeformableInputs {
  Tensor value;                 // [B, K, H, C]
  std::vector<Level> of_point;  // [N]
  Tensor locations;             // [B, Q, H, N, 2]
  Tensor weights;               // [B, Q, H, N]
  Tensor location_scale;        // like the locations, or absent
  Tensor location_origin;       // like the locations, or absent
  bool discrete = false;
  bool softmax_weights = false;

  [[nodiscard]] int64_t batch() const { return value.shape[0]; }
  [[nodiscard]] int64_t pixels() const { return value.shape[1]; }
  [[nodiscard]] int64_t heads() const { return value.shape[2]; }
  [[nodiscard]] int64_t channels() const { return value.shape[3]; }
  [[nodiscard]] int64_t queries() const { return locations.shape[1]; }
  [[nodiscard]] int64_t points() const { return locations.shape[3]; }
};

struct DeformableArgs {
  DeformableInputs in;
  Tensor output;  // [B, Q, H, C]
};

// Any gradient may be absent.
struct DeformableGradArgs {
  DeformableInputs in;
  Tensor grad;  // [B, Q, H, C]
  Tensor grad_value;
  Tensor grad_locations;
  Tensor grad_weights;
};

ORTOPS_DECLARE_KERNEL(deformable_attention, DeformableArgs);
ORTOPS_DECLARE_KERNEL(deformable_attention_grad, DeformableGradArgs);

}  // namespace ortops
