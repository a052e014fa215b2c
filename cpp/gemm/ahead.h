// What tiles fetch while they multiply.
#pragma once

#include <algorithm>
#include <array>

#include "gemm/tile.h"

ORTOPS_BEGIN_KERNELS
namespace ortops::ORTOPS_ISA {

HWY_INLINE uintptr_t address_of(const void* pointer) { return reinterpret_cast<uintptr_t>(pointer); }

// A line of each panel, into the first cache level.
template <int kPanels>
HWY_INLINE void prefetch_for_now(uintptr_t line, int64_t panel_stride) {
  HWY_UNROLL(4)
  for (int panel = 0; panel < kPanels; ++panel)
    __builtin_prefetch(reinterpret_cast<const void*>(line + panel * panel_stride));  // NOLINT(*-no-int-to-ptr)
}

// Walks over the next block's panels side by side, at the pace that ends with this block.
class Ahead {
 public:
  Ahead(const Chunk& chunk, int64_t first_panel, int64_t steps)
      : at_(address_of(chunk.data) + first_panel * chunk.panel_stride),
        panel_stride_(chunk.panel_stride),
        pace_(std::min(kLineBytes, ceil_div(chunk.lines * kLineBytes, steps))) {}

  template <int kPanels>
  HWY_INLINE void step() {
    HWY_UNROLL(4)
    for (int panel = 0; panel < kPanels; ++panel) prefetch_line(at_ + panel * panel_stride_);
    at_ += pace_;
  }

 private:
  uintptr_t at_;
  int64_t panel_stride_;
  int64_t pace_;
};

// Two more lines for each step of a tile, at one offset from two addresses. They are the tile's own output and
// residual, or else the next tile's factors if those are cold, or else errands.
template <int kRows, int kPanels>
class Chores {
 public:
  HWY_INLINE Chores(const TileBlock& block, int64_t column, int64_t steps)
      : block_(block), column_(column), steps_(steps) {
    const bool is_one_run = !ends() && !is_cold();
    const int64_t stride = ends() ? block.ending.stride * kWordBytes : block.factor_stride;
    const int64_t lines = ends() ? kPanels : kHalfSegment;
    for (int64_t step = 0, row = 0, line = 0; step < steps; ++step) {
      offsets_[step] = row * stride + line * kCacheLine;
      if (++line < lines || is_one_run) continue;
      line = 0;
      row = std::min<int64_t>(row + 1, kRows - 1);
    }
  }

  [[nodiscard]] HWY_INLINE const int64_t* offsets() const { return offsets_.data(); }

  // Zeros if there is nothing to fetch.
  [[nodiscard]] HWY_INLINE std::array<uintptr_t, 2> of_tile(int64_t row) const {
    if (ends()) {
      const Ending& ending = block_.ending;
      const int64_t place = row * ending.stride + column_;
      return {address_of(ending.output + place),
              address_of((ending.residual != nullptr ? ending.residual : ending.output) + place)};
    }
    if (is_cold()) {
      const uintptr_t next = address_of(block_.factors) + (row + kRows) * block_.factor_stride;
      return {next, next + kHalfSegment * kCacheLine};
    }
    const void* first = block_.errands->take(steps_ * kPanelColumns, nullptr);
    return {address_of(first), address_of(block_.errands->take(steps_ * kPanelColumns, first))};
  }

 private:
  static constexpr int64_t kHalfSegment = kSegmentBytes / kCacheLine / 2;

  [[nodiscard]] HWY_INLINE bool ends() const { return column_ < block_.ending.columns; }
  [[nodiscard]] HWY_INLINE bool is_cold() const { return block_.factors_are_cold && column_ == 0; }

  const TileBlock& block_;
  int64_t column_;
  int64_t steps_;
  std::array<int64_t, kSegmentLines> offsets_;
};

}  // namespace ortops::ORTOPS_ISA
ORTOPS_END_KERNELS
