// The end of the forward pass: divides by the sum, sink included, and writes a block's outputs.
#pragma once

#include "ops/attention/running_softmax.h"
#include "simd/matmul.h"

ORTOPS_BEGIN_KERNELS
namespace ortops::ORTOPS_ISA {

// What the keys have added up to, for each row of a block. The arrays fill whole vectors.
struct RowSums {
  const float* references;
  const float* peaks;   // the largest score
  const float* totals;  // Σ exp(score - reference)
  float* output;        // Σ exp(score - reference) value
  int64_t stride;
};

// Scratch for one thread.
class Finisher {
 public:
  explicit Finisher(const AttentionArgs& args) : args_(args), in_(args.in) {}

  // `pending` is a block's only product with the values, not done yet. Where it can, it writes the output itself.
  void run(const Unit& unit, const Block& block, const State& state, const Product* pending = nullptr);
  void run(const Unit& unit, const Block& block, const RowSums& sums, const Product* pending = nullptr);

 private:
  [[nodiscard]] bool write_by_product(const Unit& unit, const Block& block, Product product,
                                      const float* factors) const;
  void write_from_sums(const Unit& unit, const Block& block, const RowSums& sums, const float* totals, float* factors);
  const float* mean_of_values(const Unit& unit);

  const AttentionArgs& args_;
  const AttentionInputs& in_;
  // Kept from one block to the next, since padding hides many rows of one unit.
  Buffer<float> mean_;
  int64_t mean_owner_ = -1;
};

}  // namespace ortops::ORTOPS_ISA
ORTOPS_END_KERNELS
