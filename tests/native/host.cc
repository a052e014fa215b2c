#include "host.h"

#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <cstdlib>
#include <cstring>
#include <new>
#include <thread>

#include "core/buffer.h"

namespace ortops {
namespace {

constexpr int kNanByte = 0xFF;  // repeated, a NaN of each of our types

}  // namespace

// This stands in for core/buffer.cc, whose larger and reused blocks would hide an overrun from AddressSanitizer.
void* allocate_scratch(int64_t bytes) {
  void* data = nullptr;
  if (posix_memalign(&data, kCacheLine, bytes) != 0) throw std::bad_alloc();
  return std::memset(data, kNanByte, bytes);
}

void release_scratch(void* data, int64_t /*bytes*/) { std::free(data); }

namespace tests {

GuardedHost::~GuardedHost() {
  for (const Mapping& mapping : mappings_) munmap(mapping.start, mapping.bytes);
}

std::byte* GuardedHost::map(int64_t bytes) {
  const int64_t page = sysconf(_SC_PAGESIZE);
  const int64_t usable = round_up(bytes, page);
  void* start = mmap(nullptr, usable + 2 * page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED) throw std::bad_alloc();
  mappings_.push_back({static_cast<std::byte*>(start), usable + 2 * page});
  std::byte* first = mappings_.back().start + page;
  mprotect(first, usable, PROT_READ | PROT_WRITE);
  std::memset(first, kNanByte, usable);
  return guard_ == Guard::kBefore ? first : first + usable - bytes;
}

Tensor GuardedHost::place(const Array& array, Draw& layout) {
  if (!array.present()) return {};
  Tensor tensor = Tensor::contiguous(nullptr, array.dtype, array.shape);
  if (array.size() == 0) return tensor;
  // Packed bits have to be adjacent.
  if (array.dtype != DType::kUint8 && layout.one_in(4)) {
    int64_t stride = layout.among({1, 1, 2});
    for (const int64_t axis : layout.permutation(std::ssize(array.shape))) {
      tensor.strides[axis] = stride;
      stride = stride * array.shape[axis] + layout.between(0, 1);
    }
  }
  const Dims places = offsets(tensor);
  tensor.data = map((places.back() + 1) * size_of(array.dtype));
  for (int64_t i = 0; i < array.size(); ++i) store(array.values[i], array.dtype, tensor.data, places[i]);
  const int64_t page = sysconf(_SC_PAGESIZE);
  mprotect(mappings_.back().start + page, mappings_.back().bytes - 2 * page, PROT_READ);
  return tensor;
}

void* GuardedHost::allocate(size_t output, DType dtype, const Dims& shape) {
  const int64_t bytes = element_count(shape) * size_of(dtype);
  outputs[output] = Tensor::contiguous(bytes == 0 ? nullptr : map(bytes), dtype, shape);
  return outputs[output].data;
}

void GuardedHost::spread(int64_t slots, void (*slot)(void*, size_t), void* context) {
  used_threads = true;
  slots = std::min<int64_t>(slots, 3);
  // Start together, or the first thread would often take every task.
  std::atomic<int64_t> missing = slots;
  const auto work = [&](size_t index) {
    for (--missing; missing > 0;) std::this_thread::yield();
    slot(context, index);
  };
  std::vector<std::thread> others;
  for (int64_t i = 1; i < slots; ++i) others.emplace_back(work, i);
  work(0);
  for (std::thread& other : others) other.join();
}

}  // namespace tests
}  // namespace ortops
