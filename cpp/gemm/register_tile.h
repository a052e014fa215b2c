// A tile that keeps its sums in vector registers. A `Dot` supplies the one instruction:
//
//   kEncoding           how it wants the rows
//   kRows               how many rows a whole tile has
//   kConverts           whether its operands differ from the stored weights
//   kParts              how many vectors of operands a vector of stored weights makes
//   part(stored, i)     the i-th of those
//   word(line, i)       which four bytes of a row go with it
//   add(sum, row, w)    the instruction
//
// For quads, which take two lines at once, `start`, `join` and `widen` stand in for `add`.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstddef>

#include "gemm/ahead.h"
#include "simd/opaque.h"

ORTOPS_BEGIN_KERNELS
namespace ortops::ORTOPS_ISA {

using Words = hn::Vec<decltype(kI)>;

inline constexpr int kVectorsPerLine = kPanelColumns / kLanes;
inline constexpr int kTilePanels = kVectorsPerLine == 1 ? kStripPanels : 1;

HWY_INLINE Words load_words(const std::byte* from) {
  return hn::BitCast(kI, load(reinterpret_cast<const float*>(from)));
}

// In a row of factors, an infinity counts as NaN. Float32 rows come as they are, so this follows up a suspicion.
HWY_NOINLINE inline void spoil_infinite_rows(const std::byte* factors, int64_t factor_stride, int64_t rows,
                                             int64_t depth, float* results, int64_t stride, int64_t columns) {
  for (int64_t r = 0; r < rows; ++r) {
    const auto* row = reinterpret_cast<const float*>(factors + r * factor_stride);
    if (std::any_of(row, row + depth, [](float factor) { return std::isinf(factor); }))
      std::fill_n(results + r * stride, columns, std::numeric_limits<float>::quiet_NaN());
  }
}

// The sums of some rows and panels of a block. With kIsSplit the weights have become operands already.
template <class Dot, int kRows, int kPanels, bool kIsSplit>
class RegisterTile {
 public:
  static constexpr int64_t kLineStride = kIsSplit ? Dot::kParts * kLineBytes : kLineBytes;
  static constexpr int kLinesAtOnce = Dot::kEncoding == Encoding::kQuads ? 2 : 1;

  // `weights` starts at `panel`. A tall tile has no registers for a stride, and takes only encoded rows.
  HWY_INLINE RegisterTile(const TileBlock& block, int64_t row, int64_t panel, const Chunk& weights)
      : block_(block),
        weights_(weights),
        row_(row),
        column_(panel * kPanelColumns),
        factor_stride_(kIsFloat32 && kRows <= Dot::kRows ? block.factor_stride : row_bytes(Dot::kEncoding)),
        factors_(block.factors + row * factor_stride_),
        steps_(kLinesAtOnce == 2 ? factors_ + offsetof(QuadRow, steps) : nullptr),
        line_(weights.data) {
    each_sum([&](int r, int v) ORTOPS_INLINE {
      if constexpr (Dot::kEncoding == Encoding::kUint8) {
        sums_[r][v] = hn::LoadU(kI, block.offsets + column_ + v * kLanes);
      } else if constexpr (Dot::kEncoding == Encoding::kQuads) {
        sums_[r][v] = hn::Set(kI, quads_of(r).offset);
      } else {
        sums_[r][v] = hn::Zero(hn::DFromV<Sum>());
      }
    });
  }

  [[nodiscard]] HWY_INLINE const std::byte* next_line() const { return line_; }

  // With kFetches, each line asks for another of its panel, from `ahead` on.
  template <int kCount, bool kFetches = false>
  HWY_INLINE void add_lines(uintptr_t ahead = 0) {
    static_assert(kCount % kLinesAtOnce == 0);
    HWY_UNROLL(4)
    for (int line = 0; line < kCount; ++line) {
      if (kFetches) prefetch_for_now<kPanels>(ahead + line * kLineBytes, weights_.panel_stride);
      if constexpr (kLinesAtOnce == 1) {
        HWY_UNROLL(2)
        for (int part = 0; part < Dot::kParts; ++part) add_part(line, part);
      } else if (line % 2 == 0) {
        add_quads(line);
      }
    }
    line_ += kCount * kLineStride;
    factors_ += Dot::word(kCount, 0) * kWordBytes;
    if constexpr (kLinesAtOnce == 2) steps_ += kCount / 2 * kWordBytes;
  }

  // After the last line.
  HWY_INLINE void write() {
    factors_ = block_.factors + row_ * factor_stride_;
    Vec totals[kRows][kVectors];
    float* results = opaque(block_.sums + row_ * kGroupColumns + column_);
    int64_t stride = kGroupColumns;
    block_.accumulate ? total<true>(results, totals) : total<false>(results, totals);
    Vec probe = totals[0][0];  // an infinite factor leaves no column finite
    HWY_UNROLL(12)
    for (int r = 1; r < kRows; ++r) probe += totals[r][0];
    // By its bits: the constants of `isfinite` would take registers from the sums.
    constexpr auto kExponent = std::bit_cast<int32_t>(kInfinity);
    const bool is_suspect = kIsFloat32 && (hn::GetLane(hn::BitCast(kI, probe)) & kExponent) == kExponent;
    if (column_ < block_.ending.columns) {
      end(totals);
      stride = block_.ending.stride;
      results = block_.ending.output + row_ * stride + column_;
    }
    float* to = results;
    each_sum([&](int r, int v) ORTOPS_INLINE {
      if (r > 0 && v == 0) to = opaque(to + stride);
      store(totals[r][v], to + v * kLanes);
    });
    if (HWY_UNLIKELY(is_suspect))
      spoil_infinite_rows(factors_, factor_stride_, kRows, Dot::word(weights_.lines, 0), results, stride, kColumns);
  }

