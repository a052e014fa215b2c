// The settings that decide which elements any operator's dropout keeps.
#pragma once

#include <cstdint>

#include "core/operator.h"

namespace ortops {

struct Dropout {
  uint64_t seed = 0;
  uint64_t offset = 0;
  uint32_t threshold = 0;  // an element is kept if its 16 random bits are at least this; up to 65536
  float scale = 1;         // for the kept elements

  [[nodiscard]] bool active() const { return threshold != 0 || scale != 1; }
};

// From the input `seed` and the attributes `dropout_p` and `offset`.
Dropout read_dropout(const Call& call, bool needs_seed = true);

}  // namespace ortops
