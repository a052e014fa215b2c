#include "core/buffer.h"

#include <cstdlib>
#include <new>

#include "core/spares.h"
#include "core/system.h"

namespace ortops {
namespace {

thread_local Spares spares;

}  // namespace

void* allocate_scratch(int64_t bytes) {
  // Nothing larger can be mapped, and adding to it must not overflow.
  constexpr int64_t kMostBytes = int64_t{1} << 56;
  if (bytes < 0 || bytes > kMostBytes) throw std::bad_alloc();
  void* data = bytes <= Spares::kLargest ? spares.take(bytes) : std::malloc(bytes + kCacheLine);
  if (data == nullptr) throw std::bad_alloc();
  prefer_huge_pages(data, bytes);
  return data;
}

void release_scratch(void* data, int64_t bytes) {
  bytes <= Spares::kLargest ? spares.keep(data, bytes) : std::free(data);
}

}  // namespace ortops