 private:
  static constexpr int kVectors = kPanels * kVectorsPerLine;
  static constexpr int64_t kColumns = kPanels * kPanelColumns;
  static constexpr bool kIsFloat32 = Dot::kEncoding == Encoding::kFloat32;
  static constexpr bool kIsInteger = Dot::kEncoding >= Encoding::kInt8;
  using Sum = std::conditional_t<kIsInteger, Words, Vec>;

  template <class Body>
  static HWY_INLINE void each_sum(const Body& body) {
    HWY_UNROLL(12)
    for (int r = 0; r < kRows; ++r) {
      HWY_UNROLL(4)
      for (int v = 0; v < kVectors; ++v) body(r, v);
    }
  }

  [[nodiscard]] HWY_INLINE Words operand(const std::byte* line, int v, int part) const {
    const std::byte* at = line + v / kVectorsPerLine * weights_.panel_stride + v % kVectorsPerLine * sizeof(Words);
    return kIsSplit ? load_words(at + part * kLineBytes) : Dot::part(load_words(at), part);
  }

  [[nodiscard]] HWY_INLINE const QuadRow& quads_of(int r) const {
    return *reinterpret_cast<const QuadRow*>(factors_ + r * factor_stride_);
  }

  // In every lane.
  [[nodiscard]] HWY_INLINE Words word_of(const std::byte* first_row, int r, int64_t index) const {
    float word = 0;
    std::memcpy(&word, first_row + r * factor_stride_ + index * kWordBytes, kWordBytes);
    return hn::BitCast(kI, splat(word));
  }

  HWY_INLINE void add_part(int line, int part) {
    Words operands[kVectors];
    HWY_UNROLL(4)
    for (int v = 0; v < kVectors; ++v) operands[v] = operand(line_ + line * kLineStride, v, part);
    HWY_UNROLL(12)
    for (int r = 0; r < kRows; ++r) {
      const Words row = word_of(factors_, r, Dot::word(line, part));
      HWY_UNROLL(4)
      for (int v = 0; v < kVectors; ++v) sums_[r][v] = Dot::add(sums_[r][v], row, operands[v]);
    }
  }

  // Of a line and the next. A row's three words take turns in one register.
  HWY_INLINE void add_quads(int line) {
    Words operands[2][kVectors];
    HWY_UNROLL(8)
    for (int i = 0; i < 2 * kVectors; ++i)
      operands[i / kVectors][i % kVectors] = operand(line_ + (line + i / kVectors) * kLineStride, i % kVectors, 0);
    HWY_UNROLL(8)
    for (int r = 0; r < kRows; ++r) {
      Words quads[kVectors];
      const Words first = word_of(factors_, r, line);
      HWY_UNROLL(4)
      for (int v = 0; v < kVectors; ++v) quads[v] = Dot::start(first, operands[0][v]);
      const Words second = word_of(factors_, r, line + 1);
      HWY_UNROLL(4)
      for (int v = 0; v < kVectors; ++v) quads[v] = Dot::join(quads[v], second, operands[1][v]);
      const Words steps = word_of(steps_, r, line / 2);
      HWY_UNROLL(4)
      for (int v = 0; v < kVectors; ++v) sums_[r][v] = Dot::widen(sums_[r][v], quads[v], steps);
    }
  }

  template <bool kAccumulates>
  HWY_INLINE void total(const float* earlier, Vec (&totals)[kRows][kVectors]) const {
    each_sum([&](int r, int v) ORTOPS_INLINE {
      const float* at = earlier + r * kGroupColumns + v * kLanes;
      if constexpr (kIsInteger) {
        const Vec sum = hn::ConvertTo(kF, sums_[r][v]);
        const Vec scale = splat(block_.row_scales[row_ + r]);
        totals[r][v] = kAccumulates ? hn::MulAdd(sum, scale, load(at)) : sum * scale;
      } else {
        totals[r][v] = kAccumulates ? load(at) + sums_[r][v] : sums_[r][v];
      }
    });
  }

  HWY_INLINE void end(Vec (&totals)[kRows][kVectors]) const {
    const Ending& ending = block_.ending;
    HWY_UNROLL(4)
    for (int v = 0; v < kVectors; ++v) {
      const Vec scale = load(ending.scale + column_ + v * kLanes);
      const Vec bias = load(ending.bias + column_ + v * kLanes);
      HWY_UNROLL(12)
      for (int r = 0; r < kRows; ++r) totals[r][v] = hn::MulAdd(totals[r][v], scale, bias);
    }
    if (ending.residual == nullptr) return;
    const float* from = ending.residual + row_ * ending.stride + column_;
    each_sum([&](int r, int v) ORTOPS_INLINE {
      if (r > 0 && v == 0) from = opaque(from + ending.stride);
      totals[r][v] += load(from + v * kLanes);
    });
  }

  const TileBlock& block_;
  Chunk weights_;
  int64_t row_;
  int64_t column_;
  int64_t factor_stride_;
  const std::byte* factors_;
  const std::byte* steps_;  // of quads
  const std::byte* line_;
  Sum sums_[kRows][kVectors];
};

}  // namespace ortops::ORTOPS_ISA
ORTOPS_END_KERNELS
