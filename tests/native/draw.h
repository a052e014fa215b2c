// Seeded choices that are the same on every platform and compiler.
#pragma once

#include <initializer_list>

#include "array.h"

namespace ortops::tests {

class Draw {
 public:
  // `budget` bounds the product of the sizes that a case draws.
  Draw(uint64_t seed, int64_t budget) : state_(seed), budget_(budget) {}

  uint64_t bits();
  int64_t between(int64_t lowest, int64_t highest);
  bool one_in(int64_t chances) { return between(1, chances) == 1; }
  template <class T>
  T among(std::initializer_list<T> choices) {
    return choices.begin()[between(0, std::ssize(choices) - 1)];
  }

  DType float_type() { return among({DType::kFloat32, DType::kFloat16, DType::kBfloat16}); }
  DType float32_or(DType dtype) { return among({DType::kFloat32, dtype}); }
  DType integer_type() { return among({DType::kInt32, DType::kInt64}); }

  // Sizes up to these limits, at or beside the edge of a vector or a tile, and now and then 0.
  // Their product times `weight` is within the budget.
  Dims sizes(const Dims& limits, int64_t weight = 1);
  Dims permutation(int64_t rank);
  // A shape that broadcasts to `shape` and keeps its last `kept` axes.
  Dims narrowed(Dims shape, int64_t kept = 0);

  Array uniform(DType dtype, const Dims& shape, double lowest = -2, double highest = 2);
  // Bools, in runs that show or hide single elements, whole tiles or whole rows.
  Array mask(const Dims& shape);
  // Numbers, of which some runs may be minus infinity.
  Array bias(DType dtype, const Dims& shape);

 private:
  uint64_t state_;
  int64_t budget_;
};

}  // namespace ortops::tests
