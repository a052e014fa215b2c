// How attention is cut into tiles of 64 rows by 64 keys, and which part of a tile the rules and masks leave visible.
#pragma once

#include <algorithm>
#include <vector>

#include "core/buffer.h"
#include "ops/attention/args.h"
#include "simd/blocks.h"

ORTOPS_BEGIN_KERNELS
namespace ortops::ORTOPS_ISA {

// One row of a tile is one word of mask or dropout bits.
inline constexpr int64_t kTile = 64;

// A bias like -1e4 or finfo.min hides its keys unless the row has nothing better. See `Scorer::is_negligible`.
inline constexpr float kFaintBias = -1000;

// What a task's queries and states may take of the second cache level, in floats.
inline constexpr int64_t kTaskFloats = int64_t{96} << 10;

// The bits from `first` to `last`, which may lie anywhere.
inline uint64_t bits_between(int64_t first, int64_t last) {
  return low_bits(std::clamp<int64_t>(last + 1, 0, kTile)) & ~low_bits(std::clamp<int64_t>(first, 0, kTile));
}

// Bit c is set if the bool from(0, c) is, for up to 64 columns.
HWY_INLINE uint64_t read_bits(Matrix from, int64_t columns) {
  constexpr hn::ScalableTag<uint8_t> kBytes;
  constexpr int64_t kByteLanes = hn::MaxLanes(kBytes);
  const uint8_t* flags = from.as<uint8_t>();
  uint64_t bits = 0;
  if (from.column_stride == 0) return *flags != 0 ? low_bits(columns) : 0;
  if (from.column_stride != 1) {
    for (int64_t c = 0; c < columns; ++c) bits |= (flags[c * from.column_stride] != 0 ? uint64_t{1} : 0) << c;
    return bits;
  }
  for (int64_t c = 0; c < columns; c += kByteLanes) {
    const auto bytes = columns == 64 ? hn::LoadU(kBytes, flags + c) : hn::LoadN(kBytes, flags + c, columns - c);
    bits |= hn::BitsFromMask(kBytes, bytes != hn::Zero(kBytes)) << c;
  }
  return bits;
}

// The rows of a tile: some queries of one head or, where queries are few, of several heads that share their keys.
struct Block {
  int64_t first_head;
  int64_t heads;
  int64_t first_query;  // within the sequence
  int64_t queries;

  [[nodiscard]] int64_t rows() const { return heads * queries; }
};

// One key head of one sequence, and the blocks that read it: by query tile, then by head.
class Unit {
 public:
  Unit(const AttentionInputs& in, int64_t sequence_index, int64_t key_head_index)
      : sequence(in.sequence(sequence_index)),
        key_head(key_head_index),
        number(sequence_index * in.key_heads() + key_head_index),
        group_(in.heads() / in.key_heads()),
        heads_per_block_(std::clamp<int64_t>(kTile / std::max<int64_t>(sequence.queries, 1), 1, group_)),
        head_blocks_(ceil_div(group_, heads_per_block_)) {}

  [[nodiscard]] int64_t blocks() const { return ceil_div(sequence.queries, kTile) * head_blocks_; }
  [[nodiscard]] int64_t most_rows() const { return heads_per_block_ * std::min(sequence.queries, kTile); }
  [[nodiscard]] Block block(int64_t index) const {
    const int64_t head = index % head_blocks_ * heads_per_block_;
    const int64_t query = index / head_blocks_ * kTile;
    return {key_head * group_ + head, std::min(heads_per_block_, group_ - head), query,
            std::min(kTile, sequence.queries - query)};
  }
  [[nodiscard]] int64_t tiles() const { return ceil_div(sequence.keys, kTile); }
  [[nodiscard]] int64_t keys_in(int64_t tile) const { return std::min(kTile, sequence.keys - tile * kTile); }

  // A tile's rows in a tensor that is shaped like the keys, and one head's rows of a block in one like the queries.
  [[nodiscard]] Matrix key_rows(const Tensor& tensor, int64_t tile) const {
    return tensor.matrix(sequence.batch, key_head).at(sequence.first_key + tile * kTile);
  }
  [[nodiscard]] Matrix query_rows(const Tensor& tensor, const Block& block, int64_t head) const {
    return tensor.matrix(sequence.batch, block.first_head + head).at(sequence.first_query + block.first_query);
  }

  Sequence sequence;
  int64_t key_head;
  int64_t number;  // among all units

