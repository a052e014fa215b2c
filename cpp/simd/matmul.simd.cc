#include "simd/matmul.h"

#include <algorithm>

#include "simd/opaque.h"
#include "simd/rows.h"

ORTOPS_BEGIN_KERNELS
namespace ortops::ORTOPS_ISA {
namespace {

// A register tile holds rows x vectors sums, one row of B and one element of A; without FMA, a product too.
constexpr int kSumRegisters = kRegisters * 3 / 4;
// Each row of A takes a general register.
constexpr int most_rows(int vectors) { return std::min(8, kSumRegisters / vectors); }

template <int kVectors>
HWY_INLINE Part last_vector(const Product& p, int64_t column) {
  return {static_cast<size_t>(std::min(kLanes, p.columns - column - (kVectors - 1) * kLanes))};
}

// The form that streams B from memory also takes rows that end within their `last` vector.
template <int kRows, int kVectors, bool kStreams>
HWY_INLINE void multiply_tile(const Product& p, const float* a, const float* b, Part last, const float* factors,
                              float* c) {
  Vec sums[kRows][kVectors];
  HWY_UNROLL(8)
  for (int r = 0; r < kRows; ++r) {
    HWY_UNROLL(4)
    for (int v = 0; v < kVectors; ++v) sums[r][v] = zeros();
  }
  const int64_t row_stride = p.a_row_stride;
  const int64_t depth_stride = p.a_depth_stride;
  const int64_t b_stride = p.b_stride;
  const bool steps = kStreams && p.streams();
  const int64_t ahead = kStreams ? p.b_ahead : 0;
  int64_t left = p.depth;
  do {
    if (steps && left % kDepthPerStep == 0) p.lookahead->step();
    if (ahead != 0) {
      HWY_UNROLL(4)
      for (int64_t byte = 0; byte < kVectors * int64_t{sizeof(Vec)}; byte += kCacheLine)
        prefetch_line(reinterpret_cast<uintptr_t>(b) + ahead + byte);
    }
    Vec row[kVectors];
    HWY_UNROLL(4)
    for (int v = 0; v < kVectors; ++v)
      row[v] = kStreams && v + 1 == kVectors ? last.load(b + v * kLanes) : load(b + v * kLanes);
    HWY_UNROLL(8)
    for (int r = 0; r < kRows; ++r) {
      const Vec factor = splat(a[r * row_stride]);
      HWY_UNROLL(4)
      for (int v = 0; v < kVectors; ++v) sums[r][v] = hn::MulAdd(factor, row[v], sums[r][v]);
    }
    a += depth_stride;
    b += b_stride;
  } while (--left != 0);

  const int64_t c_stride = p.c_stride;
  c = opaque(c);
  if (factors != nullptr) {
    HWY_UNROLL(8)
    for (int r = 0; r < kRows; ++r, c = opaque(c + c_stride)) {
      const Vec factor = splat(factors[r]);
      HWY_UNROLL(4)
      for (int v = 0; v < kVectors; ++v) {
        float* target = c + v * kLanes;
        if (kStreams && v + 1 == kVectors) {
          last.store(sums[r][v] * factor, target);
        } else {
          store(sums[r][v] * factor, target);
        }
      }
    }
    return;
  }
  const auto finish = [&](auto accumulate) ORTOPS_INLINE {
    HWY_UNROLL(8)
    for (int r = 0; r < kRows; ++r, c = opaque(c + c_stride)) {
      HWY_UNROLL(4)
      for (int v = 0; v < kVectors; ++v) {
        float* target = c + v * kLanes;
        store(accumulate ? sums[r][v] + load(target) : sums[r][v], target);
      }
    }
  };
  if (p.accumulate) {
    finish(std::true_type{});
  } else {
    finish(std::false_type{});
  }
}

template <int kRows, int kVectors, bool kStreams>
HWY_NOINLINE void multiply_strips(const Product& p, int64_t row, int64_t strips, int64_t column) {
  const Part last = last_vector<kVectors>(p, column);
  for (; strips > 0; --strips, row += kRows) {
    if (p.lookahead != nullptr && !(kStreams && p.streams())) p.lookahead->step();
    multiply_tile<kRows, kVectors, kStreams>(p, p.a + row * p.a_row_stride, p.b + column, last,
                                             p.row_factors == nullptr ? nullptr : p.row_factors + row,
                                             p.c + row * p.c_stride + column);
  }
}

// A row by itself has too few sums to hide their latency, so its terms are dealt out to several.
template <int kVectors>
HWY_NOINLINE void multiply_lone_row(const Product& p, int64_t column) {
  constexpr int kChains = 4 * kVectors <= kSumRegisters ? 4 : 2;
  Vec sums[kChains][kVectors];
  HWY_UNROLL(16)
  for (int i = 0; i < kChains * kVectors; ++i) sums[i / kVectors][i % kVectors] = zeros();
  const Part last = last_vector<kVectors>(p, column);
  const int64_t ahead = p.b_ahead;
  const int64_t depth_stride = p.a_depth_stride;
  const int64_t b_stride = p.b_stride;
  const float* a = p.a;
  const float* b = p.b + column;
  const auto add_term = [&](Vec(&chain)[kVectors], bool prefetches) ORTOPS_INLINE {
    const Vec factor = splat(*a);
    HWY_UNROLL(4)
    for (int v = 0; v < kVectors; ++v) {
      if (prefetches && v * sizeof(Vec) % kCacheLine == 0)
        prefetch_line(reinterpret_cast<uintptr_t>(b + v * kLanes) + ahead);
      chain[v] = hn::MulAdd(factor, v + 1 == kVectors ? last.load(b + v * kLanes) : load(b + v * kLanes), chain[v]);
    }
    a += depth_stride;
    b += b_stride;
  };
  const auto add_step = [&](bool prefetches) ORTOPS_INLINE {
    HWY_UNROLL(8)
    for (int i = 0; i < kDepthPerStep; ++i) add_term(sums[i % kChains], prefetches);
  };
  const bool steps = p.streams();
  if (p.lookahead != nullptr && !steps) p.lookahead->step();
  for (int64_t left = p.depth / kDepthPerStep; left > 0; --left) {
    if (steps) p.lookahead->step();
    if (ahead != 0) {
      add_step(true);
    } else {
      add_step(false);
    }
  }
  for (int64_t left = p.depth % kDepthPerStep; left > 0; --left) add_term(sums[0], false);

  float* c = p.c + column;
  HWY_UNROLL(4)
  for (int v = 0; v < kVectors; ++v, c += kLanes) {
    Vec sum = sums[0][v] + sums[1][v];
    if constexpr (kChains == 4) sum = sum + (sums[2][v] + sums[3][v]);
    if (p.row_factors == nullptr) {
      store(p.accumulate ? sum + load(c) : sum, c);
    } else {
      (v + 1 == kVectors ? last : Part{kLanes}).store(sum * splat(*p.row_factors), c);
    }
  }
}

// Strips differ by one row at most: a thin last one could not hide the latency of its sums.
template <int kVectors>
void multiply_panel(const Product& p, int64_t column) {
  const int64_t strips = ceil_div(p.rows, most_rows(kVectors));
  const int64_t height = ceil_div(p.rows, strips);
  const int64_t tall = p.rows - strips * (height - 1);
  const bool streams = p.streams() || p.b_ahead != 0 || column + kVectors * kLanes > p.columns;
  const auto run = [&](int64_t rows, int64_t row, int64_t count) {
    with_constant<most_rows(kVectors)>(rows, [&](auto k) {
      (streams ? multiply_strips<k(), kVectors, true> : multiply_strips<k(), kVectors, false>)(p, row, count, column);
    });
  };
  run(height, 0, tall);
  if (tall < strips) run(height - 1, tall * height, strips - tall);
}

using Panel = void (*)(const Product& p, int64_t column);

template <Panel kPanel>
void multiply_in_runs(const Product& p, int64_t column) {
  if (p.depth <= kLongestSum) {
    kPanel(p, column);
    return;
  }
  const int64_t step = run_depth(p.depth);
  Product run = p;
  for (int64_t begin = 0; begin < p.depth; begin += step, run.accumulate = true) {
    run.a = p.a + begin * p.a_depth_stride;
    run.b = p.b + begin * p.b_stride;
    run.depth = std::min(step, p.depth - begin);
    kPanel(run, column);
  }
}

// Calls `body(vectors, column)` for panels of up to kMost vectors. Like strips, the last two share what is left.
template <int kMost, class Body>
HWY_INLINE void for_each_panel(int64_t columns, const Body& body) {
  for (int64_t column = 0; column < columns;) {
    const int64_t left = ceil_div(columns - column, kLanes);
    const int64_t vectors = left > kMost && left < int64_t{2} * kMost ? (left + 1) / 2 : std::min<int64_t>(left, kMost);
    with_constant<kMost>(vectors, [&](auto k) { body(k, column); });
    column += vectors * kLanes;
  }
}

// A vector of partial sums for each of kRows rows of A against kAtOnce rows of B. From `count` on, B's last is
// repeated.
template <int kRows, int kAtOnce>
HWY_INLINE void partial_dots(const Product& p, const float* a, const float* b, int64_t count, float* dots) {
  Vec sums[kAtOnce * kRows];
  HWY_UNROLL(16)
  for (Vec& sum : sums) sum = zeros();
  const int64_t ahead = p.b_ahead;
  const int64_t a_stride = p.a_row_stride;
  const int64_t b_stride = p.b_stride;
  for_each_vector(p.depth, [&](int64_t d, auto lanes) ORTOPS_INLINE {
    HWY_UNROLL(16)
    for (int64_t i = 0; i < kAtOnce; ++i) {
      const float* from = b + std::min(i, count - 1) * b_stride + d;
      const Vec factors = lanes.load(from);
      if (ahead != 0) prefetch_line(reinterpret_cast<uintptr_t>(from) + ahead);
      HWY_UNROLL(4)
      for (int64_t r = 0; r < kRows; ++r)
        sums[r * kAtOnce + i] = hn::MulAdd(lanes.load(a + r * a_stride + d), factors, sums[r * kAtOnce + i]);
    }
  });
  HWY_UNROLL(16)
  for (int i = 0; i < kAtOnce * kRows; ++i) store(sums[i], dots + (i / kAtOnce * kLanes + i % kAtOnce) * kLanes);
}

// One short row of A stays in registers, and meets the first `count` rows of B, a multiple of kLanes, one by one.
template <int kVectors, class Lanes>
HWY_NOINLINE void multiply_short_dots(const Product& p, const float* a, Lanes last, int64_t count, float* c) {
  const auto fetch = [&](const float* from, int v) ORTOPS_INLINE {
    return v + 1 == kVectors ? last.load(from + v * kLanes) : load(from + v * kLanes);
  };
  Vec row[kVectors];
  HWY_UNROLL(4)
  for (int v = 0; v < kVectors; ++v) row[v] = fetch(a, v);
  const int64_t ahead = p.b_ahead;
  const int64_t b_stride = p.b_stride;
  const float* b = p.b;
  for (int64_t first = 0; first < count; first += kLanes) {
    for (int64_t step = 0; step < kLanes / kDotsPerStep && p.lookahead != nullptr; ++step) p.lookahead->step();
    HWY_ALIGN float dots[kLanes * kLanes];
    HWY_UNROLL(16)
    for (int64_t i = 0; i < kLanes; ++i, b += b_stride) {
      Vec sum = zeros();
      HWY_UNROLL(4)
      for (int v = 0; v < kVectors; ++v) {
        if (ahead != 0) prefetch_line(reinterpret_cast<uintptr_t>(b + v * kLanes) + ahead);
        sum = hn::MulAdd(row[v], fetch(b, v), sum);
      }
      store(sum, dots + i * kLanes);
    }
    store(reduce_each<Plus>(dots), c + first);
  }
}

template <int kRows>
HWY_NOINLINE void multiply_dots(const Product& p, const float* a, float* c) {
  constexpr int kAtOnce = kRows * kDotsPerStep <= kRegisters / 2 ? kDotsPerStep : kDotsPerStep / 2;
  int64_t first = 0;
  if (kRows == 1 && p.depth > 0 && p.depth <= kMostVectorsOfRow * kLanes && p.columns >= kLanes) {
    first = p.columns / kLanes * kLanes;
    with_constant<kMostVectorsOfRow>(ceil_div(p.depth, kLanes), [&](auto k) {
      if (p.depth % kLanes == 0) {
        multiply_short_dots<k()>(p, a, Whole{}, first, c);
      } else {
        multiply_short_dots<k()>(p, a, Part{static_cast<size_t>(p.depth % kLanes)}, first, c);
      }
    });
  }
  for (; first < p.columns; first += kLanes) {
    HWY_ALIGN float dots[kRows * kLanes * kLanes];
    const int64_t count = std::min(kLanes, p.columns - first);
    const float* b = p.b + first * p.b_stride;
    for (int64_t i = 0; i < count; i += kAtOnce) {
      if (p.lookahead != nullptr && i % kDotsPerStep == 0) p.lookahead->step();
      if (i + kAtOnce <= count) {
        partial_dots<kRows, kAtOnce>(p, a, b + i * p.b_stride, kAtOnce, dots + i * kLanes);
      } else if (2 * (count - i) <= kAtOnce) {
        partial_dots<kRows, kAtOnce / 2>(p, a, b + i * p.b_stride, count - i, dots + i * kLanes);
      } else {
        partial_dots<kRows, kAtOnce>(p, a, b + i * p.b_stride, count - i, dots + i * kLanes);
      }
    }
    for (int r = 0; r < kRows; ++r)
      store(reduce_each<Plus>(dots + r * kLanes * kLanes, count), c + r * p.c_stride + first);
  }
}

}  // namespace

void multiply_by_rows(const Product& p) {
  for (int64_t row = 0; row < p.rows; row += kMostDotRows) {
    with_constant<kMostDotRows>(
        p.rows - row, [&](auto rows) { multiply_dots<rows()>(p, p.a + row * p.a_row_stride, p.c + row * p.c_stride); });
  }
}

void multiply(const Product& p) {
  if (p.rows == 0) return;
  if (p.depth == 0) {
    for (int64_t r = 0; r < p.rows && !p.accumulate; ++r)
      std::fill_n(p.c + r * p.c_stride, round_up(p.columns, kLanes), 0.0F);
    return;
  }
  if (p.rows == 1 && p.reorders_lone_row) {
    for_each_panel<kMostVectorsOfRow>(
        p.columns, [&](auto k, int64_t column) { multiply_in_runs<multiply_lone_row<k()>>(p, column); });
  } else {
    for_each_panel<kMostVectors>(p.columns,
                                 [&](auto k, int64_t column) { multiply_in_runs<multiply_panel<k()>>(p, column); });
  }
}

}  // namespace ortops::ORTOPS_ISA
ORTOPS_END_KERNELS
