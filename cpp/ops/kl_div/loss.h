// The last step of a reduced loss.
#pragma once

#include <numeric>
#include <vector>

#include "ops/kl_div/args.h"
#include "simd/blocks.h"

ORTOPS_BEGIN_KERNELS
namespace ortops::ORTOPS_ISA {

// Adds the tasks' sums in order, so the threads leave no trace in the result.
inline void write_loss(const KLDivArgs& args, const std::vector<double>& sums, Threads& threads) {
  threads.for_each(1, 0, [&](int64_t) {
    const auto loss = static_cast<float>(std::accumulate(sums.begin(), sums.end(), 0.0) / args.divisor);
    write_block(&loss, 0, 1, 1, {static_cast<std::byte*>(args.loss.data), args.loss.dtype});
  });
}

}  // namespace ortops::ORTOPS_ISA
ORTOPS_END_KERNELS
