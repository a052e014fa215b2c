#include "ops/attention/finisher.h"

#include <utility>

#include "ops/attention/scorer.h"
#include "simd/blocks.h"

ORTOPS_BEGIN_KERNELS
namespace ortops::ORTOPS_ISA {
namespace {

void write_statistic(const Unit& unit, const Block& block, const float* from, const Tensor& to) {
  for (int64_t head = 0; head < block.heads && to.present(); ++head) {
    std::copy_n(from + head * block.queries, block.queries, unit.query_rows(to, block, head).as<float>());
  }
}

}  // namespace

void Finisher::run(const Unit& unit, const Block& block, const State& state, const Product* pending) {
  HWY_ALIGN float totals[kTile];
  for (int64_t r = 0; r < block.rows(); r += kLanes)
    store(reduce_each<Plus>(state.sums + r * kLanes, block.rows() - r), totals + r);
  run(unit, block, RowSums{state.references, state.peaks, totals, state.output, state.stride}, pending);
}

void Finisher::run(const Unit& unit, const Block& block, const RowSums& sums, const Product* pending) {
  HWY_ALIGN float sinks[kTile];
  HWY_ALIGN float bases[kTile];
  HWY_ALIGN float totals[kTile];
  HWY_ALIGN float factors[kTile];
  for (int64_t r = 0; r < block.rows(); r += kLanes) store(splat(-kInfinity), sinks + r);
  for (int64_t head = 0; head < block.heads && in_.sinks.present(); ++head) {
    const float sink = read_one(in_.sinks, in_.sinks.offset_of(block.first_head + head));
    std::fill_n(sinks + head * block.queries, block.queries, sink);
  }
  for (int64_t r = 0; r < block.rows(); r += kLanes) {
    const Vec base = shift_for(hn::Max(load(sums.references + r), load(sinks + r)));
    Vec share = splat(1);
    Vec total = load(sums.totals + r);
    if (in_.sinks.present()) {
      share = exp_shifted(load(sums.references + r) - base);
      total = hn::MulAdd(total, share, exp_shifted(load(sinks + r) - base));
    }
    store(base, bases + r);
    store(total, totals + r);
    store(hn::IfThenZeroElse(total == zeros(), share * splat(in_.dropout.scale) / total), factors + r);
  }
  if (pending == nullptr || !write_by_product(unit, block, *pending, factors)) {
    if (pending != nullptr) multiply(*pending);
    write_from_sums(unit, block, sums, totals, factors);
  }
  if (!args_.row_max.present() && !args_.row_sum.present()) return;

  float* maxima = sinks;
  for (int64_t r = 0; r < block.rows(); ++r) maxima[r] = std::max(sinks[r], sums.peaks[r]);
  for (int64_t r = 0; r < block.rows(); r += kLanes) {
    store(load(totals + r) * exp_shifted(load(bases + r) - shift_for(load(maxima + r))), totals + r);
  }
  write_statistic(unit, block, maxima, args_.row_max);
  write_statistic(unit, block, totals, args_.row_sum);
}

bool Finisher::write_by_product(const Unit& unit, const Block& block, Product product, const float* factors) const {
  static_assert(kTile <= kLongestSum);
  if (!args_.output.present() || args_.unrounded.present() || block.heads > 1) return false;
  const Matrix rows = unit.query_rows(args_.output, block, 0);
  if (!is_plain(rows) || std::count(factors, factors + block.rows(), 0.0F) > 0) return false;
  product.c = rows.as<float>();
  product.c_stride = rows.row_stride;
  product.columns = in_.value_width();
  product.row_factors = factors;
  multiply(product);
  return true;
}

void Finisher::write_from_sums(const Unit& unit, const Block& block, const RowSums& sums, const float* totals,
                               float* factors) {
  for (int64_t r = 0; r < block.rows(); ++r) {
    float* row = sums.output + r * sums.stride;
    if (totals[r] == 0 && args_.mean_of_hidden_rows) {
      std::copy_n(mean_of_values(unit), sums.stride, row);
      factors[r] = 1;
    } else if (factors[r] == 0) {
      std::fill_n(row, sums.stride, 0.0F);  // even if a hidden value is NaN
    }
  }
  write_query_rows(unit, block, sums.output, args_.output, factors);
  write_query_rows(unit, block, sums.output, args_.unrounded, factors);
}

const float* Finisher::mean_of_values(const Unit& unit) {
  const int64_t stride = round_up(in_.value_width(), kLanes);
  if (mean_owner_ < 0) mean_ = Buffer<float>(1 + kTile, stride);
  if (std::exchange(mean_owner_, unit.number) == unit.number) return mean_.get();
  std::fill_n(mean_.get(), stride, 0.0F);
  const float weight = 1 / static_cast<float>(unit.sequence.keys);
  for (int64_t tile = 0; tile < unit.tiles(); ++tile) {
    const Rows values = read_key_rows(unit, tile, in_.value, false, mean_.get() + stride);
    multiply(
        {&weight, 0, 0, values.data, values.stride, mean_.get(), stride, 1, values.columns, unit.keys_in(tile), true});
  }
  return mean_.get();
}

}  // namespace ortops::ORTOPS_ISA
ORTOPS_END_KERNELS
