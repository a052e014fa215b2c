// output = dropout(softmax(scores)) V, one tile of scores at a time (Dao et al., FlashAttention, 2022).
//
// A task takes a few blocks of queries through the tiles of one key head, so that each tile is transposed once for all
// of them. For each row it keeps a reference r, and
//   sum = Σ exp(s - r),  output = Σ exp(s - r) v.
// r need not be the maximum, only close to it. So it moves, and the row is rescaled, only when a score exceeds it by
// kHeadroom, which is rare after its first tile.
//
// A few queries against a long cache make too few blocks for the threads. Then the heads that share a key head form
// one block, the keys are split into runs by their number alone, and the runs' states are merged in order.
//
// Memory: Q and the output move once, K and V once per task. Scratch: under 1 MiB a thread for widths up to 1024.
// A row with nothing visible gives zeros, or the mean of the values. A NaN score makes its row NaN.
#include <bit>
#include <utility>

#include "ops/attention/scorer.h"
#include "simd/blocks.h"
#include "simd/math.h"
#include "simd/matmul.h"
#include "simd/rows.h"

ORTOPS_BEGIN_KERNELS
namespace ortops::ORTOPS_ISA {
namespace {

constexpr float kHeadroom = 4;
constexpr int64_t kEnoughBlocks = 64;
constexpr int64_t kTilesPerSplit = 8;  // at least
// What a task's queries and states may take of the second cache level, in floats.
constexpr int64_t kTaskFloats = int64_t{96} << 10;
constexpr int64_t kMostBlocksPerTask = 8;
// A tile that no more rows than these read is fetched more slowly than it is multiplied, and is not worth copying.
constexpr int64_t kMostStreamingRows = 32;

// The running softmax of one block, laid out in a caller's floats. `sums` holds a vector per row.
struct State {
  State(float* memory, int64_t padded_rows, int64_t value_stride)
      : references(memory),
        peaks(references + padded_rows),
        sums(peaks + padded_rows),
        output(sums + padded_rows * kLanes),
        stride(value_stride) {}

  static int64_t floats(int64_t padded_rows, int64_t value_stride) { return padded_rows * (2 + kLanes + value_stride); }

  // All but the output, which the first tile overwrites.
  void reset() const {
    for (float* at = references; at < sums; at += kLanes) store(splat(-kInfinity), at);
    std::fill(sums, output, 0.0F);
  }

  // Restates a row's sums against a higher reference.
  HWY_INLINE void rescale(int64_t row, float reference) const {
    const Vec factor = exp_shifted(splat(references[row] - reference));
    store(load(sums + row * kLanes) * factor, sums + row * kLanes);
    for (int64_t i = row * stride; i < (row + 1) * stride; i += kLanes) store(load(output + i) * factor, output + i);
    references[row] = reference;
  }

  void merge(const State& other, int64_t rows) const {
    for (int64_t row = 0; row < rows; ++row) {
      if (other.references[row] > references[row]) rescale(row, other.references[row]);
      const Vec factor = exp_shifted(splat(other.references[row] - shift_for(references[row])));
      const int64_t at = row * kLanes;
      peaks[row] = std::max(peaks[row], other.peaks[row]);
      store(hn::MulAdd(load(other.sums + at), factor, load(sums + at)), sums + at);
      for (int64_t i = row * stride; i < (row + 1) * stride; i += kLanes) {
        store(hn::MulAdd(load(other.output + i), factor, load(output + i)), output + i);
      }
    }
  }

