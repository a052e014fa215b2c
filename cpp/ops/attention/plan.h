// How the blocks of the forward pass are dealt out to threads. Only `splits` bears on the result, and it follows from
// the shapes.
//
// A task takes a few blocks of queries through the tiles of one key head, so that each tile is transposed once for all
// of them.
//
// A few queries against a long cache make too few blocks for the threads. Then the heads that share a key head form
// one block, the keys are split into runs by their number alone, and the runs' states are merged in order.
#pragma once

#include <utility>

#include "ops/attention/running_softmax.h"

ORTOPS_BEGIN_KERNELS
namespace ortops::ORTOPS_ISA {

inline constexpr int64_t kMostBlocksPerTask = 8;

// A group of blocks against a run of tiles.
struct BlockTask {
  Unit unit;
  Range blocks;
  Range tiles;
};

class BlockPlan {
 public:
  BlockPlan(const AttentionArgs& args, const Visibility& visibility, int64_t threads)
      : query_stride(round_up(args.in.width(), kLanes)),
        value_stride(round_up(args.in.value_width(), kLanes)),
        in_(args.in),
        visibility_(visibility) {
    constexpr int64_t kEnoughBlocks = 64;
    constexpr int64_t kTilesPerSplit = 8;  // at least
    constexpr int64_t kTasksPerThread = 8;
    int64_t blocks = 0;
    int64_t tiles = 0;
    for (int64_t s = 0; s < in_.sequences(); ++s) {
      const Unit unit(in_, s, 0);
      blocks += unit.blocks() * in_.key_heads();
      tiles = std::max(tiles, unit.tiles());
      padded_rows = std::max(padded_rows, round_up(unit.most_rows(), kLanes));
    }
    // A lower precision magnifies last bits, so there the batch must not decide.
    const int64_t deciding = args.precision == Precision::kFloat32 ? blocks : ceil_div(blocks, in_.sequences());
    splits = std::max<int64_t>(1, std::min(ceil_div(kEnoughBlocks, deciding), tiles / kTilesPerSplit));
    state_floats = State::floats(padded_rows, value_stride);
    const int64_t fitting = std::min(kMostBlocksPerTask, kTaskFloats / (state_floats + padded_rows * query_stride));
    blocks_per_task = std::max<int64_t>(1, std::min(fitting, blocks * splits / (threads * kTasksPerThread)));
    first_group_.push_back(0);
    for (int64_t s = 0; s < in_.sequences(); ++s) {
      first_group_.push_back(first_group_.back() +
                             ceil_div(Unit(in_, s, 0).blocks(), blocks_per_task) * in_.key_heads());
    }
  }

  [[nodiscard]] int64_t groups() const { return first_group_.back(); }

  // A group is the blocks that one task takes. A unit's last blocks come first: under a causal rule they cost most.
  [[nodiscard]] std::pair<Unit, Range> group(int64_t index) const {
    const int64_t sequence = std::ranges::upper_bound(first_group_, index) - first_group_.begin() - 1;
    const int64_t per_unit = (first_group_[sequence + 1] - first_group_[sequence]) / in_.key_heads();
    index -= first_group_[sequence];
    const Unit unit(in_, sequence, index / per_unit);
    const int64_t place = per_unit - 1 - index % per_unit;
    return {unit, {unit.blocks() * place / per_unit, unit.blocks() * (place + 1) / per_unit}};
  }

  [[nodiscard]] BlockTask task(int64_t index) const {
    const auto [unit, blocks] = group(index / splits);
    const Range tiles = visibility_.tiles(unit, blocks);
    if (splits == 1) return {unit, blocks, tiles};
    const int64_t split = index % splits;
    return {unit, blocks, tiles.within({unit.tiles() * split / splits, unit.tiles() * (split + 1) / splits})};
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

 private:
  const AttentionInputs& in_;
  const Visibility& visibility_;
  Dims first_group_;  // of each sequence
};

}  // namespace ortops::ORTOPS_ISA
ORTOPS_END_KERNELS
