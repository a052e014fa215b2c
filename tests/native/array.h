// The references' tensors: row-major doubles, each of which the array's type holds exactly.
#pragma once

#include <initializer_list>
#include <vector>

#include "core/tensor.h"

namespace ortops::tests {

struct Array {
  Array() = default;
  Array(DType type, Dims sizes, double fill = 0);

  [[nodiscard]] bool present() const { return dtype != DType::kAbsent; }
  [[nodiscard]] int64_t size() const { return std::ssize(values); }
  // Where an element lies, when the array is broadcast to as many axes as `position` has.
  [[nodiscard]] int64_t index(std::initializer_list<int64_t> position) const;
  [[nodiscard]] double at(std::initializer_list<int64_t> position) const { return values[index(position)]; }
  // Where each element of the array lies, when it is broadcast to `target`.
  [[nodiscard]] Dims spread_over(const Dims& target) const;
  [[nodiscard]] Array transposed(const Dims& perm) const;

  DType dtype = DType::kAbsent;
  Dims shape;
  std::vector<double> values;
};

Array integers(DType dtype, const Dims& values);

// The offset of each element of a view, in row-major order.
Dims offsets(const Tensor& view);

// `store` rounds toward zero.
void store(double value, DType dtype, void* data, int64_t offset);
double load(DType dtype, const void* data, int64_t offset);

}  // namespace ortops::tests
