// Scratch memory.
#pragma once

#include <cstdint>
#include <cstdlib>
#include <memory>

#include "core/tensor.h"

namespace ortops {

// Aligned to a cache line and not initialised. Throws std::bad_alloc.
void* allocate_scratch(int64_t bytes);

// Faulting in a large fresh block page by page can cost more than the kernel that fills it.
void prefer_huge_pages(void* data, int64_t bytes);

template <class T>
class Buffer {
 public:
  Buffer() = default;
  explicit Buffer(int64_t rows, int64_t columns = 1)
      : data_(static_cast<T*>(allocate_scratch(element_count({rows, columns, sizeof(T)})))) {}

  [[nodiscard]] T* get() const { return data_.get(); }
  T& operator[](int64_t index) const { return data_.get()[index]; }

 private:
  struct Free {
    void operator()(T* data) const { std::free(data); }
  };
  std::unique_ptr<T, Free> data_;
};

}  // namespace ortops
