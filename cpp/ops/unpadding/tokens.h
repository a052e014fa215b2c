// Which tokens of a padded batch [B, S] a packed tensor [1, T, ...] holds, entry after entry.
#pragma once

#include <algorithm>
#include <vector>

#include "core/operator.h"

namespace ortops {

// Where one sequence's tokens stand in its padded row, in rising order.
struct Places {
  int64_t count = 0;
  int64_t first = 0;
  const int32_t* list = nullptr;  // only if there are holes

  int64_t operator[](int64_t token) const { return list == nullptr ? first + token : list[token]; }

  // How many of the tokens stand before `place`, which may lie anywhere.
  [[nodiscard]] int64_t before(int64_t place) const {
    if (list == nullptr) return std::clamp<int64_t>(place - first, 0, count);
    return std::lower_bound(list, list + count, place) - list;
  }

  [[nodiscard]] bool are_adjacent(int64_t begin, int64_t end) const {
    return list == nullptr || begin >= end || list[end - 1] - list[begin] == end - 1 - begin;
  }

  // Calls `body(token, place, length)` for each stretch of the tokens from `begin` to `end` that has no hole.
  template <class Body>
  void for_each_run(int64_t begin, int64_t end, const Body& body) const {
    while (begin < end) {
      int64_t stop = are_adjacent(begin, end) ? end : begin + 1;
      while (stop < end && list[stop] == list[stop - 1] + 1) ++stop;
      body(begin, (*this)[begin], stop - begin);
      begin = stop;
    }
  }
};

class Tokens {
 public:
  // From the input of that name, which must be bool [B, S].
  Tokens(const Call& call, Name name);

  [[nodiscard]] int64_t batch() const { return batch_; }
  [[nodiscard]] int64_t length() const { return length_; }
  [[nodiscard]] int64_t count() const { return start(batch_); }
  // The packed row of an entry's first token.
  [[nodiscard]] int64_t start(int64_t entry) const { return starts_.empty() ? 0 : starts_[entry]; }
  [[nodiscard]] Places places(int64_t entry) const;

  // Rejects the input `name` unless `rows`, its number of tokens, is `count()`.
  void expect_count(const Call& call, Name name, int64_t rows) const;

 private:
  int64_t batch_;
  int64_t length_;
  Dims starts_;  // empty if there is no place at all: then B may be anything
  std::vector<int32_t> places_;
};

}  // namespace ortops
