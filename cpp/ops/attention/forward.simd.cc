// output = dropout(softmax(scores)) V, one tile of scores at a time (Dao et al., FlashAttention, 2022).
//
// Memory: Q and the output move once, K and V once per task. Scratch: under 1 MiB a thread for widths up to 1024.
// A row with nothing visible gives zeros, or the mean of the values. A NaN score makes its row NaN.
#include "ops/attention/strips/forward.h"

#include <utility>

#include "ops/attention/finisher.h"
#include "ops/attention/prefetcher.h"

ORTOPS_BEGIN_KERNELS
namespace ortops::ORTOPS_ISA {
namespace {

// A tile that no more rows than these read is fetched more slowly than it is multiplied, and is not worth copying.
constexpr int64_t kMostStreamingRows = 32;
// Nor are queries that meet no more tiles than these.
constexpr int64_t kMostTilesInPlace = 4;

// Scratch for one thread. Each block of a task has a slot.
class Accumulator {
 public:
  Accumulator(const AttentionArgs& args, const Visibility& visibility, const BlockPlan& plan, Tasks& tasks)
      : in_(args.in),
        visibility_(visibility),
        plan_(plan),
        scorer_(args.in, visibility),
        prefetcher_(args, plan, tasks, scorer_),
        finisher_(args),
        query_copies_(plan.blocks_per_task * plan.padded_rows, plan.query_stride),
        values_(kTile, plan.value_stride),
        scores_(plan.padded_rows, kTile) {}

  // Finishes each block, unless the keys are split.
  void run(const BlockTask& task, float* states) {
    for (int64_t slot = 0; slot < task.blocks.size(); ++slot) {
      blocks_[slot] = task.unit.block(task.blocks.begin + slot);
      started_[slot] = false;
    }
    prefetcher_.begin_task(task, std::span(blocks_).first(task.blocks.size()));
    // Faint tiles come last, when the other tiles have shown whether they matter.
    for (int64_t tile = task.tiles.begin; tile < task.tiles.end; ++tile) visit(task, tile, false, states);
    for (int64_t tile = task.tiles.begin; tile < task.tiles.end && visibility_.has_faint_tiles(); ++tile)
      visit(task, tile, true, states);
    for (int64_t slot = 0; slot < task.blocks.size(); ++slot) finish(task, slot, plan_.state(states, slot));
  }

 private:
  // A block that sees some of a tile.
  struct Turn {
    int64_t slot;
    TileView view;
  };

  void visit(const BlockTask& task, int64_t tile, bool faint, float* states) {
    const Unit& unit = task.unit;
    const auto [turns, reused] = find_turns(task, tile, faint);
    if (turns.empty()) return;
    scorer_.load_keys(unit, tile);
    prefetcher_.begin_tile(tile, std::ssize(turns), reused);
    Rows values;
    for (const auto& [slot, view] : turns) {
      const Block& block = blocks_[slot];
      const State state = plan_.state(states, slot);
      const bool started = std::exchange(started_[slot], true);
      if (!started) start(task, slot, state);
      prefetcher_.begin_turn(slot);
      if (started && scorer_.is_negligible(block, view, queries_[slot], state.references)) continue;

      scorer_.score(unit, block, view, queries_[slot], scores_.get());
      weigh(unit, block, view, state);
      if (values.data == nullptr) values = read_key_rows(unit, tile, in_.value, reused, values_.get());
      add_values(task, block, view, values, state, started);
    }
  }

  // Also says whether enough rows read the tile to copy it.
  std::pair<std::span<const Turn>, bool> find_turns(const BlockTask& task, int64_t tile, bool faint) {
    size_t turns = 0;
    int64_t rows = 0;
    for (int64_t slot = 0; slot < task.blocks.size(); ++slot) {
      const TileView view = visibility_.view(task.unit, blocks_[slot], tile);
      if (view.keys.empty() || view.faint() != faint) continue;
      turns_[turns++] = {slot, view};
      rows += blocks_[slot].rows();
    }
    return {std::span(turns_).first(turns), rows > kMostStreamingRows};
  }

  void start(const BlockTask& task, int64_t slot, const State& state) {
    queries_[slot] = read_queries(in_, task.unit, blocks_[slot], task.tiles.size() > kMostTilesInPlace,
                                  &query_copies_[slot * plan_.padded_rows * plan_.query_stride]);
    state.reset(blocks_[slot].rows());
  }

