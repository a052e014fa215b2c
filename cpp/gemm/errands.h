// Rows that a thread will need after a product. Tiles fetch them as they go, while memory has little else to do.
#pragma once

#include <array>
#include <cstdint>

namespace ortops {

class Errands {
 public:
  // The first `columns` of each of some rows, which are `stride` apart. Null is no errand.
  void add(const float* first, int64_t rows, int64_t columns, int64_t stride) {
    if (first != nullptr && count_ < kMost) regions_[count_++] = {first, rows, columns, stride};
  }

  // The start of a run of about `columns` to fetch, or `idle` if none is left.
  const void* take(int64_t columns, const void* idle) {
    if (count_ == 0) return idle;
    const Region& region = regions_[count_ - 1];
    const float* run = region.first + row_ * region.stride + column_;
    column_ += columns;
    if (column_ < region.columns) return run;
    column_ = 0;
    if (++row_ < region.rows) return run;
    row_ = 0;
    --count_;
    return run;
  }

 private:
  struct Region {
    const float* first;
    int64_t rows;
    int64_t columns;
    int64_t stride;
  };
  static constexpr int64_t kMost = 2;

  std::array<Region, kMost> regions_{};
  int64_t count_ = 0;
  int64_t row_ = 0;
  int64_t column_ = 0;
};

}  // namespace ortops
