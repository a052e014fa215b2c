// Scratch memory.
#pragma once

#include <cstdint>
#include <memory>

#include "core/tensor.h"

namespace ortops {

inline constexpr int64_t kCacheLine = 64;

// With a cache line to spare: aligning by hand is several times quicker than aligned_alloc. Throws std::bad_alloc.
void* allocate_scratch(int64_t bytes);
void release_scratch(void* data, int64_t bytes);

// Aligned to a cache line and not initialised.
template <class T>
class Buffer {
 public:
  Buffer() = default;
  explicit Buffer(int64_t rows, int64_t columns = 1) {
    const int64_t bytes = checked_product(checked_product(rows, columns), sizeof(T));
    memory_ = {allocate_scratch(bytes), Release{bytes}};
    data_ = reinterpret_cast<T*>(static_cast<std::byte*>(memory_.get()) +
                                 -reinterpret_cast<uintptr_t>(memory_.get()) % kCacheLine);
  }

  [[nodiscard]] T* get() const { return data_; }
  T& operator[](int64_t index) const { return data_[index]; }

 private:
  struct Release {
    int64_t bytes;
    void operator()(void* memory) const { release_scratch(memory, bytes); }
  };
  std::unique_ptr<void, Release> memory_;
  T* data_ = nullptr;
};

}  // namespace ortops
