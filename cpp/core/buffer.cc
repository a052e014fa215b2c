#include "core/buffer.h"

#include <sys/mman.h>

#include <new>

namespace ortops {

void* allocate_scratch(int64_t bytes) {
  // Nothing larger can be mapped, and adding to it must not overflow.
  constexpr int64_t kMostBytes = int64_t{1} << 56;
  void* data = bytes > kMostBytes ? nullptr : std::malloc(bytes + kCacheLine);
  if (data == nullptr) throw std::bad_alloc();
  prefer_huge_pages(data, bytes);
  return data;
}

void prefer_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] int64_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr int64_t kHugePage = int64_t{2} << 20;
  if (bytes < 2 * kHugePage) return;
  const auto skipped = static_cast<int64_t>(-reinterpret_cast<uintptr_t>(data) % kHugePage);
  madvise(static_cast<char*>(data) + skipped, (bytes - skipped) / kHugePage * kHugePage, MADV_HUGEPAGE);
#endif
}

}  // namespace ortops
