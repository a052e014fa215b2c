#include "ops/attention/score_gradient.h"

#include "simd/blocks.h"
#include "simd/math.h"
#include "simd/matmul.h"
#include "simd/rows.h"

ORTOPS_BEGIN_KERNELS
namespace ortops::ORTOPS_ISA {

BlockRows::BlockRows(const AttentionInputs& in)
    : query_copy(kTile, round_up(in.width(), kLanes)), grads(kTile, round_up(in.value_width(), kLanes)) {}

void BlockRows::read(const AttentionGradArgs& args, const Unit& unit, const Block& next, float* outputs) {
  block = next;
  queries = read_queries(args.in, unit, block, true, query_copy.get());
  read_query_rows(unit, block, args.grad, grads.get());
  read_query_rows(unit, block, args.output, outputs);
  for (int64_t head = 0; head < block.heads; ++head) {
    const Matrix row_max = unit.query_rows(args.row_max, block, head);
    const Matrix row_sum = unit.query_rows(args.row_sum, block, head);
    for (int64_t i = 0; i < block.queries; ++i) {
      const float maximum = *row_max.at(i).as<float>();
      const float sum = *row_sum.at(i).as<float>();
      const bool hidden = sum == 0;
      maxima[head * block.queries + i] = hidden ? 0 : shift_for(maximum);
      inverse_sums[head * block.queries + i] = hidden ? 0 : 1 / sum;
    }
  }
  const int64_t stride = round_up(args.in.value_width(), kLanes);
  for (int64_t first = 0; first < block.rows(); first += kLanes) {
    HWY_ALIGN float dots[kLanes * kLanes];
    for (int64_t r = first; r < std::min(first + kLanes, block.rows()); ++r) {
      Vec dot = zeros();
      if (inverse_sums[r] == 0) {
        std::fill_n(&grads[r * stride], stride, 0.0F);
      } else {
        for (int64_t i = r * stride; i < (r + 1) * stride; i += kLanes)
          dot = hn::MulAdd(load(&grads[i]), load(outputs + i), dot);
      }
      store(dot, dots + (r - first) * kLanes);
    }
    store(reduce_each<Plus>(dots, block.rows() - first), deltas + first);
  }
}

ScoreGradient::ScoreGradient(const AttentionInputs& in, const Visibility& visibility)
    : in_(in),
      scorer_(in, visibility),
      values_(in.value_width(), kTile),
      weights_(kTile, kTile),
      gradient_(kTile, kTile),
      cap_slopes_(in.softcap != 0 ? kTile : 0, kTile) {}

void ScoreGradient::load_tile(const Unit& unit, int64_t tile) {
  scorer_.load_keys(unit, tile);
  read_transposed(unit.key_rows(in_.value, tile), unit.keys_in(tile), in_.value_width(), values_.get(), kTile);
}

bool ScoreGradient::compute(const Unit& unit, const BlockRows& rows, const TileView& view) {
  if (scorer_.is_negligible(rows.block, view, rows.queries, rows.maxima)) return false;
  scorer_.score(unit, rows.block, view, rows.queries, weights_.get(), cap_slopes_.get());
  multiply({.a = rows.grads.get(),
            .a_row_stride = round_up(in_.value_width(), kLanes),
            .a_depth_stride = 1,
            .b = values_.get() + view.span.begin,
            .b_stride = kTile,
            .c = gradient_.get() + view.span.begin,
            .c_stride = kTile,
            .rows = rows.block.rows(),
            .columns = view.span.size(),
            .depth = in_.value_width(),
            .accumulate = false,
            .lookahead = &lookahead()});
  if (in_.dropout.active()) {
    combine<true>(rows, view.span, scorer_.dropout_words(unit, rows.block, view.tile));
  } else {
    combine<false>(rows, view.span, nullptr);
  }
  return true;
}

template <bool kDropout>
void ScoreGradient::combine(const BlockRows& rows, Range span, const uint64_t* kept) {
  const Vec keep_scale = splat(in_.dropout.scale);
  float* weights = weights_.get();
  float* gradient = gradient_.get();
  for_each_score(rows.block.rows(), span, [&](int64_t r, int64_t c, int64_t i) ORTOPS_INLINE {
    const Vec probability = exp_shifted(load(weights + i) - splat(rows.maxima[r])) * splat(rows.inverse_sums[r]);
    const Vec delta = splat(rows.deltas[r]);
    if constexpr (kDropout) {
      const Vec factor = hn::IfThenElseZero(mask_from_bits(kept[r] >> c), keep_scale);
      store(probability * factor, weights + i);
      store(probability * hn::MulSub(load(gradient + i), factor, delta), gradient + i);
    } else {
      store(probability, weights + i);
      store(probability * (load(gradient + i) - delta), gradient + i);
    }
  });
}

void ScoreGradient::undo_softcap(int64_t rows, Range span) {
  if (in_.softcap == 0) return;
  for_each_score(rows, span, [&](int64_t, int64_t, int64_t i) ORTOPS_INLINE {
    store(load(&gradient_[i]) * load(&cap_slopes_[i]), &gradient_[i]);
  });
}

}  // namespace ortops::ORTOPS_ISA
ORTOPS_END_KERNELS