  float* references;
  float* peaks;
  float* sums;
  float* output;
  int64_t stride;
};

// Takes in the maxima of a tile's rows, and gives what to subtract from each.
HWY_INLINE void follow_maxima(const State& state, int64_t rows, Range span, const float* scores, float* shifts) {
  for (int64_t first = 0; first < rows; first += kLanes) {
    HWY_ALIGN float partial[kLanes * kLanes];
    const int64_t count = std::min(kLanes, rows - first);
    for (int64_t r = 0; r < count; ++r) {
      const float* row = scores + (first + r) * kTile;
      Vec peak = load(row + span.begin);
      HWY_UNROLL(16)
      for (int64_t c = span.begin + kLanes; c < span.end; c += kLanes) peak = hn::Max(peak, load(row + c));
      store(peak, partial + r * kLanes);
    }
    for (int64_t r = count; r < kLanes; ++r) store(splat(-kInfinity), partial + r * kLanes);
    const Vec peaks = reduce_each<Larger>(partial);
    const Vec references = load(state.references + first);
    const Mask raised = peaks > references + splat(kHeadroom);
    const Vec next = hn::IfThenElse(raised, peaks, references);
    store(hn::Max(peaks, load(state.peaks + first)), state.peaks + first);
    store(shift_for(next), shifts + first);
    for (uint64_t stale = hn::BitsFromMask(kF, hn::And(raised, references > splat(-kInfinity))); stale != 0;
         stale &= stale - 1) {
      const int64_t row = first + std::countr_zero(stale);
      state.rescale(row, shifts[row]);
    }
    store(next, state.references + first);
  }
}

// Turns scores into weights in place, kAtOnce vectors at a time. The sum is taken before dropout.
template <bool kDropout, int kAtOnce>
HWY_INLINE void exponentiate(const State state, int64_t rows, Range span, const uint64_t* kept, float* scores) {
  HWY_ALIGN float shifts[kTile];
  follow_maxima(state, rows, span, scores, shifts);
  for (int64_t r = 0; r < rows; ++r, scores += kTile) {
    const Vec shift = splat(shifts[r]);
    Vec sum = load(state.sums + r * kLanes);
    for (int64_t c = span.begin; c < span.end; c += kAtOnce * kLanes) {
      Vec weights[kAtOnce];
      HWY_UNROLL(4)
      for (int i = 0; i < kAtOnce; ++i) weights[i] = load(scores + c + i * kLanes) - shift;
      exp_shifted(weights);
      Vec part = weights[0];
      HWY_UNROLL(4)
      for (int i = 0; i < kAtOnce; ++i) {
        const int64_t at = c + i * kLanes;
        if (i > 0) part = part + weights[i];
        store(kDropout ? hn::IfThenElseZero(mask_from_bits(kept[r] >> at), weights[i]) : weights[i], scores + at);
      }
      sum = sum + part;
    }
    store(sum, state.sums + r * kLanes);
  }
}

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

// Takes a group of blocks through a run of tiles.
class Accumulator {
 public:
  Accumulator(const AttentionArgs& args, const Visibility& visibility, const Plan& plan)
      : in_(args.in),
        output_(args.output),
        visibility_(visibility),
        plan_(plan),
        scorer_(args.in, visibility),
        queries_(plan.blocks_per_task * plan.padded_rows, plan.query_stride),
        values_(kTile, plan.value_stride),
        scores_(plan.padded_rows, kTile) {}

  // Calls `finish(block, state)` for each block.
  template <class Finish>
  void run(const Unit& unit, Range group, int64_t split, float* states, const Finish& finish) {
    slots_ = group.size();
    for (int64_t slot = 0; slot < slots_; ++slot) {
      blocks_[slot] = unit.block(group.begin + slot);
      started_[slot] = false;
    }
    tiles_ = visibility_.tiles(unit, blocks_[0], blocks_[slots_ - 1]);
    tiles_.begin = std::max(tiles_.begin, unit.tiles() * split / plan_.splits);
    tiles_.end = std::min(tiles_.end, unit.tiles() * (split + 1) / plan_.splits);
    // Faint tiles come last, when the other tiles have shown whether they matter.
    for (int64_t tile = tiles_.begin; tile < tiles_.end; ++tile) visit(unit, tile, false, states);
    for (int64_t tile = tiles_.begin; tile < tiles_.end && visibility_.has_faint_tiles(); ++tile)
      visit(unit, tile, true, states);
    for (int64_t slot = 0; slot < slots_; ++slot) {
      const State state = plan_.state(states, slot);
      if (!started_[slot]) {
        state.reset();
        std::fill_n(state.output, blocks_[slot].rows() * state.stride, 0.0F);
      }
      finish(blocks_[slot], state);
    }
  }

 private:
  [[nodiscard]] float* queries(int64_t slot) const { return &queries_[slot * plan_.padded_rows * plan_.query_stride]; }

