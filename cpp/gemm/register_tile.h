// The loops of every tile that keeps its sums in vector registers. A `Dot` supplies the one instruction:
//
//   kEncoding           how it wants the rows
//   kParts              how many vectors of operands a vector of stored weights makes
//   part(stored, i)     the i-th of those
//   word(line, i)       which four bytes of a row go with it
//   add(sum, row, w)    the instruction
#pragma once

#include <algorithm>
#include <array>
#include <utility>

#include "gemm/tile.h"

ORTOPS_BEGIN_KERNELS
namespace ortops::ORTOPS_ISA {

using Words = hn::Vec<decltype(kI)>;

inline constexpr int kVectorsPerLine = kPanelColumns / kLanes;
inline constexpr int kTilePanels = kVectorsPerLine == 1 ? kStripPanels : 1;
// A quarter of the registers hold operands, and more where a line alone fills that quarter.
inline constexpr int kTileRows = kRegisters / 4 > kVectorsPerLine ? 6 : 2;
// With this many tiles to a block, each has time to spare for the next block's weights.
inline constexpr int kManyTiles = 4;

HWY_INLINE Words load_words(const std::byte* from) {
  return hn::BitCast(kI, load(reinterpret_cast<const float*>(from)));
}

// Walks over the next block's panels side by side, at the pace that ends with this block.
class Ahead {
 public:
  Ahead(const Chunk& chunk, int64_t first_panel, int64_t steps)
      : at_(reinterpret_cast<uintptr_t>(chunk.data) + first_panel * chunk.panel_stride),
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

// `weights` starts at `panel`. With kIsSplit its lines are already in parts. `ahead` steps once per kLinesPerStep.
template <class Dot, int kRows, int kPanels, int kLinesPerStep = 1, bool kIsSplit = false>
HWY_NOINLINE void multiply_tile(const TileBlock& block, int64_t first_row, int64_t panel, const Chunk& weights,
                                Ahead& shared_ahead) {
  constexpr int kVectors = kPanels * kVectorsPerLine;
  constexpr int64_t kRowBytes = row_bytes(Dot::kEncoding);
  constexpr int64_t kStride = kIsSplit ? Dot::kParts * kLineBytes : kLineBytes;
  constexpr bool kIsInteger = Dot::kEncoding >= Encoding::kInt8;
  const auto each_sum = [](const auto& body) ORTOPS_INLINE {
    HWY_UNROLL(6)
    for (int r = 0; r < kRows; ++r) {
      HWY_UNROLL(4)
      for (int v = 0; v < kVectors; ++v) body(r, v);
    }
  };

  std::conditional_t<kIsInteger, Words, Vec> sums[kRows][kVectors];
  each_sum([&](int r, int v) ORTOPS_INLINE {
    if constexpr (Dot::kEncoding == Encoding::kUint8) {
      sums[r][v] = hn::LoadU(kI, block.offsets + panel * kPanelColumns + v * kLanes);
    } else {
      sums[r][v] = hn::Zero(hn::DFromV<std::remove_reference_t<decltype(sums[r][v])>>());
    }
  });

  Ahead ahead = shared_ahead;
  const int64_t panel_stride = weights.panel_stride;
  const std::byte* factors = block.factors + first_row * kRowBytes;
  const std::byte* line = weights.data;
  const std::byte* const end = line + weights.lines * kStride;
  // Each step fetches a line of each errand.
  constexpr int kErrands = kLinesPerStep == 1 ? 0 : ceil_div(kVectors, 2);
  std::array<uintptr_t, kErrands> errands;
  for (uintptr_t& at : errands)
    at = reinterpret_cast<uintptr_t>(block.errands->take(weights.lines / kLinesPerStep * kPanelColumns, factors));
  do {
    ahead.step<kPanels>();
    for (uintptr_t& at : errands) prefetch_line(std::exchange(at, at + kCacheLine));
    HWY_UNROLL(1)  // unrolled, compilers move the sums from register to register
    for (int step = 0; step < kLinesPerStep; ++step) {
      HWY_UNROLL(2)
      for (int part = 0; part < Dot::kParts; ++part) {
        Words operands[kVectors];
        HWY_UNROLL(4)
        for (int v = 0; v < kVectors; ++v) {
          const std::byte* at = line + v / kVectorsPerLine * panel_stride + v % kVectorsPerLine * sizeof(Words);
          operands[v] = kIsSplit ? load_words(at + part * kLineBytes) : Dot::part(load_words(at), part);
        }
        HWY_UNROLL(6)
        for (int r = 0; r < kRows; ++r) {
          float word = 0;
          std::memcpy(&word, factors + r * kRowBytes + Dot::word(0, part) * kWordBytes, kWordBytes);
          const Words row = hn::BitCast(kI, splat(word));
          HWY_UNROLL(4)
          for (int v = 0; v < kVectors; ++v) sums[r][v] = Dot::add(sums[r][v], row, operands[v]);
        }
      }
      line += kStride;
      factors += Dot::word(1, 0) * kWordBytes;
    }
  } while (line != end);
  shared_ahead = ahead;

  float* const out = block.sums + first_row * kGroupColumns + panel * kPanelColumns;
  const float* const row_scales = block.row_scales + first_row;
  const auto write = [&](auto accumulate) ORTOPS_INLINE {
    each_sum([&](int r, int v) ORTOPS_INLINE {
      float* at = out + r * kGroupColumns + v * kLanes;
      if constexpr (kIsInteger) {
        const Vec sum = hn::ConvertTo(kF, sums[r][v]);
        store(accumulate ? hn::MulAdd(sum, splat(row_scales[r]), load(at)) : sum * splat(row_scales[r]), at);
      } else {
        store(accumulate ? load(at) + sums[r][v] : sums[r][v], at);
      }
    });
  };
  if (block.accumulate) return write(std::true_type());
  write(std::false_type());
}

// Whole tiles, on weights that are split into their parts once for all.
template <class Dot>
HWY_INLINE void multiply_many_rows(const TileBlock& block, int64_t rows, int64_t panel, Chunk weights) {
  constexpr bool kIsSplit = Dot::kParts > 1;
  constexpr int64_t kSplitBytes = Dot::kLines * Dot::kParts * kLineBytes;
  HWY_ALIGN_MAX std::byte split[kIsSplit ? kTilePanels * kSplitBytes : 1];
  if constexpr (kIsSplit) {
    for (int64_t p = 0; p < kTilePanels; ++p) {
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
  Ahead ahead(block.ahead, panel, rows / kTileRows * weights.lines / kManyTiles);
  for (int64_t row = 0; row < rows; row += kTileRows)
    multiply_tile<Dot, kTileRows, kTilePanels, kManyTiles, kIsSplit>(block, row, panel, weights, ahead);
}

template <class Dot, int kPanels>
HWY_INLINE void multiply_panels(const TileBlock& block, int64_t panel) {
  Chunk weights = block.weights;
  weights.data += panel * weights.panel_stride;
  const bool are_many = kPanels == kTilePanels && block.rows / kTileRows >= kManyTiles;
  int64_t row = are_many ? block.rows / kTileRows * kTileRows : 0;
  if (are_many) multiply_many_rows<Dot>(block, row, panel, weights);
  Ahead ahead(are_many ? Chunk{block.weights.data} : block.ahead, panel,
              ceil_div(block.rows, kTileRows) * weights.lines);
  for (; row < block.rows; row += kTileRows) {
    with_constant<kTileRows>(block.rows - row, [&](auto rows) ORTOPS_INLINE {
      multiply_tile<Dot, decltype(rows)::value, kPanels>(block, row, panel, weights, ahead);
    });
  }
}

template <class Dot>
void multiply_block(const TileBlock& block) {
  if (block.panels == kTilePanels) return multiply_panels<Dot, kTilePanels>(block, 0);
  for (int64_t panel = 0; panel < block.panels; ++panel) multiply_panels<Dot, 1>(block, panel);
}

template <class Dot>
Tile register_tile(DType weights) {
  return {Dot::kEncoding, Dot::kLines * depths_per_line(weights), kTileRows, multiply_block<Dot>};
}

}  // namespace ortops::ORTOPS_ISA
ORTOPS_END_KERNELS