  void weigh(const Unit& unit, const Block& block, const TileView& view, const State& state) {
    if (in_.dropout.active()) {
      weigh<true>(state, block.rows(), view.span, scorer_.dropout_words(unit, block, view.tile));
    } else {
      weigh<false>(state, block.rows(), view.span, nullptr);
    }
  }

  template <bool kDropout>
  HWY_NOINLINE void weigh(const State& state, int64_t rows, Range span, const uint64_t* kept) {
    if (span.size() == kTile) {
      exponentiate<kDropout, 4>(state, rows, {0, kTile}, kept, scores_.get());
    } else if (span.size() % (2 * kLanes) == 0) {
      exponentiate<kDropout, 2>(state, rows, span, kept, scores_.get());
    } else {
      exponentiate<kDropout, 1>(state, rows, span, kept, scores_.get());
    }
  }

  void add_values(const BlockTask& task, const Block& block, const TileView& view, Rows values, const State& state,
                  bool started) {
    Product weighted = prefetcher_.pacing(
        weighted_key_rows(scores_.get(), block.rows(), view.keys, values, state.output, state.stride), values);
    weighted.accumulate = started;
    weighted.reorders_lone_row = true;
    if (finishes_at_once(task)) {
      finisher_.run(task.unit, block, state, &weighted);
    } else {
      multiply(weighted);
    }
  }

  void finish(const BlockTask& task, int64_t slot, const State& state) {
    if (!started_[slot]) {
      state.reset(blocks_[slot].rows());
      std::fill_n(state.output, blocks_[slot].rows() * state.stride, 0.0F);
    }
    if (plan_.splits == 1 && !(started_[slot] && finishes_at_once(task)))
      finisher_.run(task.unit, blocks_[slot], state);
  }

  [[nodiscard]] bool finishes_at_once(const BlockTask& task) const {
    return plan_.splits == 1 && task.tiles.size() == 1;
  }

  const AttentionInputs& in_;
  const Visibility& visibility_;
  const BlockPlan& plan_;
  Scorer scorer_;
  Prefetcher prefetcher_;
  Finisher finisher_;
  Buffer<float> query_copies_;
  Buffer<float> values_;
  Buffer<float> scores_;
  Block blocks_[kMostBlocksPerTask] = {};
  Rows queries_[kMostBlocksPerTask];
  bool started_[kMostBlocksPerTask] = {};
  Turn turns_[kMostBlocksPerTask] = {};
};

// `partial` holds the states of each task in turn.
void merge_splits(const AttentionArgs& args, const BlockPlan& plan, float* partial, Threads& threads) {
  const int64_t task_floats = plan.blocks_per_task * plan.state_floats;
  const double cycles = static_cast<double>(plan.groups() * plan.splits * task_floats) / kLanes;
  threads.run(plan.groups(), cycles, [&](Tasks& tasks) {
    Finisher finisher(args);
    for (int64_t task = 0; tasks.take(task);) {
      const auto [unit, group] = plan.group(task);
      float* states = partial + task * plan.splits * task_floats;
      for (int64_t slot = 0; slot < group.size(); ++slot) {
        const Block block = unit.block(group.begin + slot);
        const State state = plan.state(states, slot);
        for (int64_t run = 1; run < plan.splits; ++run)
          state.merge(plan.state(states + run * task_floats, slot), block.rows());
        finisher.run(unit, block, state);
      }
    }
  });
}

}  // namespace

void attention(const AttentionArgs& args, Threads& threads) {
  const auto filled = [](const Tensor& output) { return output.present() && output.size() > 0; };
  if (!filled(args.output) && !filled(args.row_max) && !filled(args.row_sum) && !filled(args.unrounded)) return;
  if (suits_strips(args)) {
    attend_by_strips(args, threads);
    return;
  }
  const Visibility visibility(args.in, threads);
  const BlockPlan plan(args, visibility, threads.limit());
  const int64_t task_floats = plan.blocks_per_task * plan.state_floats;
  const bool split = plan.splits > 1;
  const Buffer<float> partial(split ? plan.groups() * plan.splits : 0, task_floats);

  threads.run(plan.groups() * plan.splits, 2 * product_cycles(args.in), [&](Tasks& tasks) {
    Accumulator accumulator(args, visibility, plan, tasks);
    const Buffer<float> own(split ? 0 : task_floats);
    for (int64_t task = 0; tasks.take(task);)
      accumulator.run(plan.task(task), split ? &partial[task * task_floats] : own.get());
  });
  if (split) merge_splits(args, plan, partial.get(), threads);
}

}  // namespace ortops::ORTOPS_ISA
ORTOPS_END_KERNELS
