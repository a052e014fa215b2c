// How register tiles cover a block. Two threads of a core share its front end, so every instruction counts here, even
// one that fetches nothing new.
#pragma once

#include <algorithm>

#include "gemm/ahead.h"
#include "gemm/register_tile.h"

ORTOPS_BEGIN_KERNELS
namespace ortops::ORTOPS_ISA {

// With this many tiles to a block, each has time to spare for fetching: once in as many lines is enough.
inline constexpr int kManyTiles = 4;

// Few rows are bound by memory, so they fetch at every line. Several tiles share the walk over the next block. A lone
// one, with no `shared_ahead`, fetches just ahead of itself into the first cache level.
template <class Dot, int kRows, int kPanels>
HWY_NOINLINE void multiply_few_rows(const TileBlock& block, int64_t row, int64_t panel, Ahead* shared_ahead) {
  const Chunk weights = block.weights.from(panel);
  using Registers = RegisterTile<Dot, kRows, kPanels, false>;
  constexpr int kAtOnce = Registers::kLinesAtOnce;
  Registers tile(block, row, panel, weights);
  const std::byte* const end = weights.data + weights.lines * kLineBytes;
  constexpr bool kIsTall = kRows > Dot::kRows;  // then it is always alone
  if (kIsTall || shared_ahead == nullptr) {
    constexpr int64_t kLead = 16 * kLineBytes;
    constexpr int kUnrolled =
        kPanels % 2 != 0 && kTilePanels > 1 ? kAtOnce : 4;  // leftover panels are not worth the code
    if constexpr (Dot::kEncoding < Encoding::kInt8) {
      for (int64_t odd = weights.lines % kUnrolled; odd > 0; --odd) tile.template add_lines<1>();
    }
    uintptr_t lead = kLead;
    for (const std::byte* stop = end - std::min(kLead, end - tile.next_line());; stop = end) {
      while (tile.next_line() != stop) {
        tile.template add_lines<kUnrolled, true>(address_of(tile.next_line()) + lead);
      }
      if (stop == end) break;
      lead = address_of(block.ahead.data) + panel * block.ahead.panel_stride - address_of(stop);
    }
  } else {
    Ahead ahead = *shared_ahead;
    do {
      for (int line = 0; line < kAtOnce; ++line) ahead.step<kPanels>();
      tile.template add_lines<kAtOnce>();
    } while (tile.next_line() != end);
    *shared_ahead = ahead;
  }
  tile.write();
}

// Whole tiles, on weights that become operands once for all.
template <class Dot, int kPanels>
HWY_NOINLINE void multiply_many_rows(const TileBlock& block, int64_t rows, int64_t panel) {
  Chunk weights = block.weights.from(panel);
  using Registers = RegisterTile<Dot, Dot::kRows, kPanels, Dot::kConverts>;
  constexpr int64_t kSplitBytes = Dot::kLines * Registers::kLineStride;
  HWY_ALIGN_MAX std::byte split[Dot::kConverts ? kPanels * kSplitBytes : 1];
  if constexpr (Dot::kConverts) {
    for (int64_t p = 0; p < kPanels; ++p) {
      for (int64_t line = 0; line < weights.lines; ++line) {
        for (int64_t at = 0; at < kLineBytes; at += sizeof(Words)) {
          const Words stored = load_words(weights.data + p * weights.panel_stride + line * kLineBytes + at);
          for (int part = 0; part < Dot::kParts; ++part) {
            std::byte* to = split + p * kSplitBytes + (line * Dot::kParts + part) * kLineBytes + at;
            hn::Store(Dot::part(stored, part), kI, reinterpret_cast<int32_t*>(to));
          }
        }
      }
    }
    weights = {split, kSplitBytes, weights.lines};
  }
  const int64_t steps = weights.lines / kManyTiles;
  const std::byte* const last_step = weights.data + steps * kManyTiles * Registers::kLineStride;
  const std::byte* const end = weights.data + weights.lines * Registers::kLineStride;
  Ahead ahead(block.ahead, panel, std::max<int64_t>(1, rows / Dot::kRows * steps));
  const Chores<Dot::kRows, kPanels> chores(block, panel * kPanelColumns, steps);
  for (int64_t row = 0; row < rows; row += Dot::kRows) {
    const auto [first, second] = chores.of_tile(row);
    Registers tile(block, row, panel, weights);
    if (first != 0) {
      for (const int64_t* offset = chores.offsets(); tile.next_line() != last_step; ++offset) {
        ahead.step<kPanels>();
        prefetch_line(first + *offset);
        prefetch_line(second + *offset);
        tile.template add_lines<kManyTiles>();
      }
    } else {
      while (tile.next_line() != last_step) {
        ahead.step<kPanels>();
        tile.template add_lines<kManyTiles>();
      }
    }
    if constexpr (Dot::kEncoding < Encoding::kInt8) {
      while (tile.next_line() != end) tile.template add_lines<1>();
    }
    tile.write();
  }
}

template <class Dot, int kPanels>
HWY_INLINE void multiply_panels(const TileBlock& block, int64_t panel) {
  const auto multiply_from = [&](int64_t row, Ahead* ahead) ORTOPS_INLINE {
    with_constant<Dot::kRows>(block.rows - row, [&](auto rows) ORTOPS_INLINE {
      multiply_few_rows<Dot, decltype(rows)::value, kPanels>(block, row, panel, ahead);
    });
  };
  const bool are_many = block.rows / Dot::kRows >= kManyTiles;
  int64_t row = are_many ? block.rows / Dot::kRows * Dot::kRows : 0;
  if (are_many) multiply_many_rows<Dot, kPanels>(block, row, panel);
  if (row == block.rows) return;
  if (block.rows - row <= Dot::kRows) return multiply_from(row, nullptr);
  Ahead ahead(block.ahead, panel, ceil_div(block.rows, Dot::kRows) * block.weights.lines);
  for (; row < block.rows; row += Dot::kRows) multiply_from(row, &ahead);
}

// Twice the rows on half the panels, so that the weights stream by without a pause.
template <class Dot>
HWY_INLINE void multiply_tall(const TileBlock& block, int64_t panel) {
  with_constant<Dot::kRows>(block.rows - Dot::kRows, [&](auto more) ORTOPS_INLINE {
    multiply_few_rows<Dot, Dot::kRows + decltype(more)::value, kTilePanels / 2>(block, 0, panel, nullptr);
  });
}

template <class Dot>
void multiply_block(const TileBlock& block) {
  int64_t panel = 0;
  if constexpr (kTilePanels > 1) {
    constexpr int kHalf = kTilePanels / 2;
    const bool is_tall = block.rows > Dot::kRows && block.rows - Dot::kRows <= Dot::kRows &&
                         block.factor_stride == row_bytes(Dot::kEncoding);
    if (!is_tall) {
      return with_constant<kTilePanels>(
          block.panels, [&](auto panels) ORTOPS_INLINE { multiply_panels<Dot, decltype(panels)::value>(block, 0); });
    }
    for (; panel + kHalf <= block.panels; panel += kHalf) multiply_tall<Dot>(block, panel);
  }
  for (; panel < block.panels; ++panel) multiply_panels<Dot, 1>(block, panel);
}

template <class Dot>
Tile register_tile(DType weights) {
  return {.encoding = Dot::kEncoding,
          .segment_depth = Dot::kLines * depths_per_line(weights),
          .depth_step = depths_per_line(weights) * (weights == DType::kInt8 ? kLinesPerBlock : 1),
          .row_step = Dot::kRows,
          .multiply = multiply_block<Dot>,
          .takes_endings = true};
}

}  // namespace ortops::ORTOPS_ISA
ORTOPS_END_KERNELS
