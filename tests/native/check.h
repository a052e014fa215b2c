// Runs one call on every instruction set, and compares it with a reference.
#pragma once

#include <cmath>
#include <string>
#include <utility>
#include <vector>

#include "array.h"
#include "core/operator.h"
#include "draw.h"

namespace ortops::tests {

// A reference's output. `magnitudes` are its sums without their signs, which bound float32's error.
struct Sums : Array {
  Sums() = default;
  Sums(DType type, const Dims& sizes) : Array(type, sizes), magnitudes(values.size()) {}

  void add(int64_t index, double term, double magnitude) {
    values[index] += term;
    magnitudes[index] += std::abs(magnitude);
  }
  void add(int64_t index, double term) { add(index, term, term); }
  [[nodiscard]] Sums transposed(const Dims& perm) const;

  std::vector<double> magnitudes;
};

// What is not named here is absent, or has its default.
struct Arguments {
  void input(const std::string& name, const Array& array);
  void set(const std::string& name, const Attribute& value);

  std::vector<std::pair<std::string, Array>> inputs;
  std::vector<std::pair<std::string, Attribute>> attributes;
  bool on_every_tile_set = false;  // and not only on the plain one of each instruction set
};

// Throws unless 1 and 3 threads give the same bits, and these agree with `expected`. That lists the outputs in order;
// an absent one is not compared. `wanted` is the attribute of an operator with several outputs.
// Returns the outputs of the last instruction set.
std::vector<Array> check(const std::string& op, Arguments arguments, const std::vector<Sums>& expected, Draw& draw,
                         int64_t wanted = 1);

// Throws unless the comparison refuses results that are slightly wrong.
void check_the_comparison();

std::vector<Isa> isas_to_test();
std::vector<TileSet> tile_sets_to_test(bool with_features);

// The call in progress, for a report of a crash.
const std::string& current_call();

// Throws if some operator has never been checked, or never on several threads.
void check_coverage();

}  // namespace ortops::tests
