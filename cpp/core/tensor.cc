#include "core/tensor.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <numeric>
#include <stdexcept>
#include <utility>

namespace ortops {

std::string to_string(DType dtype) {
  static constexpr std::array kNames = {"nothing", "float32", "uint8",     "int8",       "uint16",  "int16",
                                        "int32",   "int64",   "string",    "bool",       "float16", "float64",
                                        "uint32",  "uint64",  "complex64", "complex128", "bfloat16"};
  const auto index = static_cast<size_t>(dtype);
  return index < kNames.size() ? kNames[index] : "an unsupported type";
}

std::string to_string(const Dims& dims) {
  constexpr size_t kMostShown = 16;
  std::string text = "[";
  for (size_t i = 0; i < std::min(dims.size(), kMostShown); ++i) {
    text += i == 0 ? "" : ", ";
    text += std::to_string(dims[i]);
  }
  return text + (dims.size() > kMostShown ? ", ...]" : "]");
}

int64_t checked_product(int64_t a, int64_t b) {
  int64_t product = 0;
  if (__builtin_mul_overflow(a, b, &product)) {
    throw std::length_error("expected a shape whose size is below 2^63, got " + to_string(a) + " x " + to_string(b));
  }
  return product;
}

int64_t element_count(const Dims& shape) {
  if (std::ranges::find(shape, 0) != shape.end()) return 0;
  return std::accumulate(shape.begin(), shape.end(), int64_t{1}, checked_product);
}

Tensor Tensor::contiguous(void* data, DType dtype, Dims shape) {
  Dims strides(shape.size());
  // All zero in an empty tensor, whose other sizes may multiply past 64 bits.
  int64_t stride = element_count(shape) == 0 ? 0 : 1;
  for (size_t axis = shape.size(); axis-- > 0;) {
    strides[axis] = stride;
    stride *= shape[axis];
  }
  return {data, dtype, std::move(shape), std::move(strides)};
}

Dims reordered(const Dims& dims, const Dims& perm) {
  Dims result(perm.size());
  std::ranges::transform(perm, result.begin(), [&](int64_t axis) { return dims[axis]; });
  return result;
}

Tensor Tensor::permuted(const Dims& perm) const {
  return {data, dtype, reordered(shape, perm), reordered(strides, perm)};
}

Tensor Tensor::broadcast_to(const Dims& target) const {
  Tensor result{data, dtype, target, Dims(target.size(), 0)};
  for (size_t axis = 0; axis < rank(); ++axis) {
    if (shape[axis] != 1) result.strides[target.size() - rank() + axis] = strides[axis];
  }
  return result;
}

int64_t Tensor::offset_of(int64_t index) const {
  int64_t offset = 0;
  for (size_t axis = rank(); axis-- > 1;) {
    offset += index % shape[axis] * strides[axis];
    index /= shape[axis];
  }
  return rank() == 0 ? 0 : offset + index * strides[0];
}

Dims Tensor::integers() const {
  Dims values(size());
  for (int64_t i = 0; std::cmp_less(i, values.size()); ++i) {
    const int64_t offset = offset_of(i);
    values[i] =
        dtype == DType::kInt64 ? static_cast<const int64_t*>(data)[offset] : static_cast<const int32_t*>(data)[offset];
  }
  return values;
}

bool Tensor::is_neutral() const {
  if (data == nullptr || size() != 1) return false;
  const auto* bytes = static_cast<const uint8_t*>(data);
  const bool zero = std::all_of(bytes, bytes + size_of(dtype), [](uint8_t byte) { return byte == 0; });
  return zero != (dtype == DType::kBool);
}

void Tensor::fill_with_zeros() const {
  if (data != nullptr) std::memset(data, 0, size() * size_of(dtype));
}

bool broadcasts_to(const Dims& shape, const Dims& target) {
  return shape.size() <= target.size() && std::equal(shape.begin(), shape.end(), target.end() - shape.size(),
                                                     [](int64_t a, int64_t b) { return a == 1 || a == b; });
}

}  // namespace ortops
