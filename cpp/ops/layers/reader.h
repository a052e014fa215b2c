// The checks that the layer operators share. What a reader returns is valid while it lives.
#pragma once

#include <memory>
#include <vector>

#include "core/buffer.h"
#include "core/operator.h"
#include "ops/layers/args.h"

namespace ortops {

class LayerReader {
 public:
  explicit LayerReader(Call& call) : call_(call) {}

  // A float32 input, copied only if it has gaps.
  const float* floats(Name name);
  // One float32 for each of `width` channels, or null for the lone value `neutral`.
  const float* channels(Name name, int64_t width, float neutral);
  // The input `residual`, for an output of this shape whose rows are `width` long.
  Residual residual(const Dims& shape, int64_t width);
  // The attributes `norm` and `epsilon`, and the inputs `gain` and `shift`.
  Normalizer normalizer(int64_t width);
  // An attribute that is a size.
  [[nodiscard]] int64_t size(Name name) const;
  // An attribute that is the last axes of an output.
  [[nodiscard]] const Dims& sizes(Name name) const;

  Weights weights(Name name, int64_t depth, int64_t width, int64_t panel_columns = kPanelColumns);
  // All layers of a call have the type of the first.
  Layer layer(Name weight, Name scale, Name bias, int64_t depth, int64_t width);

 private:
  const std::byte* dense(const Tensor& tensor);

  Call& call_;
  DType precision_ = DType::kAbsent;
  std::vector<Buffer<std::byte>> copies_;
  std::vector<std::shared_ptr<const std::vector<int32_t>>> offsets_;
};

}  // namespace ortops
