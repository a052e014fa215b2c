#include "gemm/factors.h"

#include <algorithm>

#include "gemm/encodings.h"

ORTOPS_BEGIN_KERNELS
namespace ortops::ORTOPS_ISA {
namespace {

// The weights of a patch's blocks. For a lone row, a block is over in some hundred cycles, so this divides nothing.
class Chunks {
 public:
  Chunks(const Patch& patch, const Tile& tile) {
    if (patch.weights == nullptr) return;
    const int64_t element = size_of(patch.weights->dtype);
    first_ = patch.weights->line(patch.first_column / kPanelColumns, patch.first_depth * element / kWordBytes);
    panel_stride_ = patch.weights->lines() * kLineBytes;
    lines_ = tile.padded(patch.depth) * element / kWordBytes;
    segment_lines_ = tile.segment_depth * element / kWordBytes;
  }

  [[nodiscard]] HWY_INLINE Chunk at(int64_t column, int64_t segment) const {
    const int64_t line = segment * segment_lines_;
    return {first_ + column / kPanelColumns * panel_stride_ + line * kLineBytes, panel_stride_,
            std::min(segment_lines_, lines_ - line)};
  }

 private:
  const std::byte* first_ = nullptr;
  int64_t panel_stride_ = 0;
  int64_t lines_ = 0;
  int64_t segment_lines_ = 0;
};

}  // namespace

Factors::Factors(const Tile& tile, int64_t most_rows, int64_t most_depth)
    : tile_(tile),
      capacity_(round_up(most_rows, tile.row_step)),
      encoded_(ceil_div(most_depth, tile.segment_depth) * capacity_, row_bytes(tile.encoding)),
      scales_(ceil_div(most_depth, tile.segment_depth), capacity_) {}

void Factors::encode(int64_t first_row, int64_t rows, const float* values, int64_t depth, int64_t stride) {
  borrowed_ = nullptr;
  for (int64_t first = 0, row = first_row; first < depth; first += tile_.segment_depth, row += capacity_) {
    const Segments from{values + first, stride, rows, std::min(tile_.segment_depth, depth - first)};
    std::byte* to = &encoded_[row * row_bytes(tile_.encoding)];
    if (tile_.encoding >= Encoding::kInt8) {
      encode_integers(from, tile_.encoding, to, &scales_[row]);
    } else {
      encode_floats(from, tile_.encoding, to);
    }
  }
}

bool Factors::borrow(const float* rows, int64_t depth, int64_t stride, bool are_cold) {
  const bool fits = tile_.encoding == Encoding::kFloat32 && tile_.padded(depth) == depth;
  borrowed_ = fits ? rows : nullptr;
  borrowed_stride_ = stride;
  are_cold_ = are_cold;
  return fits;
}

void Factors::multiply(int64_t rows, const Patch& patch, float* sums, bool accumulate, const Ending& ending,
                       const Patch& next, Errands& errands) {
  const int64_t step = tile_.segment_depth;
  // Many rows stay with a segment of factors for all strips. Few are bound by memory, which likes long streams.
  const bool follows_depth = rows <= 4 * tile_.row_step;
  int64_t column = 0;
  int64_t segment = 0;
  const auto advance = [&](int64_t width) {
    const bool ends_strip = (segment + 1) * step >= patch.depth;
    const bool ends_segment = column + width >= patch.columns;
    if (follows_depth || ends_segment) segment = ends_strip ? 0 : segment + 1;
    if (!follows_depth || ends_strip) column = ends_segment ? 0 : column + width;
    return !(ends_strip && ends_segment);
  };
  const Chunks chunks(patch, tile_);
  TileBlock block{.factor_stride = borrowed_ != nullptr ? borrowed_stride_ * kWordBytes : row_bytes(tile_.encoding),
                  .rows = rows,
                  .ahead = chunks.at(0, 0),
                  .errands = &errands};
  for (bool goes_on = true; goes_on;) {
    block.factors = borrowed_ != nullptr ? reinterpret_cast<const std::byte*>(borrowed_ + segment * step)
                                         : &encoded_[segment * capacity_ * row_bytes(tile_.encoding)];
    block.factors_are_cold = borrowed_ != nullptr && are_cold_ && column == 0;
    block.row_scales = &scales_[segment * capacity_];
    block.weights = block.ahead;
    block.panels = strip_panels(patch.columns - column);
    if (tile_.encoding == Encoding::kUint8) {
      const int64_t padded_width = patch.weights->panels() * kPanelColumns;
      block.offsets = patch.weights->offsets + (patch.first_depth / kSegmentBytes + segment) * padded_width +
                      patch.first_column + column;
    }
    block.sums = sums + column;
    block.accumulate = accumulate || segment > 0;
    block.ending = (segment + 1) * step >= patch.depth ? ending.from(column) : Ending();
    goes_on = advance(block.panels * kPanelColumns);
    block.ahead = goes_on ? chunks.at(column, segment) : Chunks(next, tile_).at(0, 0);
    if (block.ahead.data == nullptr) block.ahead.data = block.weights.data;  // a miss on no page is slow
    tile_.multiply(block);
  }
  are_cold_ = false;
}

}  // namespace ortops::ORTOPS_ISA
ORTOPS_END_KERNELS
