// The scratch that a thread keeps for its next job.
#pragma once

#include <array>
#include <bit>
#include <cstdlib>
#include <utility>

#include "core/buffer.h"

namespace ortops {

// Small blocks that a thread has released, by the power of two that their size is rounded up to. A small job needs
// about ten, and malloc is slow above a kilobyte. A thread keeps less than 1 MiB.
class Spares {
 public:
  static constexpr int64_t kLargest = int64_t{1} << 17;

  void* take(int64_t bytes) {
    Shelf& shelf = shelves_[power_for(bytes)];
    return shelf.count > 0 ? shelf.blocks[--shelf.count] : std::malloc((size_t{1} << power_for(bytes)) + kCacheLine);
  }

  void keep(void* block, int64_t bytes) {
    Shelf& shelf = shelves_[power_for(bytes)];
    if (is_closed_ || shelf.count == shelf.blocks.size()) {
      std::free(block);
      return;
    }
    if (!std::exchange(will_close_, true)) thread_local Closer closer{*this};
    shelf.blocks[shelf.count++] = block;
  }

 private:
  struct Shelf {
    size_t count = 0;
    std::array<void*, 3> blocks{};
  };

  // The spares have no destructor, because a host may run a session after that: from `atexit`, say.
  struct Closer {
    Spares& spares;
    ~Closer() {
      spares.is_closed_ = true;
      for (Shelf& shelf : spares.shelves_) {
        while (shelf.count > 0) std::free(shelf.blocks[--shelf.count]);
      }
    }
  };

  static size_t power_for(int64_t bytes) { return bytes == 0 ? 0 : std::bit_width(static_cast<uint64_t>(bytes - 1)); }

  std::array<Shelf, std::bit_width(uint64_t{kLargest})> shelves_;
  bool will_close_ = false;
  bool is_closed_ = false;
};

}  // namespace ortops
