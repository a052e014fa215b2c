// Small blocks that a thread has released, for its next job. A job needs about ten, and malloc is slow above a
// kilobyte.
#pragma once

#include <array>
#include <atomic>
#include <bit>
#include <cstdlib>
#include <utility>

#include "core/buffer.h"

namespace ortops {

// It keeps less than 1 MiB. Threads may share it: one that finds it in use goes to the heap.
class alignas(kCacheLine) Spares {
 public:
  static constexpr int64_t kLargest = int64_t{1} << 17;

  // With a cache line beyond `bytes`.
  void* take(int64_t bytes) {
    void* block = nullptr;
    if (enter()) {
      if (Shelf& shelf = shelves_[power_for(bytes)]; shelf.count > 0) block = shelf.blocks[--shelf.count];
      leave();
    }
    return block != nullptr ? block : std::malloc((size_t{1} << power_for(bytes)) + kCacheLine);
  }

  void keep(void* block, int64_t bytes) {
    if (enter()) {
      if (Shelf& shelf = shelves_[power_for(bytes)]; shelf.count < shelf.blocks.size())
        shelf.blocks[shelf.count++] = std::exchange(block, nullptr);
      leave();
    }
    if (block != nullptr) std::free(block);
  }

  // No destructor, because a host may run a session after that: from `atexit`, say.
  void close() {
    if (!enter()) return;
    for (Shelf& shelf : shelves_) {
      while (shelf.count > 0) std::free(shelf.blocks[--shelf.count]);
    }
  }

 private:
  // For the sizes that round up to one power of two.
  struct Shelf {
    size_t count = 0;
    std::array<void*, 3> blocks{};
  };

  static size_t power_for(int64_t bytes) { return bytes == 0 ? 0 : std::bit_width(static_cast<uint64_t>(bytes - 1)); }

  bool enter() { return !is_in_use_.exchange(true, std::memory_order_acquire); }
  void leave() { is_in_use_.store(false, std::memory_order_release); }

  std::atomic<bool> is_in_use_ = false;
  std::array<Shelf, std::bit_width(uint64_t{kLargest})> shelves_;
};

}  // namespace ortops
