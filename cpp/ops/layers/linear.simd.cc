// Linear layers and feed-forward blocks: how rows and columns are shared among threads, and kept in the caches.
//
// With enough rows, a task takes a block of them through all of the node. With few, the weights are what costs, so
// threads share out the columns. Both ways give the same bits.
#include <algorithm>

#include "gemm/factors.h"
#include "ops/layers/rows.h"

ORTOPS_BEGIN_KERNELS
namespace ortops::ORTOPS_ISA {
namespace {

// A block's factors and sums stay in the second cache level, while its weights pass through once.
constexpr int64_t kMostRows = 128;
// Below this many rows for a block, reading all weights takes longer than multiplying by them.
constexpr int64_t kFewestRows = 32;

struct Range {
  int64_t first;
  int64_t count;
};

// Equal parts of `count`, cut at multiples of `step`.
struct Partition {
  int64_t count;
  int64_t step;
  int64_t parts;

  [[nodiscard]] Range operator[](int64_t part) const {
    const int64_t steps = ceil_div(count, step);
    const int64_t first = steps * part / parts * step;
    return {first, std::min(count, steps * (part + 1) / parts * step) - first};
  }
  [[nodiscard]] int64_t largest() const { return ceil_div(ceil_div(count, step), parts) * step; }
};

bool has_rows_for_all(int64_t rows, const Threads& threads) {
  return threads.limit() == 1 || rows >= kFewestRows * threads.limit();
}

Partition row_blocks(int64_t rows, const Tile& tile, const Threads& threads) {
  const int64_t blocks = has_rows_for_all(rows, threads) ? round_up(ceil_div(rows, kMostRows), threads.limit())
                                                         : std::max<int64_t>(1, rows / (2 * kFewestRows));
  return {rows, tile.row_step, blocks};
}

double cycles_of(const LinearArgs& args) {
  constexpr double kBytesPerCycle = 8;
  double bytes = 0;
  for (int64_t i = 0; i < args.count; ++i) {
    const Projection& projection = args.projections[i];
    const Weights& weights = projection.layer.weights;
    bytes += static_cast<double>(weights.panels() * weights.lines() * kLineBytes * (projection.is_gated() ? 2 : 1));
  }
  return bytes / kBytesPerCycle + bytes * static_cast<double>(args.rows) / (2 * sizeof(Vec));
}

// A thread's right to use its tile.
class Entered {
 public:
  explicit Entered(const Tile& tile) : tile_(tile) { tile.enter(); }
  Entered(const Entered&) = delete;
  Entered& operator=(const Entered&) = delete;
  ~Entered() { tile_.leave(); }

 private:
  const Tile& tile_;
};

// The strips of all projections are numbered as one list.
int64_t strips_of(const LinearArgs& args) {
  int64_t strips = 0;
  for (int64_t i = 0; i < args.count; ++i) strips += ceil_div(args.projections[i].width(), kStripColumns);
  return strips;
}

// The group of a projection that starts at `column`, and ends by `end`.
Patch group_of(const Layer& layer, int64_t column, int64_t end) {
  if (column >= end) return {};
  return {&layer.weights, column, std::min(kGroupColumns, end - column), 0, layer.weights.depth};
}

// What `finish` will touch. A residual that repeats is in the cache already.
Errands errands_for(const Projection& projection, Range rows, int64_t column, int64_t columns) {
  Errands errands;
  if (columns == 0) return errands;
  errands.add(projection.output + rows.first * projection.width() + column, rows.count, columns, projection.width());
  if (projection.residual.period >= rows.first + rows.count)
    errands.add(projection.residual.at(rows.first, column), rows.count, columns, projection.width());
  return errands;
}

Ending ending_for(const Tile& tile, const Projection& projection, Range rows, const Patch& group) {
  return tile.takes_endings ? ending_of(projection, rows.first, rows.count, group.first_column, group.columns)
                            : Ending();
}

// Finishes the columns of a group that no tile has ended.
void finish_rest(const Projection& projection, int64_t row, const Patch& group, int64_t ended, const float* sums,
                 const float* linear_sums) {
  if (ended == group.columns) return;
  const int64_t column = group.first_column + ended;
  finish(projection, row, column, group.columns - ended, sums + ended, linear_sums,
         projection.output + row * projection.width() + column);
}

// One thread's block of input rows, and its sums for one group of columns.
class RowBlock {
 public:
  RowBlock(const LinearArgs& args, const Tile& tile, int64_t most_rows)
      : args_(args),
        depth_(args.projections[0].layer.weights.depth),
        factors_(tile, most_rows, depth_),
        sums_(most_rows * (args.projections[0].is_gated() ? 2 : 1), kGroupColumns),
        linear_sums_(args.projections[0].is_gated() ? &sums_[most_rows * kGroupColumns] : sums_.get()) {
    if (args.before.kind != NormKind::kNone) normal_ = Buffer<float>(depth_);
  }