  // Before a block's turn in a tile, `turns` turns before the next tile: asks for its share of that tile, for the next
  // block's queries if they are new, and for its own output if it is nearly done.
  void look_ahead(const Unit& unit, int64_t tile, int64_t slot, int64_t turn, int64_t turns) {
    const Block& block = blocks_[slot];
    Lookahead& lookahead = scorer_.lookahead();
    const bool streams = tile + 1 < tiles_.end && turns * block.rows() <= kMostStreamingRows;
    const int64_t scoring = unit.most_rows() <= kMostDotRows
                                ? kTile / kDotsPerStep
                                : lookahead_steps(block.rows(), kTile, in_.width(), streams);
    lookahead.restart(scoring + lookahead_steps(block.rows(), plan_.value_stride, kTile, streams), streams);
    if (tile + 1 < tiles_.end) {
      const Range share{unit.keys_in(tile + 1) * turn / turns, unit.keys_in(tile + 1) * (turn + 1) / turns};
      lookahead.add(unit.key_rows(in_.key, tile + 1).at(share.begin), share.size(), in_.width());
      lookahead.add(unit.key_rows(in_.value, tile + 1).at(share.begin), share.size(), in_.value_width());
    } else if (output_.present()) {
      lookahead.add(unit.query_rows(output_, block, 0), block.queries, in_.value_width());
    }
    if (slot + 1 < slots_ && !started_[slot + 1]) {
      lookahead.add(unit.query_rows(in_.query, blocks_[slot + 1], 0), blocks_[slot + 1].queries, in_.width());
    }
  }

