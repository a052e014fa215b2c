// Views of memory that a front end owns.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

#include "core/dims.h"

namespace ortops {

// Numbered as in ONNX's TensorProto, so any other ONNX type also fits and can be named in an error.
enum class DType : int32_t {  // NOLINT(performance-enum-size)
  kAbsent = 0,
  kFloat32 = 1,
  kUint8 = 2,
  kInt8 = 3,
  kInt32 = 6,
  kInt64 = 7,
  kBool = 9,
  kFloat16 = 10,
  kBfloat16 = 16,
};

// Bytes per element, for the types above.
constexpr int64_t size_of(DType dtype) {
  switch (dtype) {
    case DType::kInt64:
      return 8;
    case DType::kFloat32:
    case DType::kInt32:
      return 4;
    case DType::kFloat16:
    case DType::kBfloat16:
      return 2;
    default:
      return 1;
  }
}

using std::to_string;
std::string to_string(DType dtype);
std::string to_string(const Dims& dims);

constexpr int64_t ceil_div(int64_t a, int64_t b) { return a / b + (a % b > 0 ? 1 : 0); }
constexpr int64_t round_up(int64_t a, int64_t multiple) { return ceil_div(a, multiple) * multiple; }

// Products of sizes. They throw std::length_error if the result does not fit 63 bits.
int64_t checked_product(int64_t a, int64_t b);
int64_t element_count(const Dims& shape);

// Entry i is dims[perm[i]].
Dims reordered(const Dims& dims, const Dims& perm);

// Two axes of a tensor, from some element on. Strides count elements.
struct Matrix {
  std::byte* data = nullptr;
  DType dtype = DType::kAbsent;
  int64_t row_stride = 0;
  int64_t column_stride = 1;

  [[nodiscard]] Matrix shifted(int64_t elements) const {
    return {data + elements * size_of(dtype), dtype, row_stride, column_stride};
  }
  [[nodiscard]] Matrix at(int64_t row, int64_t column = 0) const {
    return shifted(row * row_stride + column * column_stride);
  }
  template <class T>
  [[nodiscard]] T* as() const {
    return reinterpret_cast<T*>(data);
  }
};

// Strides count elements and may be 0. `data` is null in an empty tensor, and when a call is only being checked.
struct Tensor {
  void* data = nullptr;
  DType dtype = DType::kAbsent;
  Dims shape;
  Dims strides;

  static Tensor contiguous(void* data, DType dtype, Dims shape);

  [[nodiscard]] bool present() const { return dtype != DType::kAbsent; }
  [[nodiscard]] size_t rank() const { return shape.size(); }
  [[nodiscard]] int64_t size() const { return element_count(shape); }
  [[nodiscard]] Tensor permuted(const Dims& perm) const;
  // With stride 0 along each axis that is new or has one element. The shapes must be compatible.
  [[nodiscard]] Tensor broadcast_to(const Dims& target) const;
  // The last two axes, at an index along the first two. For rank 4.
  [[nodiscard]] Matrix matrix(int64_t first, int64_t second) const {
    return Matrix{static_cast<std::byte*>(data), dtype, strides[2], strides[3]}.shifted(first * strides[0] +
                                                                                        second * strides[1]);
  }
  // The elements of an int32 or int64 tensor, in row-major order.
  [[nodiscard]] Dims integers() const;
  // Where the element with this row-major index lies.
  [[nodiscard]] int64_t offset_of(int64_t index) const;
  // Whether this is one +0, or one True: what a node lists for a bias or a mask that it does not have.
  [[nodiscard]] bool is_neutral() const;
  [[nodiscard]] bool is_one_float32(float value) const {
    return dtype == DType::kFloat32 && data != nullptr && size() == 1 && *static_cast<const float*>(data) == value;
  }
  void fill_with_zeros() const;  // for an output, which has no gaps
};

bool broadcasts_to(const Dims& shape, const Dims& target);

}  // namespace ortops
