#include "core/buffer.h"

#include <array>
#include <atomic>
#include <cstdlib>
#include <new>

#include "core/spares.h"
#include "core/system.h"

namespace ortops {
namespace {

// Not thread-local: MinGW frees a thread's variables before it runs their destructors.
constinit std::array<Spares, 32> all_spares;

const struct Closer {
  ~Closer() {
    for (Spares& spares : all_spares) spares.close();
  }
} closer;

Spares& own_spares() {
  static std::atomic<size_t> threads = 0;
  thread_local Spares& own = all_spares[threads++ % all_spares.size()];
  return own;
}

}  // namespace

void* allocate_scratch(int64_t bytes) {
  // Nothing larger can be mapped, and adding to it must not overflow.
  constexpr int64_t kMostBytes = int64_t{1} << 56;
  if (bytes < 0 || bytes > kMostBytes) throw std::bad_alloc();
  void* data = bytes <= Spares::kLargest ? own_spares().take(bytes) : std::malloc(bytes + kCacheLine);
  if (data == nullptr) throw std::bad_alloc();
  prefer_huge_pages(data, bytes);
  return data;
}

void release_scratch(void* data, int64_t bytes) {
  bytes <= Spares::kLargest ? own_spares().keep(data, bytes) : std::free(data);
}

}  // namespace ortops