  void visit(const Unit& unit, int64_t tile, bool faint, float* states) {
    int64_t turns = 0;
    for (int64_t slot = 0; slot < slots_; ++slot) {
      const TileView view = visibility_.view(unit, blocks_[slot], tile);
      if (!view.keys.empty() && view.faint() == faint) turns_[turns++] = {slot, view};
    }
    if (turns > 0) scorer_.load_keys(unit, tile);
    Rows values{nullptr, 0};
    for (int64_t turn = 0; turn < turns; ++turn) {
      const auto& [slot, view] = turns_[turn];
      const Block& block = blocks_[slot];
      const State state = plan_.state(states, slot);
      const bool started = std::exchange(started_[slot], true);
      if (!started) {
        read_query_rows(unit, block, in_.query, queries(slot), in_.scale);
        state.reset();
      }
      look_ahead(unit, tile, slot, turn, turns);
      if (started && scorer_.is_negligible(block, view, queries(slot), state.references)) continue;
      scorer_.score(unit, block, view, queries(slot), scores_.get());
      if (in_.dropout.active()) {
        weigh<true>(state, block.rows(), view.span, scorer_.dropout_words(unit, block, tile));
      } else {
        weigh<false>(state, block.rows(), view.span, nullptr);
      }
      if (values.data == nullptr)
        values = read_key_rows(unit, tile, in_.value, turns * block.rows() > kMostStreamingRows, values_.get());
      Product weighted = weighted_key_rows(scores_.get(), block.rows(), view.keys, values, state.output, state.stride);
      weighted.accumulate = started;
      weighted.lookahead = &scorer_.lookahead();
      multiply(weighted);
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
  Scorer scorer_;
  Buffer<float> queries_;
  Buffer<float> values_;
  Buffer<float> scores_;
  int64_t slots_ = 0;
  Range tiles_ = {};
  Block blocks_[kMostBlocksPerTask] = {};
  bool started_[kMostBlocksPerTask] = {};
  std::pair<int64_t, TileView> turns_[kMostBlocksPerTask] = {};
};

// Divides by the sum, sink included, and writes a block's outputs.
class Finisher {
 public:
  explicit Finisher(const AttentionArgs& args) : args_(args), in_(args.in) {}

  void run(const Unit& unit, const Block& block, const State& state) {
    HWY_ALIGN float sinks[kTile];
    HWY_ALIGN float bases[kTile];
    HWY_ALIGN float totals[kTile];
    HWY_ALIGN float factors[kTile];
    for (int64_t r = 0; r < block.rows(); r += kLanes) store(splat(-kInfinity), sinks + r);
    for (int64_t head = 0; head < block.heads && in_.sinks.present(); ++head) {
      const float sink = read_one(in_.sinks, in_.sinks.offset_of(block.first_head + head));
      std::fill_n(sinks + head * block.queries, block.queries, sink);
    }
    for (int64_t r = 0; r < block.rows(); r += kLanes) {
      const Vec base = shift_for(hn::Max(load(state.references + r), load(sinks + r)));
      Vec share = splat(1);
      Vec total = reduce_each<Plus>(state.sums + r * kLanes);
      if (in_.sinks.present()) {
        share = exp_shifted(load(state.references + r) - base);
        total = hn::MulAdd(total, share, exp_shifted(load(sinks + r) - base));
      }
      store(base, bases + r);
      store(total, totals + r);
      store(hn::IfThenZeroElse(total == zeros(), share * splat(in_.dropout.scale) / total), factors + r);
    }
    for (int64_t r = 0; r < block.rows(); ++r) {
      float* row = state.output + r * state.stride;
      if (totals[r] == 0 && args_.mean_of_hidden_rows) {
        std::copy_n(mean_of_values(unit), state.stride, row);
      } else if (factors[r] == 0) {
        std::fill_n(row, state.stride, 0.0F);  // even if a hidden value is NaN
      } else {
        for (int64_t c = 0; c < state.stride; c += kLanes) store(load(row + c) * splat(factors[r]), row + c);
      }
    }
    write_query_rows(unit, block, state.output, args_.output);
    write_query_rows(unit, block, state.output, args_.unrounded);
    if (!args_.row_max.present() && !args_.row_sum.present()) return;

    float* maxima = sinks;
    for (int64_t r = 0; r < block.rows(); ++r) maxima[r] = std::max(sinks[r], state.peaks[r]);
    for (int64_t r = 0; r < block.rows(); r += kLanes) {
      store(load(totals + r) * exp_shifted(load(bases + r) - shift_for(load(maxima + r))), totals + r);
    }
    write_statistic(unit, block, maxima, args_.row_max);
    write_statistic(unit, block, totals, args_.row_sum);
  }

 private:
  static void write_statistic(const Unit& unit, const Block& block, const float* from, const Tensor& to) {
    for (int64_t head = 0; head < block.heads && to.present(); ++head) {
      std::copy_n(from + head * block.queries, block.queries, unit.query_rows(to, block, head).as<float>());
    }
  }

  // Kept from one block to the next, since padding hides many rows of one unit.
  const float* mean_of_values(const Unit& unit) {
    const int64_t stride = round_up(in_.value_width(), kLanes);
    const int64_t owner = unit.sequence.batch * in_.key_heads() + unit.key_head;
    if (mean_owner_ < 0) mean_ = Buffer<float>(1 + kTile, stride);
    if (std::exchange(mean_owner_, owner) == owner) return mean_.get();
    std::fill_n(mean_.get(), stride, 0.0F);
    const float weight = 1 / static_cast<float>(unit.sequence.keys);
    for (int64_t tile = 0; tile < unit.tiles(); ++tile) {
      const Rows values = read_key_rows(unit, tile, in_.value, false, mean_.get() + stride);
      multiply({&weight, 0, 0, values.data, values.stride, mean_.get(), stride, 1, stride, unit.keys_in(tile), true});
    }
    return mean_.get();
  }

  const AttentionArgs& args_;
  const AttentionInputs& in_;
  Buffer<float> mean_;
  int64_t mean_owner_ = -1;
};

}  // namespace

void attention(const AttentionArgs& args, Threads& threads) {
  const AttentionInputs& in = args.in;
  const auto filled = [](const Tensor& output) { return output.present() && output.size() > 0; };
  if (!filled(args.output) && !filled(args.row_max) && !filled(args.row_sum) && !filled(args.unrounded)) return;
  const Visibility visibility(in, threads);
  const Plan plan(in, threads.limit());
  const int64_t task_floats = plan.blocks_per_task * plan.state_floats;
  const bool split = plan.splits > 1;
  const Buffer<float> partial(split ? plan.groups() * plan.splits : 0, task_floats);

  threads.run(plan.groups() * plan.splits, 2 * product_cycles(in), [&](Tasks& tasks) {
    Accumulator accumulator(args, visibility, plan);
    Finisher finisher(args);
    const Buffer<float> own(split ? 0 : task_floats);
    for (int64_t task = 0; tasks.take(task);) {
      const std::pair<Unit, Range> group = plan.group(in, task / plan.splits);
      float* states = split ? &partial[task * task_floats] : own.get();
      accumulator.run(group.first, group.second, task % plan.splits, states,
                      [&](const Block& block, const State& state) {
                        if (!split) finisher.run(group.first, block, state);
                      });
    }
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
