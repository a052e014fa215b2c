#include "ops/layers/rows.h"

#include <array>
#include <cmath>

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

// The mean of `term(index, lanes)`. Four sums take turns: a row is too short to wait for each addition.
template <class Term>
HWY_INLINE float mean_of(int64_t width, const Term& term) {
  constexpr int64_t kStep = kTogether * kLanes;
  const int64_t whole = width / kStep * kStep;
  const Vec rest = sum_along(Row{whole, width - whole}, term);
  BlockSum total;
  for (int64_t first = 0; first < whole; first += BlockSum::kSteps * kStep) {
    Vec sums[kTogether] = {zeros(), zeros(), zeros(), zeros()};
    for (int64_t i = first; i < std::min(whole, first + BlockSum::kSteps * kStep); i += kStep)
      each_of<kTogether>([&](int v) ORTOPS_INLINE { sums[v] += term(i + v * kLanes, Whole{}); });
    total.add((sums[0] + sums[1]) + (sums[2] + sums[3]));
  }
  return hn::GetLane(Plus::of_lanes(total.total()) + rest) / static_cast<float>(width);
}

}  // namespace

void normalize(const Normalizer& norm, const float* from, int64_t width, float* to) {
  const auto value = [&](int64_t i, auto lanes) ORTOPS_INLINE { return lanes.load(from + i); };
  const Vec mean = splat(norm.kind == NormKind::kLayer ? mean_of(width, value) : 0);
  const float variance = mean_of(width, [&](int64_t i, auto lanes) ORTOPS_INLINE {
    const Vec centred = value(i, lanes) - mean;
    return centred * centred;
  });
  // With an infinity, an RMS norm would give zeros in the rest of the row.
  const Vec factor = splat(1 / std::sqrt(variance + norm.epsilon) + (variance - variance));  // NOLINT(*-redundant-*)
  for (int64_t first = 0; first < width; first += kGroupColumns) {
    const float* gain = or_constant<1>(norm.gain, first);
    const float* shift = or_constant<0>(norm.shift, first);
    for_each_vector(std::min(kGroupColumns, width - first), [&](int64_t i, auto lanes) ORTOPS_INLINE {
      const Vec normal = (value(first + i, lanes) - mean) * factor;
      lanes.store(hn::MulAdd(normal, lanes.load(gain + i), lanes.load(shift + i)), to + first + i);
    });
  }
}

void finish(const Projection& projection, int64_t row, int64_t first_column, int64_t columns, const float* sums,
            const float* linear_sums, float* to) {
  const float* scale = or_constant<1>(projection.layer.scale, first_column);
  const float* bias = or_constant<0>(projection.layer.bias, first_column);
  const float* residual = projection.residual.at(row, first_column);
  const bool may_be_rough = projection.layer.weights.dtype != DType::kFloat32;
  with_activation(projection.activation, may_be_rough, [&](const auto& activate) ORTOPS_INLINE {
    const auto step = [&]<int kCount>(Vec(&x)[kCount], int64_t first, auto lanes) ORTOPS_INLINE {
      each_of<kCount>([&](int v) ORTOPS_INLINE {
        const int64_t i = first + v * kLanes;
        x[v] = hn::MulAdd(load(sums + i), lanes.load(scale + i), lanes.load(bias + i));
      });
      activate(x);
      if (residual != nullptr)
        each_of<kCount>([&](int v) ORTOPS_INLINE { x[v] += lanes.load(residual + first + v * kLanes); });
      each_of<kCount>([&](int v) ORTOPS_INLINE { lanes.store(x[v], to + first + v * kLanes); });
    };
    int64_t i = 0;
    for (Vec x[kTogether]; i + kTogether * kLanes <= columns; i += kTogether * kLanes) step(x, i, Whole{});
    for (Vec x[1]; i < columns; i += kLanes) step(x, i, Part{static_cast<size_t>(std::min(kLanes, columns - i))});
  });
  if (!projection.is_gated()) return;
  scale = or_constant<1>(projection.linear_half.scale, first_column);
  bias = or_constant<0>(projection.linear_half.bias, first_column);
  for_each_vector(columns, [&](int64_t i, auto lanes) ORTOPS_INLINE {
    const Vec linear = hn::MulAdd(load(linear_sums + i), lanes.load(scale + i), lanes.load(bias + i));
    lanes.store(lanes.load(to + i) * linear, to + i);
  });
}

Ending ending_of(const Projection& projection, int64_t first_row, int64_t rows, int64_t first_column, int64_t columns) {
  const Residual& residual = projection.residual;
  if (projection.activation != Activation::kNone || projection.is_gated()) return {};
  if (residual.data != nullptr && first_row % residual.period + rows > residual.period) return {};
  return {projection.output + first_row * projection.width() + first_column,
          residual.at(first_row, first_column),
          projection.width(),
          or_constant<1>(projection.layer.scale, first_column),
          or_constant<0>(projection.layer.bias, first_column),
          columns % kPanelColumns == 0 ? columns : columns / kStripColumns * kStripColumns};
}

void norm(const NormArgs& args, Threads& threads) {
  threads.for_each(args.rows, static_cast<double>(args.rows * args.width), [&](int64_t row) HWY_ATTR {
    const float* from = args.input + row * args.width;
    float* output = args.output == nullptr ? nullptr : args.output + row * args.width;
    float* sum = args.sum == nullptr ? output : args.sum + row * args.width;
    const float* residual = args.residual.at(row);
    if (sum != nullptr && residual != nullptr) {
      for_each_vector(args.width, [&](int64_t i, auto lanes) ORTOPS_INLINE {
        lanes.store(lanes.load(from + i) + lanes.load(residual + i), sum + i);
      });
      from = sum;
    } else if (sum != output) {
      std::copy_n(from, args.width, sum);
    }
    if (output != nullptr) normalize(args.norm, from, args.width, output);
  });
}

}  // namespace ortops::ORTOPS_ISA
ORTOPS_END_KERNELS
