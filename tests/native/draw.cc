#include "draw.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <utility>

namespace ortops::tests {

// SplitMix64 (Steele et al., 2014).
uint64_t Draw::bits() {
  uint64_t mixed = state_ += 0x9E3779B97F4A7C15;
  mixed = (mixed ^ mixed >> 30) * 0xBF58476D1CE4E5B9;
  mixed = (mixed ^ mixed >> 27) * 0x94D049BB133111EB;
  return mixed ^ mixed >> 31;
}

int64_t Draw::between(int64_t lowest, int64_t highest) {
  return lowest + static_cast<int64_t>(bits() % static_cast<uint64_t>(highest - lowest + 1));
}

Dims Draw::sizes(const Dims& limits, int64_t weight) {
  // Half of the cases use much of the budget, so that they have several tiles and reach the other threads.
  const int64_t most = budget_ / weight;
  const int64_t least = one_in(2) ? std::min(most, element_count(limits)) / 8 : 1;
  Dims shape;
  while (shape.empty() || element_count(shape) > most || element_count(shape) < least) {
    shape.clear();
    for (const int64_t limit : limits) {
      const int64_t power = int64_t{1} << between(0, std::bit_width(static_cast<uint64_t>(limit)) - 1);
      const int64_t edge = power * among({1, 1, 3});
      const int64_t size = edge + between(-1, 1);
      shape.push_back(size < 1 || size > limit ? between(1, limit) : size);
    }
  }
  if (one_in(25)) shape[between(0, std::ssize(shape) - 1)] = 0;
  return shape;
}

Dims Draw::permutation(int64_t rank) {
  Dims perm(rank);
  for (int64_t axis = 0; axis < rank; ++axis) {
    perm[axis] = axis;
    std::swap(perm[axis], perm[between(0, axis)]);
  }
  return perm;
}

Dims Draw::narrowed(Dims shape, int64_t kept) {
  for (int64_t axis = 0; axis < std::ssize(shape) - kept; ++axis) {
    if (one_in(3)) shape[axis] = 1;
  }
  while (std::ssize(shape) > kept && shape[0] == 1 && one_in(2)) shape = {shape.begin() + 1, shape.end()};
  return shape;
}

Array Draw::uniform(DType dtype, const Dims& shape, double lowest, double highest) {
  Array array(dtype, shape);
  for (double& value : array.values) {
    alignas(int64_t) std::byte rounded[sizeof(int64_t)] = {};
    store(lowest + (highest - lowest) * static_cast<double>(bits() >> 40) * 0x1p-24, dtype, rounded, 0);
    value = load(dtype, rounded, 0);
  }
  return array;
}

Array Draw::mask(const Dims& shape) {
  Array array(DType::kBool, shape);
  const int64_t longest_run = among({1, 8, 200, 20000});
  for (int64_t i = 0; i < array.size();) {
    const double shown = one_in(3) ? 0 : 1;
    for (const int64_t end = std::min(array.size(), i + between(1, longest_run)); i < end; ++i) array.values[i] = shown;
  }
  return array;
}

Array Draw::bias(DType dtype, const Dims& shape) {
  const double spread = among({0, 2, 20});
  Array array = uniform(dtype, shape, -spread, spread);
  if (one_in(2)) return array;
  const Array shown = mask(shape);
  for (int64_t i = 0; i < array.size(); ++i) {
    if (shown.values[i] == 0) array.values[i] = -INFINITY;
  }
  return array;
}

}  // namespace ortops::tests
