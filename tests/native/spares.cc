// The sanitizers see a block that is too short, freed already, never freed or given to two threads.
#include "core/spares.h"

#include <cstring>
#include <stdexcept>
#include <thread>

#include "families.h"

namespace ortops::tests {

void test_spares(Draw& draw) {
  const int64_t bytes = draw.between(0, Spares::kLargest >> draw.between(0, 16));
  Spares spares;
  const auto job = [&] {
    const auto most = static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(bytes)));
    std::array<void*, 5> blocks{};
    for (void*& block : blocks) block = std::memset(spares.take(most), 1, most + kCacheLine);
    for (void* block : blocks) spares.keep(block, most);
  };
  void* first = spares.take(bytes);
  spares.keep(first, bytes);
  void* second = spares.take(bytes);
  spares.keep(second, bytes);
  std::thread other(job);
  job();
  other.join();
  spares.close();
  job();
  if (first != second) throw std::runtime_error("a spare block was not used again");
}

}  // namespace ortops::tests
