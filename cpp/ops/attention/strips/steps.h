// The loops that all `Products` share. An element is 32 bits: a float, or a pair of 16-bit factors. `Dot::add(sums, a,
// b)` multiplies elements and adds them to the sums.
#pragma once

#include "ops/attention/scorer.h"
#include "ops/attention/strips/products.h"
#include "simd/math.h"

ORTOPS_BEGIN_KERNELS
namespace ortops::ORTOPS_ISA {

// For rows of that many floats: an odd number of cache lines, so that a column falls into all the cache's sets.
constexpr int64_t spread_stride(int64_t floats) {
  constexpr int64_t kLine = kCacheLine / sizeof(float);
  return (ceil_div(floats, kLine) | 1) * kLine;
}

// Floats in whole vectors, padded with zeros. They stay where they lie if they can.
HWY_INLINE Rows whole_rows(Matrix from, int64_t rows, int64_t columns, float* scratch) {
  if (is_plain(from) && columns % kLanes == 0) return {from.as<float>(), from.row_stride, columns};
  read_padded(from, rows, columns, scratch);
  return {scratch, round_up(columns, kLanes), round_up(columns, kLanes)};
}

// result[row, column] = Σ a[row, step] · b[step, column]
struct Operands {
  const float* a;
  int64_t a_row_stride;
  int64_t a_step_stride;
  const float* b;
  int64_t b_stride;
  int64_t steps;
};

// Calls `finish(for_each)`. `for_each(body)` calls `body(row, column, sums)` for each vector, counted from the corner.
template <class Dot, int kRows, int kVectors, class Finish>
HWY_INLINE void multiply_register_tile(Operands f, LineQueue& ahead, const Finish& finish) {
  Vec sums[kRows][kVectors];
  HWY_UNROLL(24)
  for (int i = 0; i < kRows * kVectors; ++i) sums[i / kVectors][i % kVectors] = zeros();
  ahead.interleave(f.steps, [&]() ORTOPS_INLINE {
    Vec columns[kVectors];
    HWY_UNROLL(4)
    for (int v = 0; v < kVectors; ++v) columns[v] = load(f.b + v * kLanes);
    HWY_UNROLL(12)
    for (int r = 0; r < kRows; ++r) {
      const Vec factor = splat(f.a[r * f.a_row_stride]);
      HWY_UNROLL(4)
      for (int v = 0; v < kVectors; ++v) sums[r][v] = Dot::add(sums[r][v], factor, columns[v]);
    }
    f.a += f.a_step_stride;
    f.b += f.b_stride;
  });
  finish([&](const auto& each) ORTOPS_INLINE {
    HWY_UNROLL(24)
    for (int i = 0; i < kRows * kVectors; ++i)
      each(i / kVectors, i % kVectors * kLanes, sums[i / kVectors][i % kVectors]);
  });
}

// Calls `body(height, row)` for tiles of up to kMost rows, which is a multiple of kStep. The last may overhang.
template <int kMost, int kStep, class Body>
HWY_INLINE void for_each_height(Range rows, const Body& body) {
  int64_t row = rows.begin;
  for (; rows.end - row > kMost - kStep; row += kMost) body(std::integral_constant<int, kMost>{}, row);
  if constexpr (kMost > kStep) {
    if (row >= rows.end) return;
    with_constant<kMost / kStep - 1>(ceil_div(rows.end - row, kStep), [&](auto steps) ORTOPS_INLINE {
      body(std::integral_constant<int, steps() * kStep>{}, row);
    });
  }
}

// scores[key, lane] = finish(key, lane, keys[key, :] · queries[:, lane]), where the keys' columns are the elements.
template <class Dot, class Finish>
HWY_INLINE void multiply_keys(Rows keys, const float* queries, int64_t lanes, Range span, LineQueue& ahead,
                              float* scores, const Finish& finish) {
  with_constant<kStripVectors>(lanes / kLanes, [&](auto vectors) ORTOPS_INLINE {
    for_each_height<kRegisters / 4, kKeyGroup>(span, [&](auto height, int64_t first) ORTOPS_INLINE {
      const Operands operands{keys.data + first * keys.stride, keys.stride, 1, queries, kStrip, keys.columns};
      float* corner = scores + first * kStrip;
      multiply_register_tile<Dot, height(), vectors()>(operands, ahead, [&](const auto& for_each) ORTOPS_INLINE {
        for_each([&](int64_t key, int64_t lane, Vec sums)
                     ORTOPS_INLINE { store(finish(first + key, lane, sums), corner + key * kStrip + lane); });
      });
    });
  });
}

// output[query, :] = output[query, :] * decay + finish(query, Σ weights[step, query] · values[step, :]) over `steps`.
template <class Dot, class Finish>
HWY_INLINE void multiply_values(const Strip& strip, const float* weights, Rows values, Range steps, LineQueue& ahead,
                                const Finish& finish) {
  const int64_t stride = strip.stride;
  const float* decays = strip.decays;
  for (int64_t column = 0; column < stride;) {
    const int64_t left = (stride - column) / kLanes;
    const int64_t panel = left <= kMostVectors ? left : std::min<int64_t>((left + 1) / 2, kMostVectors);
    with_constant<kMostVectors>(panel, [&](auto vectors) ORTOPS_INLINE {
      constexpr int kMost = std::min<int>(12, kRegisters * 3 / 4 / vectors());
      const Range queries{0, strip.block.rows()};
      for_each_height<kMost, kMost % 4 == 0 ? 4 : 2>(queries, [&](auto height, int64_t first) ORTOPS_INLINE {
        const Operands operands{weights + steps.begin * kStrip + first,
                                1,
                                kStrip,
                                values.data + steps.begin * values.stride + column,
                                values.stride,
                                steps.size()};
        float* corner = strip.output + first * stride + column;
        multiply_register_tile<Dot, height(), vectors()>(operands, ahead, [&](const auto& for_each) ORTOPS_INLINE {
          if (strip.has_output) {
            for_each([&](int64_t row, int64_t c, Vec sums) ORTOPS_INLINE {
              float* to = corner + row * stride + c;
              store(hn::MulAdd(load(to), splat(decays[first + row]), finish(first + row, sums)), to);
            });
          } else {
            for_each([&](int64_t row, int64_t c, Vec sums)
                         ORTOPS_INLINE { store(finish(first + row, sums), corner + row * stride + c); });
          }
        });
      });
    });
    column += panel * kLanes;
  }
}

// One step of the running softmax. `keep(key, lane, weights)` takes the weights of each group of keys.
template <ExpAccuracy kAccuracy, class Keep>
HWY_INLINE void exponentiate(const Strip& strip, Range span, const float* scores, const Keep& keep) {
  const auto each = [](const auto& step) ORTOPS_INLINE {
    HWY_UNROLL(4)
    for (int i = 0; i < kKeyGroup; ++i) step(i);
  };
  const int64_t lanes = strip.lanes;
  for (int64_t lane = 0; lane < lanes; lane += kLanes) {
    const Vec before = load(strip.maxima + lane);
    Vec group[kKeyGroup] = {before, before, before, before};
    for (int64_t key = span.begin; key < span.end; key += kKeyGroup)
      each([&](int i) ORTOPS_INLINE { group[i] = hn::Max(group[i], load(scores + (key + i) * kStrip + lane)); });
    const Vec maximum = hn::Max(hn::Max(group[0], group[1]), hn::Max(group[2], group[3]));
    store(maximum, strip.maxima + lane);
    store(exp_shifted(before - shift_for(maximum)), strip.decays + lane);
  }
  for (int64_t lane = 0; lane < lanes; lane += kLanes) {
    const Vec shift = shift_for(load(strip.maxima + lane));
    Vec sum = zeros();
    for (int64_t key = span.begin; key < span.end; key += kKeyGroup) {
      Vec group[kKeyGroup];
      each([&](int i) ORTOPS_INLINE { group[i] = load(scores + (key + i) * kStrip + lane) - shift; });
      exp_shifted<kAccuracy>(group);
      keep(key, lane, group);
      sum = sum + ((group[0] + group[1]) + (group[2] + group[3]));
    }
    store(hn::MulAdd(load(strip.sums + lane), load(strip.decays + lane), sum), strip.sums + lane);
  }
}

// The same, for weights that stay floats.
template <ExpAccuracy kAccuracy>
HWY_INLINE void exponentiate_in_place(const Strip& strip, Range span, float* scores) {
  exponentiate<kAccuracy>(strip, span, scores, [=](int64_t key, int64_t lane, const Vec* weights) ORTOPS_INLINE {
    HWY_UNROLL(4)
    for (int i = 0; i < kKeyGroup; ++i) store(weights[i], scores + (key + i) * kStrip + lane);
  });
}

// The pairs that hold some keys.
inline Range pairs_of(Range keys) { return {keys.begin / 2, ceil_div(keys.end, 2)}; }

}  // namespace ortops::ORTOPS_ISA
ORTOPS_END_KERNELS
