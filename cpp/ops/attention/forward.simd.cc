// output = dropout(softmax(scores)) V, one tile of scores at a time (Dao et al., FlashAttention, 2022).
//
// A task takes a few blocks of queries through the tiles of one key head, so that each tile is transposed once for all
// of them.
//
// A few queries against a long cache make too few blocks for the threads. Then the heads that share a key head form
// one block, the keys are split into runs by their number alone, and the runs' states are merged in order.
//
// Memory: Q and the output move once, K and V once per task. Scratch: under 1 MiB a thread for widths up to 1024.
// A row with nothing visible gives zeros, or the mean of the values. A NaN score makes its row NaN.
#include <optional>
#include <utility>

#include "ops/attention/finisher.h"
#include "ops/attention/running_softmax.h"
#include "ops/attention/scorer.h"
#include "ops/attention/strips/forward.h"
#include "simd/matmul.h"

ORTOPS_BEGIN_KERNELS
namespace ortops::ORTOPS_ISA {
namespace {

constexpr int64_t kEnoughBlocks = 64;
constexpr int64_t kTilesPerSplit = 8;  // at least
constexpr int64_t kMostBlocksPerTask = 8;
// A tile that no more rows than these read is fetched more slowly than it is multiplied, and is not worth copying.
constexpr int64_t kMostStreamingRows = 32;
// Nor are queries that meet no more tiles than these.
constexpr int64_t kMostTilesInPlace = 4;

// How the blocks are dealt out. Only `splits` bears on the result, and it follows from the shapes.
struct Plan {
  Plan(const AttentionInputs& in, int64_t threads)
      : query_stride(round_up(in.width(), kLanes)), value_stride(round_up(in.value_width(), kLanes)) {
    int64_t blocks = 0;
    int64_t tiles = 0;
    for (int64_t s = 0; s < in.sequences(); ++s) {
      const Unit unit(in, s, 0);
      blocks += unit.blocks() * in.key_heads();
      tiles = std::max(tiles, unit.tiles());
      padded_rows = std::max(padded_rows, round_up(unit.most_rows(), kLanes));
    }
    splits = std::max<int64_t>(1, std::min(ceil_div(kEnoughBlocks, blocks), tiles / kTilesPerSplit));
    state_floats = State::floats(padded_rows, value_stride);
    const int64_t fitting = std::min(kMostBlocksPerTask, kTaskFloats / (state_floats + padded_rows * query_stride));
    constexpr int64_t kTasksPerThread = 8;
    blocks_per_task = std::max<int64_t>(1, std::min(fitting, blocks * splits / (threads * kTasksPerThread)));
    first_group.push_back(0);
    for (int64_t s = 0; s < in.sequences(); ++s) {
      first_group.push_back(first_group.back() + ceil_div(Unit(in, s, 0).blocks(), blocks_per_task) * in.key_heads());
    }
  }

  [[nodiscard]] int64_t groups() const { return first_group.back(); }

  // A group is the blocks that one task takes. A unit's last blocks come first: under a causal rule they cost most.
  [[nodiscard]] std::pair<Unit, Range> group(const AttentionInputs& in, int64_t index) const {
    const int64_t sequence = std::ranges::upper_bound(first_group, index) - first_group.begin() - 1;
    const int64_t per_unit = (first_group[sequence + 1] - first_group[sequence]) / in.key_heads();
    index -= first_group[sequence];
    const Unit unit(in, sequence, index / per_unit);
    const int64_t place = per_unit - 1 - index % per_unit;
    return {unit, {unit.blocks() * place / per_unit, unit.blocks() * (place + 1) / per_unit}};
  }

  [[nodiscard]] State state(float* states, int64_t slot) const {
    return {states + slot * state_floats, padded_rows, value_stride};
  }

  int64_t query_stride;
  int64_t value_stride;
  int64_t padded_rows = 0;
  int64_t state_floats;
  int64_t splits;
  int64_t blocks_per_task;
  Dims first_group;  // of each sequence
};

// A group of blocks against a run of tiles.
struct Task {
  Unit unit;
  Range blocks;
  Range tiles;
};

class Accumulator {
 public:
  Accumulator(const AttentionArgs& args, const Visibility& visibility, const Plan& plan, Tasks& tasks)
      : in_(args.in),
        output_(args.output),
        visibility_(visibility),
        plan_(plan),
        tasks_(tasks),
        scorer_(args.in, visibility),
        finisher_(args),
        query_copies_(plan.blocks_per_task * plan.padded_rows, plan.query_stride),
        values_(kTile, plan.value_stride),
        scores_(plan.padded_rows, kTile) {}

