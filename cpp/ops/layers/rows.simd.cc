#include "ops/layers/rows.h"

#include <array>

#include "ops/layers/activations.h"
#include "simd/rows.h"

ORTOPS_BEGIN_KERNELS
namespace ortops::ORTOPS_ISA {
namespace {

constexpr int kTogether = 4;

// Neutral inputs read these, which keeps branches out of the loops.
template <int kValue>
const float* or_constant(const float* values, int64_t first) {
  alignas(kCacheLine) static constexpr auto kFilled = [] {
    std::array<float, kGroupColumns> filled{};
    filled.fill(kValue);
    return filled;
  }();
  return values == nullptr ? kFilled.data() : values + first;
}

// The sum of `term(index, lanes)` in each lane. Four sums take turns: a row is too short to wait for each addition.
template <class Term>
HWY_INLINE Vec lane_sums(int64_t width, const Term& term) {
  constexpr int64_t kStep = kTogether * kLanes;
  constexpr int64_t kBlock = BlockSum::kSteps * kStep;
  const auto sum_of_block = [&](int64_t first, int64_t end) ORTOPS_INLINE {
    Vec sums[kTogether] = {zeros(), zeros(), zeros(), zeros()};
    for (; first + kStep <= end; first += kStep)
      each_of<kTogether>([&](int v) ORTOPS_INLINE { sums[v] += term(first + v * kLanes, Whole{}); });
    for_each_vector(end - first,
                    [&](int64_t i, auto lanes) ORTOPS_INLINE { sums[0] += lanes.within(term(first + i, lanes), 0); });
    return (sums[0] + sums[1]) + (sums[2] + sums[3]);
  };
  if (width <= kBlock) return sum_of_block(0, width);
  BlockSum total;
  for (int64_t first = 0; first < width; first += kBlock)
    total.add(sum_of_block(first, std::min(width, first + kBlock)));
  return total.total();
}

// Lane r is the mean of `term(r, index, lanes)`.
template <class Term>
HWY_INLINE Vec means_of(int64_t rows, int64_t width, const Term& term) {
  HWY_ALIGN float sums[kLanes * kLanes];
  for (int64_t r = 0; r < rows; ++r)
    store(lane_sums(width, [&](int64_t i, auto lanes) ORTOPS_INLINE { return term(r, i, lanes); }), sums + r * kLanes);
  return reduce_each<Plus>(sums, rows) / splat(static_cast<float>(width));
}

}  // namespace

void normalize(const Normalizer& norm, const float* from, int64_t rows, int64_t width, float* to) {
  const auto value = [&](int64_t r, int64_t i, auto lanes) ORTOPS_INLINE { return lanes.load(from + r * width + i); };
  HWY_ALIGN float means[kLanes];
  store(norm.kind == NormKind::kLayer ? means_of(rows, width, value) : zeros(), means);
  const Vec variance = means_of(rows, width, [&](int64_t r, int64_t i, auto lanes) ORTOPS_INLINE {
    const Vec centred = value(r, i, lanes) - splat(means[r]);
    return centred * centred;
  });
  HWY_ALIGN float factors[kLanes];
  // With an infinity, an RMS norm would give zeros in the rest of the row.
  store(hn::MulAdd(variance, zeros(), splat(1) / hn::Sqrt(variance + splat(norm.epsilon))), factors);
  for (int64_t first = 0; first < width; first += kGroupColumns) {
    const float* gain = or_constant<1>(norm.gain, first);
    const float* shift = or_constant<0>(norm.shift, first);
    for (int64_t r = 0; r < rows; ++r) {
      const Vec mean = splat(means[r]);
      const Vec factor = splat(factors[r]);
      for_each_vector(std::min(kGroupColumns, width - first), [&](int64_t i, auto lanes) ORTOPS_INLINE {
        const Vec normal = (value(r, first + i, lanes) - mean) * factor;
        lanes.store(hn::MulAdd(normal, lanes.load(gain + i), lanes.load(shift + i)), to + r * width + first + i);
      });
    }
  }
}

void finish(const Projection& projection, Range rows, Range columns, const Sums& sums) {
  const float* scale = or_constant<1>(projection.layer.scale, columns.first);
  const float* bias = or_constant<0>(projection.layer.bias, columns.first);
  const float* linear_scale = or_constant<1>(projection.linear_half.scale, columns.first);
  const float* linear_bias = or_constant<0>(projection.linear_half.bias, columns.first);
  const bool is_gated = projection.is_gated();
  const bool may_be_rough = projection.layer.weights.dtype != DType::kFloat32;
  with_activation(projection.activation, may_be_rough, [&](const auto& activate) ORTOPS_INLINE {
    for (int64_t r = 0; r < rows.count; ++r) {
      const int64_t row = rows.first + r;
      const Sums from = sums.at(r);
      const float* residual = projection.residual.at(row, columns.first);
      float* to =
          projection.output == nullptr ? from.values : projection.output + row * projection.width() + columns.first;
      const auto step = [&]<int kCount>(Vec(&x)[kCount], int64_t first, auto lanes) ORTOPS_INLINE {
        const auto each = [&](const auto& body) ORTOPS_INLINE {
          each_of<kCount>([&](int v) ORTOPS_INLINE { body(x[v], first + v * kLanes); });
        };
        each([&](Vec& y, int64_t i)
                 ORTOPS_INLINE { y = hn::MulAdd(load(from.values + i), lanes.load(scale + i), lanes.load(bias + i)); });
        activate(x);
        if (residual != nullptr) each([&](Vec& y, int64_t i) ORTOPS_INLINE { y += lanes.load(residual + i); });
        if (is_gated) {
          each([&](Vec& y, int64_t i) ORTOPS_INLINE {
            y *= hn::MulAdd(load(from.linear_half + i), lanes.load(linear_scale + i), lanes.load(linear_bias + i));
          });
        }
        each([&](Vec& y, int64_t i) ORTOPS_INLINE { lanes.store(y, to + i); });
      };
      int64_t i = 0;
      for (Vec x[kTogether]; i + kTogether * kLanes <= columns.count; i += kTogether * kLanes) step(x, i, Whole{});
      for (Vec x[1]; i < columns.count; i += kLanes)
        step(x, i, Part{static_cast<size_t>(std::min(kLanes, columns.count - i))});
    }
  });
}

Ending ending_of(const Projection& projection, Range rows, Range columns) {
  const Residual& residual = projection.residual;
  if (projection.activation != Activation::kNone || projection.is_gated()) return {};
  if (residual.data != nullptr && rows.first % residual.period + rows.count > residual.period) return {};
  return {projection.output + rows.first * projection.width() + columns.first,
          residual.at(rows.first, columns.first),
          projection.width(),
          or_constant<1>(projection.layer.scale, columns.first),
          or_constant<0>(projection.layer.bias, columns.first),
          columns.count % kPanelColumns == 0 ? columns.count : full_strip_columns(columns.count)};
}

void norm(const NormArgs& args, Threads& threads) {
  const int64_t width = args.width;
  const int64_t step = rows_per_batch(width);
  float* const sum = args.sum == nullptr ? args.output : args.sum;
  const bool adds = sum != nullptr && args.residual.data != nullptr;
  threads.for_each(ceil_div(args.rows, step), static_cast<double>(args.rows * width), [&](int64_t batch) HWY_ATTR {
    const int64_t rows = std::min(step, args.rows - batch * step);
    const int64_t first = batch * step * width;
    for (int64_t r = 0; r < rows && adds; ++r) {
      const int64_t place = first + r * width;
      const float* residual = args.residual.at(batch * step + r);
      for_each_vector(width, [&](int64_t i, auto lanes) ORTOPS_INLINE {
        lanes.store(lanes.load(args.input + place + i) + lanes.load(residual + i), sum + place + i);
      });
    }
    if (!adds && sum != args.output) std::copy_n(args.input + first, rows * width, sum + first);
    if (args.output != nullptr)
      normalize(args.norm, (adds ? sum : args.input) + first, rows, width, args.output + first);
  });
}

}  // namespace ortops::ORTOPS_ISA
ORTOPS_END_KERNELS
