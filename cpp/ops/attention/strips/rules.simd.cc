#include "ops/attention/strips/rules.h"

#include <bit>

#include "simd/blocks.h"
#include "simd/math.h"

ORTOPS_BEGIN_KERNELS
namespace ortops::ORTOPS_ISA {
namespace {

// The keys that a causal rule and a window leave to a query. Both ends rise with the query.
Range band(const AttentionInputs& in, const Placement& placement, int64_t query) {
  const int64_t position = placement.queries[query] + placement.shift;
  return {placement.keys.before(position - in.left), placement.keys.before(position + in.right + 1)};
}

uint64_t bits_of(Range keys, int64_t tile) {
  return bits_between(keys.begin - tile * kTile, keys.end - 1 - tile * kTile);
}

uint64_t mask_bits(const Placement& placement, Matrix row, int64_t tile) {
  const int64_t first = tile * kTile;
  uint64_t bits = 0;
  placement.keys.for_each_run(first, std::min(first + kTile, placement.keys.count),
                              [&](int64_t key, int64_t place, int64_t length) {
                                bits |= read_bits(row.at(0, place), length) << (key - first);
                              });
  return bits;
}

}  // namespace

Range visible_tiles(const AttentionInputs& in, const Placement& placement, Range queries) {
  const Range keys{band(in, placement, queries.begin).begin, band(in, placement, queries.end - 1).end};
  if (keys.empty()) return {0, 0};
  Range tiles{keys.begin / kTile, ceil_div(keys.end, kTile)};
  if (in.mask.present() && in.mask.row_stride == 0 && in.mask.head_stride == 0 && tiles.size() > 1) {
    const Matrix row = in.mask.plane(placement.entry, 0);
    while (!tiles.empty() && mask_bits(placement, row, tiles.begin) == 0) ++tiles.begin;
    while (!tiles.empty() && mask_bits(placement, row, tiles.end - 1) == 0) --tiles.end;
  }
  return tiles;
}

Rules::Rules(const AttentionInputs& in) : in_(in) {
  if (!in.bias.present()) return;
  bias_ = Buffer<float>(kTile, kStrip);
  gathered_ = Buffer<float>(kStrip, kTile);
}

const StripView& Rules::view(const Placement& placement, const Block& block, int64_t tile) {
  const std::array subject = {placement.sequence, tile,        block.first_query,
                              block.queries,      block.heads, in_.mask.head_stride * block.first_head};
  if (std::exchange(subject_, subject) != subject) view_ = make_view(placement, block, tile);
  return view_;
}

StripView Rules::make_view(const Placement& placement, const Block& block, int64_t tile) {
  const Range top = band(in_, placement, block.first_query);
  const Range bottom = band(in_, placement, block.first_query + block.queries - 1);
  uint64_t any = bits_of({top.begin, bottom.end}, tile);
  uint64_t all = bits_of({bottom.begin, top.end}, tile);
  if (any == 0) return {};
  const bool band_varies = any != all;
  const bool mask_varies = in_.mask.present() && in_.mask.row_stride != 0;
  const Matrix mask = in_.mask.present() ? in_.mask.plane(placement.entry, block.first_head) : Matrix();
  if (in_.mask.present() && !mask_varies) {
    const uint64_t shown = mask_bits(placement, mask, tile);
    any &= shown;
    all &= shown;
  }
  if (band_varies || mask_varies) {
    const uint64_t shared = std::exchange(any, 0);
    for (int64_t lane = 0; lane < block.queries; ++lane) {
      const int64_t query = block.first_query + lane;
      uint64_t word = shared;
      if (band_varies) word &= bits_of(band(in_, placement, query), tile);
      if (mask_varies) word &= mask_bits(placement, mask.at(placement.queries[query]), tile);
      words_[0][lane] = static_cast<int32_t>(word);
      words_[1][lane] = static_cast<int32_t>(word >> 32);
      any |= word;
      all &= word;
    }
    for (int32_t* half : words_) {
      for (int64_t lane = block.queries; lane < block.rows(); ++lane) half[lane] = half[lane - block.queries];
    }
  }
  if (any == 0) return {};
  const Range keys{std::countr_zero(any), kTile - std::countl_zero(any)};
  return {tile, any, all, keys, {keys.begin / kKeyGroup * kKeyGroup, round_up(keys.end, kKeyGroup)}};
}

void Rules::apply(const Placement& placement, const Strip& strip, const StripView& view, float* scores) {
  if (in_.softcap != 0) {
    const Vec cap = splat(in_.softcap);
    for_each_score(strip, view.keys, [&](int64_t, int64_t, int64_t i) ORTOPS_INLINE {
      store(tanh(load(scores + i) / cap) * cap, scores + i);
    });
  }
  if (in_.bias.present()) add_bias(placement, strip, view, scores);
  if (in_.slopes.present()) add_alibi(placement, strip, view, scores);
  hide(strip, view, scores);
}

void Rules::add_bias(const Placement& placement, const Strip& strip, const StripView& view, float* scores) {
  const Block& block = strip.block;
  const Matrix plane = in_.bias.plane(placement.entry, block.first_head);
  const Range keys{view.tile * kTile + view.keys.begin, view.tile * kTile + view.keys.end};
  const Range queries{block.first_query, block.first_query + (plane.row_stride == 0 ? 1 : block.queries)};
  float* gathered = gathered_.get();
  const auto gather = [&] {
    placement.queries.for_each_run(queries.begin, queries.end, [&](int64_t query, int64_t row, int64_t rows) {
      placement.keys.for_each_run(keys.begin, keys.end, [&](int64_t key, int64_t column, int64_t columns) {
        read_block(plane.at(row, column), rows, columns, gathered + (query - queries.begin) * kTile + key - keys.begin,
                   kTile);
      });
    });
    return Matrix{reinterpret_cast<std::byte*>(gathered), DType::kFloat32, kTile};
  };
  if (plane.row_stride == 0) {
    gather();
    for_each_score(strip, view.keys, [&](int64_t key, int64_t, int64_t i) ORTOPS_INLINE {
      store(load(scores + i) + splat(gathered[key - view.keys.begin]), scores + i);
    });
    return;
  }
  const bool has_holes =
      !placement.queries.are_adjacent(queries.begin, queries.end) || !placement.keys.are_adjacent(keys.begin, keys.end);
  float* bias = bias_.get();
  read_transposed(has_holes ? gather() : plane.at(placement.queries[queries.begin], placement.keys[keys.begin]),
                  queries.size(), keys.size(), bias + view.keys.begin * kStrip, kStrip);
  for_each_score(strip, view.keys, [&](int64_t, int64_t, int64_t i) ORTOPS_INLINE {
    store(load(scores + i) + load(bias + i), scores + i);
  });
}

void Rules::add_alibi(const Placement& placement, const Strip& strip, const StripView& view, float* scores) const {
  const Block& block = strip.block;
  const Vec slope = splat(read_one(in_.slopes, in_.slopes.offset_of(placement.entry * in_.heads() + block.first_head)));
  // Counted from the tile's first key, so that floats hold near distances exactly.
  const int64_t origin = placement.keys[view.tile * kTile];
  HWY_ALIGN float queries[kStrip] = {};
  float keys[kTile];
  for (int64_t lane = 0; lane < block.queries; ++lane)
    queries[lane] = static_cast<float>(placement.queries[block.first_query + lane] + placement.shift - origin);
  for (int64_t key = view.keys.begin; key < view.keys.end; ++key)
    keys[key] = static_cast<float>(placement.keys[view.tile * kTile + key] - origin);
  for_each_score(strip, view.keys, [&](int64_t key, int64_t lane, int64_t i) ORTOPS_INLINE {
    store(hn::NegMulAdd(slope, hn::Abs(load(queries + lane) - splat(keys[key])), load(scores + i)), scores + i);
  });
}

void Rules::hide(const Strip& strip, const StripView& view, float* scores) const {
  const int64_t lanes = strip.lanes;
  for (uint64_t rest = bits_of(view.span, 0) & ~view.all; rest != 0; rest &= rest - 1) {
    const int key = std::countr_zero(rest);
    const auto bit = hn::Set(kI, static_cast<int32_t>((view.any >> key & 1) << key % 32));
    for (int64_t lane = 0; lane < lanes; lane += kLanes) {
      const Mask hidden = hn::RebindMask(kF, hn::And(hn::Load(kI, words_[key / 32] + lane), bit) == hn::Zero(kI));
      float* at = scores + key * kStrip + lane;
      store(hn::IfThenElse(hidden, splat(-kInfinity), load(at)), at);
    }
  }
}

}  // namespace ortops::ORTOPS_ISA
ORTOPS_END_KERNELS