 private:
  int64_t group_;
  int64_t heads_per_block_;
  int64_t head_blocks_;
};

struct Range {
  int64_t begin;
  int64_t end;

  [[nodiscard]] bool empty() const { return begin >= end; }
  [[nodiscard]] int64_t size() const { return end - begin; }
  [[nodiscard]] bool holds(int64_t index) const { return begin <= index && index < end; }
  [[nodiscard]] Range within(Range other) const { return {std::max(begin, other.begin), std::min(end, other.end)}; }
  // The least range that holds both.
  [[nodiscard]] Range around(Range other) const {
    if (empty() || other.empty()) return empty() ? other : *this;
    return {std::min(begin, other.begin), std::max(end, other.end)};
  }
};

// What a mask or a bias holds in one tile. The words have a bit per key.
struct TileFacts {
  uint64_t any = ~uint64_t{0};      // some row sees the key
  uint64_t all = ~uint64_t{0};      // every row sees the key; for a bias, adds 0 to it
  float peak = 0;                   // the largest bias, or infinity if there is a NaN
  const uint64_t* words = nullptr;  // of each row of a mask, if they were kept
};

// A block against a tile of keys.
struct TileView {
  int64_t tile;
  Range keys;  // from the first to the last column that any row sees
  Range span;  // the same, widened to whole vectors
  TileFacts mask;
  bool hides_some;  // within the span
  bool adds_bias;
  float bias_peak;

  [[nodiscard]] bool faint() const { return bias_peak < kFaintBias; }
};

// Reads a mask or a bias once, however many heads and batch entries share it.
class OverlaySummary {
 public:
  OverlaySummary(const Overlay& overlay, const AttentionInputs& in, Threads& threads);

  [[nodiscard]] TileFacts facts(int64_t batch, const Block& block, int64_t tile) const;
  // Those of `tiles` from the first to the last in which the block sees anything.
  [[nodiscard]] Range trim(int64_t batch, const Block& block, Range tiles) const;
  [[nodiscard]] bool has_faint_tiles() const { return has_faint_tiles_; }

 private:
  // A strip is one tile of queries, of the block's head with this index, against all keys.
  [[nodiscard]] int64_t strip(int64_t batch, const Block& block, int64_t head) const {
    const int64_t plane = (batches_ == 1 ? 0 : batch) * heads_ + (heads_ == 1 ? 0 : block.first_head + head);
    return plane * query_tiles_ + (query_tiles_ == 1 ? 0 : block.first_query / kTile);
  }

  // One along each axis that the overlay broadcasts.
  int64_t batches_ = 0;
  int64_t heads_ = 0;
  int64_t query_tiles_ = 0;
  int64_t key_tiles_ = 0;
  bool has_faint_tiles_ = false;
  Buffer<TileFacts> facts_;
  Buffer<uint64_t> words_;
  Buffer<Range> seen_tiles_;  // of each strip
};

class Visibility {
 public:
  Visibility(const AttentionInputs& in, Threads& threads)
      : in_(in), mask_(in.mask, in, threads), bias_(in.bias, in, threads) {}

  // Outside these tiles a block, or a range of the unit's blocks, sees nothing.
  [[nodiscard]] Range tiles(const Unit& unit, const Block& block) const;
  [[nodiscard]] Range tiles(const Unit& unit, Range blocks) const;
  [[nodiscard]] TileView view(const Unit& unit, const Block& block, int64_t tile) const;
  // A word of visible keys for each row.
  void visible_words(const Unit& unit, const Block& block, const TileView& view, uint64_t* words) const;
  [[nodiscard]] bool has_faint_tiles() const { return bias_.has_faint_tiles(); }
  // Where a query stands, counted from the first key of a tile.
  [[nodiscard]] int64_t position(const Unit& unit, int64_t query, int64_t tile) const {
    return query + (in_.bottom_right ? unit.sequence.keys - unit.sequence.queries : 0) - tile * kTile;
  }

 private:
  const AttentionInputs& in_;
  OverlaySummary mask_;
  OverlaySummary bias_;
};

// Whether the inputs and the output fit that cache, so that prefetching would cost more than it can save.
bool fits_second_level(const AttentionInputs& in);

// The cycles that one matrix product over all scores would take, roughly.
double product_cycles(const AttentionInputs& in);

}  // namespace ortops::ORTOPS_ISA
ORTOPS_END_KERNELS
