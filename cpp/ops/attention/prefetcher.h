// What the forward pass fetches ahead of its blocks. It is told where the work stands, and never bears on the result.
#pragma once

#include <optional>
#include <span>

#include "ops/attention/plan.h"
#include "ops/attention/scorer.h"

ORTOPS_BEGIN_KERNELS
namespace ortops::ORTOPS_ISA {

// Scratch for one thread.
class Prefetcher {
 public:
  Prefetcher(const AttentionArgs& args, const BlockPlan& plan, Tasks& tasks, Scorer& scorer)
      : in_(args.in), output_(args.output), plan_(plan), tasks_(tasks), scorer_(scorer) {}

  // Both must outlive the task.
  void begin_task(const BlockTask& task, std::span<const Block> blocks) {
    task_ = &task;
    blocks_ = blocks;
    met_ = 0;
    is_active_ = scorer_.prefetching(task.unit) == Prefetching::kLookahead;
  }

  // That many blocks will take a turn with this tile.
  void begin_tile(int64_t tile, int64_t turns, bool reused) {
    if (!is_active_) return;
    tile_ = tile;
    turn_ = 0;
    turns_ = turns;
    streams_ = !reused && !is_last_tile();
    next_ = work_after_tile();
  }

  // Asks for the turn's share of the next tile, for the next block's queries if they are new, and for its own output if
  // it is nearly done.
  void begin_turn(int64_t slot) {
    if (!is_active_) return;
    const Block& block = blocks_[slot];
    scorer_.lookahead().restart(steps_of(block), streams_);
    if (next_) add_share_of(*next_);
    met_ |= 1U << slot;
    if (slot + 1 < std::ssize(blocks_) && (met_ >> (slot + 1) & 1) == 0)
      add_block(task_->unit, blocks_[slot + 1], in_.query);
    if (is_last_tile() && output_.present()) add_block(task_->unit, block, output_);
    ++turn_;
  }

  // The product with a tile's values, which fetches as it goes.
  [[nodiscard]] Product pacing(Product product, Rows values) const {
    product.b_ahead = scorer_.bytes_ahead(task_->unit, values);
    product.lookahead = &scorer_.lookahead();
    return product;
  }

 private:
  [[nodiscard]] bool is_last_tile() const { return tile_ + 1 == task_->tiles.end; }

  // The rest of this task, or else the thread's next one.
  [[nodiscard]] std::optional<BlockTask> work_after_tile() const {
    if (!is_last_tile()) return BlockTask{task_->unit, {0, 0}, {tile_ + 1, task_->tiles.end}};
    int64_t index = 0;
    if (!tasks_.peek(index)) return std::nullopt;
    const BlockTask task = plan_.task(index);
    return task.tiles.empty() ? std::nullopt : std::optional(task);
  }

  // Of both products of a turn.
  [[nodiscard]] int64_t steps_of(const Block& block) const {
    const int64_t keys = task_->unit.keys_in(tile_);
    const int64_t scoring = scores_by_dots(task_->unit)
                                ? ceil_div(block.rows(), kMostDotRows) * ceil_div(keys, kDotsPerStep)
                                : lookahead_steps(block.rows(), keys, in_.width(), streams_);
    return scoring + lookahead_steps(block.rows(), plan_.value_stride, keys, streams_);
  }

  void add_share_of(const BlockTask& next) {
    const int64_t tile = next.tiles.begin;
    const int64_t keys = next.unit.keys_in(tile);
    const Range share{keys * turn_ / turns_, keys * (turn_ + 1) / turns_};
    for (const Tensor* tensor : {&in_.key, &in_.value})
      scorer_.lookahead().add(next.unit.key_rows(*tensor, tile).at(share.begin), share.size(), tensor->shape[3]);
    if (!next.blocks.empty() && turn_ + 1 == turns_)
      add_block(next.unit, next.unit.block(next.blocks.begin), in_.query);
  }

  void add_block(const Unit& unit, const Block& block, const Tensor& tensor) {
    scorer_.lookahead().add(unit.query_rows(tensor, block, 0), block.queries, tensor.shape[3]);
  }

  const AttentionInputs& in_;
  const Tensor& output_;
  const BlockPlan& plan_;
  Tasks& tasks_;
  Scorer& scorer_;
  const BlockTask* task_ = nullptr;
  std::span<const Block> blocks_;
  uint32_t met_ = 0;  // a bit for each block that has had a turn
  bool is_active_ = false;
  bool streams_ = false;
  int64_t tile_ = 0;
  int64_t turn_ = 0;
  int64_t turns_ = 0;
  std::optional<BlockTask> next_;
};

}  // namespace ortops::ORTOPS_ISA
ORTOPS_END_KERNELS
