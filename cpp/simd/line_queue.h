// The cache lines that a kernel needs next. A product takes one for each step of its depth and prefetches it there,
// which is as even as a stream can be, and takes no slot from the arithmetic.
#pragma once

#include <algorithm>
#include <span>

#include "simd/vector.h"

ORTOPS_BEGIN_KERNELS
namespace ortops::ORTOPS_ISA {

class LineQueue {
 public:
  // What does not fit is not prefetched.
  explicit LineQueue(int64_t capacity) : capacity_(capacity), lines_(capacity + kAtOnce) {}

  void clear() { next_ = end_ = 0; }

  void add(Matrix from, int64_t rows, int64_t columns) {
    if (from.column_stride != 1 || rows <= 0) return;
    const auto first = reinterpret_cast<uint64_t>(from.data);
    const int64_t element = size_of(from.dtype);
    const int64_t stride = from.row_stride * element;
    const int64_t bytes = columns * element + static_cast<int64_t>(first % kCacheLine);
    if (from.row_stride == columns) {
      add_series(first, kCacheLine, ceil_div((rows - 1) * stride + bytes, kCacheLine));
      return;
    }
    for (int64_t byte = 0; byte < bytes; byte += kCacheLine) add_series(first + byte, stride, rows);
  }

  // What has been added should be fetched within about this many steps.
  void finish_within(int64_t steps) { surplus_ = end_ <= steps ? 0 : end_ / std::max<int64_t>(steps, 1); }

  // Calls `step()` that many times.
  template <class Step>
  HWY_INLINE void interleave(int64_t steps, const Step& step) {
    if (next_ != end_) {
      for (const uint64_t line : take(surplus_ * steps)) prefetch_line(line);
      const std::span<const uint64_t> lines = take(steps);
      steps -= std::ssize(lines);
      HWY_UNROLL(2)
      for (const uint64_t line : lines) {
        prefetch_line(line);
        step();
      }
    }
    HWY_UNROLL(2)
    for (; steps != 0; --steps) step();
  }

 private:
  HWY_INLINE std::span<const uint64_t> take(int64_t most) {
    const int64_t count = std::min(most, end_ - next_);
    next_ += count;
    return {&lines_[next_ - count], static_cast<size_t>(count)};
  }

  static constexpr hn::ScalableTag<uint64_t> kAddresses{};
  static constexpr int64_t kAtOnce = hn::MaxLanes(kAddresses);

  void add_series(uint64_t first, uint64_t stride, int64_t count) {
    count = std::min(count, capacity_ - end_);
    auto addresses = hn::Set(kAddresses, first) + hn::Iota(kAddresses, 0) * hn::Set(kAddresses, stride);
    uint64_t* to = &lines_[end_];
    for (int64_t i = 0; i < count; i += kAtOnce) {
      hn::StoreU(addresses, kAddresses, to + i);
      addresses = addresses + hn::Set(kAddresses, kAtOnce * stride);
    }
    end_ += count;
  }

  int64_t capacity_;
  Buffer<uint64_t> lines_;
  int64_t next_ = 0;
  int64_t end_ = 0;
  int64_t surplus_ = 0;  // lines for each step beyond the first
};

}  // namespace ortops::ORTOPS_ISA
ORTOPS_END_KERNELS
