#include "core/buffer.h"

#include <new>

#include "core/system.h"

namespace ortops {

void* allocate_scratch(int64_t bytes) {
  // Nothing larger can be mapped, and adding to it must not overflow.
  constexpr int64_t kMostBytes = int64_t{1} << 56;
  void* data = bytes > kMostBytes ? nullptr : std::malloc(bytes + kCacheLine);
  if (data == nullptr) throw std::bad_alloc();
  prefer_huge_pages(data, bytes);
  return data;
}

}  // namespace ortops
