#include "simd/matmul.h"

#include <algorithm>

#include "simd/rows.h"

ORTOPS_BEGIN_KERNELS
namespace ortops::ORTOPS_ISA {
namespace {

// A register tile holds rows x vectors sums, one row of B and one element of A; without FMA, a product too.
constexpr int kMostVectors = kRegisters / 8;
constexpr int kSumRegisters = kRegisters * 3 / 4;
// The rounding error of one chain of additions grows with its length, and large logits magnify it.
constexpr int64_t kLongestSum = 64;
// Each row of A takes a general register.
constexpr int most_rows(int vectors) { return std::min(8, kSumRegisters / vectors); }

template <int kRows, int kVectors, bool kStreams>
HWY_INLINE void multiply_tile(const Product& p, const float* a, const float* b, float* c) {
  Vec sums[kRows][kVectors];
  HWY_UNROLL(8)
  for (int r = 0; r < kRows; ++r) {
    HWY_UNROLL(4)
    for (int v = 0; v < kVectors; ++v) sums[r][v] = zeros();
  }
  const int64_t row_stride = p.a_row_stride;
  const int64_t depth_stride = p.a_depth_stride;
  const int64_t b_stride = p.b_stride;
  int64_t left = p.depth;
  do {
    if (kStreams && left % kDepthPerStep == 0) p.lookahead->step();
    Vec row[kVectors];
    HWY_UNROLL(4)
    for (int v = 0; v < kVectors; ++v) row[v] = load(b + v * kLanes);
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
  const auto finish = [&](auto accumulate) ORTOPS_INLINE {
    HWY_UNROLL(8)
    for (int r = 0; r < kRows; ++r) {
      HWY_UNROLL(4)
      for (int v = 0; v < kVectors; ++v) {
        float* target = c + r * c_stride + v * kLanes;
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
  for (; strips > 0; --strips, row += kRows) {
    if (!kStreams && p.lookahead != nullptr) p.lookahead->step();
    multiply_tile<kRows, kVectors, kStreams>(p, p.a + row * p.a_row_stride, p.b + column,
                                             p.c + row * p.c_stride + column);
  }
}

// Strips differ by one row at most: a thin last one could not hide the latency of its sums.
template <int kVectors>
void multiply_panel(const Product& p, int64_t column) {
  const int64_t strips = ceil_div(p.rows, most_rows(kVectors));
  const int64_t height = ceil_div(p.rows, strips);
  const int64_t tall = p.rows - strips * (height - 1);
  const bool streams = p.lookahead != nullptr && p.lookahead->streams();
  const auto run = [&](int64_t rows, int64_t row, int64_t count) {
    with_constant<most_rows(kVectors)>(rows, [&](auto k) {
      (streams ? multiply_strips<k(), kVectors, true> : multiply_strips<k(), kVectors, false>)(p, row, count, column);
    });
  };
  run(height, 0, tall);
  if (tall < strips) run(height - 1, tall * height, strips - tall);
}

template <int kVectors>
void multiply_in_runs(const Product& p, int64_t column) {
  if (p.depth <= kLongestSum) {
    multiply_panel<kVectors>(p, column);
    return;
  }
  const int64_t run_depth = ceil_div(p.depth, ceil_div(p.depth, kLongestSum));
  Product run = p;
  for (int64_t begin = 0; begin < p.depth; begin += run_depth, run.accumulate = true) {
    run.a = p.a + begin * p.a_depth_stride;
    run.b = p.b + begin * p.b_stride;
    run.depth = std::min(run_depth, p.depth - begin);
    multiply_panel<kVectors>(run, column);
  }
}

template <int kRows>
HWY_NOINLINE void multiply_dots(const Product& p) {
  constexpr int kAtOnce = kRows * kDotsPerStep <= kRegisters / 2 ? kDotsPerStep : kDotsPerStep / 2;
  for (int64_t first = 0; first < p.columns; first += kLanes) {
    HWY_ALIGN float dots[kRows][kLanes * kLanes];
    int64_t column = 0;
    for (; column < std::min(kLanes, p.columns - first); column += kAtOnce) {
      if (p.lookahead != nullptr && column % kDotsPerStep == 0) p.lookahead->step();
      const float* b[kAtOnce];
      Vec sums[kAtOnce * kRows];
      // Past the end, the last row is read again.
      for (int i = 0; i < kAtOnce; ++i) b[i] = p.b + std::min(first + column + i, p.columns - 1) * p.b_stride;
      for (Vec& sum : sums) sum = zeros();
      for (int64_t d = 0; d < p.depth; d += kLanes) {
        HWY_UNROLL(16)
        for (int i = 0; i < kAtOnce * kRows; ++i) {
          sums[i] = hn::MulAdd(load(p.a + i / kAtOnce * p.a_row_stride + d), load(b[i % kAtOnce] + d), sums[i]);
        }
      }
      HWY_UNROLL(16)
      for (int i = 0; i < kAtOnce * kRows; ++i) store(sums[i], dots[i / kAtOnce] + (column + i % kAtOnce) * kLanes);
    }
    for (int r = 0; r < kRows; ++r) store(reduce_each<Plus>(dots[r], column), p.c + r * p.c_stride + first);
  }
}

}  // namespace

void multiply_by_rows(const Product& product) {
  with_constant<kMostDotRows>(product.rows, [&](auto rows) { multiply_dots<rows()>(product); });
}

void multiply(const Product& p) {
  if (p.rows == 0) return;
  if (p.depth == 0) {
    for (int64_t r = 0; r < p.rows && !p.accumulate; ++r) std::fill_n(p.c + r * p.c_stride, p.columns, 0.0F);
    return;
  }
  for (int64_t column = 0; column < p.columns;) {
    const int64_t left = (p.columns - column) / kLanes;
    // Likewise, the last two panels share what is left.
    const int64_t vectors = left > kMostVectors && left < int64_t{2} * kMostVectors
                                ? (left + 1) / 2
                                : std::min<int64_t>(left, kMostVectors);
    with_constant<kMostVectors>(vectors, [&](auto k) { multiply_in_runs<k()>(p, column); });
    column += vectors * kLanes;
  }
}

}  // namespace ortops::ORTOPS_ISA
ORTOPS_END_KERNELS
