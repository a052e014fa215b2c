// How a linear layer is cut into tasks. No cut bears on the result.
//
// Threads that share out the rows each read all weights, and those that share out the columns each encode all rows.
#pragma once

#include <algorithm>
#include <optional>

#include "gemm/tile.h"
#include "ops/layers/rows.h"

ORTOPS_BEGIN_KERNELS
namespace ortops::ORTOPS_ISA {

// Columns are shared out in slices, which are numbered through all projections.
inline constexpr int64_t kSliceColumns = kPanelColumns;
// A block's factors and sums stay in the second cache level, while its weights pass through once.
inline constexpr int64_t kMostRows = 144;

// Equal parts of `count`, cut at multiples of `step`.
struct Partition {
  int64_t count;
  int64_t step;
  int64_t parts;

  [[nodiscard]] Range operator[](int64_t part) const {
    if (parts == 1) return {0, count};
    const int64_t steps = ceil_div(count, step);
    const int64_t first = steps * part / parts * step;
    return {first, std::min(count, steps * (part + 1) / parts * step) - first};
  }
  [[nodiscard]] int64_t largest() const { return parts == 1 ? count : ceil_div(ceil_div(count, step), parts) * step; }
};

struct Cut {
  Partition rows;
  Partition slices;
};

inline int64_t slices_of(const LinearArgs& args) {
  int64_t slices = 0;
  for (int64_t i = 0; i < args.count; ++i) slices += ceil_div(args.projections[i].width(), kSliceColumns);
  return slices;
}

// A rough cost of a layer, in cycles.
class Cost {
 public:
  explicit Cost(const LinearArgs& args) : rows_(args.rows), slices_(slices_of(args)) {
    const Projection& first = args.projections[0];
    const Weights& weights = first.layer.weights;
    slice_bytes_ = static_cast<double>(weights.lines() * kWordBytes * kSliceColumns * (first.is_gated() ? 2 : 1));
    const double per_channel = weights.dtype == DType::kInt8 ? kCyclesToQuantize : kCyclesToCopy;
    encoding_ = static_cast<double>(weights.depth) * per_channel;
  }

  [[nodiscard]] double of_all() const { return of_task(rows_, slices_); }

  // Until the last thread ends.
  [[nodiscard]] double of(const Cut& cut, int64_t threads) const {
    const int64_t rounds = ceil_div(cut.rows.parts * cut.slices.parts, threads);
    return static_cast<double>(rounds) * of_task(cut.rows.largest(), cut.slices.largest());
  }

 private:
  static constexpr double kWeightBytesPerCycle = 8;
  // For a channel of a row, which another core may have written.
  static constexpr double kCyclesToCopy = 1;
  static constexpr double kCyclesToQuantize = 1.5;

  [[nodiscard]] double of_task(int64_t rows, int64_t slices) const {
    const double bytes = static_cast<double>(slices) * slice_bytes_;
    const double fetching = bytes / kWeightBytesPerCycle;
    const double multiplying = static_cast<double>(rows) * bytes / (2 * sizeof(Vec));
    // Prefetching hides most of the shorter.
    return std::max(fetching, multiplying) + std::min(fetching, multiplying) / 4 +
           static_cast<double>(rows) * encoding_;
  }

  int64_t rows_;
  int64_t slices_;
  double slice_bytes_;
  double encoding_;  // of a row
};

// The cut in which `across` threads share each block of rows.
inline Cut cut_across(const LinearArgs& args, const Tile& tile, int64_t threads, int64_t across) {
  const int64_t blocks = round_up(ceil_div(args.rows, kMostRows), ceil_div(threads, across));
  const int64_t slices = slices_of(args);
  return {{args.rows, tile.row_step, std::min(blocks, ceil_div(args.rows, tile.row_step))},
          {slices, 1, std::min(slices, across)}};
}

// So few rows always stay together.
inline bool has_few_rows(const LinearArgs& args) { return args.rows <= 16; }

inline Cut best_cut(const LinearArgs& args, const Tile& tile, int64_t threads) {
  if (const int64_t slices = slices_of(args); has_few_rows(args))
    return {{args.rows, 1, 1}, {slices, 1, std::min(slices, threads)}};
  Cut best = cut_across(args, tile, threads, 1);
  if (args.rows >= kMostRows * threads) return best;
  const Cost cost(args);
  for (int64_t across = threads; across > 1; across /= 2) {
    const Cut cut = cut_across(args, tile, threads, across);
    if (cost.of(cut, threads) < cost.of(best, threads)) best = cut;
  }
  return best;
}

// The blocks that tasks take through both layers, unless it is faster to run one layer after the other.
inline std::optional<Partition> whole_blocks(const FeedForwardArgs& args, const Tile& tile, int64_t threads) {
  if (threads > 1 && has_few_rows(args.up)) return std::nullopt;
  const Partition blocks = cut_across(args.up, tile, threads, 1).rows;
  if (args.up.rows >= kMostRows / 3 * threads) return blocks;  // a larger middle must never exist whole
  double together = 0;
  double apart = static_cast<double>(args.up.rows * args.up.projections[0].width()) / static_cast<double>(threads);
  for (const LinearArgs* layer : {&args.up, &args.down}) {
    const Cost cost(*layer);
    together += cost.of(cut_across(*layer, tile, threads, 1), threads);
    apart += cost.of(best_cut(*layer, tile, threads), threads);
  }
  return together <= apart ? std::optional(blocks) : std::nullopt;
}

}  // namespace ortops::ORTOPS_ISA
ORTOPS_END_KERNELS
