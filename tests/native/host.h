// A front end that makes faults show: guard pages beside each tensor, NaN in all fresh memory, and threads of its own.
#pragma once

#include <vector>

#include "array.h"
#include "core/operator.h"
#include "draw.h"

namespace ortops::tests {

// Which end of each tensor touches a page that cannot be read.
enum class Guard : uint8_t { kAfter, kBefore };

class GuardedHost : public Host {
 public:
  // Work is cut for `limit` threads, of which at most three exist.
  GuardedHost(size_t output_count, int64_t limit, Guard guard) : outputs(output_count), limit_(limit), guard_(guard) {}
  ~GuardedHost() override;

  // A read-only copy. One in four has its axes in another order in memory, or gaps between its elements.
  Tensor place(const Array& array, Draw& layout);

  void* allocate(size_t output, DType dtype, const Dims& shape) override;
  [[nodiscard]] int64_t limit() const override { return limit_; }

  std::vector<Tensor> outputs;
  bool used_threads = false;

 private:
  struct Mapping {
    std::byte* start;
    int64_t bytes;
  };

  void spread(int64_t slots, void (*slot)(void*, size_t), void* context) override;
  std::byte* map(int64_t bytes);

  int64_t limit_;
  Guard guard_;
  std::vector<Mapping> mappings_;
};

}  // namespace ortops::tests