  void read(Range rows) {
    if (rows.first == rows_.first) return;
    rows_ = rows;
    // For few rows, or many columns, a copy costs next to nothing and suits the caches better.
    if (args_.before.kind == NormKind::kNone && rows.count >= kFewestRows &&
        strips_of(args_) * kStripColumns <= kGroupColumns &&
        factors_.borrow(args_.input + rows.first * depth_, depth_, depth_, true))
      return;
    for (int64_t r = 0; r < rows.count; ++r) {
      const float* values = args_.input + (rows.first + r) * depth_;
      if (args_.before.kind != NormKind::kNone) {
        normalize(args_.before, values, depth_, normal_.get());
        values = normal_.get();
      }
      factors_.encode(r, values, depth_);
    }
  }

  void multiply(const Projection& projection, const Patch& group, const Ending& ending, const Patch& next,
                Errands& errands) {
    Patch linear_half = group;
    linear_half.weights = &projection.linear_half.weights;
    factors_.multiply(rows_.count, group, sums_.get(), false, ending, projection.is_gated() ? linear_half : next,
                      errands);
    if (projection.is_gated()) factors_.multiply(rows_.count, linear_half, linear_sums_, false, {}, next, errands);
  }

  // Of a row of the last product.
  [[nodiscard]] float* sums(int64_t r) const { return &sums_[r * kGroupColumns]; }
  [[nodiscard]] const float* linear_sums(int64_t r) const { return linear_sums_ + r * kGroupColumns; }

 private:
  const LinearArgs& args_;
  int64_t depth_;
  Factors factors_;
  Buffer<float> sums_;
  float* linear_sums_;
  Buffer<float> normal_;
  Range rows_{-1, 0};
};

void normalize_output(const LinearArgs& args, int64_t row) {
  if (args.after.kind == NormKind::kNone) return;
  const Projection& projection = args.projections[0];
  float* values = projection.output + row * projection.width();
  normalize(args.after, values, projection.width(), values);
}

void project(const LinearArgs& args, const Tile& tile, RowBlock& block, Range rows, Range strips, bool completes_rows) {
  struct Group {
    const Projection* projection = nullptr;
    Patch patch;
  };
  const auto group_at = [&](int64_t strip) {
    int64_t end = strips.first + strips.count;
    for (int64_t i = 0; i < args.count && strip < end; ++i) {
      const Projection& projection = args.projections[i];
      const int64_t own = ceil_div(projection.width(), kStripColumns);
      if (strip < own) {
        return Group{&projection, group_of(projection.layer, strip * kStripColumns,
                                           std::min(projection.width(), end * kStripColumns))};
      }
      strip -= own;
      end -= own;
    }
    return Group{};
  };
  block.read(rows);
  int64_t strip = strips.first;
  for (Group group = group_at(strip), next; group.projection != nullptr; group = next) {
    strip += ceil_div(group.patch.columns, kStripColumns);
    next = group_at(strip);
    const Projection& projection = *group.projection;
    const Patch& patch = group.patch;
    const Ending ending = ending_for(tile, projection, rows, patch);
    Errands errands =
        errands_for(projection, rows, patch.first_column + ending.columns, patch.columns - ending.columns);
    block.multiply(projection, patch, ending, next.patch, errands);
    for (int64_t r = 0; r < rows.count; ++r) {
      finish_rest(projection, rows.first + r, patch, ending.columns, block.sums(r), block.linear_sums(r));
      if (completes_rows && next.projection == nullptr) normalize_output(args, rows.first + r);
    }
  }
}

// One thread's part of a feed-forward block. The middle exists only a group of columns at a time.
class WholeBlock {
 public:
  WholeBlock(const FeedForwardArgs& args, const Tile& tile, int64_t most_rows)
      : args_(args),
        up_(args.up.projections[0]),
        down_(args.down.projections[0]),
        input_(args.up, tile, most_rows),
        middle_(tile, most_rows, std::min(kGroupColumns, up_.width())),
        most_rows_(most_rows),
        sums_(ceil_div(down_.width(), kGroupColumns) * most_rows, kGroupColumns) {}

