#include "core/buffer.h"

#include <array>
#include <bit>
#include <cstdlib>
#include <new>

#include "core/system.h"

namespace ortops {
namespace {

// Small blocks that a thread has released, by the power of two that their size is rounded up to. A small job needs
// about ten, and malloc is slow above a kilobyte. A thread keeps less than 1 MiB.
class Spares {
 public:
  static constexpr int64_t kLargest = int64_t{1} << 17;

  Spares() = default;
  Spares(const Spares&) = delete;
  Spares& operator=(const Spares&) = delete;
  ~Spares() {
    for (const Shelf& shelf : shelves_) {
      for (size_t i = 0; i < shelf.count; ++i) std::free(shelf.blocks[i]);
    }
  }

  void* take(int64_t bytes) {
    Shelf& shelf = shelves_[power_for(bytes)];
    return shelf.count > 0 ? shelf.blocks[--shelf.count] : std::malloc((size_t{1} << power_for(bytes)) + kCacheLine);
  }

  void keep(void* block, int64_t bytes) {
    Shelf& shelf = shelves_[power_for(bytes)];
    if (shelf.count == shelf.blocks.size()) return std::free(block);
    shelf.blocks[shelf.count++] = block;
  }

 private:
  struct Shelf {
    size_t count = 0;
    std::array<void*, 3> blocks{};
  };

  static size_t power_for(int64_t bytes) { return bytes == 0 ? 0 : std::bit_width(static_cast<uint64_t>(bytes - 1)); }

  std::array<Shelf, std::bit_width(uint64_t{kLargest})> shelves_;
};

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
