// output = dropout(softmax(scores)) V, one tile of scores at a time (Dao et al., FlashAttention, 2022).
//
// A task takes a few blocks of queries through the tiles of one key head, so that each tile is transposed once for all
// of them. For each row it keeps a reference r, and
//   sum = Σ exp(s - r),  output = Σ exp(s - r) v.
// r need not be the maximum, only close to it. So it moves, and the row is rescaled, only when a score exceeds it by
// kHeadroom: after a row's first tile that is rare, and the usual tile needs no reduction across lanes.
//
// A few queries against a long cache make too few blocks for the threads. Then the heads that share a key head form
// one block, the keys are split into runs by their number alone, and the runs' states are merged in order.
//
// Memory: Q and the output move once, K and V once per task. Scratch: under 1 MiB a thread for widths up to 1024.
// A row with nothing visible gives zeros, or the mean of the values. A NaN score makes its row NaN.
#include <utility>

#include "ops/attention/scorer.h"
#include "simd/blocks.h"
#include "simd/math.h"
#include "simd/matmul.h"

ORTOPS_BEGIN_KERNELS
namespace ortops::ORTOPS_ISA {
namespace {

constexpr float kHeadroom = 4;
constexpr int64_t kEnoughBlocks = 64;
constexpr int64_t kTilesPerSplit = 8;  // at least
// What a task's queries and states may take of the second cache level, in floats.
constexpr int64_t kTaskFloats = int64_t{96} << 10;
constexpr int64_t kMostBlocksPerTask = 8;

// The running softmax of one block, laid out in a caller's floats. `peaks` and `sums` hold a vector per row.
struct State {
  State(float* memory, int64_t padded_rows, int64_t value_stride)
      : references(memory),
        peaks(references + padded_rows),
        sums(peaks + padded_rows * kLanes),
        output(sums + padded_rows * kLanes),
        stride(value_stride) {}

  static int64_t floats(int64_t padded_rows, int64_t value_stride) {
    return padded_rows * (1 + 2 * kLanes + value_stride);
  }

  void reset(int64_t rows) const {
    std::fill(references, sums, -kInfinity);
    std::fill(sums, output + rows * stride, 0.0F);
  }

  HWY_INLINE void raise_reference(int64_t row, float reference) const {
    if (references[row] != -kInfinity) {
      const Vec factor = exp_shifted(splat(references[row] - reference));
      store(load(sums + row * kLanes) * factor, sums + row * kLanes);
      for (int64_t i = row * stride; i < (row + 1) * stride; i += kLanes) store(load(output + i) * factor, output + i);
    }
    references[row] = reference;
  }

