// A list of integers that is nearly always short: a shape, strides or a permutation.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <iterator>
#include <vector>

namespace ortops {

// A call makes dozens of these. On the heap they would cost more than a small kernel, so short ones stay off it.
class Dims {
 public:
  Dims() = default;
  explicit Dims(size_t count, int64_t value = 0) {
    if (count > kShort) {
      long_.assign(count, value);
    } else {
      short_.fill(value);
      short_size_ = count;
    }
  }
  template <std::forward_iterator Iterator>
  Dims(Iterator first, Iterator last) : Dims(std::distance(first, last)) {
    std::copy(first, last, begin());
  }
  Dims(std::initializer_list<int64_t> values) : Dims(values.begin(), values.end()) {}

  [[nodiscard]] size_t size() const { return long_.empty() ? short_size_ : long_.size(); }
  [[nodiscard]] bool empty() const { return size() == 0; }
  [[nodiscard]] int64_t* begin() { return long_.empty() ? short_.data() : long_.data(); }
  [[nodiscard]] const int64_t* begin() const { return long_.empty() ? short_.data() : long_.data(); }
  [[nodiscard]] int64_t* end() { return begin() + size(); }
  [[nodiscard]] const int64_t* end() const { return begin() + size(); }
  int64_t& operator[](size_t index) { return begin()[index]; }
  int64_t operator[](size_t index) const { return begin()[index]; }
  [[nodiscard]] int64_t& back() { return end()[-1]; }
  [[nodiscard]] int64_t back() const { return end()[-1]; }

  void clear() { *this = Dims(); }
  void push_back(int64_t value) {
    if (size() < kShort) {
      short_[short_size_++] = value;
      return;
    }
    if (long_.empty()) long_.assign(short_.begin(), short_.end());
    long_.push_back(value);
  }

  friend bool operator==(const Dims& a, const Dims& b) { return std::ranges::equal(a, b); }
  friend Dims joined(Dims first, const Dims& second) {
    for (const int64_t value : second) first.push_back(value);
    return first;
  }

 private:
  static constexpr size_t kShort = 6;

  std::array<int64_t, kShort> short_ = {};
  size_t short_size_ = 0;
  std::vector<int64_t> long_;  // all of the list, if it is longer than kShort
};

}  // namespace ortops