  void run(Range rows) {
    const int64_t width = down_.width();
    input_.read(rows);
    for (int64_t first = 0; first < up_.width(); first += kGroupColumns) {
      const Patch group = group_of(up_.layer, first, up_.width());
      const auto down_at = [&](int64_t column) {
        if (column >= width) return group_of(up_.layer, first + kGroupColumns, up_.width());
        return Patch{&down_.layer.weights, column, std::min(kGroupColumns, width - column), first, group.columns};
      };
      Errands errands = first + kGroupColumns < up_.width() ? Errands() : errands_for(down_, rows, 0, width);
      input_.multiply(up_, group, {}, down_at(0), errands);
      const bool is_borrowed = middle_.borrow(input_.sums(0), group.columns, kGroupColumns, false);
      for (int64_t r = 0; r < rows.count; ++r) {
        finish(up_, rows.first + r, first, group.columns, input_.sums(r), input_.linear_sums(r), input_.sums(r));
        if (!is_borrowed) middle_.encode(r, input_.sums(r), group.columns);
      }
      for (int64_t column = 0; column < width; column += kGroupColumns)
        middle_.multiply(rows.count, down_at(column), sums_at(0, column), first > 0, {},
                         down_at(column + kGroupColumns), errands);
    }
    for (int64_t r = 0; r < rows.count; ++r) {
      const int64_t row = rows.first + r;
      for (int64_t column = 0; column < width; column += kGroupColumns) {
        finish(down_, row, column, std::min(kGroupColumns, width - column), sums_at(r, column), nullptr,
               down_.output + row * width + column);
      }
      normalize_output(args_.down, row);
    }
  }

 private:
  [[nodiscard]] float* sums_at(int64_t r, int64_t column) const {
    return &sums_[column * most_rows_ + r * kGroupColumns];
  }

  const FeedForwardArgs& args_;
  const Projection& up_;
  const Projection& down_;
  RowBlock input_;
  Factors middle_;
  int64_t most_rows_;
  Buffer<float> sums_;  // group after group
};

}  // namespace

void linear(const LinearArgs& args, Threads& threads) {
  if (args.rows == 0) return;
  const Tile tile = tile_for(args.tiles, args.projections[0].layer.weights.dtype);
  const Partition rows = row_blocks(args.rows, tile, threads);
  const int64_t all_strips = strips_of(args);
  const Partition strips{all_strips, 1, std::min(all_strips, ceil_div(threads.limit(), rows.parts))};
  threads.run(rows.parts * strips.parts, cycles_of(args), [&](Tasks& tasks) {
    RowBlock block(args, tile, rows.largest());
    const Entered entered(tile);
    for (int64_t task = 0; tasks.take(task);)
      project(args, tile, block, rows[task / strips.parts], strips[task % strips.parts], strips.parts == 1);
  });
  if (strips.parts == 1 || args.after.kind == NormKind::kNone) return;
  threads.for_each(args.rows, static_cast<double>(args.rows * args.projections[0].width()),
                   [&](int64_t row) { normalize_output(args, row); });
}

void feed_forward(const FeedForwardArgs& args, Threads& threads) {
  if (args.up.rows == 0) return;
  if (!has_rows_for_all(args.up.rows, threads)) {
    const Buffer<float> middle(args.up.rows, args.up.projections[0].width());
    FeedForwardArgs halves = args;
    halves.down.input = halves.up.projections[0].output = middle.get();
    linear(halves.up, threads);
    linear(halves.down, threads);
    return;
  }
  const Tile tile = tile_for(args.up.tiles, args.up.projections[0].layer.weights.dtype);
  const Partition rows = row_blocks(args.up.rows, tile, threads);
  threads.run(rows.parts, cycles_of(args.up) + cycles_of(args.down), [&](Tasks& tasks) {
    WholeBlock block(args, tile, rows.largest());
    const Entered entered(tile);
    for (int64_t task = 0; tasks.take(task);) block.run(rows[task]);
  });
}

}  // namespace ortops::ORTOPS_ISA
ORTOPS_END_KERNELS
