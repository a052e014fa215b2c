// Checked arguments of the operators that work on one token at a time. Their activations are dense float32 rows.
#pragma once

#include <array>

#include "core/isa.h"
#include "core/tensor.h"
#include "core/tile_set.h"
#include "gemm/weights.h"

namespace ortops {

// Both are numbered as in a node.
enum class Activation : uint8_t { kNone, kRelu, kGelu, kTanhGelu, kSilu, kQuickGelu, kTanh };
enum class NormKind : uint8_t { kNone, kLayer, kRms };

// Throughout, a null pointer stands for a neutral input.
struct Normalizer {
  NormKind kind = NormKind::kNone;
  float epsilon = 0;
  const float* gain = nullptr;
  const float* shift = nullptr;
};

// Rows that repeat after `period` of them.
struct Residual {
  const float* data = nullptr;
  int64_t period = 1;
  int64_t width = 0;

  [[nodiscard]] const float* at(int64_t row, int64_t column = 0) const {
    return data == nullptr ? nullptr : data + (row < period ? row : row % period) * width + column;
  }
};

struct Layer {
  Weights weights;
  const float* scale = nullptr;
  const float* bias = nullptr;
};

// activation(layer(x)), times linear_half(x) in a gated pair, plus the residual.
struct Projection {
  Layer layer;
  Activation activation = Activation::kNone;
  Layer linear_half;
  Residual residual;
  float* output = nullptr;

  [[nodiscard]] bool is_gated() const { return linear_half.weights.dtype != DType::kAbsent; }
  [[nodiscard]] int64_t width() const { return layer.weights.width; }
};

// Projections of the same rows, with weights of one type and depth.
struct LinearArgs {
  TileSet tiles{};
  const float* input = nullptr;
  int64_t rows = 0;
  Normalizer before;
  std::array<Projection, 3> projections;
  int64_t count = 1;
  Normalizer after;  // of the first projection, which is then the only one
};

struct FeedForwardArgs {
  LinearArgs up;    // without an output
  LinearArgs down;  // without an input
};

struct NormArgs {
  const float* input = nullptr;
  int64_t rows = 0;
  int64_t width = 0;
  Residual residual;
  Normalizer norm;
  float* output = nullptr;
  float* sum = nullptr;
};

struct RotaryArgs {
  const float* input = nullptr;
  Dims shape;
  const float* cos = nullptr;
  const float* sin = nullptr;
  Dims table_strides;  // along the three leading axes
  int64_t turned = 0;  // channels
  bool interleaved = false;
  bool half_tables = false;
  float* output = nullptr;
};

struct EmbeddingArgs {
  Dims indices;  // from 0
  Weights table;
  int64_t panel_columns = 0;
  const float* scale = nullptr;
  Residual residual;
  float* output = nullptr;
};

ORTOPS_DECLARE_KERNEL(linear, LinearArgs);
ORTOPS_DECLARE_KERNEL(feed_forward, FeedForwardArgs);
ORTOPS_DECLARE_KERNEL(norm, NormArgs);
ORTOPS_DECLARE_KERNEL(rotary, RotaryArgs);
ORTOPS_DECLARE_KERNEL(embedding, EmbeddingArgs);

}  // namespace ortops
