#include "array.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <utility>

namespace ortops::tests {
namespace {

// Subnormals become zero, and no test stores a finite number that is too large.
uint16_t to_float16(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  const int exponent = std::min(static_cast<int>(bits >> 23 & 0xFF) - 127 + 15, 31);
  return (bits >> 16 & 0x8000) | (exponent <= 0 ? 0 : exponent << 10 | (bits >> 13 & 0x3FF));
}

double from_float16(uint16_t bits) {
  const int exponent = bits >> 10 & 31;
  const int fraction = bits & 0x3FF;
  double size = exponent == 0 ? std::ldexp(fraction, -24) : std::ldexp(1024 + fraction, exponent - 25);
  if (exponent == 31) size = fraction == 0 ? INFINITY : NAN;
  return bits >> 15 != 0 ? -size : size;
}

}  // namespace

Array::Array(DType type, Dims sizes, double fill)
    : dtype(type), shape(std::move(sizes)), values(element_count(shape), fill) {}

int64_t Array::index(std::initializer_list<int64_t> position) const {
  const int64_t* along = position.end() - shape.size();
  int64_t result = 0;
  for (const int64_t length : shape) {
    result = result * length + (length == 1 ? 0 : *along);
    ++along;
  }
  return result;
}

Dims Array::spread_over(const Dims& target) const {
  return offsets(Tensor::contiguous(nullptr, dtype, shape).broadcast_to(target));
}

Array Array::transposed(const Dims& perm) const {
  const Tensor view = Tensor::contiguous(nullptr, dtype, shape).permuted(perm);
  Array result(dtype, view.shape);
  int64_t next = 0;
  for (const int64_t offset : offsets(view)) result.values[next++] = values[offset];
  return result;
}

Array integers(DType dtype, const Dims& values) {
  Array result(dtype, {std::ssize(values)});
  result.values.assign(values.begin(), values.end());
  return result;
}

Dims offsets(const Tensor& view) {
  Dims result(view.size());
  if (result.empty()) return result;
  int64_t known = 1;
  for (size_t axis = view.rank(); axis-- > 0;) {
    for (int64_t i = known; i < known * view.shape[axis]; ++i) result[i] = result[i - known] + view.strides[axis];
    known *= view.shape[axis];
  }
  return result;
}

void store(double value, DType dtype, void* data, int64_t offset) {
  switch (dtype) {
    case DType::kFloat32:
      static_cast<float*>(data)[offset] = static_cast<float>(value);
      break;
    case DType::kFloat16:
      static_cast<uint16_t*>(data)[offset] = to_float16(static_cast<float>(value));
      break;
    case DType::kBfloat16:
      static_cast<uint16_t*>(data)[offset] = std::bit_cast<uint32_t>(static_cast<float>(value)) >> 16;
      break;
    case DType::kInt32:
      static_cast<int32_t*>(data)[offset] = static_cast<int32_t>(value);
      break;
    case DType::kInt64:
      static_cast<int64_t*>(data)[offset] = static_cast<int64_t>(value);
      break;
    case DType::kInt8:
      static_cast<int8_t*>(data)[offset] = static_cast<int8_t>(value);
      break;
    default:
      static_cast<uint8_t*>(data)[offset] = static_cast<uint8_t>(value);
  }
}

double load(DType dtype, const void* data, int64_t offset) {
  switch (dtype) {
    case DType::kFloat32:
      return static_cast<const float*>(data)[offset];
    case DType::kFloat16:
      return from_float16(static_cast<const uint16_t*>(data)[offset]);
    case DType::kBfloat16:
      return std::bit_cast<float>(uint32_t{static_cast<const uint16_t*>(data)[offset]} << 16);
    case DType::kInt32:
      return static_cast<const int32_t*>(data)[offset];
    case DType::kInt64:
      return static_cast<double>(static_cast<const int64_t*>(data)[offset]);
    default:
      return static_cast<const uint8_t*>(data)[offset];
  }
}

}  // namespace ortops::tests
