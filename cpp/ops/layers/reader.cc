#include "ops/layers/reader.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "core/errors.h"

namespace ortops {
namespace {

constexpr int64_t kLargestSize = INT32_MAX;

bool has_gaps(const Tensor& tensor) {
  int64_t stride = 1;
  for (size_t axis = tensor.rank(); axis-- > 0; stride *= tensor.shape[axis]) {
    if (tensor.shape[axis] != 1 && tensor.strides[axis] != stride) return true;
  }
  return false;
}

bool wants_offsets([[maybe_unused]] TileSet tiles) {
#ifdef __x86_64__
  return tiles == TileSet::kAvxVnni || tiles == TileSet::kAvx512Vnni || tiles == TileSet::kAvx512Bf16;
#else
  return false;
#endif
}

}  // namespace

const std::byte* LayerReader::dense(const Tensor& tensor) {
  const auto* data = static_cast<const std::byte*>(tensor.data);
  if (data == nullptr || !has_gaps(tensor)) return data;
  const int64_t bytes = size_of(tensor.dtype);
  const int64_t count = tensor.size();
  std::byte* copy = copies_.emplace_back(count, bytes).get();
  for (int64_t i = 0; i < count; ++i) std::memcpy(copy + i * bytes, data + tensor.offset_of(i) * bytes, bytes);
  return copy;
}

const float* LayerReader::floats(Name name) {
  call_.expect_type(name, {DType::kFloat32});
  return reinterpret_cast<const float*>(dense(call_.input(name)));
}

const float* LayerReader::channels(Name name, int64_t width, float neutral) {
  const Tensor& tensor = call_.input(name);
  if (!tensor.present() || tensor.is_one_float32(neutral)) return nullptr;
  const float* data = floats(name);
  if (tensor.rank() != 1 || tensor.shape[0] != width) call_.expect_shape(name, {width});
  return data;
}

Residual LayerReader::residual(const Dims& shape, int64_t width) {
  const Tensor& given = call_.input("residual");
  if (!given.present() || given.is_one_float32(0)) return {};
  call_.expect_type("residual", {DType::kFloat32});
  if (given.shape == shape) return {floats("residual"), std::max<int64_t>(1, given.size() / width), width};
  // Leading axes along which it only repeats need no copy.
  Tensor spread = call_.broadcast("residual", shape);
  if (spread.size() == 0) return {};
  for (size_t axis = 0; axis < spread.rank() && spread.strides[axis] == 0; ++axis) {
    if (spread.size() / spread.shape[axis] < width) break;
    spread.shape[axis] = 1;
  }
  return {reinterpret_cast<const float*>(dense(spread)), spread.size() / width, width};
}

Normalizer LayerReader::normalizer(int64_t width) {
  const Normalizer norm{static_cast<NormKind>(call_.integer("norm", 0, static_cast<int>(NormKind::kRms))),
                        call_.real("epsilon"), channels("gain", width, 1), channels("shift", width, 0)};
  if (!std::isfinite(norm.epsilon) || norm.epsilon < 0)
    call_.reject("epsilon", "a finite number that is not negative", norm.epsilon);
  if (norm.kind == NormKind::kNone && (norm.gain != nullptr || norm.shift != nullptr))
    call_.reject("norm", "1 or 2 in a node with a gain or a shift", "0");
  return norm;
}

int64_t LayerReader::size(Name name) const { return call_.integer(name, 1, kLargestSize); }

const Dims& LayerReader::sizes(Name name) const {
  const Dims& sizes = call_.integers(name);
  int64_t product = 1;
  for (const int64_t size : sizes) {
    if (size < 1 || size > kLargestSize / product)
      call_.reject(name, "positive sizes with a product below 2^31", to_string(sizes));
    product *= size;
  }
  return sizes;
}

Weights LayerReader::weights(Name name, int64_t depth, int64_t width, int64_t panel_columns) {
  call_.expect_type(name, {DType::kFloat32, DType::kBfloat16, DType::kInt8});
  const Tensor& stored = call_.input(name);
  call_.expect_shape(
      name,
      {ceil_div(width, panel_columns), lines_for(depth, stored.dtype), panel_columns, depths_per_line(stored.dtype)},
      "[panels, lines, columns, depths]");
  return {dense(stored), stored.dtype, depth, width};
}

Layer LayerReader::layer(Name weight, Name scale, Name bias, int64_t depth, int64_t width) {
  if (precision_ != DType::kAbsent) call_.expect_type(weight, {precision_});
  Layer layer{weights(weight, depth, width), channels(scale, width, 1), channels(bias, width, 0)};
  precision_ = layer.weights.dtype;
  if (precision_ == DType::kInt8 && layer.weights.data != nullptr && wants_offsets(call_.tiles())) {
    offsets_.push_back(call_.prepared<std::vector<int32_t>>(weight, [&] { return unsigned_offsets(layer.weights); }));
    layer.weights.offsets = offsets_.back()->data();
  }
  return layer;
}

}  // namespace ortops