  // Finishes each block, unless the keys are split.
  void run(int64_t index, float* states) {
    const auto [unit, blocks, tiles] = describe(index);
    slots_ = blocks.size();
    tiles_ = tiles;
    for (int64_t slot = 0; slot < slots_; ++slot) {
      blocks_[slot] = unit.block(blocks.begin + slot);
      started_[slot] = false;
    }
    // Faint tiles come last, when the other tiles have shown whether they matter.
    for (int64_t tile = tiles_.begin; tile < tiles_.end; ++tile) visit(unit, tile, false, states);
    for (int64_t tile = tiles_.begin; tile < tiles_.end && visibility_.has_faint_tiles(); ++tile)
      visit(unit, tile, true, states);
    for (int64_t slot = 0; slot < slots_; ++slot) {
      const State state = plan_.state(states, slot);
      if (!started_[slot]) {
        state.reset(blocks_[slot].rows());
        std::fill_n(state.output, blocks_[slot].rows() * state.stride, 0.0F);
      }
      if (plan_.splits == 1 && !(started_[slot] && finishes_at_once())) finisher_.run(unit, blocks_[slot], state);
    }
  }

 private:
  [[nodiscard]] bool finishes_at_once() const { return plan_.splits == 1 && tiles_.size() == 1; }

  [[nodiscard]] Task describe(int64_t index) const {
    const auto [unit, blocks] = plan_.group(in_, index / plan_.splits);
    const Range tiles = visibility_.tiles(unit, blocks);
    if (plan_.splits == 1) return {unit, blocks, tiles};
    const int64_t split = index % plan_.splits;
    return {unit, blocks,
            tiles.within({unit.tiles() * split / plan_.splits, unit.tiles() * (split + 1) / plan_.splits})};
  }

  // The rest of this task after `tile`, or else the thread's next task.
  [[nodiscard]] std::optional<Task> work_after(const Unit& unit, int64_t tile) const {
    if (tile + 1 < tiles_.end) return Task{unit, {0, 0}, {tile + 1, tiles_.end}};
    int64_t index = 0;
    if (!tasks_.peek(index)) return std::nullopt;
    const Task task = describe(index);
    return task.tiles.empty() ? std::nullopt : std::optional(task);
  }

  // Before one of a tile's turns: asks for its share of the next tile, for the next block's queries if they are new,
  // and for its own output if it is nearly done.
  void look_ahead(const Unit& unit, int64_t tile, int64_t turn, int64_t turns, bool streams,
                  const std::optional<Task>& next) {
    const int64_t slot = turns_[turn].first;
    const Block& block = blocks_[slot];
    Lookahead& lookahead = scorer_.lookahead();
    const int64_t scoring = scores_by_dots(unit)
                                ? ceil_div(block.rows(), kMostDotRows) * ceil_div(unit.keys_in(tile), kDotsPerStep)
                                : lookahead_steps(block.rows(), unit.keys_in(tile), in_.width(), streams);
    lookahead.restart(scoring + lookahead_steps(block.rows(), plan_.value_stride, unit.keys_in(tile), streams),
                      streams);
    const auto add_queries = [&](const Unit& owner, const Block& rows) {
      lookahead.add(owner.query_rows(in_.query, rows, 0), rows.queries, in_.width());
    };
    if (next) {
      const int64_t keys = next->unit.keys_in(next->tiles.begin);
      const Range share{keys * turn / turns, keys * (turn + 1) / turns};
      for (const Tensor* tensor : {&in_.key, &in_.value})
        lookahead.add(next->unit.key_rows(*tensor, next->tiles.begin).at(share.begin), share.size(), tensor->shape[3]);
      if (!next->blocks.empty() && turn + 1 == turns) add_queries(next->unit, next->unit.block(next->blocks.begin));
    }
    if (slot + 1 < slots_ && !started_[slot + 1]) add_queries(unit, blocks_[slot + 1]);
    if (tile + 1 == tiles_.end && output_.present())
      lookahead.add(unit.query_rows(output_, block, 0), block.queries, in_.value_width());
  }

