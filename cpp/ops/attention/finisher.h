// The end of the forward pass: divides by the sum, sink included, and writes a block's outputs.
#pragma once

#include "ops/attention/running_softmax.h"

ORTOPS_BEGIN_KERNELS
namespace ortops::ORTOPS_ISA {

// Scratch for one thread.
class Finisher {
 public:
  explicit Finisher(const AttentionArgs& args) : args_(args), in_(args.in) {}

  void run(const Unit& unit, const Block& block, const State& state);

 private:
  const float* mean_of_values(const Unit& unit);

  const AttentionArgs& args_;
  const AttentionInputs& in_;
  // Kept from one block to the next, since padding hides many rows of one unit.
  Buffer<float> mean_;
  int64_t mean_owner_ = -1;
};

}  // namespace ortops::ORTOPS_ISA
ORTOPS_END_KERNELS
