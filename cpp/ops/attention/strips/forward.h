// The forward pass with a query in each lane. It is the faster one for long sequences, and the one that knows
// unpadded sequences and 16-bit factors.
#pragma once

#include "ops/attention/args.h"
#include "simd/vector.h"

ORTOPS_BEGIN_KERNELS
namespace ortops::ORTOPS_ISA {

// Follows from one sequence's shapes and the options, never from the batch or from which outputs are wanted.
bool suits_strips(const AttentionArgs& args);

void attend_by_strips(const AttentionArgs& args, Threads& threads);

}  // namespace ortops::ORTOPS_ISA
ORTOPS_END_KERNELS
