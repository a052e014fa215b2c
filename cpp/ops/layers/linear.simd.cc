// Linear layers and feed-forward blocks: how a task's rows and columns are kept in the caches.
#include <algorithm>

#include "gemm/factors.h"
#include "ops/layers/cut.h"
#include "ops/layers/rows.h"

ORTOPS_BEGIN_KERNELS
namespace ortops::ORTOPS_ISA {
namespace {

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
    constexpr int64_t kFewestRows = 32;
    if (args_.before.kind == NormKind::kNone && rows.count >= kFewestRows &&
        slices_of(args_) * kSliceColumns <= kGroupColumns &&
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

void project(const LinearArgs& args, const Tile& tile, RowBlock& block, Range rows, Range slices, bool completes_rows) {
  struct Group {
    const Projection* projection = nullptr;
    Patch patch;
  };
  const auto group_at = [&](int64_t slice) {
    int64_t end = slices.first + slices.count;
    for (int64_t i = 0; i < args.count && slice < end; ++i) {
      const Projection& projection = args.projections[i];
      const int64_t own = ceil_div(projection.width(), kSliceColumns);
      if (slice < own) {
        return Group{&projection, group_of(projection.layer, slice * kSliceColumns,
                                           std::min(projection.width(), end * kSliceColumns))};
      }
      slice -= own;
      end -= own;
    }
    return Group{};
  };
  block.read(rows);
  int64_t slice = slices.first;
  for (Group group = group_at(slice), next; group.projection != nullptr; group = next) {
    slice += ceil_div(group.patch.columns, kSliceColumns);
    next = group_at(slice);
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
  const Cut cut = best_cut(args, tile, threads.limit());
  const int64_t across = cut.slices.parts;
  threads.run(cut.rows.parts * across, Cost(args).of_all(), [&](Tasks& tasks) {
    RowBlock block(args, tile, cut.rows.largest());
    const Entered entered(tile);
    for (int64_t task = 0; tasks.take(task);)
      project(args, tile, block, cut.rows[task / across], cut.slices[task % across], across == 1);
  });
  if (across == 1 || args.after.kind == NormKind::kNone) return;
  threads.for_each(args.rows, static_cast<double>(args.rows * args.projections[0].width()),
                   [&](int64_t row) { normalize_output(args, row); });
}

void feed_forward(const FeedForwardArgs& args, Threads& threads) {
  if (args.up.rows == 0) return;
  const Tile tile = tile_for(args.up.tiles, args.up.projections[0].layer.weights.dtype);
  const std::optional<Partition> rows = whole_blocks(args, tile, threads.limit());
  if (!rows) {
    const Buffer<float> middle(args.up.rows, args.up.projections[0].width());
    FeedForwardArgs halves = args;
    halves.down.input = halves.up.projections[0].output = middle.get();
    linear(halves.up, threads);
    linear(halves.down, threads);
    return;
  }
  threads.run(rows->parts, Cost(args.up).of_all() + Cost(args.down).of_all(), [&](Tasks& tasks) {
    WholeBlock block(args, tile, rows->largest());
    const Entered entered(tile);
    for (int64_t task = 0; tasks.take(task);) block.run((*rows)[task]);
  });
}

}  // namespace ortops::ORTOPS_ISA
ORTOPS_END_KERNELS