  void visit(const Unit& unit, int64_t tile, bool faint, float* states) {
    int64_t turns = 0;
    int64_t rows = 0;
    for (int64_t slot = 0; slot < slots_; ++slot) {
      const TileView view = visibility_.view(unit, blocks_[slot], tile);
      if (view.keys.empty() || view.faint() != faint) continue;
      turns_[turns++] = {slot, view};
      rows += blocks_[slot].rows();
    }
    if (turns == 0) return;
    scorer_.load_keys(unit, tile);
    const bool looks_ahead = scorer_.prefetching(unit) == Prefetching::kLookahead;
    const std::optional<Task> next = looks_ahead ? work_after(unit, tile) : std::nullopt;
    const bool reused = rows > kMostStreamingRows;
    Rows values;
    for (int64_t turn = 0; turn < turns; ++turn) {
      const auto& [slot, view] = turns_[turn];
      const Block& block = blocks_[slot];
      const State state = plan_.state(states, slot);
      const bool started = std::exchange(started_[slot], true);
      if (!started) {
        queries_[slot] = read_queries(in_, unit, block, tiles_.size() > kMostTilesInPlace,
                                      &query_copies_[slot * plan_.padded_rows * plan_.query_stride]);
        state.reset(block.rows());
      }
      if (looks_ahead) look_ahead(unit, tile, turn, turns, !reused && tile + 1 < tiles_.end, next);
      if (started && scorer_.is_negligible(block, view, queries_[slot], state.references)) continue;
      scorer_.score(unit, block, view, queries_[slot], scores_.get());
      if (in_.dropout.active()) {
        weigh<true>(state, block.rows(), view.span, scorer_.dropout_words(unit, block, tile));
      } else {
        weigh<false>(state, block.rows(), view.span, nullptr);
      }
      if (values.data == nullptr) values = read_key_rows(unit, tile, in_.value, reused, values_.get());
      Product weighted = weighted_key_rows(scores_.get(), block.rows(), view.keys, values, state.output, state.stride);
      weighted.accumulate = started;
      weighted.reorders_lone_row = true;
      weighted.b_ahead = scorer_.bytes_ahead(unit, values);
      weighted.lookahead = &scorer_.lookahead();
      if (finishes_at_once()) {
        finisher_.run(unit, block, state, &weighted);
      } else {
        multiply(weighted);
      }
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

  const AttentionInputs& in_;
  const Tensor& output_;
  const Visibility& visibility_;
  const Plan& plan_;
  Tasks& tasks_;
  Scorer scorer_;
  Finisher finisher_;
  Buffer<float> query_copies_;
  Buffer<float> values_;
  Buffer<float> scores_;
  int64_t slots_ = 0;
  Range tiles_ = {};
  Block blocks_[kMostBlocksPerTask] = {};
  Rows queries_[kMostBlocksPerTask];
  bool started_[kMostBlocksPerTask] = {};
  std::pair<int64_t, TileView> turns_[kMostBlocksPerTask] = {};
};

}  // namespace

void attention(const AttentionArgs& args, Threads& threads) {
  const AttentionInputs& in = args.in;
  const auto filled = [](const Tensor& output) { return output.present() && output.size() > 0; };
  if (!filled(args.output) && !filled(args.row_max) && !filled(args.row_sum) && !filled(args.unrounded)) return;
  if (suits_strips(in)) {
    attend_by_strips(args, threads);
    return;
  }
  const Visibility visibility(in, threads);
  const Plan plan(in, threads.limit());
  const int64_t task_floats = plan.blocks_per_task * plan.state_floats;
  const bool split = plan.splits > 1;
  const Buffer<float> partial(split ? plan.groups() * plan.splits : 0, task_floats);

  threads.run(plan.groups() * plan.splits, 2 * product_cycles(in), [&](Tasks& tasks) {
    Accumulator accumulator(args, visibility, plan, tasks);
    const Buffer<float> own(split ? 0 : task_floats);
    for (int64_t task = 0; tasks.take(task);) accumulator.run(task, split ? &partial[task * task_floats] : own.get());
  });
  if (!split) return;

  threads.run(plan.groups(), static_cast<double>(plan.groups() * plan.splits * task_floats) / kLanes,
              [&](Tasks& tasks) {
                Finisher finisher(args);
                for (int64_t task = 0; tasks.take(task);) {
                  const auto [unit, group] = plan.group(in, task);
                  float* states = &partial[task * plan.splits * task_floats];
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

}  // namespace ortops::ORTOPS_ISA
ORTOPS_END_KERNELS
