#include "gemm/weights.h"

#include <algorithm>
#include <array>
#include <cstring>

namespace ortops {

std::vector<int32_t> unsigned_offsets(const Weights& weights) {
  const int64_t segments = ceil_div(weights.lines(), kSegmentLines);
  std::vector<int32_t> offsets(segments * weights.panels() * kPanelColumns);
  for (int64_t panel = 0; panel < weights.panels(); ++panel) {
    for (int64_t segment = 0; segment < segments; ++segment) {
      const int64_t lines = std::min(kSegmentLines, weights.lines() - segment * kSegmentLines);
      const std::byte* first = weights.line(panel, segment * kSegmentLines);
      // Each half of a word sums two of a column's four bytes, with 128 added. Compilers vectorise this.
      std::array<uint32_t, kPanelColumns> halves{};
      for (int64_t line = 0; line < lines; ++line) {
        for (int64_t column = 0; column < kPanelColumns; ++column) {
          uint32_t word = 0;
          std::memcpy(&word, first + line * kLineBytes + column * kWordBytes, kWordBytes);
          word ^= 0x80808080;
          halves[column] += (word & 0x00FF00FF) + (word >> 8 & 0x00FF00FF);
        }
      }
      for (int64_t column = 0; column < kPanelColumns; ++column) {
        const int64_t sum = (halves[column] & 0xFFFF) + (halves[column] >> 16) - 128 * kWordBytes * lines;
        offsets[(segment * weights.panels() + panel) * kPanelColumns + column] = static_cast<int32_t>(-128 * sum);
      }
    }
  }
  return offsets;
}

}  // namespace ortops
