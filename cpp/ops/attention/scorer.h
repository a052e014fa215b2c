// The scores of one tile, computed to the same bits by the forward and the backward pass:
//   s = scale * q . k;  s = softcap * tanh(s / softcap);  s += bias - slope * |pos - j|;  s = -inf where hidden
#pragma once

#include "ops/attention/visibility.h"
#include "simd/matmul.h"

ORTOPS_BEGIN_KERNELS
namespace ortops::ORTOPS_ISA {

// Rows of float32. `columns` is the head's width, or that padded with zeros to whole vectors.
struct Rows {
  const float* data = nullptr;
  int64_t stride = 0;
  int64_t columns = 0;
};

// Whether a product can read or write these rows where they lie.
inline bool is_plain(Matrix rows) { return rows.dtype == DType::kFloat32 && rows.column_stride == 1; }

// A block's rows of a tensor shaped like the queries, to and from scratch with padded rows.
void read_query_rows(const Unit& unit, const Block& block, const Tensor& from, float* to, float factor = 1);
void write_query_rows(const Unit& unit, const Block& block, const float* from, const Tensor& to, const float* factors);

// A tile's rows of the keys or values. They are used in place if they can be and, when `reused`, are also adjacent and
// of whole vectors: rows far apart fall into the same few cache sets.
Rows read_key_rows(const Unit& unit, int64_t tile, const Tensor& from, bool reused, float* scratch);

// sums[row] += Σ tile[row, key] * from[key], over `keys`. `sums` has rows of `stride` floats.
inline Product weighted_key_rows(const float* tile, int64_t rows, Range keys, Rows from, float* sums, int64_t stride) {
  return {.a = tile + keys.begin,
          .a_row_stride = kTile,
          .a_depth_stride = 1,
          .b = from.data + keys.begin * from.stride,
          .b_stride = from.stride,
          .c = sums,
          .c_stride = stride,
          .rows = rows,
          .columns = from.columns,
          .depth = keys.size(),
          .accumulate = true};
}

// Whether a unit's scores are dot products with the keys' rows, or else a product with the keys transposed.
inline bool scores_by_dots(const Unit& unit) { return std::min(unit.most_rows(), unit.sequence.keys) <= kMostDotRows; }

// The scale goes with the operand that is copied: a few queries, or else the keys.
inline bool has_few_rows(const Unit& unit) { return unit.most_rows() <= kMostDotRows; }
inline float scale_of_queries(const AttentionInputs& in, const Unit& unit) { return has_few_rows(unit) ? in.scale : 1; }
inline float scale_of_keys(const AttentionInputs& in, const Unit& unit) { return has_few_rows(unit) ? 1 : in.scale; }

// A block's queries, times `scale_of_queries`. They are used in place if they can be and are not `reused`.
Rows read_queries(const AttentionInputs& in, const Unit& unit, const Block& block, bool reused, float* scratch);

enum class Prefetching : uint8_t {
  kNone,       // the inputs are so small that it would cost more than it can save
  kWithLoads,  // of the keys and values, a tile ahead: cheap if they are cached, and nearly as good if they are not
  kLookahead,
};

// Scratch for one thread.
class Scorer {
 public:
  Scorer(const AttentionInputs& in, const Visibility& visibility);

  void load_keys(const Unit& unit, int64_t tile);

  // Whether the loaded tile's bias is so far below `floors`, a lower bound on each row's maximum, that every
  // probability in it is exactly 0. Skipping such a tile changes no bit.
  bool is_negligible(const Block& block, const TileView& view, Rows queries, const float* floors);

  // Fills the span of `scores`, whose rows are kTile apart. `cap_slopes` takes the derivative of the soft cap.
  void score(const Unit& unit, const Block& block, const TileView& view, Rows queries, float* scores,
             float* cap_slopes = nullptr);

  [[nodiscard]] Prefetching prefetching(const Unit& unit) const {
    return !has_few_rows(unit) && prefetching_ == Prefetching::kWithLoads ? Prefetching::kLookahead : prefetching_;
  }
  // The `Product::b_ahead` for a tile of the keys or values.
  [[nodiscard]] int64_t bytes_ahead(const Unit& unit, Rows tile) const {
    return prefetching(unit) == Prefetching::kWithLoads ? kTile * tile.stride * size_of(DType::kFloat32) : 0;
  }

  // Paced by the products of `score`, and of whoever passes it on.
  Lookahead& lookahead() { return lookahead_; }

  // A word of kept keys for each row.
  const uint64_t* dropout_words(const Unit& unit, const Block& block, int64_t tile);

 private:
  void multiply_keys(const Unit& unit, const Block& block, const TileView& view, Rows queries, float* scores);
  void add_bias(const Unit& unit, const Block& block, const TileView& view, float* scores);
  void add_alibi(const Unit& unit, const Block& block, const TileView& view, float* scores) const;

  const AttentionInputs& in_;
  const Visibility& visibility_;
  Buffer<float> keys_;       // transposed, [width, kTile], unless `key_rows_` is set
  Rows key_rows_ = {};       // if `scores_by_dots`
  Prefetching prefetching_;  // for a unit with few rows
  Lookahead lookahead_;
  Buffer<float> bias_;
  int64_t loaded_keys_ = 0;
  float key_norm_ = -1;  // not known yet
  uint64_t words_[kTile] = {};
};

// Calls `body(row, column, index)` for each vector of a span.
template <class Body>
HWY_INLINE void for_each_score(int64_t rows, Range span, const Body& body) {
  for (int64_t r = 0; r < rows; ++r) {
    for (int64_t c = span.begin; c < span.end; c += kLanes) body(r, c, r * kTile + c);
  }
}

}  // namespace ortops::ORTOPS_ISA
ORTOPS_END_KERNELS
