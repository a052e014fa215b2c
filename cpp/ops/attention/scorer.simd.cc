#include "ops/attention/scorer.h"

#include <cmath>

#include "simd/blocks.h"
#include "simd/math.h"
#include "simd/matmul.h"
#include "simd/philox.h"

ORTOPS_BEGIN_KERNELS
namespace ortops::ORTOPS_ISA {
namespace {

float euclidean_norm(const float* data, int64_t rows, int64_t columns, int64_t stride) {
  Vec squares = zeros();
  for (int64_t r = 0; r < rows; ++r) {
    Vec row = zeros();
    for_each_vector(columns, [&](int64_t c, auto lanes) ORTOPS_INLINE {
      const Vec part = lanes.load(data + r * stride + c);
      row = hn::MulAdd(part, part, row);
    });
    squares = squares + row;
  }
  return std::sqrt(hn::ReduceSum(kF, squares));
}

Rows padded_rows(const float* scratch, int64_t width) {
  return {scratch, round_up(width, kLanes), round_up(width, kLanes)};
}

Prefetching choose_prefetching(const AttentionInputs& in) {
  // Elements of the queries and keys that, with the values and the output, fit the second and the last cache level.
  constexpr int64_t kSecondLevel = int64_t{128} << 10;
  constexpr int64_t kLastLevel = int64_t{2} << 20;
  const int64_t size = std::min(in.query.size(), kLastLevel) + std::min(in.key.size(), kLastLevel);
  if (size <= kSecondLevel) return Prefetching::kNone;
  const auto has_adjacent_rows = [](const Tensor& tensor) {
    return is_plain(tensor.matrix(0, 0)) && tensor.strides[2] == tensor.shape[3];
  };
  const bool with_loads = size < kLastLevel && has_adjacent_rows(in.key) && has_adjacent_rows(in.value);
  return with_loads ? Prefetching::kWithLoads : Prefetching::kLookahead;
}

}  // namespace

void read_query_rows(const Unit& unit, const Block& block, const Tensor& from, float* to, float factor) {
  const int64_t stride = round_up(from.shape[3], kLanes);
  for (int64_t head = 0; head < block.heads; ++head) {
    read_padded(unit.query_rows(from, block, head), block.queries, from.shape[3], to + head * block.queries * stride,
                factor);
  }
}

void write_query_rows(const Unit& unit, const Block& block, const float* from, const Tensor& to, const float* factors) {
  if (!to.present()) return;
  const int64_t stride = round_up(to.shape[3], kLanes);
  for (int64_t head = 0; head < block.heads; ++head) {
    write_block(from + head * block.queries * stride, stride, block.queries, to.shape[3],
                unit.query_rows(to, block, head), factors + head * block.queries);
  }
}

Rows read_key_rows(const Unit& unit, int64_t tile, const Tensor& from, bool reused, float* scratch) {
  const Matrix rows = unit.key_rows(from, tile);
  const int64_t width = from.shape[3];
  const bool tidy = rows.row_stride == width && width % kLanes == 0;
  if (is_plain(rows) && (tidy || !reused)) return {rows.as<float>(), rows.row_stride, width};
  read_padded(rows, unit.keys_in(tile), width, scratch);
  return padded_rows(scratch, width);
}

Rows read_queries(const AttentionInputs& in, const Unit& unit, const Block& block, bool reused, float* scratch) {
  const Matrix rows = unit.query_rows(in.query, block, 0);
  if (is_plain(rows) && !reused && block.heads == 1 && !has_few_rows(unit))
    return {rows.as<float>(), rows.row_stride, in.width()};
  read_query_rows(unit, block, in.query, scratch, scale_of_queries(in, unit));
  return padded_rows(scratch, in.width());
}

Scorer::Scorer(const AttentionInputs& in, const Visibility& visibility)
    : in_(in),
      visibility_(visibility),
      keys_(round_up(in.width(), kLanes), kTile),
      prefetching_(choose_prefetching(in)),
      bias_(in.bias.present() ? kTile : 0, kTile) {
  // The tail of a span is hidden afterwards, but it is read.
  if (in.bias.present()) std::fill_n(bias_.get(), kTile * kTile, 0.0F);
}

void Scorer::load_keys(const Unit& unit, int64_t tile) {
  loaded_keys_ = unit.keys_in(tile);
  key_norm_ = -1;
  key_rows_ = {};
  if (has_few_rows(unit)) {
    key_rows_ = read_key_rows(unit, tile, in_.key, false, keys_.get());
  } else if (scores_by_dots(unit)) {
    read_padded(unit.key_rows(in_.key, tile), loaded_keys_, in_.width(), keys_.get(), scale_of_keys(in_, unit));
    key_rows_ = padded_rows(keys_.get(), in_.width());
  } else {
    read_transposed(unit.key_rows(in_.key, tile), loaded_keys_, in_.width(), keys_.get(), kTile,
                    scale_of_keys(in_, unit));
  }
}

bool Scorer::is_negligible(const Block& block, const TileView& view, Rows queries, const float* floors) {
  if (!view.faint() || in_.slopes.present()) return false;
  if (key_norm_ < 0) {
    key_norm_ = key_rows_.data != nullptr ? euclidean_norm(key_rows_.data, loaded_keys_, in_.width(), key_rows_.stride)
                                          : euclidean_norm(keys_.get(), in_.width(), loaded_keys_, kTile);
  }
  // No score exceeds the product of the norms. A NaN or an infinity in either fails the comparison below.
  const auto fits_under = [&](float floor, float query_norm) {
    constexpr float kUnderflow = 128;
    constexpr float kRoundingRoom = 1.01F;
    return view.bias_peak / kRoundingRoom + query_norm * key_norm_ * kRoundingRoom + kUnderflow < floor;
  };
  if (fits_under(*std::min_element(floors, floors + block.rows()),
                 euclidean_norm(queries.data, block.rows(), queries.columns, queries.stride)))
    return true;
  for (int64_t r = 0; r < block.rows(); ++r) {
    if (!fits_under(floors[r], euclidean_norm(queries.data + r * queries.stride, 1, queries.columns, 0))) return false;
  }
  return true;
}

void Scorer::score(const Unit& unit, const Block& block, const TileView& view, Rows queries, float* scores,
                   float* cap_slopes) {
  multiply_keys(unit, block, view, queries, scores);
  if (in_.softcap != 0) {
    const Vec cap = splat(in_.softcap);
    for_each_score(block.rows(), view.span, [&](int64_t, int64_t, int64_t i) ORTOPS_INLINE {
      const Vec squashed = tanh(load(scores + i) / cap);
      store(squashed * cap, scores + i);
      if (cap_slopes != nullptr) store(hn::NegMulAdd(squashed, squashed, splat(1)), cap_slopes + i);
    });
  }
  if (view.adds_bias) add_bias(unit, block, view, scores);
  if (in_.slopes.present()) add_alibi(unit, block, view, scores);
  if (view.hides_some) {
    visibility_.visible_words(unit, block, view, words_);
    for_each_score(block.rows(), view.span, [&](int64_t r, int64_t c, int64_t i) ORTOPS_INLINE {
      store(hn::IfThenElse(mask_from_bits(words_[r] >> c), load(scores + i), splat(-kInfinity)), scores + i);
    });
  }
}

void Scorer::multiply_keys(const Unit& unit, const Block& block, const TileView& view, Rows queries, float* scores) {
  Product product{.a = queries.data,
                  .a_row_stride = queries.stride,
                  .a_depth_stride = 1,
                  .b = keys_.get() + view.span.begin,
                  .b_stride = kTile,
                  .c = scores + view.span.begin,
                  .c_stride = kTile,
                  .rows = block.rows(),
                  .columns = view.span.size(),
                  .depth = in_.width(),
                  .accumulate = false,
                  .lookahead = &lookahead_};
  if (key_rows_.data == nullptr) {
    multiply(product);
    return;
  }
  product.b = key_rows_.data + view.span.begin * key_rows_.stride;
  product.b_stride = key_rows_.stride;
  product.columns = std::min(view.span.end, loaded_keys_) - view.span.begin;
  product.b_ahead = bytes_ahead(unit, key_rows_);
  multiply_by_rows(product);
}

void Scorer::add_bias(const Unit& unit, const Block& block, const TileView& view, float* scores) {
  const int64_t stride = in_.bias.row_stride == 0 ? 0 : kTile;
  float* bias = bias_.get();
  for (int64_t head = 0; head < block.heads; ++head, scores += block.queries * kTile) {
    const Matrix plane = in_.bias.plane(unit.sequence.batch, block.first_head + head);
    read_block(plane.at(block.first_query, view.tile * kTile), stride == 0 ? 1 : block.queries, loaded_keys_, bias,
               kTile);
    for_each_score(block.queries, view.span, [&](int64_t r, int64_t c, int64_t i) ORTOPS_INLINE {
      store(load(scores + i) + load(bias + r * stride + c), scores + i);
    });
  }
}

void Scorer::add_alibi(const Unit& unit, const Block& block, const TileView& view, float* scores) const {
  const int64_t top = visibility_.position(unit, block.first_query, view.tile);
  for (int64_t head = 0; head < block.heads; ++head, scores += block.queries * kTile) {
    const Vec slope =
        splat(read_one(in_.slopes, in_.slopes.offset_of(unit.sequence.batch * in_.heads() + block.first_head + head)));
    for_each_score(block.queries, view.span, [&](int64_t r, int64_t c, int64_t i) ORTOPS_INLINE {
      const Vec distance = hn::Abs(hn::Iota(kF, 0) - splat(static_cast<float>(top + r - c)));
      store(hn::NegMulAdd(slope, distance, load(scores + i)), scores + i);
    });
  }
}

const uint64_t* Scorer::dropout_words(const Unit& unit, const Block& block, int64_t tile) {
  const Sequence& sequence = unit.sequence;
  uint64_t firsts[kTile];
  for (int64_t head = 0; head < block.heads; ++head) {
    const uint64_t first_row = (block.first_head + head) * sequence.queries + block.first_query;
    for (int64_t i = 0; i < block.queries; ++i) {
      firsts[head * block.queries + i] = sequence.first_probability + (first_row + i) * sequence.keys + tile * kTile;
    }
  }
  mask_words(in_.dropout, firsts, block.rows(), words_);
  return words_;
}

}  // namespace ortops::ORTOPS_ISA
ORTOPS_END_KERNELS
