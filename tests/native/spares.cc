// AddressSanitizer sees a block that is too short, freed already or never freed.
#include "core/spares.h"

#include <cstring>
#include <stdexcept>
#include <thread>

#include "families.h"

namespace ortops::tests {
namespace {

thread_local Spares spares;

void* filled(int64_t bytes) { return std::memset(spares.take(bytes), 1, bytes + kCacheLine); }

// As a session that runs after the thread's other destructors.
struct LateJob {
  int64_t bytes;
  ~LateJob() { spares.keep(filled(bytes), bytes); }
};

}  // namespace

void test_spares(Draw& draw) {
  const int64_t bytes = draw.between(0, Spares::kLargest >> draw.between(0, 16));
  void* from_elsewhere = filled(bytes);
  bool is_reused = false;
  std::thread([&] {
    thread_local const LateJob late{bytes};
    spares.keep(from_elsewhere, bytes);
    std::array<void*, 5> blocks{};
    for (void*& block : blocks) block = filled(static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(bytes))));
    is_reused = blocks[0] == from_elsewhere;
    for (void* block : blocks) spares.keep(block, bytes);
  }).join();
  if (!is_reused) throw std::runtime_error("a spare block was not used again");
}

}  // namespace ortops::tests