  void merge(const State& other, int64_t rows) const {
    for (int64_t row = 0; row < rows; ++row) {
      if (other.references[row] > references[row]) raise_reference(row, other.references[row]);
      const Vec factor = exp_shifted(splat(other.references[row] - shift_for(references[row])));
      const int64_t at = row * kLanes;
      store(hn::Max(load(peaks + at), load(other.peaks + at)), peaks + at);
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

// Turns scores into weights, in place. The sum is taken before dropout.
template <bool kDropout>
HWY_INLINE void exponentiate(const State state, int64_t rows, Range span, const uint64_t* kept, float* scores) {
  for (int64_t r = 0; r < rows; ++r, scores += kTile) {
    Vec peak = load(scores + span.begin);
    HWY_UNROLL(16)
    for (int64_t c = span.begin + kLanes; c < span.end; c += kLanes) peak = hn::Max(peak, load(scores + c));
    store(hn::Max(peak, load(state.peaks + r * kLanes)), state.peaks + r * kLanes);
    if (!hn::AllFalse(kF, peak > splat(state.references[r] + kHeadroom)))
      state.raise_reference(r, hn::ReduceMax(kF, peak));
  }
  scores -= rows * kTile;
  for (int64_t r = 0; r < rows; ++r, scores += kTile) {
    const Vec shift = splat(shift_for(state.references[r]));
    Vec sum = zeros();
    HWY_UNROLL(16)
    for (int64_t c = span.begin; c < span.end; c += kLanes) {
      const Vec weight = exp_shifted(load(scores + c) - shift);
      sum = c == span.begin ? weight : sum + weight;
      store(kDropout ? hn::IfThenElseZero(mask_from_bits(kept[r] >> c), weight) : weight, scores + c);
    }
    store(sum + load(state.sums + r * kLanes), state.sums + r * kLanes);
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
  std::vector<int64_t> first_group;  // of each sequence
};

// Takes a group of blocks through a run of tiles.
class Accumulator {
 public:
  Accumulator(const AttentionInputs& in, const Visibility& visibility, const Plan& plan)
      : in_(in),
        visibility_(visibility),
        plan_(plan),
        scorer_(in, visibility),
        queries_(plan.blocks_per_task * plan.padded_rows, plan.query_stride),
        values_(kTile, plan.value_stride),
        scores_(plan.padded_rows, kTile) {}

  void run(const Unit& unit, Range group, int64_t split, float* states) {
    for (int64_t slot = 0; slot < group.size(); ++slot) {
      blocks_[slot] = unit.block(group.begin + slot);
      read_query_rows(unit, blocks_[slot], in_.query, queries(slot), in_.scale);
      plan_.state(states, slot).reset(blocks_[slot].rows());
    }
    Range tiles = visibility_.tiles(unit, blocks_[0], blocks_[group.size() - 1]);
    tiles.begin = std::max(tiles.begin, unit.tiles() * split / plan_.splits);
    tiles.end = std::min(tiles.end, unit.tiles() * (split + 1) / plan_.splits);
    // Faint tiles come last, when the other tiles have shown whether they matter.
    for (int64_t tile = tiles.begin; tile < tiles.end; ++tile) visit(unit, group.size(), tile, false, states);
    if (!visibility_.has_faint_tiles()) return;
    for (int64_t tile = tiles.begin; tile < tiles.end; ++tile) visit(unit, group.size(), tile, true, states);
  }

 private:
  [[nodiscard]] float* queries(int64_t slot) const { return &queries_[slot * plan_.padded_rows * plan_.query_stride]; }

  void visit(const Unit& unit, int64_t slots, int64_t tile, bool faint, float* states) {
    bool has_keys = false;
    Rows values{nullptr, 0};
    for (int64_t slot = 0; slot < slots; ++slot) {
      const Block& block = blocks_[slot];
      const TileView view = visibility_.view(unit, block, tile);
      if (view.keys.empty() || view.faint() != faint) continue;
      if (!std::exchange(has_keys, true)) scorer_.load_keys(unit, tile);
      const State state = plan_.state(states, slot);
      if (scorer_.is_negligible(block, view, queries(slot), state.references)) continue;
      scorer_.score(unit, block, view, queries(slot), scores_.get());
      if (in_.dropout.active()) {
        weigh<true>(state, block.rows(), view.span, scorer_.dropout_words(unit, block, tile));
      } else {
        weigh<false>(state, block.rows(), view.span, nullptr);
      }
      if (values.data == nullptr) values = read_key_rows(unit, tile, in_.value, block.rows() > 8, values_.get());
      multiply({.a = scores_.get() + view.keys.begin,
                .a_row_stride = kTile,
                .a_depth_stride = 1,
                .b = values.data + view.keys.begin * values.stride,
                .b_stride = values.stride,
                .c = state.output,
                .c_stride = state.stride,
                .rows = block.rows(),
                .columns = state.stride,
                .depth = view.keys.size(),
                .accumulate = true});
    }
  }

  template <bool kDropout>
  HWY_NOINLINE void weigh(const State& state, int64_t rows, Range span, const uint64_t* kept) {
    if (span.size() == kTile) {
      exponentiate<kDropout>(state, rows, {0, kTile}, kept, scores_.get());
    } else {
      exponentiate<kDropout>(state, rows, span, kept, scores_.get());
    }
  }

  const AttentionInputs& in_;
  const Visibility& visibility_;
  const Plan& plan_;
  Scorer scorer_;
  Buffer<float> queries_;
  Buffer<float> values_;
  Buffer<float> scores_;
  Block blocks_[kMostBlocksPerTask] = {};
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
    std::fill_n(sinks, kTile, -kInfinity);
    for (int64_t head = 0; head < block.heads && in_.sinks.present(); ++head) {
      const float sink = read_one(in_.sinks, in_.sinks.offset_of(block.first_head + head));
      std::fill_n(sinks + head * block.queries, block.queries, sink);
    }
    for (int64_t r = 0; r < block.rows(); r += kLanes) {
      const Vec base = shift_for(hn::Max(load(state.references + r), load(sinks + r)));
      const Vec share = exp_shifted(load(state.references + r) - base);
      const Vec total = hn::MulAdd(sum_each(state.sums + r * kLanes), share, exp_shifted(load(sinks + r) - base));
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
    for (int64_t r = 0; r < block.rows(); ++r)
      maxima[r] = std::max(sinks[r], hn::ReduceMax(kF, load(state.peaks + r * kLanes)));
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
    Accumulator accumulator(in, visibility, plan);
    Finisher finisher(args);
    const Buffer<float> own(split ? 0 : task_floats);
    for (int64_t task = 0; tasks.take(task);) {
      const auto [unit, group] = plan.group(in, task / plan.splits);
      accumulator.run(unit, group, task % plan.splits, split ? &partial[task * task_floats] : own.get());
      for (int64_t slot = 0; slot < group.size() && !split; ++slot) {
        finisher.run(unit, unit.block(group.begin + slot), plan.state(own.get(), slot));
      }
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
