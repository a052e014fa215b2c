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

// How a group's complete sums reach the output. The tile ends the columns that it can, and `finish` the rest.
struct Completion {
  Completion(const Tile& tile, const Projection& projection, Range rows, const Patch& group)
      : ending(tile.takes_endings ? ending_of(projection, rows, {group.first_column, group.columns}) : Ending()),
        rest{group.first_column + ending.columns, group.columns - ending.columns} {
    if (rest.count == 0) return;
    const int64_t width = projection.width();
    errands.add(projection.output + rows.first * width + rest.first, rows.count, rest.count, width);
    // A residual that repeats is in the cache already.
    if (projection.residual.period >= rows.first + rows.count)
      errands.add(projection.residual.at(rows.first, rest.first), rows.count, rest.count, width);
  }

  Ending ending;
  Range rest;
  Errands errands;  // what `finish` will touch
};

// One thread's block of input rows, and its sums for one group of columns.
class RowBlock {
 public:
  RowBlock(const LinearArgs& args, const Tile& tile, int64_t most_rows)
      : args_(args),
        depth_(args.projections[0].layer.weights.depth),
        factors_(tile, most_rows, depth_),
        sums_(most_rows * (args.projections[0].is_gated() ? 2 : 1), kGroupColumns),
        linear_sums_(args.projections[0].is_gated() ? &sums_[most_rows * kGroupColumns] : sums_.get()) {
    if (args.before.kind != NormKind::kNone)
      normal_ = Buffer<float>(std::min(most_rows, rows_per_batch(depth_)), depth_);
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
    for_each_batch({0, rows.count}, depth_, [&](Range batch) {
      const float* values = args_.input + (rows.first + batch.first) * depth_;
      if (args_.before.kind != NormKind::kNone) {
        normalize(args_.before, values, batch.count, depth_, normal_.get());
        values = normal_.get();
      }
      factors_.encode(batch.first, batch.count, values, depth_, depth_);
    });
  }

  void multiply(const Projection& projection, const Patch& group, const Ending& ending, const Patch& next,
                Errands& errands) {
    Patch linear_half = group;
    linear_half.weights = &projection.linear_half.weights;
    factors_.multiply(rows_.count, group, sums_.get(), false, ending, projection.is_gated() ? linear_half : next,
                      errands);
    if (projection.is_gated()) factors_.multiply(rows_.count, linear_half, linear_sums_, false, {}, next, errands);
  }

  // Of the last product.
  [[nodiscard]] Sums sums() const { return {sums_.get(), linear_sums_}; }

 private:
  const LinearArgs& args_;
  int64_t depth_;
  Factors factors_;
  Buffer<float> sums_;
  float* linear_sums_;
  Buffer<float> normal_;
  Range rows_{-1, 0};
};

void normalize_output(const LinearArgs& args, Range batch) {
  if (args.after.kind == NormKind::kNone) return;
  const Projection& projection = args.projections[0];
  float* values = projection.output + batch.first * projection.width();
  normalize(args.after, values, batch.count, projection.width(), values);
}

// After a group's product. With `completes_rows`, these are the last columns of all.
void complete(const LinearArgs& args, const Projection& projection, Range rows, const Completion& completion,
              const Sums& sums, bool completes_rows) {
  for_each_batch(rows, projection.width(), [&](Range batch) {
    if (completion.rest.count > 0)
      finish(projection, batch, completion.rest, sums.at(batch.first - rows.first, completion.ending.columns));
    if (completes_rows) normalize_output(args, batch);
  });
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
    Completion completion(tile, projection, rows, group.patch);
    block.multiply(projection, group.patch, completion.ending, next.patch, completion.errands);
    complete(args, projection, rows, completion, block.sums(), completes_rows && next.projection == nullptr);
  }
}

// One thread's part of a feed-forward block. The middle exists only a group of columns at a time.
class WholeBlock {
 public:
  WholeBlock(const FeedForwardArgs& args, const Tile& tile, int64_t most_rows)
      : args_(args),
        tile_(tile),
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
      Errands none;
      input_.multiply(up_, group, {}, down_at(0), none);
      const bool is_borrowed = middle_.borrow(input_.sums().values, group.columns, kGroupColumns, false);
      for_each_batch(rows, group.columns, [&](Range batch) {
        const int64_t r = batch.first - rows.first;
        const Sums sums = input_.sums().at(r);
        finish(up_, batch, {first, group.columns}, sums);
        if (!is_borrowed) middle_.encode(r, batch.count, sums.values, group.columns, kGroupColumns);
      });
      for (int64_t column = 0; column < width; column += kGroupColumns) {
        const Patch patch = down_at(column);
        const Patch next = down_at(column + kGroupColumns);
        const Sums sums = sums_at(column);
        if (first + kGroupColumns < up_.width()) {
          middle_.multiply(rows.count, patch, sums.values, first > 0, {}, next, none);
          continue;
        }
        Completion completion(tile_, down_, rows, patch);
        middle_.multiply(rows.count, patch, sums.values, first > 0, completion.ending, next, completion.errands);
        complete(args_.down, down_, rows, completion, sums, column + kGroupColumns >= width);
      }
    }
  }

 private:
  [[nodiscard]] Sums sums_at(int64_t column) const {
    return {&sums_[column * most_rows_], &sums_[column * most_rows_]};
  }

  const FeedForwardArgs& args_;
  const Tile& tile_;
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
  const double cycles = Cost(args).of_all();
  const Cut cut = best_cut(args, tile, threads.worth_waking(cycles));
  const int64_t across = cut.slices.parts;
  threads.run(cut.rows.parts * across, cycles, [&](Tasks& tasks) {
    RowBlock block(args, tile, cut.rows.largest());
    const Entered entered(tile);
    for (int64_t task = 0; tasks.take(task);)
      project(args, tile, block, cut.rows[task / across], cut.slices[task % across], across == 1);
  });
  if (across == 1 || args.after.kind == NormKind::kNone) return;
  const int64_t width = args.projections[0].width();
  const int64_t step = rows_per_batch(width);
  threads.for_each(ceil_div(args.rows, step), static_cast<double>(args.rows * width), [&](int64_t batch) {
    normalize_output(args, {batch * step, std::min(step, args.rows - batch * step)});
  });
}

void feed_forward(const FeedForwardArgs& args, Threads& threads) {
  if (args.up.rows == 0) return;
  const Tile tile = tile_for(args.up.tiles, args.up.projections[0].layer.weights.dtype);
  const double cycles = Cost(args.up).of_all() + Cost(args.down).of_all();
  const std::optional<Partition> rows = whole_blocks(args, tile, threads.worth_waking(cycles));
  if (!rows) {
    const Buffer<float> middle(args.up.rows, args.up.projections[0].width());
    FeedForwardArgs halves = args;
    halves.down.input = halves.up.projections[0].output = middle.get();
    linear(halves.up, threads);
    linear(halves.down, threads);
    return;
  }
  threads.run(rows->parts, cycles, [&](Tasks& tasks) {
    WholeBlock block(args, tile, rows->largest());
    const Entered entered(tile);
    for (int64_t task = 0; tasks.take(task);) block.run((*rows)[task]);
  });
}

}  // namespace ortops::ORTOPS_ISA
ORTOPS_END_KERNELS
